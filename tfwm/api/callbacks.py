"""Drives Keras callbacks from the training loop. A batch is an update, an epoch an evaluation."""

import functools
import inspect
import logging
import math
import types
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.imports import import_callable
from tfwm.core.rows import Array
from tfwm.run.listeners import Listener
from tfwm.run.metrics import Record

_RESUME = "Pass logdir= to fit, which saves checkpoints and the replay, and resumes from them."
_REFUSED = {
    "BackupAndRestore": f"would bring back the weights, but no counters or replay. {_RESUME}",
    "OrbaxCheckpoint": f"needs a Keras model. {_RESUME}",
    "SwapEMAWeights": (
        "needs a Keras optimiser. Leave it out: the methods that average their weights do so "
        "themselves."
    ),
}
_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")
_MONITORS = {"EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau"}
_WHAT_TO_WATCH = (
    'Use monitor="eval_return", mode="max" (given an environment to evaluate in, such as '
    'validation_data), monitor="held_out_error", mode="min" (with a dataset alone), or '
    'monitor="loss".'
)

log = logging.getLogger("tfwm")


class KerasCallbacks(Listener):
    """The callbacks see `agent` as their `model`. Those that its config names come last.

    Besides Keras's hooks, they may have `on_log(step, figures)` for each line of metrics, and
    `on_video(step, name, frames)` for each video, uint8 [T, H, W, 3].
    """

    def __init__(self, agent: Any, callbacks: Sequence[Any], steps: int, verbose: int) -> None:
        callbacks = check_callbacks(callbacks) + configured_callbacks(agent.config)
        start, period = agent._trainer.progress.step, agent.config.eval_every
        epochs = math.ceil((start + steps) / period) - start // period
        self.agent, self.history = agent, keras.callbacks.History()
        self.callbacks = keras.callbacks.CallbackList(
            [*callbacks, self.history], model=agent, epochs=epochs, steps=None, verbose=verbose
        )
        for callback in callbacks:
            if "TensorBoard" in _keras_kinds(callback) and callback.histogram_freq:
                callback.set_model(_WithLayers(agent))
        self._watchers = list(filter(_watched, callbacks))
        self._epoch = self._batch = 0
        self._logs: Record = {}

    def begin_training(self) -> None:
        self.agent.stop_training = False
        self.callbacks.on_train_begin()

    def end_training(self) -> None:
        self.callbacks.on_train_end(self._logs)

    def begin_period(self) -> None:
        self._batch = 0
        self.callbacks.on_epoch_begin(self._epoch)

    @property
    def watches_updates(self) -> bool:
        return any(
            getattr(getattr(callback, hook, None), "__func__", None)
            is not getattr(keras.callbacks.Callback, hook)
            for callback in self.callbacks.callbacks
            for hook in _BATCH_HOOKS
        )

    def begin_update(self) -> None:
        self.callbacks.on_train_batch_begin(self._batch)

    def end_update(self, metrics: Record) -> None:
        self.callbacks.on_train_batch_end(self._batch, _with_loss(metrics))
        self._batch += 1

    def end_period(self, record: Record) -> None:
        self._logs = _with_loss(record)
        self.callbacks.on_epoch_end(self._epoch, self._logs)
        for callback in self._watchers:
            if not self._epoch and callback.monitor not in self.history.history:
                name, key = type(callback).__name__, callback.monitor
                log.warning("%s watches '%s', which was not logged. %s", name, key, _WHAT_TO_WATCH)
            # A period with no update has a NaN loss, on which nothing would ever improve.
            if math.isnan(getattr(callback, "best", None) or 0):
                callback.best = None
        self._epoch += 1

    def logged(self, record: Record) -> None:
        for callback in self.callbacks.callbacks:
            if hasattr(callback, "on_log"):
                callback.on_log(int(record["step"]), dict(record))

    @property
    def wants_videos(self) -> bool:
        return any(hasattr(callback, "on_video") for callback in self.callbacks.callbacks)

    def filmed(self, name: str, step: int, frames: Array) -> None:
        for callback in self.callbacks.callbacks:
            if hasattr(callback, "on_video"):
                callback.on_video(step, name, frames)

    def wants_stop(self) -> bool:
        return self.agent.stop_training


def configured_callbacks(config: Config) -> list[Any]:
    """Those that `callbacks` names, each made with the `callback_args` that it takes."""
    unused, made = set(config.callback_args), []
    for name in config.callbacks:
        constructor = import_callable(name, "callback")
        signature = inspect.signature(constructor)
        takes_all = any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())
        own = {
            k: v for k, v in config.callback_args.items() if takes_all or k in signature.parameters
        }
        try:
            signature.bind(**own)
        except TypeError as error:
            raise UsageError(f"{name} cannot be made: {error}. See callback_args.") from None
        unused -= own.keys()
        made.append(functools.partial(constructor, **own))
    if unused and made:
        raise UsageError(f"No callback takes callback_args.{min(unused)}. Remove or respell it.")
    return check_callbacks([make() for make in made])


def check_callbacks(callbacks: Any) -> list[Any]:
    """As a flat list. Refuses those that would fail or do nothing once training has begun."""
    given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    flat, logs_may_grow = keras.tree.flatten(given), False
    for callback in flat:
        if isinstance(callback, type) or not hasattr(callback, "set_model"):
            raise UsageError(
                f"callbacks holds {callback!r}. Give instances of keras.callbacks.Callback; "
                "keras.callbacks.LambdaCallback makes one from a function."
            )
        if problem := _problem(callback, logs_may_grow):
            raise UsageError(f"{type(callback).__name__} {problem}")
        logs_may_grow |= _runs_users_code(callback)
    return flat


def _problem(callback: Any, logs_may_grow: bool) -> str:
    """With `logs_may_grow`, an earlier callback may add keys of its own to the logs."""
    kinds = _keras_kinds(callback)
    if refused := kinds & _REFUSED.keys():
        return _REFUSED[refused.pop()]
    if "TensorBoard" in kinds and callback.embeddings_freq:
        return "has embeddings_freq, but an agent has no Embedding layer. Use histogram_freq."
    if _runs_users_code(callback):  # A subclass may fill the logs or set the direction itself.
        return ""
    if not logs_may_grow:
        if _watched(callback).startswith("val_"):
            return f"watches '{callback.monitor}', which tfwm does not log. {_WHAT_TO_WATCH}"
        if "ModelCheckpoint" in kinds and "{val_" in str(callback.filepath):
            return "has a val_ key in its filepath, which tfwm does not log. Use {eval_return}."
    if kinds & _MONITORS and _lacks_direction(callback):
        return (
            f"cannot tell whether '{callback.monitor}' should rise or fall. "
            'Pass mode="max" for a return, or mode="min" for an error.'
        )
    return ""


def _watched(callback: Any) -> str:
    """The key on which one of Keras's callbacks bases its decisions, if any."""
    decides = _keras_kinds(callback) & _MONITORS and getattr(callback, "save_best_only", True)
    return callback.monitor if decides else ""


def _lacks_direction(callback: Any) -> bool:
    if callback.monitor.removeprefix("val_") == "loss":
        return False
    if callback.monitor_op is None:
        return callback.mode == "auto"
    # Before 3.11, Keras guesses that it should fall, and ModelCheckpoint keeps no mode.
    guessed = getattr(callback, "mode", "auto") == "auto" and callback.monitor_op is not np.greater
    return guessed and "_return" in callback.monitor


def _keras_kinds(callback: Any) -> set[str]:
    """By name, as not every version of Keras has every class."""
    return {kind.__name__ for kind in type(callback).__mro__ if _is_from_keras(kind)}


def _runs_users_code(callback: Any) -> bool:
    return not _is_from_keras(type(callback)) or "LambdaCallback" in _keras_kinds(callback)


def _is_from_keras(kind: type) -> bool:
    return kind.__module__.startswith("keras.")


class _Weight(np.ndarray):
    """A value with the labels of a Keras variable."""

    name: str
    path: str


class _WithLayers:
    """The agent, with its trained weights where TensorBoard's histograms look for them."""

    def __init__(self, agent: Any) -> None:
        vars(self)["_agent"] = agent

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._agent, name, value)

    @property
    def layers(self) -> list[Any]:
        assembly, weights = self._agent._assembly, []
        trained = {id(weight) for optimizer in assembly.optimizers for weight in optimizer.weights}
        for name, variable in assembly.scope.variables.items():
            if id(variable) in trained:
                weights.append(weight := variable.numpy().view(_Weight))
                weight.name = weight.path = name
        return [types.SimpleNamespace(weights=weights)]


def _with_loss(record: Record) -> Record:
    """Adds the `loss` that Keras's callbacks watch by default: the sum over all optimisers."""
    losses = [value for name, value in record.items() if name.endswith("/loss")]
    return record | {"loss": sum(losses)} if losses else dict(record)
