"""Implicit behavioural cloning (Florence et al. 2021, arXiv:2109.00137).

A network gives each pair of observation and action an energy, and the policy searches for the
action of least energy.
"""

import functools

import tensorflow as tf

from tfwm.contracts import Batch, Controller, Learner, Metrics, Mode, Observation, Shapes, Window
from tfwm.core.config.schema import Config
from tfwm.nn.scope import Scope
from tfwm.offline.action_chunks import chunk_controller
from tfwm.offline.energy_optimizers import energy_optimizer
from tfwm.offline.examples import Decisions, augment, decisions
from tfwm.offline.latency import refuse_latency
from tfwm.offline.ranking import RankingIBC
from tfwm.offline.residual import ResidualMLP, SpectralDense
from tfwm.offline.search import Energy
from tfwm.offline.trained import Trained
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean


def make_ibc(scope: Scope, config: Config, shapes: Shapes) -> Learner:
    refuse_latency(config)
    return (RankingIBC if config.ibc.optimizer == "ranking" else IBC)(scope, config, shapes)


class IBC(Learner):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        own = config.ibc
        self.execution, self.shapes, self.offline = scope.execution, shapes, config.offline
        self.window = Window(config.offline.chunk + 1, observed=(0,))
        self.search = energy_optimizer(config, shapes)
        build = functools.partial(
            ResidualMLP,
            shapes=shapes,
            config=config,
            inputs=self.search.inputs,
            outputs=1,
            units=own.units,
            blocks=own.blocks,
            spectral=own.spectral_norm,
        )
        self.energy = Trained(scope / "energy", build, config, lr=own.lr, decay=own.average)
        self.spectral = [part for part in self.energy.submodules if isinstance(part, SpectralDense)]

    def update(self, batch: Batch, noise: Noise) -> Metrics:
        data = decisions(augment(batch, noise.split("shift"), self.offline.observation_noise))
        with tf.GradientTape() as tape:
            context = self.energy.live.context(data.observation)
            with tape.stop_recording():  # Counter-examples are constants.
                contrast = self._contrast(self.energy.live, context, data, noise)
            losses = self._losses(self.energy.live, context, contrast, data)
            loss = tf.add_n(list(losses.values()))
        metrics = self.energy.step(tape, loss)
        for layer in self.spectral:
            layer.refine()
        return metrics | {f"energy/{name}": value for name, value in losses.items()}

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        """The InfoNCE loss of the weights that act."""
        data, network = decisions(batch), self.energy.ema
        context = network.context(data.observation)
        contrast = self._contrast(network, context, data, noise)
        return self._losses(network, context, contrast, data)["info_nce"]

    def controller(self, mode: Mode) -> Controller:
        network = self.energy.ema

        def minimize(context: tf.Tensor, noise: Noise) -> tf.Tensor:
            return self.search.minimize(_given(network, context), noise, sample=mode != "evaluate")

        def predict(observation: Observation, noise: Noise) -> tf.Tensor:
            return self.execution.region(minimize)(network.context(observation), noise)

        return chunk_controller(predict, self.shapes, self.offline.execute)

    def _contrast(
        self, network: ResidualMLP, context: tf.Tensor, data: Decisions, noise: Noise
    ) -> tf.Tensor:
        def find(context: tf.Tensor, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
            return self.search.contrast(_given(network, context), chunk, noise)

        return self.execution.region(find)(context, data.chunk, noise)

    def _losses(
        self, network: ResidualMLP, context: tf.Tensor, contrast: tf.Tensor, data: Decisions
    ) -> Metrics:
        terms = self.search.losses(_given(network, context), contrast)
        return {name: masked_mean(term, data.valid) for name, term in terms.items()}


def _given(network: ResidualMLP, context: tf.Tensor) -> Energy:
    """The energy of candidates, with each row's observation already encoded."""
    return lambda candidates: tf.squeeze(network(context, candidates), -1)
