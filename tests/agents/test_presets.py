import numpy as np
import pytest
from gymnasium.spaces import Box

import tfwm
from tests.helpers import quick_first, random_replay, tiny_agent, train_on
from tests.toy_envs import Base, Toy, pixels, unit_box
from tfwm.api.summary import trained_parameters
from tfwm.config.loading import load_config


@pytest.mark.parametrize(
    ("size", "observation", "expected"),
    [
        ("size1m", Box(-1, 1, (24,)), 640_867),
        ("size1m", pixels(64, 64, 3), 686_846),
        ("size12m", Box(-1, 1, (24,)), 9_738_019),
    ],
)
def test_dreamer_v3_has_the_published_parameter_count(size, observation, expected):
    agent = tfwm.Agent(Base(observation, unit_box(6)), ["dreamer_v3", size])
    assert sum(trained_parameters(agent._assembly).values()) == expected


@pytest.mark.parametrize(
    "method", quick_first(1, ["dreamer_v3", "dreamer_v1", "dreamer_v2", "r2dreamer"])
)
def test_each_published_recipe_lowers_its_loss_and_acts(method):
    env = Toy("both")
    agent = tiny_agent(env, method, world_model={"lr": 3e-3}, optimizer={"warmup": 0})
    replay = random_replay(env)
    first, last = train_on(agent, replay, 1), train_on(agent, replay, 40)
    assert last["model/loss"] < 0.9 * first["model/loss"]
    assert np.isfinite(list(last.values())).all()
    assert env.action_space.contains(agent.predict(env.reset(seed=0)[0])[0])


@pytest.mark.parametrize(
    ("presets", "settings", "message"),
    [
        (["tdmpc2", "plan2explore"], {}, "RSSM's latents"),
        (["idql", "mppi"], {}, "needs a world model"),
        (["model_loss"], {"model_loss.target": "image"}, "a loss that this model lacks"),
        (["plan2explore"], {"plan2explore.offset": 6}, "below batch_length"),
        ([], {"behavior": "mpi"}, "Did you mean 'mppi'"),
    ],
)
def test_pairings_that_cannot_work_are_refused(presets, settings, message):
    with pytest.raises(tfwm.UsageError, match=message):
        tiny_agent(Toy(), *presets, **settings)


def test_only_tdmpc2_takes_several_tasks():
    with pytest.raises(tfwm.UsageError, match="Only tdmpc2"):
        tiny_agent(["gym_Pendulum-v1", "gym_MountainCarContinuous-v0"])


def test_the_planner_acts_with_a_single_continuous_entry():
    action, _ = tiny_agent(Base(), "mppi").predict(np.zeros((2, 3)))
    assert action.shape == (2, 1) and np.abs(action).max() <= 1


@pytest.mark.parametrize(
    ("domain", "repeat", "ratio"),
    [("dmc_vision", 2, 512), ("dmc_proprio", 2, 512), ("atari", 4, 128)],
)
def test_r2dreamer_follows_its_authors_protocols(domain, repeat, ratio):
    config = load_config([domain, "r2dreamer"])
    assert config.batch_size * config.batch_length / config.train_every == ratio
    assert (config.action_repeat, config.replay_capacity) == (repeat, 500_000)
    twelve_million = load_config([domain, "r2dreamer", "size12m"])
    assert (config.network, config.rssm) == (twelve_million.network, twelve_million.rssm)
