"""What the offline learners share: they learn from augmented windows, and act in chunks."""

import abc
import functools

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import (
    Batch,
    Controller,
    Learner,
    Metrics,
    Mode,
    Observation,
    Shapes,
    Update,
    Window,
)
from tfwm.core.errors import UsageError
from tfwm.offline.action_chunks import chunk_controller
from tfwm.offline.examples import augment
from tfwm.ops.noise import Noise


class ChunkLearner(Learner):
    allows_latency = False

    def __init__(self, config: Config, shapes: Shapes) -> None:
        super().__init__()
        if config.offline.latency and not self.allows_latency:
            raise UsageError(
                f"offline.latency is {config.offline.latency}, which {config.method} cannot allow "
                "for. Use flow_bc or diffusion_bc, or set it to 0."
            )
        self.shapes, self.offline = shapes, config.offline
        self.window = Window(config.offline.chunk + 1, observed=(0,))

    @abc.abstractmethod
    def learn(self, batch: Batch, noise: Noise) -> Metrics | Update:
        """`update`, from a batch that has been augmented."""

    @abc.abstractmethod
    def predict(self, mode: Mode, observation: Observation, noise: Noise) -> tf.Tensor:
        """The chunk to take next, [B, chunk * A]."""

    def update(self, batch: Batch, noise: Noise) -> Metrics | Update:
        batch = augment(batch, noise.split("shift"), self.offline.observation_noise)
        return self.learn(batch, noise)

    def controller(self, mode: Mode) -> Controller:
        predict = functools.partial(self.predict, mode)
        return chunk_controller(predict, self.shapes, self.offline.execute)
