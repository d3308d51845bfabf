"""The planner as a plant's controller, on a linear plant whose best actions SciPy can find."""

import functools
import json

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear

import tfwm
from tests.export.test_export import runner
from tests.helpers import RSSM, cli, tiny_agent
from tests.toy_envs import Base, Box, Dict, Discrete, Toy
from tfwm.contracts import Anchor
from tfwm.export.graph import served
from tfwm.export.verification import verify
from tfwm.ops.nests import each

HORIZON, DISCOUNT, MOVE_COST, MOST = 6, 0.98, 0.05, 10.0


def advance(heat, power, weather):
    return 0.8 * heat + 0.5 * power + 0.3 * weather


def track(observation, action, context):
    assert action.shape[1:] == [1]
    return -tf.square(observation[:, 0] - context[:, 0])


def too_hot(observation, action, context):
    return observation[:, 0] - 14


def best_power(heat, last, weather, set_points):
    """The first action of the exact plan."""

    def run(powers):
        pairs, x = zip(powers, weather, strict=True), heat
        return np.array([x := advance(x, *pair) for pair in pairs])

    free, eye = run(np.zeros(HORIZON)), np.eye(HORIZON)
    gains = np.transpose([run(pulse) - free for pulse in eye])
    moves, roots = MOVE_COST**0.5 * (eye - np.eye(HORIZON, k=-1)), DISCOUNT ** (np.arange(6) / 2)
    rows, wanted = np.vstack([gains, moves]), np.r_[set_points - free, moves[0] * last]
    roots = np.tile(roots, 2)
    return lsq_linear(roots[:, None] * rows, roots * wanted, (0, MOST), method="bvls").x[0]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    power, weather = rng.uniform(-1, 11, 2000).clip(0, MOST), rng.uniform(-4, 4, 2000)
    heat = [12.0]
    for pair in zip(power[:-1], weather, strict=False):
        heat.append(advance(heat[-1], *pair) + 0.02 * rng.normal())
    return tfwm.Dataset.from_arrays(np.c_[heat], np.c_[power], disturbances=weather)


@pytest.fixture(scope="module")
def saved(data, tmp_path_factory):
    settings = {"batch_size": 64, "batch_length": 16, "discount": DISCOUNT}
    model = {"dynamics": "residual", "continue_scale": 0}
    agent = tiny_agent(data, world_model=model, **settings)
    agent.fit(data, updates=200, verbose=0)
    agent.save(path := tmp_path_factory.mktemp("plant"))
    return path


@pytest.fixture(scope="module")
def load(saved):
    @functools.cache
    def load(**changes):
        usual = {"objective": track, "horizon": HORIZON, "move_cost": MOVE_COST, "caution": 0}
        return tfwm.load(saved, mppi=usual | {"context": 12} | changes)

    return load


def control(agent, set_point, steps=30, extra=0.0, weather=0.0):
    """The heat and the power at each step. `extra` is a load that the agent is not told of."""
    heat, state, rows = 12.0, None, []
    for _ in range(steps):
        (power,), state = agent.predict([heat], state, context=[set_point], forecast=[weather])
        heat = advance(heat, power, weather) + extra
        rows.append((heat, power))
    return np.transpose(rows)


def test_each_action_is_the_optimum_for_the_coming_set_points_and_weather(load):
    agent, heat, last, state = load(), 12.0, 4.8, None
    set_points, weather = np.repeat([12.0, 18, 8], 7), 3 * np.sin(np.arange(21.0))
    powers, best = [], []
    for step in range(15):
        ahead = {"context": set_points[step:, None], "forecast": weather[step:, None]}
        (power,), state = agent.predict([heat], state, previous_action=[last], **ahead)
        span = slice(step, step + HORIZON)
        best.append(best_power(heat, last, weather[span], set_points[span]))
        powers.append(last := power)
        heat = advance(heat, power, weather[step])
    assert min(best) == 0 and max(best) == MOST
    assert_allclose(powers, best, atol=0.15)


def test_the_last_row_is_held_and_each_row_of_a_batch_has_its_own(load):
    def act(heat, context, forecast):
        return load().predict(heat, context=context, forecast=forecast)[0]

    short = act([12], [[12], [15]], [[0], [-3]])
    assert_array_equal(short, act([12], [[12]] + 9 * [[15]], [[0]] + 5 * [[-3]]))
    steady = act([12], [12], [0])
    assert short > steady + 0.3 and steady == pytest.approx(4.8, abs=0.1)
    both = act([[12], [12]], [[[12], [15]], [[12], [12]]], [[[0], [-3]], [[0], [0]]])
    assert_allclose(both, [short, steady], atol=1e-3)
    assert_allclose(act([[12], [12]], [[12], [15]], [0]), [steady, act([12], [15], [0])], atol=1e-3)


def test_a_load_that_is_not_measured_leaves_no_offset(load):
    left = [control(load(**x), 12, 120, extra=-1)[0, -1] - 12 for x in ({}, {"offset_rate": 0})]
    assert abs(left[0]) < 0.02 and left[1] < -0.5


def test_a_constraint_holds_the_plant_at_its_limit(load):
    heat, power = control(load(constraint=too_hot), 18)
    assert heat.max() < 14.05 and heat[10:].min() > 13.9
    assert np.abs(np.diff(power[10:])).max() < 0.05


def test_caution_leaves_the_data_slowly_and_much_of_it_stops_short(load):
    bold, usual, wary = (control(load(caution=x), 30, 120, weather=4.0)[0] for x in (0, 1, 30))
    assert wary[8] < usual[8] < bold[8] - 0.3
    assert_allclose([bold[-1], usual[-1]], 30, atol=0.1)
    assert max(wary) < 25


def test_a_disturbance_far_outside_the_data_is_not_clipped_and_does_not_paralyse(load):
    heat, power = control(load(caution=30), 8, 60, weather=-8.0)
    assert_allclose([heat[-1], power[-1]], [8, 8], atol=0.1)


def test_max_move_holds_from_the_action_that_was_executed(load):
    agent, given = load(max_move=0.25), {"context": [20], "forecast": [0]}
    changes = np.diff(np.float32(control(agent, 20, 10)[1]))
    assert changes.max() <= 0.25 and changes.min() > 0.2499
    state = agent.predict([12], **given)[1]
    # The log's range is no actuator's limit, so the way back into it is slow too.
    for executed, expected in ((1, 1.25), (14, 13.75)):
        for start in (state, None):
            action = agent.predict([12], start, previous_action=[executed], **given)[0]
            assert_allclose(action, expected, atol=1e-4)


def far(observation, action, context):
    return tf.cast(action["gear"], tf.float32) + action["power"][:, 0] + action["power"][:, 1]


def test_each_entry_has_its_own_limit_and_cost_in_its_own_units():
    env = Base(action_space=Dict(gear=Discrete(2, start=1), power=Box(0, 2000, (2,))))
    search = {"objective": far, "horizon": 1, "samples": 128, "iterations": 4, "min_std": 0.01}
    moves = {"max_move": ["none", 30, "none"], "move_cost": [1e4, 0, 1e-3]}
    agent = tiny_agent(env, mppi=search | moves, **RSSM)
    last = {"gear": 1, "power": [500, 500]}
    for deterministic in (False, True):
        action = agent.predict(np.zeros(3), None, None, deterministic, previous_action=last)[0]
        assert abs(action["power"][0] - 500) <= 30
    assert action["gear"] == 1 and action["power"][0] > 529
    assert action["power"][1] == pytest.approx(500 + 1 / 2e-3, abs=60)


def test_max_move_alone_switches_the_planner_on_and_a_first_move_is_free():
    agent, state, actions = tiny_agent(Toy(), "tdmpc2", mppi={"max_move": 0.01}), None, []
    for observation in np.random.default_rng(0).uniform(-1, 1, (6, 8, 3)):
        action, state = agent.predict(observation, state, deterministic=False)
        actions.append(action)
    assert np.abs(actions[0]).max() > 0.1 and 0.009 < np.abs(np.diff(actions, axis=0)).max() <= 0.01
    assert tiny_agent(Toy(), mppi={"max_move": 1}).config.behavior == "mppi"


def test_every_way_to_predict_takes_the_disturbances_apart_from_the_actions(saved):
    agent, weather, powers = tfwm.load(saved), [1.0, -2, 3, 6, 6], [4.0, 6, 5, 2, 7]
    heat = [12.0]
    for pair in zip(powers, weather, strict=True):
        heat.append(advance(heat[-1], *pair))
    heat, powers, weather = np.float32(np.c_[heat]), np.c_[powers], np.c_[weather]
    past, coming = (heat[:3], powers[:2]), weather[2:4]
    future = agent.imagine(*past, powers[2:], forecast=coming, disturbances=weather[:2], samples=32)
    assert_allclose(future["observations"], heat[3:], atol=0.25)

    model, forecast = agent.world_model, tf.constant(coming[None], tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(forecast)
        state = model.encode(*(x[None] for x in (*past, weather[:2])))
        found = model.rollout(state, powers[None, 2:], forecast=forecast, samples=32)
        first = found["observations"][0, 0]
    assert_allclose(found["observations"][0], future["observations"], atol=1e-3)
    assert_allclose(tape.gradient(first, forecast)[0], [[0.3], [0]], atol=0.02)

    dream = agent.as_env()
    dream.reset(seed=0, options={"observation": heat[0], "forecast": weather[:4]})
    assert dream.action_space.shape == (1,)
    assert_allclose([dream.step(x)[0] for x in powers], heat[1:], atol=1.0)


def test_what_cannot_work_is_refused(load, saved, data):
    agent, plain, heat = load(), tiny_agent(Toy()), [12.0]
    mixed = Base(action_space=Dict(gear=Discrete(3), power=Box(0, 1, (1,))))
    mistakes = {
        "so it needs forecast": lambda: agent.predict(heat),
        r"forecast has the shape \[3\]": lambda: agent.predict(heat, forecast=[1, 2, 3]),
        r"or \[1, H, 1\] for all": lambda: agent.predict([heat] * 2, forecast=np.ones([3, 1])),
        "forecast holds NaN": lambda: agent.predict(heat, forecast=[np.nan]),
        r"context has the shape \[0, 1\]": lambda: agent.predict(heat, context=np.ones([0, 1])),
        "this agent has none": lambda: plain.predict(np.zeros(3), forecast=[1]),
        "a row beside each": lambda: agent.imagine(
            [heat] * 2, [[1]], [[1]], forecast=[0], disturbances=[[1], [2]]
        ),
        "needs disturbances": lambda: agent.world_model.encode([[heat] * 2], [[[1]]]),
        "needs forecast": lambda: agent.as_env().reset(options={"observation": heat}),
        "only the planner can": lambda: tfwm.load(saved).predict(heat, forecast=[0]),
        "An environment cannot give": lambda: agent.evaluate(Toy()),
        "need a world model with a decoder": lambda: tiny_agent(data, "flow_bc"),
        "has 2 numbers, and the action has 1": lambda: load(max_move=(1, 2)),
        "cannot limit a discrete": lambda: tiny_agent(mixed, mppi={"max_move": [1, 1]}),
        "max_move is for the planner": lambda: tfwm.load(
            saved, behavior="random", mppi={"max_move": 1}
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(tfwm.UsageError, match=message):
            mistake()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "litert", "savedmodel"])
def test_an_export_takes_any_number_of_rows_and_keeps_to_max_move(format, load, saved, tmp_path):
    flags = ["--mppi.objective", f"{__file__}:track", "--mppi.context", 12, "--mppi.preview"]
    flags += ["--mppi.constraint", f"{__file__}:too_hot", "--mppi.horizon", HORIZON]
    flags += ["--mppi.max_move", 0.5, "--mppi.move_cost", MOVE_COST]
    assert cli("export", saved, tmp_path / "mpc", "--format", format, *flags) == 0
    run = runner(tmp_path / "mpc", format, "with_previous_action")
    agent = load(constraint=too_hot, max_move=0.5, caution=1)
    state, heat, last = agent._assembly.policy("evaluate").initial(1), 12.0, 3.0
    for step, rows in enumerate([1, 9, 2, 6, 1, 3]):
        inputs = {"context": 13 + np.ones([1, rows, 1]).cumsum(1) / 9, "previous_action": [[last]]}
        inputs |= {"forecast": np.linspace(0, -1, 10 - rows)[None, :, None]}
        inputs = {key: np.float32(x) for key, x in inputs.items()}
        expected = agent.predict([[heat]], state, not step, **inputs)[0]
        inputs |= {"obs": np.float32([[heat]]), "is_first": np.array([not step]), "state": state}
        outputs = run(**inputs)
        assert_allclose(outputs["action"], expected, atol=0.02)
        assert abs(outputs["action"] - last) <= 0.5 and not outputs["fault"]
        state, last = outputs["state"], outputs["action"].item() - 0.1
        heat = advance(heat, last, 0)
    inputs["forecast"][0, -1] = np.nan
    for is_first in (False, True):
        outputs = run(**inputs | {"is_first": np.array([is_first])})
        assert outputs["fault"]
        assert_allclose(outputs["action"], inputs["previous_action"], atol=1e-5)


@pytest.mark.slow
def test_the_check_forgives_a_planner_its_own_scatter_and_no_more(load):
    assembly, rng = load()._assembly, np.random.default_rng(0)
    graph = tf.function(served(assembly, 0).__call__, autograph=False, reduce_retracing=True)

    def off_by(mean, std):
        def serve(name, inputs):
            outputs = each(np.array, graph(**each(tf.constant, inputs)))
            return outputs | {"action": outputs["action"] + rng.normal(mean, std, [2, 1])}

        return serve

    verify(assembly.policy("evaluate"), off_by(0, 0.1), rows=2)
    with pytest.raises(tfwm.RunError, match="actions are off"):
        verify(assembly.policy("evaluate"), off_by(0.1, 0.001), rows=2)


@pytest.mark.slow
def test_an_exported_model_takes_each_steps_disturbance(saved, tmp_path):
    tfwm.load(saved).export(tmp_path / "model", part="model")
    described = json.loads((tmp_path / "model/assets.extra/tfwm.json").read_text())
    assert [leaf["path"] for leaf in described["spaces"]["action"]] == [[]]
    observe, step = (runner(tmp_path / "model", "savedmodel", x) for x in ("filter", "step"))
    state, power = np.zeros([2, described["state_size"]], np.float32), np.float32([[4.8], [4.8]])
    for is_first in (True, False):
        inputs = {"obs": 2.5 * power, "previous_action": power, "previous_disturbance": 0 * power}
        state = observe(state=state, is_first=np.full(2, is_first), **inputs)["state"]
    heat = step(state=state, action=power, disturbance=np.float32([[0], [3]]))["obs"]
    assert heat[1] - heat[0] == pytest.approx(0.9, abs=0.1)


def second_gear(observation, action, context):
    return -tf.abs(tf.cast(action["gear"], tf.float32) - 1)


def wrong_gear(observation, action, context):
    return -second_gear(observation, action, context)


@pytest.mark.slow
@pytest.mark.parametrize("aim", [{"objective": second_gear}, {"constraint": wrong_gear}])
@pytest.mark.parametrize("others", [{}, {"power": Box(0, 1, (1,))}])
def test_choices_are_planned_in_a_model_that_knows_its_limits(aim, others):
    fields = Dict(x=Box(-1, 1, (2,)), mode=Discrete(2))
    env = Base(fields, Dict(gear=Discrete(3), **others))
    agent = tiny_agent(env, world_model={"dynamics": "residual"}, mppi=aim | {"samples": 64})
    state = None
    for _ in range(2):
        action, state = agent.predict({"x": [0.1, 0.2], "mode": 1}, state)
        assert action["gear"] == 1 and np.isfinite(state).all()


def test_a_move_costs_in_the_units_of_the_reward():
    env = Base(action_space=Box(0, 10, (1,)))
    assembly = tiny_agent(env, normalize_reward="scale", mppi={"move_cost": 3})._assembly
    assembly.codecs[0].rewards.scale.value.assign(4.0)
    anchor = Anchor(tf.zeros([2, 1]), tf.constant([1.0, 0]), tf.constant([False, True]))
    plans = tf.ones([2, 1, 1, 1]) * [[0.2], [-0.2]]  # From 5 to 6 to 4.
    costs = assembly.learner.behaviors["task"].moves.cost(plans, anchor)[:, 0]
    assert_allclose(4 * costs, [[3, 12], [0, 12]], rtol=1e-5)
