"""The Q ensemble and the policy prior of TD-MPC2 (Hansen, Su and Wang, 2024).

Both learn from replayed windows, on the latents that the model rolled out from each first row.
"""

import dataclasses
import functools

import tensorflow as tf

from tfwm.behaviors.prior_distribution import Proposal
from tfwm.config.schema import Config
from tfwm.contracts import Batch, Experience, Feedback, Guide, Metrics, Shapes, State, WorldModel
from tfwm.nn.actions import perturb
from tfwm.nn.critics import QEnsemble
from tfwm.nn.ema import EMA
from tfwm.nn.layers import MLP, TDMPC2_STYLE, Split
from tfwm.nn.normalizers import Spread
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import detach, each, merge_axes, split_axis
from tfwm.ops.noise import Noise
from tfwm.ops.returns import same_episode
from tfwm.ops.tdmpc2_losses import BINS, LIMIT, prior_loss, td_targets, value_loss

_PRIOR_EPSILON = 1e-5


class QPrior(Guide):
    """Acts by the prior, and values a state by what Q expects of the prior's action there."""

    def __init__(self, scope: Scope, config: Config, model: WorldModel) -> None:
        super().__init__()
        self.config = settings = config.tdmpc2
        self.model, self.execution = model, scope.execution
        ensemble = functools.partial(
            QEnsemble,
            inputs=model.feature_size + model.shapes.action,
            layers={"first": settings.units, 0: settings.units},
            members=settings.critics,
            style=TDMPC2_STYLE,
            two_hot=(BINS, LIMIT),
            dropout=settings.dropout,
        )
        self.q = ensemble(scope / "q")
        self.target = EMA(scope, ensemble(scope / "target"), self.q)
        outputs = model.shapes.action + model.shapes.continuous
        self.prior = MLP(
            scope / "prior", model.feature_size, [settings.units] * 2, outputs, TDMPC2_STYLE
        )
        self.spread = Spread(scope / "value_spread", floor_first=True)
        self.q_optimizer = Optimizer(scope / "q", [self.q], settings.lr, config.optimizer)
        gentler = dataclasses.replace(config.optimizer, epsilon=_PRIOR_EPSILON)
        self.prior_optimizer = Optimizer(scope / "prior", [self.prior], settings.lr, gentler)

    def act(
        self, state: State, carry: State, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, State]:
        model = self.model
        policy = Proposal(model.shapes, self.prior(model.features(state)), model.action_mask(state))
        return policy.draw(noise) if sample else policy.mode(), carry

    def value(self, state: State, noise: Noise) -> tf.Tensor:
        pair = self.q.pair_by_row(self._follow_prior(state, noise), noise.split("pair"))
        return tf.reduce_mean(pair, -1)

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        learn = self.execution.subfunction(self._learn, pure=False)
        return Feedback(*learn(experience.batch, experience.states, experience.features, noise))

    def targets(self, batch: Batch, states: State, noise: Noise) -> tf.Tensor:
        """[B, H]: each move's reward, plus the cautious value of the state really reached."""
        reached = each(lambda x: x[:, 1:], states)
        reached, noise = merge_axes((reached, noise.expand(batch.reward.shape[1] - 1)))
        pair = self.target.network.pair(self._follow_prior(reached, noise), self._choice("target"))
        ahead = split_axis((self.model.discount(reached), pair), batch.reward.shape[0], -1)
        return td_targets(batch.reward[:, 1:], batch.is_terminal[:, 1:], *ahead)

    def _choice(self, purpose: str) -> Noise:
        """Draws the members that a whole batch uses: anew each update, alike on all replicas."""
        return Noise(tf.cast(self.q_optimizer.iterations, tf.int32)).split(purpose)

    def _follow_prior(self, state: State, noise: Noise) -> Split:
        """Q's inputs: the features [N, F], and one action [N, A] drawn from the prior."""
        action, _ = self.act(state, (), noise.split("action"), sample=True)
        return Split(self.model.features(state), action)

    def _learn(
        self, batch: Batch, states: State, features: tf.Tensor, noise: Noise
    ) -> tuple[Metrics, tf.Tensor]:
        valid = same_episode(batch.is_first | batch.is_padding)
        targets = self.targets(batch, states, noise.split("targets"))
        metrics, gradient = self._fit_q(features, batch.action, targets, valid, noise.split("q"))
        mask = self.model.action_mask(merge_axes(states))
        metrics |= self._improve_prior(features, mask, valid, noise.split("prior"))
        self.target.update(self.config.target_rate)
        return metrics, gradient

    def _fit_q(
        self,
        features: tf.Tensor,
        action: tf.Tensor,
        targets: tf.Tensor,
        valid: tf.Tensor,
        noise: Noise,
    ) -> tuple[Metrics, tf.Tensor]:
        """One step of Q. Also returns the gradient by which the same loss trains the model."""
        config, (size, horizon) = self.config, targets.shape
        with tf.GradientTape() as tape:
            tape.watch(features)
            # The action that leaves row t is stored in row t + 1.
            moves = merge_axes((features[:, :-1], action[:, 1:]))
            prediction = self.q(Split(*moves), dropout=merge_axes(noise.expand(horizon)))
            log_prob = tf.reshape(prediction.log_prob(merge_axes(targets)), [-1, size, horizon])
            loss = value_loss(log_prob, valid[:, 1:], config)
        metrics, (gradient,) = self.q_optimizer.step_through(tape, loss, [features])
        return metrics, gradient

    def _improve_prior(
        self, features: tf.Tensor, mask: tf.Tensor, valid: tf.Tensor, noise: Noise
    ) -> Metrics:
        """One step of the prior, towards the actions that Q prefers."""
        config, shapes, (size, length) = self.config, self.model.shapes, valid.shape
        features, noise = merge_axes((features, noise.expand(length)))

        def worth(action: tf.Tensor) -> tf.Tensor:
            # Split, so that the gradient reaches the action alone.
            pair = self.q.pair(
                Split(features, action), self._choice("prior"), noise.split("dropout")
            )
            return tf.reduce_mean(pair, -1)

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self.prior.trainable_variables)
            policy = Proposal(shapes, self.prior(features), mask)
            action = policy.draw(noise.split("action"))
            gain = value = worth(action)
            if shapes.choices:
                # Q never sees what lies between one-hot actions, so its gradient there can point
                # the wrong way. Instead, another choice grows likelier by as much as Q prefers it.
                rival = mask * _redraw_choices(shapes, detach(action), noise.split("rival"))
                regret = tf.stop_gradient(tf.nn.relu(worth(rival) - value))
                gain += regret * policy.log_prob_of_choices(rival)
            entropy = policy.scaled_entropy(action)
            gain, value, entropy = split_axis((gain, value, entropy), size, length)
            scale = self.spread(value[:, 0])
            loss = prior_loss(gain, entropy, scale, valid, config)
        return self.prior_optimizer.step(tape, loss) | {
            "prior/entropy": tf.reduce_mean(entropy[:, 0]),
            "q/value": tf.reduce_mean(value[:, 0]),
            "q/spread": scale,
        }


def _redraw_choices(shapes: Shapes, action: tf.Tensor, noise: Noise) -> tf.Tensor:
    """`action` [N, A] with, on average, one of its choices drawn again uniformly."""
    redrawn = perturb(shapes, action, 1 / len(shapes.choices), noise)
    return tf.concat([action[:, : shapes.continuous], redrawn[:, shapes.continuous :]], -1)
