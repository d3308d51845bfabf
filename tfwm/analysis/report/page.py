"""Fills the report's template."""

import base64
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
import numpy as np

from tfwm import __version__
from tfwm.analysis.groups import show
from tfwm.analysis.prediction_error import error_table
from tfwm.analysis.report import figures
from tfwm.analysis.report.examination import Examination
from tfwm.analysis.report.probes import Forecast
from tfwm.analysis.runs import SCORES, Run, is_argument
from tfwm.train.findings import figure

_NOT_DRAWN = ("step", "frames", "decisions", "updates", "seconds", "train_episodes", *SCORES)
_MOST_METRICS = 60


def render(examination: Examination, *, show_args: bool) -> str:
    """The page is made to be passed on, so it has the values of arguments only if asked."""
    run, forecast, actions = examination.run, examination.forecast, examination.actions
    steps, errors, checkpoint = examination.steps, examination.errors, examination.checkpoint
    rewarded, period = not checkpoint or checkpoint.tasks[0].spaces.rewarded, examination.period
    with mpl.rc_context(figures.STYLE):
        metrics = [name for name in _metric_names(run) if rewarded or name != "discount"]
        charts = {
            "score": figures.score_curve(run, examination.history.random_level),
            "open_loop": forecast and figures.open_loop(forecast, period),
            "steps": steps and [figures.step_responses(steps, x, period) for x in steps.responses],
            "errors": errors and figures.held_out_errors(errors, period),
            "quality": forecast and rewarded and figures.model_quality(forecast, period),
            "actions": actions and figures.action_histograms(actions),
            "metrics": metrics and figures.metric_curves(run, metrics),
        }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "rounded": _rounded, "show": show, "base64": _base64}
    return environment.get_template("page.html").render(
        examination=examination,
        run=run,
        period=period,
        hidden=[key for key in run.settings if is_argument(key) and not show_args],
        facts=_facts(examination),
        charts=charts,
        field_errors=_field_errors(forecast) if forecast and not errors else [],
        held_out_errors=error_table(errors) if errors else {},
        version=__version__,
    )


def _facts(examination: Examination) -> dict[str, str]:
    run, history = examination.run, examination.history
    facts: dict[str, str] = {}
    if (returns := run.curve("step", "eval_return")[1]).size:
        facts |= {"latest return": figure(returns[-1]), "best return": figure(returns.max())}
        if run.atari_scores:
            score = run.curve("step", "eval_return", normalize=True)[1, -1]
            facts["human-normalised"] = figure(score)
    if history.random_level:
        facts["random actions"] = figure(history.random_level.mean)
    if history.frames:
        facts["frames"] = f"{history.frames:,}"
    facts["updates"] = f"{history.updates:,}"
    if run.records:
        facts["minutes"] = f"{run.records[-1].get('seconds', 0) / 60:,.1f}"
    return facts


def _metric_names(run: Run) -> list[str]:
    """Those with something to show: no count of skipped updates that stayed at zero."""
    names = {name for record in run.records for name in record if name not in _NOT_DRAWN}
    curves = {name: run.curve("step", name)[1] for name in sorted(names)}
    shown = [k for k, x in curves.items() if x.size and (x.any() or not k.endswith("/skipped"))]
    return sorted(shown, key=lambda name: name.count("/"))[:_MOST_METRICS]


def _field_errors(forecast: Forecast) -> list[tuple[Any, ...]]:
    """By field or column, root mean squares: the model's and the naive errors, first and last."""
    rows = []
    for key, errors in forecast.errors().items():
        leaf = forecast.spaces.observations[key]
        names = leaf.elements or [leaf.label or "observation"]
        for name, part in zip(names, np.split(errors, len(names), -1), strict=True):
            model, last, _ = np.sqrt(part.mean(-1))
            rows.append((name, model[0], last[0], model[-1], last[-1]))
    return rows


def _rounded(value: float | None) -> str:
    """Three significant digits, which is as many as an estimate has."""
    return "-" if value is None else figure(float(f"{value:.3g}"))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
