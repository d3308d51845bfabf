"""Checks that an agent with parts of a user's own does everything that the toolkit promises."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.api.agent import Agent, load
from tfwm.api.inputs import sort_source
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, Rows, index_rows, stack_rows
from tfwm.train.collector import Collector
from tfwm.train.sources import open_sources

_ROWS, _STEPS = 3, 4


def check_agent(source: Any, configs: Sequence[str] = (), **settings: Any) -> None:
    """Fits a tiny agent, and checks that it learns, resets, saves, loads, fits on and exports.

    It takes the arguments of `tfwm.Agent`, adds the `debug` preset, and raises `UsageError` with
    the first thing that is wrong.
    """
    settings = {"precision": "float32", "eval_eps": 0, "logdir": "", **settings}
    agent = Agent(source, [*configs, "debug"], **settings)
    before = agent._assembly.get_weights()
    agent.fit(source, verbose=0)
    _require_learning(agent, before)
    rows = _some_observations(agent, source)
    expected = _require_pure_policy(agent, rows)
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent"))
        loaded = load(Path(folder, "agent"), trust=True)
        _require(
            np.allclose(_play(loaded, rows)[0], expected, atol=1e-5),
            "It acts differently once saved and loaded. Keep all that it learns in variables.",
        )
        loaded.fit(source, verbose=0)
        agent.export(Path(folder, "export"), task=agent._assembly.tasks[0].name)


def _require_learning(agent: Agent, before: dict[str, Array]) -> None:
    assembly = agent._assembly
    after = assembly.get_weights()
    broken = [name for name, value in after.items() if not np.isfinite(value).all()]
    _require(not broken, f"These are not finite after fitting: {', '.join(broken)}.")
    names = {id(variable): name for name, variable in assembly.scope.variables.items()}
    for optimizer in assembly.optimizers:
        if optimizer.label == "masks":  # Ours, and idle on data that has none.
            continue
        _require(
            bool(optimizer.iterations.numpy()),
            f"The optimiser of {optimizer.label} made no step: it is unused, or its loss is NaN.",
        )
        trained = [names[id(weight)] for weight in optimizer.weights]
        idle = [name for name in trained if np.array_equal(before[name], after[name])]
        _require(not idle, f"No gradient reaches {', '.join(idle)}. Use or freeze them.")


def _require_pure_policy(agent: Agent, rows: Rows) -> Array:
    """Returns the actions [T, B, ...] for `rows` [T, B, ...]."""
    weights = agent.get_weights()
    actions, state = _play(agent, rows)
    _require(bool(np.isfinite(actions).all()), "Its actions are not finite.")
    _require(
        np.array_equal(_play(agent, rows)[0], actions)
        and all(map(np.array_equal, weights, agent.get_weights())),
        "Equal inputs give other actions. When acting, draw from `noise` and change no variable.",
    )
    _require(
        np.array_equal(_play(agent, rows, state)[0], actions),
        "It remembers an earlier episode. Keep its memory in the state or the carry.",
    )
    alone = _play(agent, index_rows(rows, np.s_[:, 1:2]))[0]
    _require(
        np.allclose(alone[0], actions[0, 1:2], rtol=1e-3, atol=1e-3),
        "A row's action depends on the other rows of its batch.",
    )
    return actions


def _play(agent: Agent, rows: Rows, state: Array | None = None) -> tuple[Array, Array]:
    policy, actions = agent._assembly.policy("evaluate"), []
    size = next(iter(rows.values())).shape[1]
    state = policy.initial(size) if state is None else state
    for step in range(_STEPS):
        action, state = policy(index_rows(rows, step), state, np.full(size, step == 0))
        actions.append(action)
    return np.stack(actions), state


def _some_observations(agent: Agent, source: Any) -> Rows:
    """[T, B, ...], from the first task."""
    (envs, given), tasks, rng = sort_source(source), agent._assembly.tasks, np.random.default_rng(0)
    envs = envs if source is not None else list(agent.config.task)
    data = [] if envs else given or list(agent.config.dataset)
    with open_sources(agent.config, evaluate=envs, data=data, tasks=tasks) as sources:
        if data:
            return sources.datasets[0].sample(_STEPS, _ROWS, rng)
        collector = Collector(sources.evaluation[0], rng)
        steps = [copy.deepcopy(collector.step(None).rows) for _ in range(_STEPS * _ROWS)]
    first = index_rows(stack_rows(steps), np.s_[:, 0])
    return {key: x.reshape(_STEPS, _ROWS, *x.shape[1:]) for key, x in first.items()}


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise UsageError(f"The agent does not conform. {problem}")
