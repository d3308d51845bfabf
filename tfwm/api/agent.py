"""Keras-style fitting, acting, saving and export for every method."""

import dataclasses
import logging
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np

from tfwm.agents.assembly import Assembly
from tfwm.agents.context import require_context
from tfwm.agents.dreams import Dreams
from tfwm.agents.pairing import check_behaviors, with_implied
from tfwm.agents.relevance import warn_of_unused
from tfwm.api import predictions
from tfwm.api.callbacks import KerasCallbacks
from tfwm.api.dream_env import DreamEnv
from tfwm.api.inputs import read_context, read_count, sort_source
from tfwm.api.summary import summary_lines
from tfwm.api.weight_files import load_weights, save_weights
from tfwm.core.config.keys import flatten, override, to_settings
from tfwm.core.config.loading import departures, load_config
from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError, choose
from tfwm.core.registry import method_of
from tfwm.core.rows import Array
from tfwm.core.tasks import find_task
from tfwm.export.litert import export_litert
from tfwm.export.onnx import export_onnx
from tfwm.export.saved_model import export_saved_model
from tfwm.run.checkpoints import Checkpoint, save_agent
from tfwm.run.evaluation import evaluate
from tfwm.run.provenance import require_same_data
from tfwm.run.resuming import Request, StoredRun, open_agent
from tfwm.run.settings import MAY_CHANGE, learning_changes
from tfwm.run.sources import open_sources, require_learnable
from tfwm.run.trainer import Trainer
from tfwm.run.trust import remember, require_trusted_files
from tfwm.run.videos import Camera, require_writable, write_video

PathLike = str | os.PathLike[str]

log = logging.getLogger("tfwm")


class Agent:
    """A learner and its policy, for the spaces of `source`.

    A source is a Gymnasium environment or vector environment, a function that makes one, a task
    name, a `tfwm.Dataset` or its path, or a list of them for several tasks.

    Args:
        configs: Preset names and paths of YAML files. Later ones win.
        trust: Allows any code that a stored run names, in `configs` or as a `logdir` to resume.
        **settings: Any config key, nested ones as dicts: `rssm={"deter": 256}`.
    """

    def __init__(
        self,
        source: Any = None,
        configs: Sequence[PathLike] | PathLike = (),
        *,
        trust: bool = False,
        **settings: Any,
    ) -> None:
        names = [configs] if isinstance(configs, str | os.PathLike) else configs
        presets = [os.fspath(name) for name in names]
        envs, data = sort_source(source)
        if envs and all(isinstance(env, str) for env in envs):
            settings["task"] = envs
        config = check_behaviors(load_config(presets, settings))
        if not trust:
            require_trusted_files(config, presets, [*settings, *["task"] * bool(envs)])
        if source is None:
            envs, data = list(config.task), list(config.dataset)
        if not envs and not data:
            raise UsageError("An agent needs an environment, a task name or a dataset.")
        evaluated = envs or (config.task if "task" in settings else ())
        with open_sources(config, evaluate=evaluated, data=() if envs else data) as sources:
            tasks = sources.tasks
        config = load_config(presets, settings, pixels=tasks[0].spaces.has_images)
        # A preset's default task is not this agent's, if it was given something else.
        named = [env for env in evaluated if isinstance(env, str)]
        paths = [os.fspath(path) for path in data if isinstance(path, str | os.PathLike)]
        dataset = tuple(paths) if data else config.dataset
        config = dataclasses.replace(config, task=tuple(named), dataset=dataset)
        has_images = tasks[0].spaces.has_images
        warn_of_unused(
            check_behaviors(config), departures(presets, settings), has_images=has_images
        )
        request = Request.read(presets, settings | {"task": named, "dataset": dataset})
        self._adopt(Trainer(config, tasks, None), request, trust=trust)

    def _adopt(self, trainer: Trainer, request: Request | None, *, trust: bool) -> None:
        self._trainer, self._request, self._trust = trainer, request, trust
        self._rng = np.random.default_rng(trainer.assembly.config.seed)
        self.stop_training = False
        self.history: Any = None

    @property
    def config(self) -> Config:
        """Every setting, resolved and read-only: `agent.config.rssm.deter`."""
        return self._assembly.config

    @property
    def optimizer(self) -> Any:
        """That of the largest network. Callbacks read and assign its `learning_rate`."""
        return max(self._assembly.optimizers, key=lambda optimizer: sum(optimizer.sizes))

    @property
    def _assembly(self) -> Assembly:
        return self._trainer.assembly

    def compile(self, precision: str | None = None, jit_compile: bool | str | None = None) -> None:
        """Changes how the agent runs. It keeps what it has learned, and what is not given."""
        changes = {"precision": precision, "jit": jit_compile}
        config = override(self.config, {k: v for k, v in changes.items() if v is not None})
        if config != self.config:
            self._trainer.rebuild(config)

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        print_fn("\n".join(summary_lines(self._assembly)))

    def fit(
        self,
        source: Any = None,
        *,
        steps: float | None = None,
        updates: float | None = None,
        validation_data: Any = None,
        callbacks: Sequence[Any] | None = None,
        verbose: int | str = 1,
        logdir: PathLike | None = None,
        trust: bool = False,
    ) -> Any:
        """Trains for `steps` more frames in an environment, or `updates` more on a dataset.

        Args:
            source: As for the constructor; by default the config's task or dataset. Give a list of
                a dataset and an environment to train on the first and then fine-tune in the second.
            validation_data: An environment to evaluate in, or a dataset for the held-out error.
                By default, a fresh copy of a source that is a name or a function.
            callbacks: Keras's. An epoch is an evaluation period and a batch is an update.
            logdir: A run directory to write, which a new agent resumes if it is not empty.
            trust: Allows any code that the run in `logdir` names.

        Returns:
            A `keras.callbacks.History`.
        """
        path = Path(logdir).expanduser() if (logdir := logdir or self.config.logdir) else None
        stored = self._take_settings(path, trust=trust or self._trust) if path else None
        config, trainer = self.config, self._trainer
        envs, data = sort_source(source)
        if source is None:
            data = list(config.dataset)
            envs = list(config.task) if config.online or not data else []
        if not envs and not data:
            raise UsageError("fit needs an environment, a task name or a dataset.")
        if (steps is not None and not envs) or (updates is not None and not data):
            raise UsageError("Give steps with an environment, and updates with a dataset.")
        steps = read_count("steps", config.steps if steps is None else steps) * bool(envs)
        updates = read_count("updates", config.updates if updates is None else updates) * bool(data)
        has_data = bool(data or trainer.progress.offline_updates)
        require_learnable(config, collects=bool(envs), has_data=has_data)
        if envs and method_of(config).reads("offline") and not config.online:
            trainer.rebuild(override(config, {"online": True}))  # Its rates must not decay.

        judges, held_out = sort_source(validation_data)
        live = [env for env in envs if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)]
        if any(judge is env for judge in judges for env in live):
            raise UsageError("validation_data is the training environment. Make a second one.")
        if validation_data is None and config.eval_eps:
            judges = [env for env in envs or config.task if isinstance(env, str) or callable(env)]
        spaces = self._assembly.tasks[0].spaces
        require_context(config, spaces, collects=bool(envs), evaluates=bool(judges))
        with open_sources(
            config,
            collect=envs,
            evaluate=judges,
            data=data,
            held_out=held_out,
            tasks=self._assembly.tasks,
        ) as sources:
            if stored:
                require_same_data(stored.path, stored.checkpoint.provenance, sources.fingerprints)
            trainer.take_tasks(sources.tasks)
            sources.prepare_training(config)
            run = sources.enter_context(trainer.open_run(path, self._request)) if path else None
            progress = trainer.progress
            keras = KerasCallbacks(self, callbacks or (), steps + updates, int(bool(verbose)))
            totals = (progress.offline_updates + updates, progress.frames + steps)
            received = trainer.train(
                sources, *totals, run=run, listeners=[keras], show_bar=bool(verbose)
            )
        self.history = keras.history
        if received:
            signal.raise_signal(received)  # Everything is saved, so it can now take its course.
        return self.history

    def evaluate(
        self,
        source: Any = None,
        episodes: int = 10,
        seed: int = 0,
        *,
        task: str | None = None,
        video: PathLike | None = None,
        context: Any = None,
    ) -> dict[str, Any]:
        """Returns `mean_return`, `std_return`, `episodes`, `returns` and, if reported, `info`.

        Episode i is reset with `seed` + i. `source` defaults to the agent's named task.
        `video` is a .gif or .mp4 file for the first episode. `context` is as for `predict`.
        """
        if film := Path(video).expanduser() if video else None:
            require_writable(film)
        index = find_task(
            self._assembly.tasks, task or (source if isinstance(source, str) else None)
        )
        if source is None and not self.config.task:
            raise UsageError("This agent has no named task. Give the environment to evaluate in.")
        if sort_source(source)[1]:
            raise UsageError("evaluate needs an environment or a task name, not a dataset.")
        source = self.config.task[index] if source is None else source
        own = self._assembly.tasks[index : index + 1]
        with open_sources(self.config, evaluate=[source], tasks=own) as sources:
            policy = self._assembly.policy("evaluate", index)
            policy = policy if context is None else policy.given(read_context(policy, context))
            counts = read_count("episodes", episodes), read_count("seed", seed)
            camera = Camera(sources.evaluation[0], on=bool(film))
            result = evaluate(policy, sources.evaluation[0], *counts, camera.insist)
        if film:
            write_video(film, camera.frames)
        return result

    def predict(
        self,
        observation: Any,
        state: Array | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        previous_action: Any = None,
        task: str | None = None,
        context: Any = None,
        action_masks: Any = None,
    ) -> tuple[Any, Array]:
        """The action for one observation or a batch, and the state to pass next time.

        Args:
            state: None begins an episode.
            episode_start: True, for all rows or for each, also begins one.
            deterministic: Equal inputs give equal outputs. If false, actions are freshly sampled.
            previous_action: What was really executed, if not what `predict` last returned.
            context: For `mppi.objective` and `mppi.constraint`: [C], or [B, C] for each row's own.
            action_masks: The `action_mask` of `info`. One in the observation needs no argument.
        """
        index = find_task(self._assembly.tasks, task)
        policy = self._assembly.policy("evaluate" if deterministic else "sample", index)
        rng = None if deterministic else self._rng
        return predictions.predict(
            policy, observation, state, episode_start, previous_action, context, action_masks, rng
        )

    def imagine(
        self,
        observations: Any = None,
        actions: Any = None,
        future_actions: Any = None,
        *,
        state: Array | None = None,
        seed: int = 0,
    ) -> dict[str, Any]:
        """Predicts what `future_actions` lead to. Each argument may have a batch axis in front.

        Args:
            observations: [T, ...], what has been seen.
            actions: [T - 1, ...], those taken between them.
            future_actions: [H, ...], starting at the last observation. With [P, H, ...], P plans
                meet the same noise, and each result has that axis too.
            state: What `predict` returned for the last observation, in place of the history.

        Returns:
            `observations` [H, ...] and `rewards` [H] in the environment's units, and
            `continuation` [H], the chance that the task goes on at each step.
        """
        dreams = self._dreams("imagine")
        if (state is None) == (observations is None) or (state is not None and actions is not None):
            raise UsageError("imagine starts from either observations and actions, or a state.")
        if state is None:
            return predictions.imagine(dreams, observations, actions, future_actions, seed)
        policy = self._assembly.policy("evaluate")
        return predictions.imagine_from(dreams, policy, state, future_actions, seed)

    def as_env(self) -> gymnasium.Env:
        """The world model as an environment, whose episodes begin at real first observations."""
        return DreamEnv(self._dreams("as_env"), self._trainer.starts)

    def save(self, path: PathLike, overwrite: bool = True) -> None:
        """Writes a folder for `tfwm.load`, with everything but the replay."""
        folder = _target(path, overwrite)
        save_agent(folder, self._trainer.checkpoint())
        if self._request:  # Its code was named by this user.
            remember(self.config, folder)

    def export(
        self,
        path: PathLike,
        format: Literal["savedmodel", "litert", "onnx"] = "savedmodel",
        *,
        task: str | None = None,
    ) -> None:
        """Writes the evaluation policy in float32, after checking it against the agent."""
        writers = {"savedmodel": export_saved_model, "litert": export_litert, "onnx": export_onnx}
        write = writers[choose(format, writers, "format")]
        write(self._assembly, Path(path).expanduser(), find_task(self._assembly.tasks, task))

    def get_weights(self) -> list[Array]:
        """Every variable, with targets, optimisers and normalisers, in a stable order."""
        return list(self._assembly.get_weights().values())

    def set_weights(self, weights: Sequence[Array]) -> None:
        names = sorted(self._assembly.scope.variables)
        if len(weights) != len(names):
            raise UsageError(f"The agent has {len(names)} weights, but {len(weights)} were given.")
        self._assembly.set_weights(dict(zip(names, weights, strict=True)), "the list")

    def save_weights(self, path: PathLike, overwrite: bool = True) -> None:
        save_weights(self._assembly, _target(path, overwrite))

    def load_weights(self, path: PathLike) -> None:
        """From `save_weights` of an agent that was made in the same way."""
        load_weights(self._assembly, Path(path).expanduser())

    def _take_settings(self, path: Path, *, trust: bool) -> StoredRun | None:
        """A new agent takes on the settings of the run that it is about to resume."""
        if self._trainer.progress.step or not self._request or not (run := StoredRun.read(path)):
            return None
        own = {key: getattr(self.config, key) for key in MAY_CHANGE}
        config = override(run.resume(self._request, trust=trust), own)
        if learning_changes(to_settings(self.config), to_settings(config)):
            self._trainer = Trainer(config, run.checkpoint.tasks, run.checkpoint)
        return run

    def _dreams(self, purpose: str) -> Dreams:
        if self._assembly.dreams is None:
            lacks = "decoder" if method_of(self.config).behaviors else "world model"
            raise UsageError(
                f"{purpose} needs a world model with a decoder, and this agent has no {lacks}. "
                "Train the default recipe, dreamer_v1, dreamer_v2 or dreamer_v3."
            )
        return self._assembly.dreams


def load(
    path: PathLike,
    checkpoint: Literal["latest", "best"] = "latest",
    *,
    trust: bool = False,
    **settings: Any,
) -> Agent:
    """Opens a saved agent or a run directory.

    Args:
        trust: Allows any code that it names, also code that came with it.
        **settings: Config keys to change, such as `precision="float32"`, `behavior="mppi"` or
            `mppi={"objective": function}`.
    """
    changes = flatten(settings)
    stored = open_agent(path, checkpoint, changes, trust=trust)
    agent = from_checkpoint(stored, with_implied(stored.config, changes))
    has_images = agent._assembly.tasks[0].spaces.has_images
    warn_of_unused(agent.config, changes, has_images=has_images)
    if changes.get("reward"):
        log.warning(
            "reward scores evaluations and relabels what fit learns from. Until then, the policy "
            "and the planner follow the reward that they learned. To learn the new one, train "
            "with reward, and with dataset and init_from set to the run."
        )
    return agent


def from_checkpoint(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> Agent:
    return around(Trainer.load(checkpoint, changes))


def around(trainer: Trainer) -> Agent:
    agent = Agent.__new__(Agent)
    agent._adopt(trainer, None, trust=False)
    return agent


def _target(path: PathLike, overwrite: bool) -> Path:
    target = Path(path).expanduser()
    if target.exists() and not overwrite:
        raise UsageError(f"{target} exists. Choose another path, or pass overwrite=True.")
    return target
