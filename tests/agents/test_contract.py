"""What every behaviour owes the rest of the toolkit. A new one is covered once it is registered."""

import functools
import itertools

import numpy as np
import pytest

from tests.helpers import (
    RSSM,
    named_weights,
    quick_first,
    random_replay,
    same_weights,
    tiny_agent,
    train_on,
    whole_recipe,
)
from tests.toy_envs import Toy
from tfwm.config import registry
from tfwm.config.registry import EXPLORERS

# Whatever is registered, but for those that only stand in for another under some method.
STAND_INS = {b for x in registry._methods.values() for a, b in x.behaviors.items() if a != b}
BEHAVIORS = sorted(set(registry._BUILT_IN_BEHAVIORS) - STAND_INS - {"greedy"})
SPACES = list(itertools.product(["vector", "image"], ["continuous", "discrete"]))
# Each pass over the behaviours shifts the spaces by one, so the first pass meets all of both.
CASES = [
    *(
        (behavior, *SPACES[(index + shift) % len(SPACES)])
        for shift in range(len(SPACES))
        for index, behavior in enumerate(BEHAVIORS)
    ),
    ("actor_critic", "both", "mixed"),
]


@pytest.mark.parametrize(("behavior", "observation", "action"), quick_first(len(BEHAVIORS), CASES))
def test_behavior_contract(behavior, observation, action):
    env = Toy(observation, action)
    key = "expl_behavior" if behavior in EXPLORERS and behavior != "random" else "behavior"
    agent = tiny_agent(env, **{key: behavior}, **whole_recipe(env), world_model={"free_nats": 0})
    before = named_weights(agent)
    history = agent.fit(env, steps=100, verbose=0).history  # Toy refuses any illegal action.

    # It learns: the counts follow the formula, and all that an optimiser owns has moved.
    assembly, after = agent._assembly, named_weights(agent)
    assert history["updates"] == [2 + (100 - 60) // 10]
    assert np.isfinite(list(history.values())).all()
    assert not any(values[-1] for name, values in history.items() if name.endswith("skipped"))
    trained = [w.name.removesuffix(":0") for o in assembly.optimizers for w in o.weights]
    assert [name for name in trained if np.array_equal(before[name], after[name])] == []
    assert any(name.startswith("task/") for name in trained) == (behavior != "random")
    assert any(name.startswith("explore/") for name in trained) == (key == "expl_behavior")

    # It acts as a pure function of each row, and a reset forgets all but the random stream.
    policy = assembly.policy("explore" if key == "expl_behavior" else "sample")
    rows = {k: v[:, 0] for k, v in random_replay(env, 30).sample(3, 1, rng(0)).items()}
    fresh, first = policy.reseed(policy.initial(3), rng(1)), np.ones(3, bool)
    expected, used = policy(rows, fresh, first)
    used[:, :2] = fresh[:, :2]
    np.testing.assert_array_equal(policy(rows, used, first)[0], expected)
    alone = policy({k: v[1:2] for k, v in rows.items()}, fresh[1:2], first[:1])[0]
    np.testing.assert_allclose(alone, expected[1:2], atol=1e-4)
    assert same_weights(agent.get_weights(), after.values())

    assert assembly.compiled_update.experimental_get_tracing_count() == 1
    assert policy.compiled.experimental_get_tracing_count() == 1


def trained_in(precision, observation, jit):
    agent = tiny_agent(Toy(observation), "plan2explore", precision=precision, jit=jit, **RSSM)
    return agent, train_on(agent, random_replay(Toy(observation)), 100)


@functools.cache
def float32_loss(observation):
    return trained_in("float32", observation, False)[1]["model/loss"]


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize(
    ("observation", "jit"),
    [("both", False), pytest.param("both", "auto", marks=pytest.mark.slow)],
)
def test_mixed_precision_follows_float32(precision, observation, jit):
    env = Toy(observation)
    agent, metrics = trained_in(precision, observation, jit)
    assert all(weight.dtype in (np.float32, np.int64) for weight in agent.get_weights())
    assert (
        agent._assembly.learner.model.dynamics.posterior(np.ones((1, 16))).dtype.name in precision
    )
    assert metrics["model/skipped"] < 20
    np.testing.assert_allclose(float32_loss(observation), metrics["model/loss"], rtol=0.25)
    assert env.action_space.contains(agent.predict(env.reset(seed=0)[0])[0])


def rng(seed):
    return np.random.default_rng(seed)
