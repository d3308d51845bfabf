"""Dynamics of your own: a transformer with a sliding cache, in place of the RSSM's recurrence.

    tfwm train --task gym_Pendulum-v1 --world_model.dynamics examples/own_dynamics.py:Transformer

As in STORM (Zhang et al., 2023), the posterior sees only its own observation, so a whole window is
filtered at once. A token is a latent with the action that follows it.
"""

from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

import tfwm


class State(NamedTuple):
    latent: tf.Tensor  # [N, Z]
    summary: tf.Tensor  # [N, D], the transformer's last output
    cache: tf.Tensor  # [N, K, layers, 2 D], the keys and values of the last K tokens
    filled: tf.Tensor  # [N, K], one where the cache holds a token of this episode


class Block(keras.layers.Layer):
    def __init__(self, units: int, heads: int) -> None:
        super().__init__()
        self.split = [heads, units // heads]
        self.norms = [keras.layers.LayerNormalization() for _ in range(2)]
        self.query, self.key_value = keras.layers.Dense(units), keras.layers.Dense(2 * units)
        self.mix, self.narrow = keras.layers.Dense(units), keras.layers.Dense(units)
        self.widen = keras.layers.Dense(2 * units, "silu")

    def call(self, x: tf.Tensor, past: tf.Tensor, age: tf.Tensor, visible: tf.Tensor) -> Any:
        """Tokens [B, Q, D] attend to `past` [B, P, 2 D] and to themselves.

        `age` is [Q, P + Q] and `visible` [B, Q, P + Q]. Also returns all keys and values.
        """
        normed = self.norms[0](x)
        memory = tf.concat([past, self.key_value(normed)], 1)
        parts = self.query(normed), *tf.split(memory, 2, -1)
        query, key, value = (tf.reshape(y, [-1, y.shape[1], *self.split]) for y in parts)
        # Each head prefers recent tokens at a rate of its own (ALiBi, Press et al., 2022).
        rates = 0.5 ** tf.range(self.split[0], dtype=tf.float32)[:, None, None]
        scores = tf.einsum("bqhd,bshd->bhqs", query, key) * self.split[1] ** -0.5 - rates * age
        weights = tf.nn.softmax(scores - 1e9 * (1 - visible[:, None]))
        x += self.mix(tf.reshape(tf.einsum("bhqs,bshd->bqhd", weights, value), [-1, *x.shape[1:]]))
        return x + self.narrow(self.widen(self.norms[1](x))), memory


class Transformer(tfwm.Dynamics):
    def __init__(self, scope: tfwm.Scope, config: Any, shapes: tfwm.Shapes, embed: int) -> None:
        super().__init__()
        own = {"units": 64, "heads": 2, "layers": 1, "context": 4, "latent": 16}
        own |= config.world_model.dynamics_args
        self.units, self.context, self.size = own["units"], own["context"], own["latent"]
        self.feature_size = self.size + self.units
        self.latent_sizes = {"stoch": self.size}
        self.token, self.norm = keras.layers.Dense(self.units), keras.layers.LayerNormalization()
        self.blocks = [Block(self.units, own["heads"]) for _ in range(own["layers"])]
        self.prior, self.posterior = (keras.layers.Dense(2 * self.size) for _ in range(2))

    def initial(self, rows: int | tf.Tensor) -> State:
        cache = [self.context, len(self.blocks), 2 * self.units]
        shapes = [self.size], [self.units], cache, [self.context]
        return State(*(tf.zeros([rows, *shape]) for shape in shapes))

    def features(self, state: State) -> tf.Tensor:
        return tf.concat([state.latent, state.summary], -1)

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        mean, spread = tf.split(parameters, 2, -1)
        return tfd.Independent(tfd.Normal(mean, tf.nn.softplus(spread) + 0.1), 1)

    def imagine(self, state: State, action: tf.Tensor, noise: tfwm.Noise) -> State:
        state = self._advance(state, action)
        return state._replace(latent=tfwm.draw(self.distribution(self.prior(state.summary)), noise))

    def observe(self, state: State, action: tf.Tensor, embed: tf.Tensor, noise: Any) -> State:
        posterior = self.distribution(self.posterior(embed))
        latent = posterior.mode() if noise is None else tfwm.draw(posterior, noise)
        return self._advance(state, action)._replace(latent=latent)

    def observe_sequence(
        self, action: tf.Tensor, embed: tf.Tensor, is_first: tf.Tensor, noise: tfwm.Noise
    ) -> tfwm.Trajectory:
        posterior = self.posterior(embed)
        latent = tfwm.draw(self.distribution(posterior), noise)
        before = tf.pad(latent[:, :-1], [[0, 0], [1, 0], [0, 0]])
        inputs = tf.where(is_first[..., None], 0.0, tf.concat([before, action], -1))
        time, episode = tf.range(action.shape[1]), tf.cumsum(tf.cast(is_first, tf.int32), 1)
        age = time[:, None] - time
        visible = (age >= 0) & (age < self.context) & (episode[..., None] == episode[:, None])
        past = tf.zeros([action.shape[0], 0, len(self.blocks), 2 * self.units])
        summary, memory = self._attend(inputs, past, age, tf.cast(visible, tf.float32))
        # Each token's keys and values are kept once. `starts` cuts out the few caches it needs.
        states, features = (latent, summary, memory, episode), tf.concat([latent, summary], -1)
        return tfwm.Trajectory(states, features, self.prior(summary), posterior, {"stoch": latent})

    def starts(self, states: Any, steps: slice) -> State:
        latent, summary, memory, episode = states
        recent = tf.range(latent.shape[1])[steps, None] + tf.range(1 - self.context, 1)
        cache, its_episode = (
            tf.gather(x, tf.maximum(recent, 0), axis=1) for x in (memory, episode)
        )
        filled = (recent >= 0) & (its_episode == episode[:, steps, None])
        return State(latent[:, steps], summary[:, steps], cache, tf.cast(filled, tf.float32))

    def _advance(self, state: State, action: tf.Tensor) -> State:
        filled = tf.pad(state.filled[:, 1:], [[0, 0], [0, 1]], constant_values=1)
        inputs = tf.concat([state.latent, action], -1)[:, None]
        age = tf.range(self.context - 1, -1, -1)[None]
        summary, cache = self._attend(inputs, state.cache[:, 1:], age, filled[:, None])
        return State(state.latent, summary[:, 0], cache, filled)

    def _attend(self, inputs: tf.Tensor, past: tf.Tensor, age: tf.Tensor, visible: Any) -> Any:
        x, memories = self.token(inputs), []
        for index, block in enumerate(self.blocks):
            x, memory = block(x, past[:, :, index], tf.cast(age, tf.float32), visible)
            memories.append(memory)
        return self.norm(x), tf.stack(memories, 2)
