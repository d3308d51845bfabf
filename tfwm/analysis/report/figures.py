"""The report's charts, as SVG."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from tfwm.analysis.report.probes import Actions, Forecast
from tfwm.analysis.runs import Run
from tfwm.analysis.step_response import StepResponse, StepTest
from tfwm.core.columns import entry_names, input_names
from tfwm.core.rows import Array
from tfwm.core.spaces import bounds
from tfwm.datasets.table import Period
from tfwm.train.findings import RandomLevel

MOST_PANELS = 24
_MOST_POINTS, _MOST_STEP_PANELS = 400, 96
_RUNAWAY = 30  # Stds of a reading, beyond which a step response is not drawn.
_TRUTH, _MODEL, _NAIVE = "#222222", "#1f6fb2", "#c2571a"
_PREDICTORS: dict[str, dict[str, Any]] = {
    "model": {"label": "model", "color": _MODEL},
    "linear": {"label": "linear model (ARX)", "color": _NAIVE, "linestyle": "--"},
    "last_reading": {"label": "repeating the last reading", "color": "0.45", "linestyle": ":"},
}
# Names are users' text, so they are not mathtext, and the browser draws them in its own fonts.
STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


def score_curve(run: Run, level: RandomLevel | None) -> bytes | None:
    curves: dict[str, tuple[Array, dict[str, Any]]] = {
        "training episodes": (run.curve("step", "train_return"), {"color": _MODEL, "alpha": 0.35}),
        "evaluation": (run.curve("step", "eval_return"), {"color": _MODEL, "marker": "o"}),
    }
    unit = "return"
    if not any(curve.size for curve, _ in curves.values()):
        unit = "error"
        curves = {
            "training data": (run.curve("step", "train_error"), {"color": _NAIVE, "marker": "o"}),
            "held out": (run.curve("step", "held_out_error"), {"color": _MODEL, "marker": "o"}),
        }
    if not (curves := {name: entry for name, entry in curves.items() if entry[0].size}):
        return None
    figure, (axes,) = _panels(1, 1, 3.4)
    for name, (curve, style) in curves.items():
        few = {"marker": "."} if curve.shape[1] < 3 else {}
        axes.plot(*_thinned(curve), label=name, markersize=4, **few | style)
    if level:
        axes.axhline(level.mean, color=_NAIVE, linestyle="--", label="random actions")
        axes.axhspan(level.low, level.high, color=_NAIVE, alpha=0.1, linewidth=0)
    axes.set(xlabel="step", ylabel=unit)
    return _svg(figure, legend=axes)


def metric_curves(run: Run, names: Sequence[str]) -> bytes:
    figure, panels = _panels(len(names), 4, 1.6)
    for axes, name in zip(panels, names, strict=True):
        steps, values = _thinned(run.curve("step", name))
        axes.plot(steps, values, color=_MODEL, linewidth=1, marker="." if len(steps) < 3 else None)
        axes.set_title(name)
        axes.locator_params(nbins=3)
    return _svg(figure)


def open_loop(forecast: Forecast, period: Period) -> bytes | None:
    """One window: a panel for each entry of each field that is no image, and for any reward."""
    fields = {k: leaf for k, leaf in forecast.spaces.observations.items() if leaf.kind != "image"}
    # In turns, so that a long field leaves room for the others.
    entries = [(key, index) for key, leaf in fields.items() for index in range(leaf.size)]
    shown = sorted(sorted(entries, key=lambda entry: entry[1])[: MOST_PANELS - 1])
    names = {key: entry_names(leaf, "observation") for key, leaf in fields.items()}
    panels_of = [(names[key][index], key, index) for key, index in shown]
    if forecast.spaces.rewarded:
        panels_of.append(("reward", "reward", 0))
    if not panels_of:
        return None
    (figure, panels), window = _fitted_panels(len(panels_of)), _lively_window(forecast)
    times = period.length * np.arange(1 - forecast.observed, forecast.horizon + 1)
    for axes, (name, key, index) in zip(panels, panels_of, strict=True):
        truth, model = (
            rows[key][window].reshape(len(rows[key][window]), -1)[:, index]
            for rows in (forecast.truth, forecast.predicted)
        )
        start = int(key == "reward")  # The first row may be a reset, which pays nothing.
        axes.axvspan(times[0], 0, color="0.92", linewidth=0)
        axes.plot(times[start:], truth[start:], color=_TRUTH, label="real")
        axes.plot(times[forecast.observed :], model, ".-", color=_MODEL, label="predicted")
        # At least the entry's usual spread, or a tiny error in a steady one would fill the panel.
        spread = forecast.truth[key].reshape(forecast.truth["reward"].size, -1)[:, index].std()
        axes.update_datalim([(0, truth.mean() - spread / 2), (0, truth.mean() + spread / 2)])
        _name(axes, name)
    figure.supxlabel(f"{period.unit} after the last observation that the model saw", fontsize=9)
    return _svg(figure, legend=panels[0])


def step_responses(test: StepTest, response: StepResponse, period: Period) -> bytes:
    """A panel for each reading, or of too many, for those that either model moves most."""
    peaks = np.abs([response.mean, response.linear]).max((0, 1))
    sizes = peaks / np.where(test.stds > 0, test.stds, np.inf)
    most = min(MOST_PANELS, _MOST_STEP_PANELS // len(test.responses))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:most])
    figure, panels = _fitted_panels(len(shown))
    curves = response.mean, response.band, response.futures.mean(1), response.linear
    times = period.length * np.arange(1 + len(response.linear))
    for axes, index in zip(panels, shown, strict=True):
        std = test.stds[index] or 1
        mean, band, points, linear = (_from_rest(x[..., index], _RUNAWAY * std) for x in curves)
        axes.axhline(0, color=_TRUTH, linewidth=0.6)
        axes.plot(times, mean, linewidth=2, zorder=3, **_PREDICTORS["model"])
        area = {"color": _MODEL, "alpha": 0.18, "linewidth": 0}
        axes.fill_between(times, *band, label="90% of its futures", **area)
        lines = axes.plot(times, points.T, color=_MODEL, linewidth=0.5, alpha=0.5)
        lines[0].set_label("at each operating point")
        axes.plot(times, linear, zorder=4, **_PREDICTORS["linear"])
        axes.update_datalim([(0, -std / 10), (0, std / 10)])  # No effect should look like none.
        axes.margins(x=0)
        _name(axes, test.readings[index])
    figure.supxlabel(f"{period.unit} after the input changed", fontsize=9)
    return _svg(figure, legend=panels[0])


def held_out_errors(result: dict[str, Any], period: Period) -> bytes:
    """Of what `prediction_error` returned: a panel for each of the first columns."""
    columns = list(result["prediction_error"].items())[:MOST_PANELS]
    figure, panels = _fitted_panels(len(columns))
    for axes, (name, error) in zip(panels, columns, strict=True):
        curves = {k: np.array(x, float) for k, x in error["by_step"].items() if k in _PREDICTORS}
        for predictor, curve in curves.items():
            axes.plot(period.length * np.arange(1, 1 + len(curve)), curve, **_PREDICTORS[predictor])
        # The others' errors may dwarf the model's, so only their start is sure to be shown.
        top = np.nan_to_num([*4 * curves["model"], 1.5 * curves["last_reading"][0]]).max()
        axes.set_ylim(0, min(axes.get_ylim()[1], top or np.inf))
        _name(axes, name)
    figure.supxlabel(f"{period.unit} ahead", fontsize=9)
    return _svg(figure, legend=panels[0])


def model_quality(forecast: Forecast, period: Period) -> bytes:
    """Imagined against real returns, beside the error by horizon."""
    errors = forecast.relative_errors()
    figure, panels = _panels(1 + (errors is not None), 2, 3.2)
    real = forecast.truth["reward"][:, forecast.observed :].sum(1)
    panels[0].axline((real.mean(), real.mean()), slope=1, color="0.6", linewidth=1)
    panels[0].plot(real, forecast.predicted["reward"].sum(1), "o", color=_MODEL, alpha=0.6, ms=4)
    title = f"Return of {forecast.horizon} recorded actions"
    panels[0].set(xlabel="real", ylabel="imagined", title=title)
    if errors is not None:
        ahead = period.length * np.arange(1, forecast.horizon + 1)
        panels[1].plot(ahead, errors[0], ".-", color=_MODEL, label="model")
        panels[1].plot(
            ahead, errors[1], ".--", color=_NAIVE, label="repeating the last observation"
        )
        panels[1].set(
            xlabel=f"{period.unit} ahead", ylabel="squared error / variance", ylim=(0, None)
        )
        panels[1].set_title("Error of the predicted observation")
        panels[1].locator_params(axis="x", integer=True)
        panels[1].legend()
    return _svg(figure)


def action_histograms(actions: Actions) -> bytes:
    leaves, names = actions.spaces.action, input_names(actions.spaces)
    figure, panels = _panels(min(len(names), MOST_PANELS), 4, 1.8)
    for index, (axes, low, high) in enumerate(zip(panels, *bounds(leaves), strict=False)):
        count = actions.choices[index]
        margin = 0.5 if count or low == high else 0
        edges = np.linspace(low - margin, high + margin, (count or 20) + 1)
        for values, style in (
            (actions.chosen, {"label": "evaluation", "color": _MODEL, "alpha": 0.6}),
            (actions.draws[0], {"label": "sampled", "color": _TRUTH, "histtype": "step"}),
        ):
            clipped = np.clip(low + (high - low) * values[:, index], edges[0], edges[-1])
            axes.hist(clipped, edges, **style)
        _name(axes, names[index])
        axes.set_yticks([])
        axes.locator_params(axis="x", nbins=4, integer=bool(count))
    return _svg(figure, legend=panels[0])


def _lively_window(forecast: Forecast) -> int:
    """One in which more happens than in most. It is chosen without looking at the prediction."""
    motion = np.zeros(len(forecast.truth["reward"]))
    for key in forecast.errors():
        truth = forecast.truth[key].reshape(*forecast.truth["reward"].shape, -1).astype(np.float32)
        motion += np.mean(truth.std(1) / np.maximum(truth.std((0, 1)), 1e-12), -1)
    return int(np.argsort(motion)[3 * len(motion) // 4])


def _name(axes: Any, name: str) -> None:
    """A long name loses its middle, since its end has the unit or the index."""
    short = name if len(name) <= 64 else f"{name[:30]}…{name[-33:]}"
    axes.set_title(textwrap.fill(short, 24))
    axes.locator_params(nbins=4)
    axes.ticklabel_format(axis="y", useOffset=False)


def _from_rest(curves: Array, limit: float) -> Array:
    """[..., 1 + H]: `curves` [..., H] after a zero. Each ends where it first exceeds `limit`."""
    has_left = np.logical_or.accumulate(np.abs(curves) > limit, -1)
    return np.insert(np.where(has_left, np.nan, curves), 0, 0, -1)


def _thinned(curve: Array) -> Array:
    """Means of neighbouring points, so that a long run makes no larger a page."""
    if curve.shape[1] <= _MOST_POINTS:
        return curve
    return np.transpose([part.mean(1) for part in np.array_split(curve, _MOST_POINTS, 1)])


def _panels(count: int, columns: int, height: float) -> tuple[Any, list[Any]]:
    rows = math.ceil(count / columns)
    figure = Figure((9.6, height * rows + 0.4), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _fitted_panels(count: int) -> tuple[Any, list[Any]]:
    """A few get more room each."""
    return _panels(count, min(count, 4), 2.2 if count <= 4 else 1.8)


def _svg(figure: Any, legend: Any = None) -> bytes:
    if legend:
        figure.legend(*legend.get_legend_handles_labels(), loc="outside upper left", ncols=4)
    content = io.BytesIO()
    with warnings.catch_warnings(), mpl.rc_context({"svg.hashsalt": "tfwm"}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format="svg", metadata={"Date": None})
    return content.getvalue()
