"""Objectives and constraints that are given to a trained agent, and imagining from its state."""

import json

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tfwm
from tests.helpers import TOY, cli, named_weights, tiny_agent, toy_dataset
from tests.toy_envs import Base, Box, Dict, Discrete, Toy
from tfwm.config.loading import load_config
from tfwm.config.validation import with_implied
from tfwm.export.graph import served

SEARCH = {"samples": 128, "iterations": 3, "horizon": 1}
ZERO = np.zeros(3, np.float32)


def track(observation, action, context):
    return -tf.reduce_sum(tf.square(action - context[:, :2]), -1)


def gentle(observation, action, context):
    return action[:, 0] - 0.2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tiny_agent(TOY).save(path := tmp_path_factory.mktemp("agent"))
    return path


@pytest.fixture(scope="module")
def agent(saved):
    return tfwm.load(saved, mppi={"objective": track, "constraint": gentle, **SEARCH})


def test_the_context_may_change_with_every_row_and_step(agent, saved):
    goals = np.float32([[-0.5, 0.5], [0.9, -0.3]])
    action, state = agent.predict([ZERO, ZERO], context=goals)
    assert_allclose(action, [[-0.5, 0.5], [0.2, -0.3]], atol=0.15)
    assert action[1, 0] <= 0.2
    assert_allclose(agent.predict([ZERO, ZERO], state, context=[0, 0.8])[0][:, 1], 0.8, atol=0.15)
    assert len(agent._assembly.policy("evaluate")._graphs) == 1
    assert named_weights(agent).keys() == named_weights(tfwm.load(saved)).keys()


def test_the_functions_get_the_environments_own_structure_and_units():
    observations = Dict(heat=Box(0, 900, (2,)), mode=Discrete(3, start=5))
    env, seen = Base(observations, Dict(gear=Discrete(2, start=1), power=Box(0, 2000, (1,)))), {}

    def objective(observation, action, context):
        seen.update(observation=observation, action=action, context=context)
        return tf.cast(action["gear"], tf.float32) - tf.abs(action["power"][:, 0] - 1500) / 100

    agent = tiny_agent(env, mppi={"objective": objective, **SEARCH})
    moments = agent._assembly.codecs[0].observations.moments["obs_heat"]
    moments.mean.assign([400, 700])
    tf.config.run_functions_eagerly(True)
    try:
        action, _ = agent.predict({"heat": [400, 700], "mode": 5})
    finally:
        tf.config.run_functions_eagerly(False)
    assert action["gear"] == 2 and abs(action["power"][0] - 1500) < 50
    assert np.abs(seen["observation"]["heat"] - [400, 700]).max() < 20
    assert set(seen["observation"]["mode"].numpy()) <= {5, 6, 7}
    assert seen["context"].shape == (len(seen["action"]["gear"]), 0)


@pytest.mark.slow
def test_a_model_from_data_without_rewards_needs_an_objective_and_no_more(tmp_path, capsys):
    tiny_agent(toy_dataset(rewards=False)).save(tmp_path)
    words = ["eval", tmp_path, "--task", TOY, "--episodes", 1, "--json"]
    assert cli(*words, "--mppi.constraint", f"{__file__}:gentle") == 2
    assert "--mppi.objective" in capsys.readouterr().err
    flags = ["--mppi.objective", f"{__file__}:track", "--mppi.min-std", 0.1]
    assert cli(*words, *flags, "--mppi.context", -0.5, 0.25) == 0
    score = json.loads(capsys.readouterr().out)["mean_return"]
    agent = tfwm.load(tmp_path, mppi={"objective": track, "min_std": 0.1})
    scores = [agent.evaluate(Toy(), 1, context=[x, 0.25])["mean_return"] for x in (-0.5, 0.0)]
    assert scores[0] == pytest.approx(score) and scores[1] != pytest.approx(score)


def test_aims_imply_the_planner_and_a_search_that_suits_them(caplog):
    stored = load_config([], {"mppi.horizon": 7, "behavior": "random"})
    changes = with_implied(stored, {"mppi.objective": "a.py:f", "mppi.samples": 32})
    assert (changes["behavior"], changes["mppi.guide"]) == ("mppi", "random")
    assert (changes["mppi.samples"], changes["mppi.guided"]) == (32, 0)
    assert "mppi.horizon" not in changes
    aimed = load_config([], {"mppi.objective": "a.py:f", "mppi.samples": 32})
    assert (aimed.mppi.samples, aimed.mppi.guided) == (32, 0)
    assert with_implied(aimed, {"behavior": "actor_critic"})["mppi.objective"] == ""
    assert "ignores" in caplog.text


def test_a_stored_function_that_came_with_the_agent_needs_trust(saved, tmp_path):
    (tmp_path / "aim.py").write_text("def push(observation, action, context): return action[:, 0]")
    tfwm.load(saved, mppi={"objective": f"{tmp_path}/aim.py:push"}).save(tmp_path)
    with pytest.raises(tfwm.UsageError, match=r"has not trained with[\s\S]*mppi\.objective"):
        tfwm.load(tmp_path)
    assert tfwm.load(tmp_path, trust=True).config.behavior == "mppi"


def test_mistakes_are_named(agent, saved):
    def loaded(**settings):
        return tfwm.load(saved, **settings)

    mistakes = {
        "0 entries. If it reads one, set mppi.context or give predict": lambda: agent.predict(ZERO),
        r"context has the shape \[2, 2\]": lambda: agent.predict([ZERO], context=np.eye(2)),
        "context holds NaN": lambda: agent.predict(ZERO, context=[0, np.nan]),
        "has neither": lambda: loaded().predict(ZERO, context=[1]),
        "one number for each": lambda: loaded(mppi={"objective": lambda o, a, c: a}).predict(ZERO),
        "behavior is random": lambda: loaded(behavior="random", mppi={"constraint": gentle}),
        "with a decoder": lambda: tiny_agent(Toy(), "tdmpc2", mppi={"objective": track}),
        "set mppi.context": lambda: agent.fit(Toy(), steps=1, verbose=0),
        "either observations and actions, or a state": lambda: agent.imagine(future_actions=[]),
        "state has the shape": lambda: agent.imagine(state=ZERO, future_actions=[[0, 0]]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(tfwm.UsageError, match=message):
            mistake()


def summed(observation, action, context):
    return tf.reduce_sum(tf.square(context), 1)


@pytest.mark.parametrize(
    ("function", "context", "size"), [(gentle, [], 0), (gentle, [1, 2, 3], 3), (track, [0, 0], 2)]
)
def test_an_exports_context_is_as_wide_as_the_configs(function, context, size, saved):
    agent = tfwm.load(saved, mppi={"constraint": function, "context": context})
    assert served(agent._assembly, 0).context_size == size


def test_an_exports_context_is_shaped_like_the_last_one_passed(agent):
    for context, shape in ((np.zeros([5, 2]), [None, None, 2]), ([[0, 0]], [None, 2])):
        agent.predict(ZERO, context=context)
        specs = served(agent._assembly, 0).input_specs("serving_default")
        assert specs["context"].shape.as_list() == shape


@pytest.mark.parametrize("function", [track, summed])
def test_an_export_refuses_to_guess_the_width_of_a_context(function, saved, tmp_path):
    with pytest.raises(tfwm.UsageError, match=r"[Ss]et mppi\.context"):
        tfwm.load(saved, mppi={"objective": function}).export(tmp_path / "policy")
    assert not list(tmp_path.iterdir())


class Linear(tfwm.Encoder):
    def __init__(self, scope, config, shapes):
        super().__init__()

    def __call__(self, views, *, training):
        return views.vector


@pytest.mark.slow
def test_an_agent_with_a_users_part_can_wait_for_its_context():
    agent = tiny_agent(Toy(), network={"encoder": Linear}, mppi={"objective": track, **SEARCH})
    assert_allclose(agent.predict(ZERO, context=[0.5, -0.5])[0], [0.5, -0.5], atol=0.15)


def test_many_plans_from_one_history_equal_each_alone(agent):
    rng = np.random.default_rng(0)
    seen, taken, plans = (rng.uniform(-1, 1, x) for x in ([2, 3, 3], [2, 2, 2], [2, 4, 5, 2]))
    together = agent.imagine(seen, taken, plans)["observations"]
    assert together.shape == (2, 4, 5, 3) and (together[:, 0] != together[:, 1]).any()
    assert_allclose(
        agent.imagine(seen, taken, plans[:, 3])["observations"], together[:, 3], 0, 1e-5
    )
    assert agent.imagine(seen[0], taken[0], plans[0])["rewards"].shape == (4, 5)


def test_imagining_goes_on_from_the_state_of_predict(agent):
    readings, plans = np.float32([[0.9, 0, -0.5], [-0.9, 0.4, 0]]), np.ones([2, 3, 1, 2])
    state = agent.predict(readings, context=[0, 0])[1]
    future = agent.imagine(state=state, future_actions=plans)["observations"]
    assert future.shape == (2, 3, 1, 3)
    model, latent = (
        agent._assembly.imagination,
        agent._assembly.policy("evaluate").carry(state).model,
    )
    expected = model.step(latent, np.ones([2, 2], np.float32), np.random.default_rng(0))[1]["obs"]
    assert_allclose(future[:, 2, 0], expected, atol=1e-5)
    alone = [agent.imagine(state=row, future_actions=plans[0, 0])["observations"] for row in state]
    assert_array_equal(alone[0].shape, [1, 3])
    assert np.abs(alone[0] - alone[1]).max() > 1e-3
