"""The Q ensemble and the policy prior of TD-MPC2 (Hansen, Su and Wang, 2024).

Both learn from replayed windows, on the latents that the model rolled out from each first row.
"""

import copy
import dataclasses
import itertools

import tensorflow as tf

from tfwm.core.config.schema import Config, TDMPC2Config
from tfwm.nn.actions import perturb
from tfwm.nn.contracts import Batch, Experience, Feedback, Guide, Metrics, Shapes, State, WorldModel
from tfwm.nn.distributions import TanhNormal, TwoHot, draw, one_hot
from tfwm.nn.layers import MLP, Hidden, blend, copy_weights, drop
from tfwm.nn.normalizers import Spread
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.nn.tdmpc2_layers import BINS, LIMIT, STYLE
from tfwm.ops.nests import detach, each, merge_axes, split_axis, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.planning import fading_mean, random_pair, reachable

_MIN_LOG_STD, _MAX_LOG_STD = -10.0, 2.0
_PRIOR_EPSILON = 1e-5


class QEnsemble(tf.Module):
    """Features [N, F] and actions [N, A] to a distribution over returns [members, N]."""

    def __init__(self, scope: Scope, config: TDMPC2Config, inputs: int) -> None:
        super().__init__()
        self.config = config
        units, members = config.units, config.critics
        self.first = Hidden(scope / "first", inputs, units, STYLE, members=members)
        self.rest = MLP(scope, units, [units], BINS, STYLE, gain=0.0, members=members)

    def __call__(
        self, features: tf.Tensor, action: tf.Tensor, dropout: Noise | None = None
    ) -> TwoHot:
        config, first = self.config, self.first
        x = first.dense(tf.concat([features, action], -1))
        if dropout is not None:
            x = drop(x, config.dropout, swap_axes(dropout.expand(config.critics)))
        return TwoHot(self.rest(first.activation(first.norm(x))), LIMIT)

    def pair(
        self, features: tf.Tensor, action: tf.Tensor, noise: Noise, *, dropout: bool = False
    ) -> tf.Tensor:
        """[N, 2]: the values that two random members expect."""
        values = self(features, action, noise.split("dropout") if dropout else None).mean()
        return random_pair(swap_axes(values), noise.split("pair"))

    def shared_pair(self, features: tf.Tensor, action: tf.Tensor, noise: Noise) -> tf.Tensor:
        """Equals `pair`, but runs only two members if all rows draw them, as in one decision."""
        if self.config.critics == 2:
            return self.pair(features, action, noise)
        everyone = tf.range(self.config.critics) + tf.zeros_like(features[:, :1], tf.int32)
        members = random_pair(everyone, noise.split("pair"))
        return tf.cond(
            tf.reduce_all(tf.equal(members, members[0])),
            lambda: swap_axes(self._only(members[0])(features, action).mean()),
            lambda: self.pair(features, action, noise),
        )

    def _only(self, members: tf.Tensor) -> "QEnsemble":
        """A copy whose weights are those of some `members`."""
        execution = self.first.dense.execution
        weights = {id(weight): tf.gather(weight, members) for weight in self.trainable_variables}
        return copy.deepcopy(self, memo={id(execution): execution, **weights})


class Proposal:
    """The prior at N states: a tanh-normal for continuous entries, a categorical for each choice.

    It is made from the network's `output`. Its actions are zero outside `mask` [N, A].
    """

    def __init__(self, shapes: Shapes, output: tf.Tensor, mask: tf.Tensor) -> None:
        self.size, self.mask = shapes.continuous, mask
        centre, spread = output[:, : shapes.action], output[:, shapes.action :]
        log_std = _MIN_LOG_STD + (_MAX_LOG_STD - _MIN_LOG_STD) * (tf.tanh(spread) + 1) / 2
        self.continuous = TanhNormal(centre[:, : self.size], tf.exp(log_std))
        logits = tf.where(mask > 0, centre, -1e9)
        edges = itertools.pairwise(itertools.accumulate(shapes.choices, initial=self.size))
        self.choices = [one_hot(logits[:, start:stop], unimix=0.0) for start, stop in edges]

    def mode(self) -> tf.Tensor:
        return self._join(self.continuous.mode(), [choice.mode() for choice in self.choices])

    def draw(self, noise: Noise) -> tf.Tensor:
        """[N, A], differentiable in the continuous entries."""
        choices = [draw(choice, noise.split(index)) for index, choice in enumerate(self.choices)]
        return self._join(draw(self.continuous, noise), detach(choices))

    def scaled_entropy(self, action: tf.Tensor) -> tf.Tensor:
        """[N]: the entropy before the tanh times the action's size, less what the tanh takes."""
        entropy = tf.reduce_sum(self.mask[:, : self.size] * self.continuous.normal.entropy(), -1)
        entropy += sum(choice.entropy() for choice in self.choices)
        log_slope = tf.math.log(tf.nn.relu(1 - tf.square(action[:, : self.size])) + 1e-6)
        return tf.reduce_sum(self.mask, -1) * entropy + tf.reduce_sum(log_slope, -1)

    def log_prob_of_choices(self, action: tf.Tensor) -> tf.Tensor:
        probs = tf.concat([choice.probs_parameter() for choice in self.choices], -1)
        return tf.reduce_sum(action[:, self.size :] * tf.math.log(probs), -1)

    def _join(self, continuous: tf.Tensor, choices: list[tf.Tensor]) -> tf.Tensor:
        return self.mask * tf.concat([continuous, *choices] if self.size else choices, -1)


class QPrior(Guide):
    """Acts by the prior, and values a state by what Q expects of the prior's action there."""

    def __init__(self, scope: Scope, config: Config, model: WorldModel) -> None:
        super().__init__()
        self.config = own = config.tdmpc2
        self.model, self.execution = model, scope.execution
        inputs = model.feature_size + model.shapes.action
        self.q = QEnsemble(scope / "q", own, inputs)
        self.target = QEnsemble(scope / "target", own, inputs)
        copy_weights(self.target, self.q)
        outputs = model.shapes.action + model.shapes.continuous
        self.prior = MLP(scope / "prior", model.feature_size, [own.units] * 2, outputs, STYLE)
        self.spread = Spread(scope / "value_spread", floor_first=True)
        self.q_optimizer = Optimizer(scope / "q", [self.q], own.lr, config.optimizer)
        gentler = dataclasses.replace(config.optimizer, epsilon=_PRIOR_EPSILON)
        self.prior_optimizer = Optimizer(scope / "prior", [self.prior], own.lr, gentler)

    def act(
        self, state: State, carry: State, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, State]:
        model = self.model
        policy = Proposal(model.shapes, self.prior(model.features(state)), model.action_mask(state))
        return policy.draw(noise) if sample else policy.mode(), carry

    def value(self, state: State, noise: Noise) -> tf.Tensor:
        return tf.reduce_mean(self.q.shared_pair(*self._follow_prior(state, noise), noise), -1)

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        learn = self.execution.region(self._learn, pure=False)
        return Feedback(*learn(experience.batch, experience.states, experience.features, noise))

    def targets(self, batch: Batch, states: State, noise: Noise) -> tf.Tensor:
        """[B, H]: each move's reward, plus the cautious value of the state really reached."""
        reached = each(lambda x: x[:, 1:], states)
        reached, noise = merge_axes((reached, noise.expand(batch.reward.shape[1] - 1)))
        value = tf.reduce_min(self.target.pair(*self._follow_prior(reached, noise), noise), -1)
        future = split_axis(self.model.discount(reached) * value, batch.reward.shape[0], -1)
        return batch.reward[:, 1:] + tf.where(batch.is_terminal[:, 1:], 0.0, future)

    def _follow_prior(self, state: State, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        """Q's inputs: the features [N, F], and one action [N, A] drawn from the prior."""
        action, _ = self.act(state, (), noise.split("action"), sample=True)
        return self.model.features(state), action

    def _learn(
        self, batch: Batch, states: State, features: tf.Tensor, noise: Noise
    ) -> tuple[Metrics, tf.Tensor]:
        valid = reachable(batch.is_first, batch.is_padding)
        targets = self.targets(batch, states, noise.split("targets"))
        metrics, gradient = self._fit_q(features, batch.action, targets, valid, noise.split("q"))
        mask = self.model.action_mask(merge_axes(states))
        metrics |= self._improve_prior(features, mask, valid, noise.split("prior"))
        blend(self.target, self.q, self.config.target_rate)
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
            prediction = self.q(*moves, dropout=merge_axes(noise.expand(horizon)))
            errors = -tf.reduce_mean(prediction.log_prob(merge_axes(targets)), 0)
            error = fading_mean(split_axis(errors, size, horizon), valid[:, 1:], config.rho)
            loss = config.value_scale * error
        metrics, (gradient,) = self.q_optimizer.step_through(tape, loss, [features])
        return metrics, gradient

    def _improve_prior(
        self, features: tf.Tensor, mask: tf.Tensor, valid: tf.Tensor, noise: Noise
    ) -> Metrics:
        """One step of the prior, towards the actions that Q prefers."""
        config, shapes, (size, length) = self.config, self.model.shapes, valid.shape
        features, noise = merge_axes((features, noise.expand(length)))

        def worth(action: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(self.q.pair(features, action, noise, dropout=True), -1)

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self.prior.trainable_variables)
            policy = Proposal(shapes, self.prior(features), mask)
            action = policy.draw(noise.split("action"))
            gain = value = worth(action)
            if shapes.choices:
                # Q never sees what lies between one-hot actions, so its slope there can point the
                # wrong way. Instead, another choice grows likelier by as much as Q prefers it.
                rival = mask * _redraw_choices(shapes, detach(action), noise.split("rival"))
                regret = tf.stop_gradient(tf.nn.relu(worth(rival) - value))
                gain += regret * policy.log_prob_of_choices(rival)
            entropy = policy.scaled_entropy(action)
            gain, value, entropy = split_axis((gain, value, entropy), size, length)
            scale = self.spread(value[:, 0])
            loss = -fading_mean(gain / scale + config.entropy * entropy, valid, config.rho)
        return self.prior_optimizer.step(tape, loss) | {
            "prior/entropy": tf.reduce_mean(entropy[:, 0]),
            "q/value": tf.reduce_mean(value[:, 0]),
            "q/spread": scale,
        }


def _redraw_choices(shapes: Shapes, action: tf.Tensor, noise: Noise) -> tf.Tensor:
    """`action` [N, A] with, on average, one of its choices drawn again uniformly."""
    redrawn = perturb(shapes, action, 1 / len(shapes.choices), noise)
    return tf.concat([action[:, : shapes.continuous], redrawn[:, shapes.continuous :]], -1)
