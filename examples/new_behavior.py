"""A behaviour of your own: one class. Arguments are presets, such as `debug`.

It also works from the command line: --behavior examples/new_behavior.py:RandomShooting
"""

import sys
from typing import Any

import tensorflow as tf

import tfwm


class RandomShooting(tfwm.Behavior):
    """Imagines holding each of several random actions, and takes the one that pays best."""

    def __init__(self, scope: tfwm.Scope, config: Any, model: tfwm.WorldModel) -> None:
        super().__init__()
        self.model = model
        self.samples = config.behavior_args.get("samples", 32)
        self.horizon = config.behavior_args.get("horizon", 8)

    def act(self, state: Any, carry: Any, noise: tfwm.Noise, *, sample: bool) -> tuple[Any, Any]:
        size = self.model.shapes.action
        candidates = 2 * noise.uniform(self.samples, size) - 1  # [B, samples, A]
        action = tf.reshape(candidates, [-1, size])
        state, luck = tf.nest.map_structure(lambda x: tf.repeat(x, self.samples, 0), (state, noise))
        total, weight = 0.0, 1.0
        for step in range(self.horizon):
            state, reward, discount = self.model.step(state, action, luck.split(step))
            total, weight = total + weight * reward, weight * discount
        best = tf.argmax(tf.reshape(total, [-1, self.samples]), -1)
        return tf.gather(candidates, best, batch_dims=1), carry


if __name__ == "__main__":
    tfwm.register_behavior("shooting", RandomShooting)
    agent = tfwm.Agent("gym_Pendulum-v1", configs=sys.argv[1:], behavior="shooting")
    agent.fit(steps=min(3000, agent.config.steps))
    print("Mean return:", agent.evaluate()["mean_return"])
