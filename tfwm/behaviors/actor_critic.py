"""An actor and a critic trained on imagined rollouts (Hafner et al., 2020, 2021, 2023).

A state's value counts the rewards after it, as in DreamerV3, for every recipe.
"""

import contextlib
import math

import tensorflow as tf

from tfwm.behaviors.actor import Actor, Draws, Reward, Rollout, Temperature
from tfwm.behaviors.critic import Critic
from tfwm.behaviors.q_actor_critic import QActorCritic
from tfwm.config.dynamics import choose_critic
from tfwm.config.schema import Config
from tfwm.contracts import Experience, Feedback, Metrics, State, WorldModel
from tfwm.execution.loops import repeat
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import dynamics_gain, reinforce_gain
from tfwm.ops.nests import by_rows, each, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.returns import lambda_returns, survival


def make_actor_critic(
    scope: Scope, config: Config, model: WorldModel, reward: Reward | None = None
) -> Actor:
    shapes = model.shapes
    kind = choose_critic(config, has_images=bool(shapes.image), width=shapes.vector + shapes.action)
    return (QActorCritic if kind == "q" else ActorCritic)(scope, config, model, reward)


class ActorCritic(Actor):
    """Maximises the model's reward, or `reward(rollout) -> [H, N]` if that is given."""

    def __init__(
        self, scope: Scope, config: Config, model: WorldModel, reward: Reward | None = None
    ) -> None:
        settings, shapes = config.actor_critic, model.shapes
        super().__init__(scope, config, model, reward)
        self.reinforce = (
            bool(shapes.choices)
            if settings.gradient == "auto"
            else settings.gradient == "reinforce"
        )
        self.entropy_scale = settings.discrete_entropy if shapes.choices else settings.entropy
        self.critic = Critic(scope / "critic", config, model.feature_size)
        self.temperature = Temperature(scope, "actor/log_boost") if settings.commit else None
        # Real rewards say nothing of an explorer's values.
        self.trains_model = bool(settings.replay_value_scale) and reward is None

    def value(self, state: State, noise: Noise) -> tf.Tensor:
        return self.critic.value(self.model.features(state))

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        improve = self.execution.subfunction(self._improve_actor, pure=False)
        features, returns, weights, metrics = improve(*self._starts(experience, noise))
        replay = None
        if self.trains_model:
            from_each_step = self._stride(experience) == 1 and not self.config.lead
            size = experience.batch.reward.shape[0]
            imagined = tf.reshape(returns[0], [size, -1]) if from_each_step else None
            replay = self.critic.replay_targets(
                experience, imagined, self.model.shapes.discounts[0]
            )
        learn = self.execution.subfunction(self.critic.update, pure=False)
        critic_metrics, gradient = learn(features, returns, weights, replay)
        return Feedback(metrics | critic_metrics, gradient)

    def _roll_starts_ahead(
        self, start: State, alive: tf.Tensor, noise: Noise
    ) -> tuple[State, tf.Tensor]:
        """Moves every other start ahead under the actor, with no gradient (DHMBPO's two horizons).

        The critic then also learns the states whose values it is asked for at a rollout's end.
        """
        model = self.model
        stays = each(lambda x: x[::2], (start, alive))
        goes, noise = each(lambda x: x[1::2], ((start, alive), noise))
        moves = swap_axes(noise.expand(self.config.lead))

        def move(index: tf.Tensor, carry: State) -> State:
            (state, alive), noise = carry, each(lambda x: x[index], moves)
            action, _ = self.act(state, (), noise.split("action"), sample=True)
            state, _, discount = model.step(state, action, noise.split("state"))
            return state, alive * discount / model.discount(state)

        return each(lambda *x: tf.concat(x, 0), stays, repeat(move, goes, self.config.lead))

    def _imagine_with_values(self, start: State, noise: Noise) -> tuple[Rollout, Draws, tf.Tensor]:
        """`imagine`, with the values [H + 1, N] that its returns are built on."""
        rollout, draws, _ = self.imagine(start, noise)
        # In two parts, so that the compiler shares the first with the critic's own update.
        parts = rollout.features[:-1], rollout.features[-1:]
        values = tf.concat([by_rows(self.critic.bootstrap, x) for x in parts], 0)
        return rollout, each(lambda x: x[:-1], draws), values

    def _improve_actor(
        self, start: State, alive: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, Metrics]:
        """One actor step. Returns the features, returns and weights [H, N, ...] that it met."""
        pure_subfunction = self.execution.pure_subfunction
        imagine = pure_subfunction(self._imagine_with_values, self.actor.trainable_variables)
        if self.config.lead and alive.shape[0] > 1:
            start, alive = pure_subfunction(self._roll_starts_ahead)(
                start, alive, noise.split("lead")
            )
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self.actor.trainable_variables)
            with tape.stop_recording() if self.reinforce else contextlib.nullcontext():
                rollout, (output, allowed, sample), values = imagine(start, noise)
                reward = rollout.reward if self.reward is None else self.reward(rollout)
                lambda_ = self.config.return_lambda
                returns = lambda_returns(reward, rollout.discount, values[1:], lambda_)
            features = tf.stop_gradient(rollout.features[:-1])
            weights = tf.stop_gradient(alive * survival(rollout.discount[:-1]))
            scale = 1.0 if self.spread is None else self.spread(returns)
            if self.temperature:
                scale /= self.temperature.boost()
            if self.reinforce:  # The loop was not recorded, so the actor runs again, at once.
                output = by_rows(self.actor.network, features)
            policy = self.actor.distribution(output, allowed)
            entropy = policy.entropy()
            bonus = self.entropy_scale * entropy - self._penalty(policy, output)
            if self.reinforce:
                log_prob = policy.log_prob(tf.stop_gradient(sample))
                gain = reinforce_gain(returns, values[:-1], log_prob, weights)
            else:
                gain = dynamics_gain(
                    returns, weights, from_start=self.config.returns_from == "start"
                )
            loss = -(tf.reduce_mean(weights * bonus) + gain / scale)
        metrics = self.optimizer.step(tape, loss)
        if self.temperature:
            shapes = self.model.shapes
            target = 0.5 * sum(map(math.log, shapes.choices))  # And zero for continuous entries.
            excess = (entropy - target) / (shapes.continuous + len(shapes.choices))
            metrics["actor/boost"] = self.temperature.adapt(excess, reward)
        metrics["actor/entropy"] = tf.reduce_mean(entropy)
        metrics["actor/reward"] = tf.reduce_mean(reward)
        metrics["actor/return"] = tf.reduce_mean(returns)
        return features, tf.stop_gradient(returns), weights, metrics
