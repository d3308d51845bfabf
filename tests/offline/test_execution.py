"""How a learner is run does not change what it learns."""

import numpy as np
import pytest

from tests.helpers import random_replay, tiny_agent, train_on
from tests.toy_envs import Toy

LANGEVIN = {"ibc": {"optimizer": "langevin", "spectral_norm": True, "polish_rate": 0.01}}
DDIM = {"diffusion": {"sampler": "ddim", "predict": "noise", "schedule": "vp", "dropout": 0.1}}


@pytest.mark.slow
@pytest.mark.parametrize(("method", "settings"), [("ibc", LANGEVIN), ("idql", DDIM)])
def test_xla_regions_match_a_plain_graph_on_images(method, settings):
    env, chunks = Toy("image"), {"history": 2, "chunk": 3, "execute": 2}
    replay, (observation, _) = random_replay(env), env.reset(seed=0)
    metrics, actions = [], []
    for jit in (False, "auto"):
        agent = tiny_agent(env, method, jit=jit, offline=chunks, **settings)
        actions.append(agent.predict(observation)[0])
        metrics.append(train_on(agent, replay, 2))
    assert metrics[1] == pytest.approx(metrics[0], rel=0.02, abs=1e-4)
    np.testing.assert_allclose(*actions, atol=1e-3)
