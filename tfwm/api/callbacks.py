"""Drives Keras callbacks from the training loop. A batch is an update, an epoch an evaluation."""

from collections.abc import Sequence
from typing import Any

import keras

from tfwm.run.listeners import Listener, Record


class KerasCallbacks(Listener):
    """The callbacks see `agent` as their `model`."""

    def __init__(self, agent: Any, callbacks: Sequence[Any], epochs: int, verbose: int) -> None:
        self.agent, self.history = agent, keras.callbacks.History()
        self.callbacks = keras.callbacks.CallbackList(
            [*callbacks, self.history], model=agent, epochs=epochs, steps=None, verbose=verbose
        )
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

    def begin_update(self) -> None:
        self.callbacks.on_train_batch_begin(self._batch)

    def end_update(self, metrics: Record) -> None:
        self.callbacks.on_train_batch_end(self._batch, _with_loss(metrics))
        self._batch += 1

    def end_period(self, record: Record) -> None:
        self._logs = _with_loss(record)
        self.callbacks.on_epoch_end(self._epoch, self._logs)
        self._epoch += 1

    def wants_stop(self) -> bool:
        return self.agent.stop_training


def _with_loss(record: Record) -> Record:
    """Adds the `loss` that Keras's callbacks watch by default: the sum over all optimisers."""
    losses = [value for name, value in record.items() if name.endswith("/loss")]
    return record | {"loss": sum(losses)} if losses else dict(record)
