"""An ordinary actor-critic that maximises a learned intrinsic reward."""

import abc
from typing import Any

import tensorflow as tf

from tfwm.behaviors.actor import Rollout
from tfwm.behaviors.actor_critic import make_actor_critic
from tfwm.config.schema import Config, IntrinsicConfig
from tfwm.contracts import Behavior, Experience, Feedback, Metrics, State, WorldModel
from tfwm.nn.actions import uniform_action
from tfwm.nn.normalizers import Magnitude
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import detach
from tfwm.ops.noise import Noise
from tfwm.ops.returns import survival

_REDRAW = (
    1 / 2000
)  # The chance per step of drawing again, so that an endless episode has both kinds.


class Explorer(Behavior):
    """Subclasses say how `predictor` is trained, and what it makes a move worth.

    Args:
        predictor: A module or Keras layer, which the explorer's own optimiser trains.
        own: The reward's scales, the rate and so on. By default those under `plan2explore`.
    """

    trains_model = False

    def __init__(
        self,
        scope: Scope,
        config: Config,
        model: WorldModel,
        predictor: Any,
        own: IntrinsicConfig | None = None,
    ) -> None:
        super().__init__()
        own = own or config.plan2explore
        self.scales, self.predictor, self.execution = own, predictor, scope.execution
        self.shapes = model.shapes
        self.optimizer = Optimizer(scope / "predictor", [predictor], own.lr, config.optimizer)
        self.intrinsic_size = Magnitude(scope / "intrinsic_size", own.momentum)
        self.extrinsic_size = Magnitude(scope / "extrinsic_size", own.momentum)
        self.actor_critic = make_actor_critic(scope, config, model, self.reward)

    @abc.abstractmethod
    def predictor_loss(self, experience: Experience) -> tf.Tensor:
        """The scalar that trains `predictor`."""

    @abc.abstractmethod
    def intrinsic_reward(self, rollout: Rollout) -> tf.Tensor:
        """[H, N]."""

    def reward(self, rollout: Rollout) -> tf.Tensor:
        novelty = self.intrinsic_reward(rollout)
        if self.scales.center:
            # Otherwise every value is large, and the critic's shortfall on a state that it has not
            # met outweighs that state's novelty.
            alive = survival(rollout.discount[:-1])
            sums = tf.reduce_sum(alive * novelty), tf.reduce_sum(alive)
            total, weight = self.execution.mean(detach(sums))
            novelty -= total / weight
        reward = self.scales.intrinsic_scale * self.intrinsic_size(novelty)
        if self.scales.extrinsic_scale:
            reward += self.scales.extrinsic_scale * self.extrinsic_size(rollout.reward)
        return reward

    def initial(self, rows: int | tf.Tensor) -> tf.Tensor:
        """A uniform draw per row, below `random_share` in a random episode. Zero until drawn."""
        return tf.zeros([rows, 1])

    def act(
        self, state: State, carry: tf.Tensor, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        action, _ = self.actor_critic.act(state, (), noise, sample=sample)
        if not (sample and self.scales.random_share):
            return action, carry
        # A good explorer leaves the start at once and for good, but that is where tasks begin.
        redraw = (carry == 0) | (noise.split("redraw").uniform(1) < _REDRAW)
        lot = tf.where(redraw, noise.split("lot").uniform(1), carry)
        aimless = uniform_action(self.shapes, noise.split("random"))
        return tf.where(lot < self.scales.random_share, aimless, action), lot

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        metrics = self.execution.subfunction(self._fit_predictor, pure=False)(experience)
        metrics |= self.actor_critic.update(experience, noise).metrics
        return Feedback(metrics | {"intrinsic_size": tf.identity(self.intrinsic_size.value)})

    def _fit_predictor(self, experience: Experience) -> Metrics:
        with tf.GradientTape() as tape:
            loss = self.predictor_loss(experience)
        return self.optimizer.step(tape, loss)
