"""No forbidden choice reaches an environment, whoever acts."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv

import tfwm
from benchmarks.problems import Jobs
from tests.helpers import ROOT, cli, quick_first, tiny_agent
from tests.toy_envs import Base
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions
from tfwm.ops.noise import Noise


class Turns(Base):
    """One of three choices is forbidden in turn, which only `info` says. It raises on that one."""

    def __init__(self, length=20):
        super().__init__(Discrete(3), Discrete(3, start=5), length)

    def observe(self):
        return self.time % 3

    def info(self):
        return {"action_mask": np.int8(np.arange(3) != self.time % 3)}

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        assert self.info()["action_mask"][action - 5]
        return *super().step(action)[:4], self.info()


@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize("vector", [False, True])
def test_random_actions_are_made_legal_and_stored_as_executed(vector, repeat):
    makers = [lambda: Turns(7), lambda: Turns(5)]
    source = AsyncVectorEnv(makers) if vector else Turns
    rng, seeds, taken = np.random.default_rng(0), {0: 0, 1: 1}, np.zeros((3, 3))
    with open_group(source, EnvOptions(action_repeat=repeat), 2) as group:
        before = None
        for _ in range(150):
            rows, _ = group.step(rng.integers(5, 8, (2, 1)).astype(np.float32), seeds)
            np.testing.assert_array_equal(rows["action_mask"], np.arange(3) != rows["obs"][:, None])
            for member in np.flatnonzero(~rows["is_first"]):
                taken[before[member], int(rows["action"][member, 0]) - 5] += 1
            before, seeds = rows["obs"], dict.fromkeys(np.flatnonzero(rows["is_last"]), 0)
    assert not np.diag(taken).any() and taken[0, 1:].all()
    if vector:
        source.close()


def test_check_keeps_to_the_mask(capsys):
    assert cli("check", "--task", f"{ROOT}/benchmarks/problems.py:Jobs") == 0
    assert "Action masks" in capsys.readouterr().out


@pytest.mark.parametrize(
    "presets", quick_first(1, [(["mppi"],), (["plan2explore"],), (["tdmpc2"],), (["idql"],)])
)
def test_every_method_keeps_to_the_observations_mask(presets, tmp_path):
    env, agent = Jobs(), tiny_agent(Jobs, *presets, expl_noise=0.5)
    if presets == ["idql"]:
        tiny_agent(Jobs, "random").fit(Jobs, steps=50, logdir=tmp_path, verbose=0)
        agent.fit([tfwm.load_dataset(tmp_path), Jobs], updates=2, steps=70, verbose=0)
    else:
        history = agent.fit(Jobs, steps=100, verbose=0).history
        assert np.isfinite(history["masks/loss"]).all()
    observations = [env.reset(seed=seed)[0] for seed in range(50)]
    for deterministic in (True, False):
        actions, _ = agent.predict(observations, deterministic=deterministic)
        assert all(x["action_mask"][a] for x, a in zip(observations, actions, strict=True))


@pytest.mark.slow
def test_a_mask_in_info_is_learned_for_imagination_and_exported(tmp_path):
    agent = tiny_agent(Turns, pretrain=300, batch_size=16, world_model={"lr": 1e-2})
    agent.fit(Turns, steps=61, verbose=0)
    allowed = np.arange(3) == np.arange(30)[:, None] % 3  # Whatever it would have liked.
    actions, _ = agent.predict(np.zeros(30, int), action_masks=allowed)
    np.testing.assert_array_equal(actions - 5, np.arange(30) % 3)
    with pytest.raises(tfwm.UsageError, match=r"has 2 entries.*needs 3"):
        agent.predict(0, action_masks=[1, 0])
    with pytest.raises(tfwm.UsageError, match="learned with action masks"):
        agent.predict(0)

    learner, noise = agent._assembly.learner, Noise(tf.range(64))
    seen = {"vector": tf.one_hot([0] * 64, 3), "action_mask": tf.constant([[0.0, 1, 1]] * 64)}
    start = learner.masking.observe(learner.masking.initial(64), tf.zeros([64, 3]), seen, noise)
    rollout = learner.behaviors["task"].imagine(start, noise)[0]
    chosen = np.argmax(rollout.action, -1)
    assert not (chosen[0] == 0).any() and np.mean(chosen[1] == 1) < 0.1

    agent.export(tmp_path / "export")
    signatures = tf.saved_model.load(tmp_path / "export").signatures
    state = tf.zeros([30, signatures["serving_default"].structured_outputs["state"].shape[1]])
    inputs = {"obs": tf.zeros([30], tf.int32), "is_first": tf.ones([30], tf.bool), "state": state}
    for name, executed in {
        "with_action_mask": {},
        "with_action_mask_and_previous_action": {"previous_action": inputs["obs"]},
    }.items():
        served = signatures[name](action_mask=allowed, **inputs, **executed)
        np.testing.assert_array_equal(served["action"], actions)


@pytest.mark.slow
def test_taxi_runs():
    (name,) = (name for name in gymnasium.registry if name.startswith("Taxi-"))
    agent = tiny_agent(f"gym_{name}")
    agent.fit(steps=100, verbose=0)
    assert agent.evaluate(episodes=2)["mean_return"] == -40  # A forbidden pickup would cost 10.
