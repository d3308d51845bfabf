"""A world model as behaviours see it when the environment may forbid some choices."""

from typing import NamedTuple

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Batch, Experience, Metrics, Observation, State, WorldModel
from tfwm.nn.actions import allowed_entries, restrict
from tfwm.nn.layers import MLP, Style
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import select
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean

_UNITS, _RATE = 128, 3e-3
_HEAD_START = 1.0  # A choice counts as allowed until the data says otherwise.


class Masked(NamedTuple):
    inner: State
    allowed: tf.Tensor  # [..., A], as `WorldModel.action_mask` returns it


class MaskedModel(WorldModel):
    """Adds the mask to another model's state: the real one if it is known, else a predicted one.

    The prediction does not train the model, so a task without masks learns as it would without it.
    """

    def __init__(self, scope: Scope, config: Config, model: WorldModel) -> None:
        super().__init__()
        self.model, self.shapes, self.execution = model, model.shapes, scope.execution
        self.feature_size, self.latent_sizes = model.feature_size, model.latent_sizes
        self.predicts_vector = model.predicts_vector
        sizes = [min(config.network.units, _UNITS)], sum(self.shapes.choices)
        self.head = MLP(scope, model.feature_size, *sizes, Style.of(config.network), gain=0.01)
        self.optimizer = Optimizer(scope, [self.head], _RATE, config.optimizer)

    def attach(self, inner: State, mask: tf.Tensor | None = None) -> Masked:
        """`mask` [..., K] has a flag for each value of each choice. All zeros means unknown."""
        likely = tf.cast(self._logits(self.model.features(inner)) > 0, tf.float32)
        if mask is not None:
            likely = tf.where(tf.reduce_max(mask, -1, keepdims=True) > 0, mask, likely)
        return Masked(inner, allowed_entries(self.shapes, likely))

    def update(self, experience: Experience) -> tuple[Experience, Metrics]:
        """Learns the masks of the inner model's `experience`, and returns it with them attached."""
        mask, features = experience.batch.extras["action_mask"], experience.latents["feat"]
        known = (tf.reduce_max(mask, -1) > 0) & ~experience.batch.is_padding
        metrics = self.execution.subfunction(self._learn, pure=False)(features, mask, known)
        states = experience.states, allowed_entries(self.shapes, mask)
        return experience._replace(states=Masked(*states)), metrics

    def _learn(self, features: tf.Tensor, mask: tf.Tensor, known: tf.Tensor) -> Metrics:
        with tf.GradientTape() as tape:
            errors = tf.nn.sigmoid_cross_entropy_with_logits(mask, self._logits(features))
            loss = masked_mean(tf.reduce_sum(errors, -1), known)
        return self.optimizer.step(tape, loss)

    def _logits(self, features: tf.Tensor) -> tf.Tensor:
        return self.head(tf.stop_gradient(features)) + _HEAD_START

    def action_mask(self, state: Masked) -> tf.Tensor:
        return state.allowed

    def initial(self, rows: int | tf.Tensor) -> Masked:
        return Masked(self.model.initial(rows), tf.ones([rows, self.shapes.action]))

    def observe(
        self, state: Masked, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> Masked:
        inner = self.model.observe(state.inner, action, observation, noise)
        return self.attach(inner, observation.get("action_mask"))

    def transition(self, state: Masked, action: tf.Tensor, noise: Noise) -> Masked:
        return self.attach(self.model.transition(state.inner, action, noise))

    def step(
        self, state: Masked, action: tf.Tensor, noise: Noise
    ) -> tuple[Masked, tf.Tensor, tf.Tensor]:
        """A forbidden choice is replaced first, since the model has never seen what it does."""
        legal = restrict(self.shapes, action, state.allowed, noise.split("restrict"))
        # Only rows that break the mask change, so that soft choices and their gradients survive.
        breaks = tf.reduce_max(action * (1 - state.allowed), -1) > 0
        return super().step(state, select(breaks, legal, action), noise)

    def outcome(
        self, state: Masked, action: tf.Tensor, reached: Masked
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.model.outcome(state.inner, action, reached.inner)

    def outcome_at(
        self, left: tf.Tensor, action: tf.Tensor, reached: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.model.outcome_at(left, action, reached)

    def features(self, state: Masked) -> tf.Tensor:
        return self.model.features(state.inner)

    def starts(self, experience: Experience, steps: slice) -> Masked:
        inner, allowed = experience.states
        return Masked(
            self.model.starts(experience._replace(states=inner), steps), allowed[:, steps]
        )

    def trust(self, state: Masked) -> tf.Tensor:
        return self.model.trust(state.inner)

    def decode_features(self, features: tf.Tensor) -> Observation:
        return self.model.decode_features(features)

    def discount(self, state: Masked) -> tf.Tensor:
        return self.model.discount(state.inner)

    def loss(self, batch: Batch, noise: Noise) -> tuple[tf.Tensor, Experience, Metrics]:
        return self.model.loss(batch, noise)
