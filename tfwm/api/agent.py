"""Keras-style fitting, acting, saving and export for every method."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np

from tfwm.agents.assembly import Assembly
from tfwm.agents.imagination import Imagination
from tfwm.api import predictions
from tfwm.api.callbacks import KerasCallbacks
from tfwm.api.dream_env import DreamEnv
from tfwm.api.inputs import read_context, read_count, sort_source
from tfwm.api.summary import summary_lines
from tfwm.api.weight_files import load_weights, save_weights
from tfwm.api.world_model import DifferentiableModel
from tfwm.config.keys import flatten, override, to_settings
from tfwm.config.loading import departures, load_config
from tfwm.config.registry import method_of
from tfwm.config.schema import Config
from tfwm.config.unused_keys import warn_of_unused
from tfwm.config.validation import check_behaviors, with_implied
from tfwm.core.errors import UsageError, choose
from tfwm.core.rows import Array
from tfwm.core.tasks import find_task
from tfwm.export.litert import export_litert
from tfwm.export.onnx import export_onnx
from tfwm.export.saved_model import export_saved_model
from tfwm.storage.checkpoints import Checkpoint, save_agent
from tfwm.storage.provenance import require_same_code
from tfwm.storage.resuming import Request, StoredRun, open_agent
from tfwm.storage.settings import MAY_CHANGE, learning_changes
from tfwm.storage.trust import remember, require_trusted_files
from tfwm.train.evaluation import evaluate
from tfwm.train.sources import open_sources, open_training
from tfwm.train.trainer import Trainer
from tfwm.train.videos import Camera, require_writable, write_video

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
            require_trusted_files(config, presets, [*settings, "task"] if envs else settings)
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
        warn_of_unused(check_behaviors(config), departures(presets, settings), tasks[0].spaces)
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
        """The world model's, or else the largest network's. Callbacks set its `learning_rate`."""
        return max(self._assembly.optimizers, key=lambda x: (x.label == "model", sum(x.sizes)))

    @property
    def world_model(self) -> DifferentiableModel:
        """The model as differentiable functions of tensors, for batches in the environment's units.

        `encode(observations, actions)` gives a state. From it, `rollout(state, future_actions,
        samples=None, seed=0)` gives what `imagine` does, and the model's `features`.
        """
        self._imagination("world_model")
        return DifferentiableModel(lambda: self._imagination("world_model"))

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
            trust: Allows any code that the run in `logdir` names, also if that was edited since.

        Returns:
            A `keras.callbacks.History`.
        """
        path = Path(logdir).expanduser() if (logdir := logdir or self.config.logdir) else None
        trust = trust or self._trust
        stored = StoredRun.read(path) if path else None
        if stored and self._request and not self._trainer.progress.step:
            self._take_settings(stored, stored.resume(self._request, trust=trust))
        config, trainer, progress = self.config, self._trainer, self._trainer.progress
        if progress.step and (stored or trainer.replays):
            require_same_code(path or "This agent", trainer.provenance, config, trust=trust)
        frames = read_count("steps", config.steps if steps is None else steps)
        count = read_count("updates", config.most_updates if updates is None else updates)
        stops_early = updates is None and config.updates == "auto"
        with open_training(
            config,
            stored,
            self._assembly.tasks,
            given=None if source is None else sort_source(source),
            validation=None if validation_data is None else sort_source(validation_data),
            has_learned_offline=bool(progress.offline_updates),
            stops_early=stops_early,
        ) as sources:
            if (steps is not None and not sources.collection) or (updates and not sources.datasets):
                raise UsageError("Give steps with an environment, and updates with a dataset.")
            keras = KerasCallbacks(self, callbacks or (), int(bool(verbose)))
            if sources.collection and method_of(config).reads("offline") and not config.online:
                trainer.rebuild(override(config, {"online": True}))  # Its rates must not decay.
            elif updates:
                done = (stored.checkpoint.progress if stored else progress).offline_updates
                was_planned = not self._request or "updates" in self._request.chosen
                planned = config.most_updates if was_planned else 0
                trainer.decay_rates_over(max(planned, max(done, progress.offline_updates) + count))
            self.history = keras.history
            trainer.train(
                sources,
                count,
                frames,
                more=True,
                stops_early=stops_early,
                path=path,
                request=self._request,
                listeners=[keras],
                show_bar=bool(verbose),
            )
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
        `video` is a .gif or .mp4 file for the first episode. `context` [C] is as for `predict`.
        """
        if film := Path(video).expanduser() if video else None:
            require_writable(film)
        index = find_task(
            self._assembly.tasks, task or (source if isinstance(source, str) else None)
        )
        if source is None and not self.config.task:
            raise UsageError(
                "This agent has no named task. Give the environment to evaluate in. A saved agent "
                "names one with task_args only if it was saved with include_private=True."
            )
        if sort_source(source)[1]:
            raise UsageError("evaluate needs an environment or a task name, not a dataset.")
        source = self.config.task[index] if source is None else source
        tasks = self._assembly.tasks[index : index + 1]
        with open_sources(self.config, evaluate=[source], tasks=tasks) as sources:
            policy = self._assembly.policy("evaluate", index)
            if context is not None:
                policy = policy.given(context=read_context(policy, context, None))
            counts = read_count("episodes", episodes), read_count("seed", seed)
            camera = Camera(sources.evaluation[0], on=bool(film))
            with sources.driving():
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
        forecast: Any = None,
        action_masks: Any = None,
    ) -> tuple[Any, Array]:
        """The action for one observation or a batch, and the state to pass next time.

        Args:
            state: None begins an episode.
            episode_start: True, for all rows or for each, also begins one.
            deterministic: Equal inputs give equal outputs. If false, actions are freshly sampled.
            previous_action: What was really executed, if not what `predict` last returned.
            context: For `mppi.objective` and `mppi.constraint`: [C], or [H, C] with a row for each
                step of the plan. For a batch, B comes first. The last row is held.
            forecast: The measured disturbances from now on, likewise [D] or [H, D].
            action_masks: The environment's mask, from `info` or `action_masks()`. An agent that
                learned with one needs it, unless the observation holds it.
        """
        index = find_task(self._assembly.tasks, task)
        policy = self._assembly.policy("evaluate" if deterministic else "sample", index)
        rng = None if deterministic else self._rng
        given = previous_action, context, forecast, action_masks
        return predictions.predict(policy, observation, state, episode_start, *given, rng)

    def imagine(
        self,
        observations: Any = None,
        actions: Any = None,
        future_actions: Any = None,
        *,
        state: Array | None = None,
        forecast: Any = None,
        disturbances: Any = None,
        samples: int | None = None,
        seed: int = 0,
    ) -> dict[str, Any]:
        """Predicts what `future_actions` lead to. Each argument may have a batch axis in front.

        Args:
            observations: [T, ...], what has been seen.
            actions: [T - 1, ...], those taken between them.
            future_actions: [H, ...], starting at the last observation. With [P, H, ...], P plans
                meet the same noise, and each result has that axis too.
            state: What `predict` returned for the last observation, in place of the history.
            forecast: [H, D], the measured disturbances beside `future_actions`, if the agent has
                any. The last row is held.
            disturbances: [T - 1, D], those beside `actions`. By default, the forecast's first row.
            samples: How many futures to take the mean of. By default, the result is one future.

        Returns:
            `observations` [H, ...] and `rewards` [H] in the environment's units, and
            `continuation` [H], the chance that the task goes on at each step. With `samples`, also
            `observations_std` and `rewards_std`. If the model knows its limits, also `novelty` [H].
        """
        imagination = self._imagination("imagine")
        has_past = actions is not None or disturbances is not None
        if (state is None) == (observations is None) or (state is not None and has_past):
            raise UsageError("imagine starts from either observations and actions, or a state.")
        future = future_actions, forecast, samples, seed
        if state is None:
            return predictions.imagine(imagination, observations, actions, disturbances, *future)
        policy = self._assembly.policy("evaluate")
        return predictions.imagine_from(imagination, policy, state, *future)

    def as_env(self) -> gymnasium.Env:
        """The world model as an environment, whose episodes begin at real first observations.

        A saved agent has none, unless `include_private` was set. Give one to `reset`, as
        `options={"observation": ...}`. Measured disturbances go there too, as `"forecast"`.
        """
        return DreamEnv(self._imagination("as_env"), self._trainer.starts)

    def save(
        self, path: PathLike, overwrite: bool = True, *, include_private: bool = False
    ) -> None:
        """Writes a folder for `tfwm.load`, which can be passed on. It never holds the replay.

        Args:
            include_private: Keeps `task_args`, `callback_args` and the first observations of
                `as_env`. Without them, a task that has arguments is left unnamed.
        """
        checkpoint = self._trainer.checkpoint()
        if not include_private:
            task = () if self.config.task_args else self.config.task
            checkpoint.starts, checkpoint.config = (
                {},
                dataclasses.replace(
                    self.config, task=task, task_args={}, callbacks=(), callback_args={}
                ),
            )
        save_agent(_target(path, overwrite), checkpoint)
        if self._request:  # Its code was named by this user.
            remember(checkpoint.config)

    def export(
        self,
        path: PathLike,
        format: Literal["savedmodel", "litert", "onnx"] = "savedmodel",
        *,
        task: str | None = None,
        part: Literal["policy", "model"] = "policy",
        force: bool = False,
    ) -> None:
        """Writes the evaluation policy in float32, after checking it against the agent.

        With `part="model"`, it writes the world model's filter and one step of its dynamics.
        A policy from a log that cannot show an action's effect is written only with `force`.
        """
        writers = {"savedmodel": export_saved_model, "litert": export_litert, "onnx": export_onnx}
        write = writers[choose(format, writers, "format")]
        index = find_task(self._assembly.tasks, task)
        if is_model := choose(part, ("policy", "model"), "part") == "model":
            self._imagination("Exporting the model")
        elif (unshown := self._trainer.provenance.unshown_effects) and not force:
            raise UsageError(
                "This controller could act wrongly, even in sign, so it is not exported. "
                f"{' '.join(unshown.values())} To export it anyway, pass --force (force=True)."
            )
        write(self._assembly, Path(path).expanduser(), index, "model" if is_model else "policy")

    def get_weights(self) -> list[Array]:
        """Every variable, with targets, optimisers and normalisers, in a stable order."""
        return list(self._assembly.get_weights().values())

    def set_weights(self, weights: Sequence[Array]) -> None:
        names = sorted(self._assembly.scope.variables)
        if len(weights) != len(names):
            raise UsageError(f"The agent has {len(names)} weights, but {len(weights)} were given.")
        self._assembly.set_weights(dict(zip(names, weights, strict=True)), "the list")

    def save_weights(self, path: PathLike, overwrite: bool = True) -> None:
        save_weights(self._trainer, _target(path, overwrite))

    def load_weights(self, path: PathLike) -> None:
        """From `save_weights` of an agent that was made in the same way."""
        load_weights(self._trainer, Path(path).expanduser())

    def _take_settings(self, run: StoredRun, resumed: Config) -> None:
        """A new agent takes on the settings of the run that it is about to resume."""
        config = override(resumed, {key: getattr(self.config, key) for key in MAY_CHANGE})
        if learning_changes(to_settings(self.config), to_settings(config)):
            self._trainer = Trainer(config, run.checkpoint.tasks, run.checkpoint)

    def _imagination(self, purpose: str) -> Imagination:
        if self._assembly.imagination is None:
            lacks = "decoder" if method_of(self.config).behaviors else "world model"
            raise UsageError(
                f"{purpose} needs a world model with a decoder, and this agent has no {lacks}. "
                "Train the default recipe, dreamer_v1, dreamer_v2 or dreamer_v3."
            )
        return self._assembly.imagination


def load(
    path: PathLike,
    checkpoint: Literal["latest", "best"] = "latest",
    *,
    trust: bool = False,
    **settings: Any,
) -> Agent:
    """Opens a saved agent or a run directory.

    Args:
        trust: Allows any code that it names, also if that was edited since.
        **settings: Config keys to change, such as `precision="float32"`, `behavior="mppi"` or
            `mppi={"objective": function}`.
    """
    changes = flatten(settings)
    stored = open_agent(path, checkpoint, changes, trust=trust)
    agent = from_checkpoint(stored, with_implied(stored.config, changes), trust=trust)
    warn_of_unused(agent.config, changes, agent._assembly.tasks[0].spaces)
    if changes.get("reward"):
        log.warning(
            "reward scores evaluations and relabels what fit learns from. Until then, the policy "
            "and the planner follow the reward that they learned. To learn the new one, train "
            "with reward, and with dataset and init_from set to the run."
        )
    return agent


def from_checkpoint(
    checkpoint: Checkpoint, changes: Mapping[str, Any], *, trust: bool = False
) -> Agent:
    return around(Trainer.load(checkpoint, changes), trust=trust)


def around(trainer: Trainer, *, trust: bool = False) -> Agent:
    agent = Agent.__new__(Agent)
    agent._adopt(trainer, None, trust=trust)
    return agent


def _target(path: PathLike, overwrite: bool) -> Path:
    target = Path(path).expanduser()
    if target.exists() and not overwrite:
        raise UsageError(f"{target} exists. Choose another path, or pass overwrite=True.")
    return target
