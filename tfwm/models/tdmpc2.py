"""The world model of TD-MPC2 (Hansen, Su and Wang, 2024): deterministic, with no decoder.

It learns to predict its own encoding of the next observation, the reward and the termination. The
value loss, which trains it too, belongs to the behaviour.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Batch, Experience, Metrics, Observation, Shapes, WorldModel
from tfwm.models.tdmpc2_networks import LatentEncoder, LatentMLP
from tfwm.nn.convolutions import random_shift
from tfwm.nn.distributions import TwoHot
from tfwm.nn.heads import ScalarHead
from tfwm.nn.layers import MLP, TDMPC2_STYLE, Split
from tfwm.nn.scope import Scope
from tfwm.ops.nests import detach, each, merge_axes, repeat_rows, split_axis
from tfwm.ops.noise import Noise
from tfwm.ops.returns import same_episode
from tfwm.ops.tdmpc2_losses import BINS, LIMIT, consistency, model_loss
from tfwm.ops.transforms import masked_mean


class TaskLatent(NamedTuple):
    latent: tf.Tensor  # [..., Z]
    task: tf.Tensor  # [..., tasks], one-hot


class LatentModel(WorldModel):
    """Its features are the latent, followed by the task's embedding if there are several tasks."""

    branches = True

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.config = settings = config.tdmpc2
        self.shapes, self.tasks = shapes, len(shapes.discounts)
        task_units = settings.task_units if self.tasks > 1 else 0
        self.feature_size = size = settings.latent + task_units
        self.latent_sizes = {"embed": settings.latent, "feat": size}

        widths, inputs = [settings.units] * 2, size + shapes.action
        self.encoder = LatentEncoder(scope / "encoder", config, shapes, task_units)
        self.dynamics = LatentMLP(scope / "dynamics", inputs, widths, settings.latent)
        self.reward = MLP(scope / "reward", inputs, widths, BINS, TDMPC2_STYLE, gain=0.0)
        self.termination = self.embeddings = None
        if settings.termination_scale:
            self.termination = ScalarHead(
                scope / "termination", size, widths, "bernoulli", TDMPC2_STYLE
            )
        if task_units:
            values = (scope / "embeddings").rng().uniform(-0.02, 0.02, (self.tasks, task_units))
            self.embeddings = scope.variable("embeddings", values)

    def initial(self, rows: int | tf.Tensor) -> TaskLatent:
        return TaskLatent(tf.zeros([rows, self.config.latent]), tf.zeros([rows, self.tasks]))

    def observe(
        self, state: TaskLatent, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> TaskLatent:
        return self.encode(observation)

    def encode(self, observation: Observation) -> TaskLatent:
        """The state [N, ...] depends on the latest observation alone."""
        if self.embeddings is None:
            latent = self.encoder(observation)
            return TaskLatent(latent, tf.ones_like(latent[:, :1]))
        task = tf.one_hot(observation["task"], self.tasks)
        if self.shapes.vector:
            observation = {**observation, "vector": self._with_task(observation["vector"], task)}
        return TaskLatent(self.encoder(observation), task)

    def transition(
        self, state: TaskLatent, action: tf.Tensor, noise: Noise | None = None
    ) -> TaskLatent:
        return TaskLatent(self.dynamics(tf.concat([self.features(state), action], -1)), state.task)

    def outcome(
        self, state: TaskLatent, action: tf.Tensor, reached: TaskLatent
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self._reward(self.features(state), action).mean(), self._discount_into(reached)

    def branch(
        self, state: TaskLatent, actions: tf.Tensor, count: int
    ) -> tuple[TaskLatent, tf.Tensor, tf.Tensor]:
        """The first layers see each state only once."""
        inputs = Split(self.features(state), actions, count)
        reached = TaskLatent(self.dynamics(inputs), repeat_rows(state.task, count))
        return reached, TwoHot(self.reward(inputs), LIMIT).mean(), self._discount_into(reached)

    def features(self, state: TaskLatent) -> tf.Tensor:
        return self._with_task(state.latent, state.task)

    def discount(self, state: TaskLatent) -> tf.Tensor:
        return tf.reduce_sum(state.task * tf.stack(self.shapes.discounts), -1)

    def action_mask(self, state: TaskLatent) -> tf.Tensor:
        if not self.shapes.task_actions:
            return super().action_mask(state)
        masks = np.arange(self.shapes.action) < np.array(self.shapes.task_actions)[:, None]
        return state.task @ tf.constant(masks, tf.float32)

    def constrain(self) -> None:
        if self.embeddings is not None:
            norms = tf.norm(self.embeddings, axis=-1, keepdims=True)
            self.embeddings.assign(self.embeddings / tf.maximum(1.0, norms))

    def loss(self, batch: Batch, noise: Noise) -> tuple[tf.Tensor, Experience, Metrics]:
        config = self.config
        # Two passes, so that no backward pass runs over the observations that are only targets.
        start = self._encode_steps(batch, slice(0, 1), noise.split("start"))
        targets = detach(self._encode_steps(batch, slice(1, None), noise.split("targets")))
        states = each(lambda *parts: tf.concat(parts, 1), start, targets)

        # The action that leaves row t is stored in row t + 1, with its reward.
        action, steps = batch.action[:, 1:], [merge_axes(start)]
        for move in tf.unstack(action, axis=1):
            steps.append(self.transition(steps[-1], move))
        rollout = each(lambda *parts: tf.stack(parts, 1), *steps)
        features = self.features(rollout)

        losses = {
            "consistency": consistency(rollout.latent[:, 1:], targets.latent),
            "reward": -self._reward(features[:, :-1], action).log_prob(batch.reward[:, 1:]),
        }
        if self.termination is not None:
            ended = tf.cast(batch.is_terminal[:, 1:], tf.float32)
            losses["termination"] = -self.termination(features[:, 1:]).log_prob(ended)
        valid = same_episode(batch.is_first | batch.is_padding)[:, 1:]
        total, means = model_loss(losses, valid, config)

        by_row = each(lambda loss: tf.pad(tf.where(valid, loss, 0.0), [[0, 0], [1, 0]]), losses)
        # The first row has no loss of its own, so every row gets its window's mean.
        weighted = tf.add_n([getattr(config, f"{name}_scale") * x for name, x in by_row.items()])
        by_row["total"] = tf.zeros_like(weighted) + tf.reduce_mean(weighted, 1, keepdims=True)
        latents = {"embed": states.latent, "feat": self.features(states)}
        metrics = {f"{name}_loss": mean for name, mean in means.items()}
        # A latent that barely varies is easy to predict, and says nothing.
        variance = tf.reduce_mean(tf.math.reduce_variance(merge_axes(targets.latent), 0))
        metrics["latent_variance"] = variance
        unexplained = masked_mean(losses["consistency"], valid)
        metrics["relative_consistency"] = tf.math.divide_no_nan(unexplained, variance)
        return total, Experience(batch, states, features, latents, by_row), metrics

    def _encode_steps(self, batch: Batch, steps: slice, noise: Noise) -> TaskLatent:
        """Encodes some `steps` of each window [B, T, ...], with every image shifted at random."""
        size, length = batch.reward[:, steps].shape
        observation = merge_axes(each(lambda x: x[:, steps], batch.observation))
        if self.shapes.image:
            shifts = merge_axes(noise.expand(length))
            observation["image"] = random_shift(observation["image"], shifts)
        return split_axis(self.encode(observation), size, length)

    def _discount_into(self, reached: TaskLatent) -> tf.Tensor:
        if self.termination is None:
            return self.discount(reached)
        ends = self.termination(self.features(reached)).logits > 0
        return tf.where(ends, 0.0, self.discount(reached))

    def _reward(self, features: tf.Tensor, action: tf.Tensor) -> TwoHot:
        return TwoHot(self.reward(tf.concat([features, action], -1)), LIMIT)

    def _with_task(self, x: tf.Tensor, task: tf.Tensor) -> tf.Tensor:
        return x if self.embeddings is None else tf.concat([x, task @ self.embeddings], -1)
