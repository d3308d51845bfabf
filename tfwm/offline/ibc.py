"""Implicit behavioural cloning (Florence et al. 2021, arXiv:2109.00137).

A network gives each pair of observation and action an energy, and the policy searches for the
action of least energy.
"""

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Batch, Learner, Metrics, Mode, Observation, Shapes
from tfwm.nn.scope import Scope
from tfwm.offline.energy_optimizers import energy_optimizer
from tfwm.offline.examples import Decisions, decisions
from tfwm.offline.learner import ChunkLearner
from tfwm.offline.ranking import RankingIBC
from tfwm.offline.residual import ResidualMLP, SpectralDense, trained_mlp
from tfwm.offline.search import Energy
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean


def make_ibc(scope: Scope, config: Config, shapes: Shapes) -> Learner:
    return (RankingIBC if config.ibc.optimizer == "ranking" else IBC)(scope, config, shapes)


class IBC(ChunkLearner):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self.execution, self.search = scope.execution, energy_optimizer(config, shapes)
        layout = {"inputs": self.search.inputs, "outputs": 1, "spectral": config.ibc.spectral_norm}
        self.energy = trained_mlp(scope / "energy", config, shapes, config.ibc, **layout)
        self.spectral = [part for part in self.energy.submodules if isinstance(part, SpectralDense)]

    def learn(self, batch: Batch, noise: Noise) -> Metrics:
        data = decisions(batch)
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

    def predict(self, mode: Mode, observation: Observation, noise: Noise) -> tf.Tensor:
        network = self.energy.ema

        def minimize(context: tf.Tensor, noise: Noise) -> tf.Tensor:
            return self.search.minimize(_given(network, context), noise, sample=mode != "evaluate")

        return self.execution.subfunction(minimize)(network.context(observation), noise)

    def _contrast(
        self, network: ResidualMLP, context: tf.Tensor, data: Decisions, noise: Noise
    ) -> tf.Tensor:
        def find(context: tf.Tensor, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
            return self.search.contrast(_given(network, context), chunk, noise)

        return self.execution.subfunction(find)(context, data.chunk, noise)

    def _losses(
        self, network: ResidualMLP, context: tf.Tensor, contrast: tf.Tensor, data: Decisions
    ) -> Metrics:
        terms = self.search.losses(_given(network, context), contrast)
        return {name: masked_mean(term, data.valid) for name, term in terms.items()}


def _given(network: ResidualMLP, context: tf.Tensor) -> Energy:
    """The energy of candidates, with each row's observation already encoded."""
    return lambda candidates: tf.squeeze(network(context, candidates), -1)
