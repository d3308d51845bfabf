"""A network in training, with the moving average of its weights."""

from collections.abc import Callable
from typing import Generic, TypeVar

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Metrics
from tfwm.nn.ema import EMA
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope

Network = TypeVar("Network", bound=tf.Module)


class Trained(tf.Module, Generic[Network]):
    """Two networks from `build`: gradients train `live`, and `ema` trails it by `decay`."""

    def __init__(
        self,
        scope: Scope,
        build: Callable[[Scope], Network],
        config: Config,
        *,
        lr: float,
        decay: float,
    ) -> None:
        super().__init__()
        self.decay = decay
        self.live, self.ema = build(scope), build(scope / "average")
        self._average = EMA(scope, self.ema, self.live)
        self.optimizer = scheduled_optimizer(scope, self.live, lr, config)

    def step(self, tape: tf.GradientTape, loss: tf.Tensor) -> Metrics:
        metrics = self.optimizer.step(tape, loss)
        self._average.update(1 - warm_decay(self.optimizer.iterations, self.decay))
        return metrics


def warm_decay(updates: tf.Tensor, limit: float) -> tf.Tensor:
    """Diffusion Policy's decay. It starts low, so the average soon forgets the initial weights."""
    return tf.minimum(limit, 1 - (1 + tf.cast(updates, tf.float32)) ** -0.75)


def decay_steps(config: Config) -> int:
    """Over how many updates the offline methods' rates decay; zero if they do not."""
    # Fine-tuning follows the last of `updates`, and needs the full rate.
    return config.most_updates if config.offline.lr_decay and not config.online else 0


def scheduled_optimizer(scope: Scope, network: tf.Module, lr: float, config: Config) -> Optimizer:
    return Optimizer(scope, [network], lr, config.optimizer, decay_steps=decay_steps(config))
