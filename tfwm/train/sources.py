"""Opens the environments and datasets that an agent learns from. No TensorFlow."""

import contextlib
import dataclasses
import functools
import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import gymnasium
from gymnasium.vector import VectorEnv

from tfwm.config.registry import method_of, methods_that
from tfwm.config.schema import Config
from tfwm.config.validation import acts_on_rewards, can_decode
from tfwm.core.errors import UsageError, require_memory
from tfwm.core.tasks import Task
from tfwm.datasets.dataset import (
    Dataset,
    cache_frames,
    conform,
    merge,
    relabel,
    select,
    split,
    split_in_time,
)
from tfwm.datasets.excitation import unshown_effects
from tfwm.datasets.load import load_tasks
from tfwm.datasets.readers import logs
from tfwm.envs.contract import close_env
from tfwm.envs.group import EnvGroup, open_group
from tfwm.envs.group.clocked import ClockedGroup
from tfwm.envs.options import EnvOptions
from tfwm.storage.provenance import Provenance, fingerprint, require_same_data
from tfwm.storage.resuming import StoredRun
from tfwm.train import signals

_WORKER_BYTES = 2**24  # Less than Python with NumPy takes.

Env = TypeVar("Env")

log = logging.getLogger("tfwm")


@dataclasses.dataclass
class Sources(contextlib.ExitStack):
    """Owns the environments' lives: however the context is left, signals included, they are closed.

    Each list has one entry per task, or none. An instance that the caller lent is closed only if
    it is a live plant that stops early, or if a signal is about to end the process.
    """

    tasks: tuple[Task, ...] = ()
    collection: list[EnvGroup] = dataclasses.field(default_factory=list)
    evaluation: list[EnvGroup] = dataclasses.field(default_factory=list)
    datasets: list[Dataset] = dataclasses.field(default_factory=list)
    held_out: list[Dataset] = dataclasses.field(default_factory=list)
    fingerprints: list[str] = dataclasses.field(default_factory=list)  # Of the data as it was read.
    files: list[Any] = dataclasses.field(default_factory=list)  # Likewise; None for arrays.
    is_split: bool = False
    verdict: dict[str, str] = dataclasses.field(default_factory=dict)  # See `unshown_effects`.
    is_judged: bool = False  # Whether that covers every dataset.

    def __post_init__(self) -> None:
        super().__init__()
        self._is_live = False
        # What closes the environments that were opened here, and those that the caller lent.
        self._opened: list[Callable[[], None]] = []
        self._lent_plants: list[Callable[[], None]] = []
        self._lent_others: list[Callable[[], None]] = []
        self.enter_context(signals.stoppable())
        self.enter_context(signals.last_resort(self._close_all))

    def __exit__(self, *exception: Any) -> None:
        try:
            self._close_all()
        finally:
            super().__exit__(*exception)

    def manage(self, make: Callable[[], Env], close: Callable[[Env], None]) -> Env:
        """Opens an environment or a group, which is closed with the rest."""
        with signals.environment_call():
            env = make()
            self._opened.append(functools.partial(close, env))
        self.enter_context(signals.stoppable())  # A driver may have set handlers of its own.
        return env

    def open(
        self, config: Config, envs: Sequence[Any], count: int = 1, hz: float = 0
    ) -> list[EnvGroup]:
        """With `hz`, they are stepped on a clock."""
        options = EnvOptions.from_config(config)
        workers = count * len(envs)
        require_memory(workers * _WORKER_BYTES, f"{workers:,} environments", "Lower envs.")

        def make(env: Any) -> EnvGroup:
            group = open_group(env, options, count)
            return ClockedGroup(group, hz) if hz else group

        return [self.manage(functools.partial(make, env), lambda x: x.close()) for env in envs]

    def open_environments(
        self, config: Config, collect: Sequence[Any], evaluate: Sequence[Any]
    ) -> None:
        """A live plant is opened once. Only on a clock does it go without evaluation for that."""
        episodic, hz = config.train_at == "episode_end", config.control_hz
        if collect and (episodic or hz) and config.strategy == "multi_worker":
            raise UsageError(
                "control_hz and train_at episode_end need a single worker, since several must "
                "update in step. Set strategy to auto."
            )
        self._is_live = is_live(config)
        self._lent_plants = _lent(collect or evaluate)
        self._lent_others = _lent(evaluate if collect else ())
        self.collection = self.open(config, collect, config.envs, hz)
        plants = sum(map(len, self.collection))
        if episodic and hz and plants > 1:
            raise UsageError(
                f"With train_at episode_end, {plants} environments on a clock would wait for each "
                "other's updates in mid-episode. Use one, or set train_at to step."
            )
        same = plants and list(evaluate) == list(collect)
        if same and hz:
            log.info("The plant is not opened twice, so there is no evaluation. See train_return.")
        elif same and episodic and plants == 1:
            self.evaluation = self.collection
        else:  # Beside a plant, it is a simulator and need not take its time.
            self.evaluation = self.open(config, evaluate, hz=0 if collect else hz)

    @contextlib.contextmanager
    def driving(self) -> Iterator[None]:
        """Wraps whatever steps the environments, so that a failure makes a live plant safe."""
        try:
            yield
        except BaseException:
            if self._is_live:
                self.close_plants(lent_too=True)
            raise

    def close_plants(self, *, lent_too: bool) -> None:
        """Closes what is driven, now. With `lent_too`, also what the caller had opened."""
        try:
            _close([group.close for group in self.collection or self.evaluation])
        finally:
            _close(self._lent_plants if lent_too else [])

    def _close_all(self) -> None:
        is_fatal = signals.received() not in (None, signal.SIGINT)
        try:
            self.close_plants(lent_too=is_fatal or bool(self._is_live and signals.received()))
        finally:
            self._opened += self._lent_others if is_fatal else []
            _close(self._opened)

    def change_spaces(self, index: int, **changes: Any) -> None:
        name, spaces = self.tasks[index]
        changed = Task(name, dataclasses.replace(spaces, **changes))
        self.tasks = (*self.tasks[:index], changed, *self.tasks[index + 1 :])

    def provenance(self, before: Provenance) -> Provenance:
        """That of an agent which goes on to these datasets."""
        return Provenance(
            before.code,
            self.fingerprints,
            files=self.files if all(self.files) else [],
            is_split=self.is_split,
            environments=before.environments,
            unshown_effects=before.unshown_effects | self.verdict,
        )

    def prepare_training(self, config: Config) -> None:
        """Judges the logs that a world model will learn from, and decodes any videos."""
        if method_of(config).behaviors and self.datasets:
            verdicts = [unshown_effects(dataset) for dataset in self.datasets]
            self.verdict = {name: text for x in verdicts if x for name, text in x.items()}
            self.is_judged = None not in verdicts
            for text in self.verdict.values():
                log.warning("%s", text)
        side = config.observation.image_size
        self.datasets = [cache_frames(dataset, side) for dataset in self.datasets]
        self.held_out = [cache_frames(dataset, side) for dataset in self.held_out]


def is_live(config: Config) -> bool:
    """Whether the environment is a plant that cannot wait, and whose steps cannot be had again."""
    return bool(config.control_hz) or config.train_at == "episode_end"


def is_instance(source: Any) -> bool:
    return isinstance(source, gymnasium.Env | VectorEnv)


def _close(closers: list[Callable[[], None]]) -> None:
    """Calls and removes each. One that fails or is abandoned does not keep the others open."""
    with contextlib.ExitStack() as stack:
        while closers:
            stack.callback(signals.close, closers.pop())


def _lent(envs: Sequence[Any]) -> list[Callable[[], None]]:
    return [functools.partial(close_env, env) for env in envs if is_instance(env)]


def open_sources(
    config: Config,
    *,
    collect: Sequence[Any] = (),
    evaluate: Sequence[Any] = (),
    data: Sequence[Dataset | str | os.PathLike[str]] = (),
    held_out: Sequence[Dataset | str | os.PathLike[str]] = (),
    tasks: Sequence[Task] = (),
    stops_early: bool = False,
) -> Sources:
    """Opens everything and makes sure that it all fits together.

    Args:
        collect: An environment per task, in any form that `open_group` takes.
        evaluate: Likewise.
        data: Datasets or their paths.
        held_out: Likewise. Without them or an evaluation, a share of `data` is held out.
        tasks: Those of an agent that exists already. Otherwise the sources define them.
        stops_early: Whether a world model will need held-out data, even beside an evaluation.
    """
    sources = Sources()
    with contextlib.ExitStack() as on_error:
        on_error.push(sources)
        sources.open_environments(config, collect, evaluate)
        envs = zip(collect or evaluate, sources.collection or sources.evaluation, strict=True)
        sources.tasks = tuple(tasks) or tuple(
            # Looking for masks takes a reset, which a plant is spared.
            Task(name_of(env), group.spaces if is_live(config) else group.find_masks())
            for env, group in envs
        )
        for groups in (sources.collection, sources.evaluation):
            _require_fit(sources.tasks, groups)
        # An agent takes the action bounds of what it learns from.
        for index, group in enumerate(sources.collection):
            sources.change_spaces(index, action=group.spaces.action, bounds_from_data=False)
        sources.datasets = _read_datasets(sources, config, data) if data else []
        for index, dataset in enumerate(sources.datasets):
            sources.change_spaces(index, action=dataset.spaces.action)
        sources.held_out = _read_datasets(sources, config, held_out) if held_out else []
        if data and not held_out and (not evaluate or (stops_early and can_decode(config))):
            pairs = [_hold_out(dataset, config) for dataset in sources.datasets]
            if all(rest is not None for _, rest in pairs):
                sources.datasets, sources.held_out = map(list, zip(*pairs, strict=True))
                sources.is_split = True
        if data or collect:
            _note_rewards(sources, config)
        on_error.pop_all()
    return sources


def open_training(
    config: Config,
    stored: StoredRun | None,
    tasks: Sequence[Task] = (),
    *,
    given: tuple[list[Any], list[Any]] | None = None,
    validation: tuple[list[Any], list[Any]] | None = None,
    has_learned_offline: bool = False,
    stops_early: bool = False,
) -> Sources:
    """Opens what `tfwm train` or `fit` learns from, to go on with `stored` if there is one.

    Args:
        given: Environments and datasets, in place of those that `task` and `dataset` name.
        validation: Likewise. By default, fresh copies of the environments.
    """
    collects = config.online or not config.dataset
    envs, data = given or (list(config.task if collects else ()), list(config.dataset))
    if not envs and not data:
        raise UsageError(
            "There is nothing to learn from. Give a task, as in --task gym_Pendulum-v1 or "
            "--configs dmc_vision, or give --dataset PATH. In Python, pass either to fit."
        )
    if config.online and not (envs or tasks):
        raise UsageError("online is true, which needs a task to collect from. Add --task.")
    require_learnable(config, collects=bool(envs), has_data=bool(data) or has_learned_offline)
    # A task with a dataset also defines the spaces, so it is opened even if never evaluated.
    is_opened = config.eval_eps or not (envs or tasks)
    copies = [env for env in envs or config.task if is_opened and not is_instance(env)]
    evaluate, held_out = validation or (copies, [])
    if any(is_instance(env) and env is other for env in envs for other in evaluate):
        raise UsageError("validation_data is the training environment. Make a second one.")
    tasks = tasks or (stored.checkpoint.tasks if stored else ())
    sources = open_sources(
        config,
        collect=envs,
        evaluate=evaluate,
        data=data,
        held_out=held_out,
        tasks=tasks,
        stops_early=stops_early,
    )
    with contextlib.ExitStack() as on_error:
        on_error.push(sources)
        if stored:
            require_same_data(stored.path, stored.checkpoint.provenance, sources.fingerprints)
        on_error.pop_all()
    return sources


def require_learnable(config: Config, *, collects: bool, has_data: bool) -> None:
    if method_of(config).needs_dataset and not has_data:
        raise UsageError(f"{config.method} learns from recorded data. Give it a dataset.")
    if config.cost_limit != "none" and (has_data or not collects):
        raise UsageError(
            "cost_limit needs the cost of every step, and a dataset has none. Learn from the task "
            "alone, or give the planner an mppi.constraint."
        )
    if collects and not method_of(config).collects:
        raise UsageError(
            f"{config.method} only imitates, so it would learn nothing from its own actions. "
            "Use idql to fine-tune online."
        )


def _hold_out(dataset: Dataset, config: Config) -> tuple[Dataset, Dataset | None]:
    """A log's episodes are only its gaps, and a world model needs no whole ones to be judged."""
    whole = split(dataset, config.holdout, config.seed)
    if dataset.format in logs.FORMATS or (whole[1] is None and can_decode(config)):
        in_time = split_in_time(dataset, config.holdout)
        return whole if in_time[1] is None else in_time
    return whole


def _note_rewards(sources: Sources, config: Config) -> None:
    rewarded = not can_decode(config) or all(data.has_rewards for data in sources.datasets)
    for index in range(len(sources.tasks)):
        sources.change_spaces(index, rewarded=rewarded)


def _require_fit(tasks: Sequence[Task], groups: Sequence[EnvGroup]) -> None:
    if groups and len(groups) != len(tasks):
        raise UsageError(f"The agent has {len(tasks)} task(s), but {len(groups)} were given.")
    for task, group in zip(tasks, groups, strict=False):
        task.spaces.require_same(group.spaces, "the agent", "the environment")


def name_of(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    spec = getattr(source, "spec", None)
    return getattr(spec, "id", None) or getattr(source, "__name__", type(source).__name__)


def _read_datasets(sources: Sources, config: Config, data: Sequence[Any]) -> list[Dataset]:
    """One for each task. Where there are no tasks yet, the datasets define them."""
    named = []
    for source in data:
        is_read = isinstance(source, Dataset)
        parts = [source] if is_read else load_tasks(source, arguments=config.dataset_args)
        name = Path(name_of(source)).name
        named += [(f"{name}-{i}" if len(parts) > 1 else name, d) for i, d in enumerate(parts)]
    sources.fingerprints = sources.fingerprints or [fingerprint(dataset) for _, dataset in named]
    sources.files = sources.files or [dataset._file for _, dataset in named]
    for name, dataset in named:
        if (repeat := dataset.spaces.action_repeat) not in (None, config.action_repeat):
            raise UsageError(
                f"{name} was recorded with action_repeat {repeat}, but here it is "
                f"{config.action_repeat}. Set action_repeat to {repeat}."
            )
    if not sources.tasks:
        named = [(name, select(d, EnvOptions.from_config(config))) for name, d in named]
        if not method_of(config).several_tasks:
            named = [(named[0][0], merge([dataset for _, dataset in named]))]
        sources.tasks = tuple(
            Task(name, dataclasses.replace(d.spaces, from_data=True)) for name, d in named
        )
    tasks = sources.tasks
    if len(tasks) not in (1, len(named)):
        raise UsageError(
            f"There are {len(tasks)} tasks and {len(named)} datasets. Give one dataset for each "
            "task, in the same order."
        )
    owners = tasks * (len(named) // len(tasks))
    fitted = [
        conform(d, t.spaces, name, t.name) for (name, d), t in zip(named, owners, strict=True)
    ]
    datasets = fitted if len(tasks) > 1 else [merge(fitted)]
    if config.reward:
        datasets = [relabel(dataset, config.reward) for dataset in datasets]
    is_scored = sources.evaluation and config.eval_eps and acts_on_rewards(config)
    some_rewards = any(d.has_rewards for d in (*fitted, *sources.datasets))
    could_model = can_decode(config) and not some_rewards
    model_alone = could_model and not (sources.collection or is_scored)
    needs_rewards = method_of(config).needs_rewards and not model_alone
    if needs_rewards and not all(d.has_rewards for d in datasets):
        raise UsageError(
            f"{', '.join(name for name, d in named if not d.has_rewards)} has no rewards, which "
            f"{config.method} needs. Give --reward path.py:name, or use "
            f"{methods_that('needs_rewards', False)}."
            + (" With no task, it learns a world model alone." if could_model else "")
        )
    return datasets
