"""Drives Keras callbacks from the training loop. A batch is an update, an epoch an evaluation."""

import functools
import inspect
import math
import types
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from tfwm.config.imports import import_callable
from tfwm.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.storage.metrics import Record
from tfwm.train.listeners import Listener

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
_MONITORS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)
_NOT_LOGGED = (
    'which tfwm does not log. Use monitor="eval_return", mode="max" (given an environment to '
    'evaluate in, such as validation_data), monitor="held_out_error", mode="min" (with a dataset '
    'alone), or monitor="loss"; in a filepath, {eval_return}.'
)


class KerasCallbacks(Listener):
    """The callbacks see `agent` as their `model`. Those that its config names come last.

    Besides Keras's hooks, they may have `on_log(step, figures)` for each line of metrics, and
    `on_video(step, name, frames)` for each video, uint8 [T, H, W, 3].
    """

    def __init__(self, agent: Any, callbacks: Sequence[Any], verbose: int) -> None:
        callbacks = check_callbacks(callbacks) + configured_callbacks(agent.config)
        self.agent, self.history, self._verbose = agent, keras.callbacks.History(), verbose
        self.callbacks = keras.callbacks.CallbackList([*callbacks, self.history], model=agent)
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.TensorBoard) and callback.histogram_freq:
                callback.set_model(_WithLayers(agent))
        self._epoch = self._batch = 0
        self._logs: Record = {}

    def begin_training(self, first_epoch: int, epochs: int) -> None:
        self.agent.stop_training, self._epoch = False, first_epoch
        self.callbacks.set_params(
            {"epochs": first_epoch + epochs, "steps": None, "verbose": self._verbose}
        )
        for callback in self.callbacks.callbacks:
            if first_epoch and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True  # Or it would erase the run's earlier epochs.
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
        for callback in filter(_watched, self.callbacks.callbacks):
            # A period with no update has a NaN loss, on which nothing would ever improve.
            if math.isnan(callback.best or 0):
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
        arguments = {
            k: v for k, v in config.callback_args.items() if takes_all or k in signature.parameters
        }
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise UsageError(f"{name} cannot be made: {error}. See callback_args.") from None
        unused -= arguments.keys()
        made.append(functools.partial(constructor, **arguments))
    if unused and made:
        raise UsageError(f"No callback takes callback_args.{min(unused)}. Remove or respell it.")
    return check_callbacks([make() for make in made])


def check_callbacks(callbacks: Any) -> list[Any]:
    """As a flat list. Refuses those that would fail or do nothing once training has begun."""
    flat = keras.tree.flatten(list(callbacks) if isinstance(callbacks, Iterable) else [callbacks])
    # Code of the user's own may add to the logs, or set a direction itself.
    are_stock = all(_is_stock(callback) for callback in flat)
    for callback in flat:
        if isinstance(callback, type) or not hasattr(callback, "set_model"):
            raise UsageError(
                f"callbacks holds {callback!r}. Give instances of keras.callbacks.Callback; "
                "keras.callbacks.LambdaCallback makes one from a function."
            )
        name, key = type(callback).__name__, _watched(callback)
        for kind, problem in _REFUSED.items():
            if isinstance(callback, getattr(keras.callbacks, kind, ())):  # By Keras's version.
                raise UsageError(f"{name} {problem}")
        if getattr(callback, "embeddings_freq", 0):
            raise UsageError(f"{name} finds no Embedding layer in an agent. Use histogram_freq.")
        if are_stock and (key.startswith("val_") or "{val_" in str(vars(callback).get("filepath"))):
            raise UsageError(f"{name} needs {key or 'a val_ key'}, {_NOT_LOGGED}")
        if _is_stock(callback) and key.endswith(("_return", "_error")) and _is_undirected(callback):
            raise UsageError(
                f"{name} cannot tell whether '{key}' should rise or fall. "
                'Pass mode="max" for a return, or mode="min" for an error.'
            )
    return flat


def _is_stock(callback: Any) -> bool:
    kind = type(callback)
    return kind.__module__.startswith("keras.") and kind is not keras.callbacks.LambdaCallback


def _watched(callback: Any) -> str:
    """The key on which one of Keras's callbacks bases its decisions, if any."""
    decides = isinstance(callback, _MONITORS) and getattr(callback, "save_best_only", True)
    return callback.monitor if decides else ""


def _is_undirected(callback: Any) -> bool:
    if callback.monitor_op is None:
        return callback.mode == "auto"
    # Before 3.11, Keras guesses that it should fall, and ModelCheckpoint keeps no mode.
    guessed = getattr(callback, "mode", "auto") == "auto" and callback.monitor_op is not np.greater
    return guessed and "_return" in callback.monitor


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
