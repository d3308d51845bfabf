"""Joins the predictor and the noise into a `Dynamics`, whose futures show what it does not know."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Decoder, Dynamics, HeldOutForecast, Observation, Shapes, Trajectory
from tfwm.execution.graphs import is_training
from tfwm.models.residual.calibration import Calibration
from tfwm.models.residual.losses import Moves, rollout_loss, step_losses
from tfwm.models.residual.mixture import Mixture
from tfwm.models.residual.predictor import FURTHEST, Past, Predictor
from tfwm.nn.normalizers import unsquash
from tfwm.nn.scope import Scope
from tfwm.ops.nests import detach, each, merge_axes, select, split_axis
from tfwm.ops.noise import Noise

_COLD_SHARE = 0.5
_FEWEST_ROWS = 100.0
_DOUBT_RATE = 0.1  # Per step, since errors take time to build up.


class Regime(NamedTuple):
    rollout: int  # What `rssm.rollout: auto` comes to.
    prior_rows: float  # The weight decay is this over the number of rows.
    muon: bool  # It learns in fewer updates, but a short log by heart.
    heeds_feedback: bool  # See `trusts_rollouts`.


# A log is all that there will be, and is asked about the far future. In a task the model is asked
# about a few steps, must keep up with a growing replay, and is corrected wherever it misleads.
_FROM_DATA = Regime(rollout=64, prior_rows=800.0, muon=False, heeds_feedback=True)
_IN_TASK = Regime(rollout=8, prior_rows=80.0, muon=True, heeds_feedback=False)


class Guess(NamedTuple):
    """What an imagined future assumes. It is all zeros in a real state."""

    member: tf.Tensor  # [N, M], one-hot: whom it follows
    bias: tf.Tensor  # [N, D], standard normal: how its model is wrong
    doubt: tf.Tensor  # [N, 1], in stds: how wrong. It tends to the excess of novelty over 1
    offset: tf.Tensor  # [N, D], in stds: what the features show beyond the newest reading
    drift: tf.Tensor  # [N, 1]: the sum of the steps' squared errors and excesses of novelty


class Readings(NamedTuple):
    past: Past
    guess: Guess


class Readout(Decoder):
    """Takes the vector out of the features of a core that `predicts_vector`."""

    def __init__(self, dynamics: Dynamics, size: int) -> None:
        super().__init__()
        self._read = lambda features: dynamics.unscale(features[..., :size])

    def __call__(self, features: tf.Tensor) -> Observation:
        return {"vector": self._read(features)}


class ResidualRSSM(Dynamics):
    """Gradients reach back through the `rssm.context` rows before each window."""

    predicts_vector = knows_limits = True

    def __init__(self, scope: Scope, config: Config, shapes: Shapes, embed: int) -> None:
        super().__init__()
        self.config, self.execution = config.rssm, scope.execution
        self.size, self.burn_in_rows = shapes.vector, config.rssm.context
        self.regime = regime = _FROM_DATA if shapes.from_data else _IN_TASK
        self.horizon: int = regime.rollout if config.rssm.rollout == "auto" else config.rssm.rollout
        self.predictor = predictor = Predictor(scope, config, shapes)
        self.mixture = Mixture(scope / "mixture", config, predictor.context_size, self.size)
        self.calibration = Calibration(scope / "calibration", self.size)
        self.rows = scope.variable("rows", regime.prior_rows, trainable=False)
        self.feature_size = predictor.feature_size
        # Earlier actions would tell every row from all others, and so give away a noisy reward.
        self.outcome_size = self.feature_size - predictor.sizes.actions + shapes.action
        self.latent_sizes = {"stoch": self.size, "deter": config.rssm.memory}

    def initial(self, rows: int | tf.Tensor) -> Readings:
        sizes = Readings(
            self.predictor.sizes, Guess(self.config.members, self.size, 1, self.size, 1)
        )
        return each(lambda size: tf.zeros([rows, size]), sizes)

    def features(self, state: Readings) -> tf.Tensor:
        return self.predictor.features(self.predictor.muffle(state.past), state.guess.offset)

    def unscale(self, leading: tf.Tensor) -> tf.Tensor:
        return leading / self.predictor.loudness()

    def observe(
        self, state: Readings, action: tf.Tensor, embed: tf.Tensor, noise: Noise | None
    ) -> Readings:
        past = self.predictor.push(state.past, action, _standardized(embed))
        return Readings(past, each(tf.zeros_like, state.guess))

    def imagine(self, state: Readings, action: tf.Tensor, noise: Noise) -> Readings:
        """A future keeps its member and its bias, so ignorance adds up where noise averages out."""
        (past, guess), predictor, fitted = state, self.predictor, self.calibration
        drawn = predictor.draw_member(noise), noise.split("bias").normal(self.size)
        member, bias = select(tf.reduce_sum(guess.member, -1) < 0.5, drawn, guess[:2])
        expected, context = predictor(past, action, member)
        outside = tf.nn.relu(self.novelty(state, action) - 1)
        if is_training():
            # A mode's chance has no gradient, so the rest of it would mislead an actor.
            context, outside = detach((context, outside))
        unit = predictor.linear.residual_std
        error = unit * self.mixture.sample(context, noise)
        reading = expected + fitted.persistence * error + unit * fitted.ignorance * bias
        # These only show. Fed back, they would drive a future ever further out, and bias the mean.
        doubt = guess.doubt + _DOUBT_RATE * (outside[:, None] - guess.doubt)
        offset = doubt * bias + (fitted.noise_scale - fitted.persistence) * error
        drift = tf.reduce_mean(tf.square(predictor.loudness() * error), -1) + tf.square(outside)
        guess = Guess(member, bias, doubt, offset, guess.drift + tf.stop_gradient(drift)[:, None])
        return Readings(predictor.push(past, action, reading), guess)

    def trust(self, state: Readings) -> tf.Tensor:
        """The share of the readings' variance that would be signal, were the errors to add up."""
        return 1 / (1 + state.guess.drift[..., 0])

    def expect(self, state: Readings, action: tf.Tensor, offset: tf.Tensor | None) -> Readings:
        average = tf.ones_like(state.guess.member) / self.config.members
        reading = self.predictor(state.past, action, average)[0]
        reading = reading if offset is None else reading + offset
        return state._replace(past=self.predictor.push(state.past, action, reading))

    def novelty(self, state: Readings, action: tf.Tensor) -> tf.Tensor:
        distance = self.predictor.linear.distance(self.predictor.newest(state.past), action)
        return distance / self.calibration.reach

    def trusts_rollouts(self) -> tf.Tensor | bool:
        """False for a log under feedback, whose controller answers each disturbance.

        A rollout would learn to read those off the later actions, and so mistake what actions do.
        Errors one step ahead have no such bias (Forssell and Ljung, 1999).
        """
        return not self.regime.heeds_feedback or ~self.predictor.linear.is_closed_loop(self.rows)

    def suited_to_muon(self) -> list[tf.Module]:
        """Never the heads, which would learn a noisy reward by heart."""
        return [*self.predictor.hidden, self.predictor.output] if self.regime.muon else []

    def calibrate(self, forecast: Callable[[], HeldOutForecast]) -> None:
        self.calibration.fit(forecast, self.predictor.output, bool(self.trusts_rollouts()))

    def weight_decay(self) -> tf.Tensor:
        """Like a prior, it counts for less as the rows grow (Wang and Aitchison, 2024)."""
        return self.regime.prior_rows / tf.maximum(self.rows, _FEWEST_ROWS)

    def update_statistics(
        self, action: tf.Tensor, embed: tf.Tensor, is_first: tf.Tensor, rows: tf.Tensor
    ) -> None:
        """Fits the linear term to the moves after the context."""
        self.rows.assign(self.execution.mean(rows))
        predictor, count = self.predictor, is_first.shape[1] - max(self.burn_in_rows, 1)
        pasts = predictor.lagged(_standardized(embed), action, is_first, count + 1)
        left, action, reached, _, is_move = merge_axes(Moves.last(count, predictor, pasts, action))
        # Lags from before an episode's start are guesses. They count only if there is little else.
        is_known = left.age[:, 0] > predictor.lags
        weights = tf.cast(is_move, tf.float32) * tf.where(is_known, 1.0, 0.01)
        actions = predictor.with_action(left, action)
        predictor.linear.update(left.readings, actions, reached, weights)

    def observe_sequence(
        self, action: tf.Tensor, embed: tf.Tensor, is_first: tf.Tensor, noise: Noise
    ) -> Trajectory:
        (size, total), predictor, context = is_first.shape, self.predictor, self.burn_in_rows
        length, time, noise = total - context, tf.range(total), Noise(noise.keys[:, 0])
        forgets = is_first | (time == 0)
        if is_training():
            # Users also predict from few observations, so some windows without a start forget.
            is_cut = ~tf.reduce_any(is_first, 1, True) & (
                noise.split("cold").uniform(1) < _COLD_SHARE
            )
            forgets |= is_cut & (time == noise.split("cut").integers(context + 1, 1))
        steps, horizon = min(length, total - 1), min(self.horizon, total - 1)
        span = max(steps // horizon, 1) * horizon  # Short rollouts lie end to end.
        pasts = predictor.filter(_standardized(embed), action, forgets, max(steps, span) + 1)

        near, far = (Moves.last(count, predictor, pasts, action) for count in (steps, span))
        losses = step_losses(predictor, self.mixture, near, noise)
        losses = each(lambda x: tf.pad(x, [[0, 0], [length - steps, 0]]), losses)
        far, begins = split_axis(merge_axes((far, is_first[:, -span:])), -1, horizon)
        noise = merge_axes(noise.split("rollout").expand(span // horizon))
        rollout = rollout_loss(predictor, far, begins, noise, self.execution)
        rollout = tf.where(self.trusts_rollouts(), rollout, 0.0)
        rollout = tf.reduce_mean(split_axis(rollout, size, -1), 1, keepdims=True)
        losses["rollout"] = tf.tile(rollout, [1, length])

        blank = split_axis(self.initial(size * length).guess, size, length)
        states = Readings(each(lambda x: x[:, -length:], pasts), blank)
        latents = {"stoch": embed[:, context:], "deter": states.past.memory}
        return Trajectory(states, self.features(states), None, None, latents, losses=losses)


def _standardized(vector: tf.Tensor) -> tf.Tensor:
    """Undoes the normaliser's squashing, under which a linear plant would not be linear."""
    return tf.clip_by_value(unsquash(vector), -FURTHEST, FURTHEST) + 0 * vector  # Keeps a NaN.
