"""An energy trained by ranking NCE (Singh, Tu and Sindhwani 2023, arXiv:2309.05803).

Counter-examples come from a proposal q, which is fitted to the data by likelihood. The logit of a
candidate is -E - log q. The energy is written as E = f - log q, so that the logit is -f, and the
network f only learns where the proposal is wrong.
"""

import functools

import tensorflow as tf

from tfwm.contracts import Batch, Controller, Learner, Metrics, Mode, Observation, Shapes, Window
from tfwm.core.config.schema import Config
from tfwm.nn.scope import Scope
from tfwm.offline.action_chunks import chunk_controller, nearest_valid_chunks, pick
from tfwm.offline.examples import Decisions, augment, decisions
from tfwm.offline.objectives import info_nce
from tfwm.offline.proposal import Mixture, Proposal
from tfwm.offline.residual import ResidualMLP
from tfwm.offline.trained import Trained
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean

_COUNTER_EXAMPLES, _SAMPLES = 8, 64


class RankingIBC(Learner):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        own, sampler = config.ibc, config.proposal
        self.shapes, self.offline = shapes, config.offline
        self.window = Window(config.offline.chunk + 1, observed=(0,))
        self.samples = _SAMPLES if own.samples == "auto" else own.samples
        self.counter_examples = (
            _COUNTER_EXAMPLES if own.counter_examples == "auto" else own.counter_examples
        )
        propose = functools.partial(Proposal, config=config, shapes=shapes)
        self.proposal = Trained(
            scope / "proposal", propose, config, lr=sampler.lr, decay=own.average
        )
        correct = functools.partial(
            ResidualMLP,
            shapes=shapes,
            config=config,
            inputs=config.offline.chunk * shapes.action,
            outputs=1,
            units=own.units,
            blocks=own.blocks,
        )
        self.energy = Trained(scope / "energy", correct, config, lr=own.lr, decay=own.average)

    def update(self, batch: Batch, noise: Noise) -> Metrics:
        data = decisions(augment(batch, noise.split("shift"), self.offline.observation_noise))
        with tf.GradientTape() as tape:
            mixture = self.proposal.live(data.observation)
            loss = _likelihood_loss(mixture, data)
        metrics = self.proposal.step(tape, loss)
        with tf.GradientTape() as tape:
            loss = self._ranking_loss(self.energy.live, mixture, data, noise)
        return metrics | self.energy.step(tape, loss)

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        data = decisions(batch)
        mixture = self.proposal.ema(data.observation)
        ranking = self._ranking_loss(self.energy.ema, mixture, data, noise)
        return _likelihood_loss(mixture, data) + ranking

    def controller(self, mode: Mode) -> Controller:
        """Resamples the proposal's draws by exp(-f), which makes them draws from exp(-E).

        Evaluation leaves out the chosen draw's noise. It does not take the least energy: the
        narrowest peak of people's actions is to keep still, and a policy would stay there.
        """

        def predict(observation: Observation, noise: Noise) -> tf.Tensor:
            drawn, means = self.proposal.ema(observation).sample(self.samples, noise)
            chunks = nearest_valid_chunks(self.shapes, drawn)
            weights = tf.nn.softmax(-_correction(self.energy.ema, observation, chunks))
            return pick(
                means if mode == "evaluate" else chunks, noise.split("choice").choice(weights)
            )

        return chunk_controller(predict, self.shapes, self.offline.execute)

    def _ranking_loss(
        self, network: ResidualMLP, mixture: Mixture, data: Decisions, noise: Noise
    ) -> tf.Tensor:
        drawn, _ = mixture.sample(self.counter_examples, noise)
        wrong = nearest_valid_chunks(self.shapes, drawn)
        chunks = tf.concat([data.chunk[:, None], tf.stop_gradient(wrong)], 1)
        return masked_mean(info_nce(_correction(network, data.observation, chunks)), data.valid)


def _likelihood_loss(mixture: Mixture, data: Decisions) -> tf.Tensor:
    """Per entry of a chunk."""
    likelihood = mixture.log_density(data.chunk[:, None])[:, 0]
    return -masked_mean(likelihood, data.valid) / data.chunk.shape[-1]


def _correction(network: ResidualMLP, observation: Observation, chunks: tf.Tensor) -> tf.Tensor:
    """[B, N, D] to [B, N]."""
    return network(network.context(observation), chunks)[..., 0]
