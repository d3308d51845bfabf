"""A learner that is quick to trace, and whose actions tell which weights it acted with."""

from unittest import mock

import numpy as np
import tensorflow as tf

import tfwm
from tests.helpers import ROOT, tiny_agent
from tests.toy_envs import Base

PER_UPDATE = 1 / 1024
PLAIN = {"observation.normalize": "none", "normalize_reward": "none", "discount": 0.9}
# The same learner on the command line. Its schedule is that of `debug`.
PROBE = (
    "--method",
    f"{ROOT}/tests/train/probe.py:Probe",
    *(f"--{k}={v}" for k, v in PLAIN.items()),
)


class Probe(tfwm.Learner):
    """Acts with the number of its updates, and fits one weight to the observations."""

    def __init__(self, scope, config, shapes):
        super().__init__()
        self.count = scope.variable("count", 0.0, trainable=False)
        self.weight = scope.variable("weight", 0.0)
        self.optimizer = tfwm.Optimizer(scope / "probe", [self.weight], 0.1, config.optimizer)

    def update(self, batch, noise):
        self.count.assign_add(1.0)
        with tf.GradientTape() as tape:
            loss = self.error(batch, noise)
        return self.optimizer.step(tape, loss) | {"reward": tf.reduce_mean(batch.reward)}

    def error(self, batch, noise):
        target = batch.observation["vector"][:, 0, 0] + batch.action[:, 1, 0]
        return tf.reduce_mean((self.weight - target) ** 2)

    def controller(self, mode):
        def act(carry, observation, previous, noise):
            return 0 * previous + self.count * PER_UPDATE, carry

        return tfwm.Controller(lambda rows: (), act)


class Plant(Base):
    """Notes what is done to it. `during(plant)` is called in each step."""

    def __init__(self, during=None, length=10):
        super().__init__(length=length)
        self.during, self.actions = during, []

    def act(self, action):
        assert not self.closed
        self.actions.append(float(action[0]))
        if self.during:
            self.during(self)
        return 1.0

    @property
    def updates_seen(self):
        return np.rint(np.array(self.actions) / PER_UPDATE).astype(int).tolist()


def probe_agent(source, **settings):
    usual = {"method": Probe, "prefill": 10, "pretrain": 2, "train_every": 1, "expl_hold": 1}
    with mock.patch("tfwm.agents.assembly.trace_parts"):  # It holds no variable to be found.
        return tiny_agent(source, **PLAIN | usual | settings)


def updates_made(agent):
    return int(agent._assembly.get_weights()["count"])
