"""The world model in users' hands: samples, novelty, gradients and its export."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tfwm
from tests.helpers import tiny_agent
from tests.toy_envs import Base, Box, Dict, Discrete, Toy
from tfwm.models.world_model import DreamerModel

RNG = np.random.default_rng(0)
SEEN, TAKEN, PLAN = (
    RNG.uniform(-0.9, 0.9, shape).astype(np.float32) for shape in ([2, 3, 3], [2, 2, 2], [2, 4, 2])
)


@pytest.fixture(scope="module", autouse=True)
def novelty_is_the_size_of_the_action():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DreamerModel, "knows_limits", True)
        patch.setattr(DreamerModel, "novelty", lambda _, __, x: tf.reduce_sum(tf.abs(x), -1))
        yield


def shaken(source, **settings):
    """With Gaussian latents, whose gradients are exact, and no head left at zero."""
    agent = tiny_agent(source, **{"rssm.classes": 0} | settings)
    for variable in agent._assembly.scope.variables.values():
        if variable.trainable:
            variable.assign_add(RNG.normal(0, 0.2, variable.shape).astype(np.float32))
    return agent


@pytest.fixture(scope="module")
def agent():
    return shaken(Toy())


def test_samples_give_the_mean_and_spread_of_single_futures(agent):
    state = agent.predict(SEEN[0, 0])[1]
    many = np.tile(state, [4000, 1]), np.tile(PLAN[0], [4000, 1, 1])
    single = agent.imagine(state=many[0], future_actions=many[1])
    pooled = agent.imagine(state=state, future_actions=PLAN[0], samples=4000)
    assert set(pooled) - set(single) == {"observations_std", "rewards_std"}
    for name in ("observations", "rewards"):
        assert (np.abs(pooled[name] - single[name].mean(0)) < 0.1 * single[name].std(0)).all()
        assert_allclose(pooled[f"{name}_std"], single[name].std(0), rtol=0.2)
    assert_allclose(pooled["novelty"], np.abs(PLAN[0]).sum(-1), 1e-3)


def test_rollout_equals_imagine_and_plans_meet_the_same_noise(agent):
    plans, model = np.stack([PLAN, -PLAN, PLAN], 1)[:, :, :3], agent.world_model
    expected = agent.imagine(SEEN, TAKEN, plans, samples=5, seed=3)
    result = model.rollout(model.encode(SEEN, TAKEN), plans, samples=5, seed=tf.constant(3))
    assert result.pop("features").shape[:3] == (2, 3, 3) and result.keys() == expected.keys()
    for name, values in expected.items():
        assert_allclose(result[name], values, 1e-4, 1e-4)
    first, other, again = expected["observations"].swapaxes(0, 1)
    assert_allclose(first, again, atol=1e-5)
    assert np.abs(first - other).max() > 1e-3
    reseeded = agent.imagine(SEEN, TAKEN, plans, samples=5, seed=4)
    assert np.abs(reseeded["observations"] - expected["observations"]).max() > 1e-3


def total(model, seen, taken, plan):
    future = model.rollout(model.encode(seen, taken), plan, samples=1)
    return tf.reduce_sum(future["observations"])


def gradients(model, *inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        value = total(model, *inputs)
    return tape.gradient(value, inputs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        pytest.param(lambda f: tf.function(f, jit_compile=True), marks=pytest.mark.slow),
        lambda f: tf.function(
            f, input_signature=[tf.TensorSpec([None, *x.shape[1:]]) for x in (SEEN, TAKEN, PLAN)]
        ),
    ],
    ids=["eager", "xla", "unknown_batch"],
)
def test_gradients_equal_finite_differences(agent, wrap):
    model, inputs = agent.world_model, [SEEN, TAKEN, PLAN]
    found = wrap(lambda *x: gradients(model, *x))(*map(tf.constant, inputs))
    for index, gradient in enumerate(found):
        nudge = 3e-3 * np.sign(gradient)
        up, down = (
            total(model, *inputs[:index], inputs[index] + x, *inputs[index + 1 :])
            for x in (nudge, -nudge)
        )
        assert up - down > 1e-4
        assert_allclose(up - down, 2 * np.sum(gradient * nudge), rtol=0.05)


def test_the_dream_reports_novelty(agent):
    dream = agent.as_env()
    dream.reset(seed=0, options={"observation": SEEN[0, 0]})
    assert dream.step([0.5, -0.25])[4] == {"novelty": 0.75}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, _: a.imagine(SEEN, TAKEN, PLAN, samples=10**12), "samples is .* 100,000"),
        (lambda a, _: a.imagine(SEEN, TAKEN, PLAN, samples=0), "samples is 0"),
        (lambda a, _: a.imagine(SEEN, TAKEN, np.ones([2, 10**5, 1, 2]), samples=10**5), "GiB"),
        (lambda a, _: a.world_model.encode(SEEN[0], TAKEN[0]), "add an axis"),
        (lambda a, _: a.world_model.encode(SEEN, PLAN), r"expected \[2, 2\]"),
        (lambda a, _: a.world_model.encode(SEEN * np.nan, TAKEN), "NaN"),
        (lambda a, _: a.world_model.encode(SEEN), "needs actions"),
        (lambda a, _: a.world_model.rollout(SEEN, PLAN), "encode returned"),
        (lambda a, state: a.world_model.rollout(state, PLAN[:1]), "B is 2"),
        (lambda a, state: a.world_model.rollout(state, PLAN, samples=-1), "samples is -1"),
    ],
)
def test_wrong_input_is_refused(agent, call, message):
    state = agent.world_model.encode(SEEN, TAKEN)
    with pytest.raises(tfwm.UsageError, match=message):
        call(agent, state)


@pytest.mark.slow
def test_choices_and_images_keep_their_types_through_samples_and_gradients():
    image = Box(0, 255, (16, 16, 3), np.uint8)
    fields = Dict(x=Box(-9, 9, (3,)), mode=Discrete(3, start=5), image=image)
    actions = Dict(push=Box(-1, 1, (2,)), gear=Discrete(2))
    agent = shaken(Base(fields, actions), jit="auto")
    seen = {"x": SEEN[:1, :1], "mode": [[6]], "image": np.zeros([1, 1, 16, 16, 3], np.uint8)}
    plan = {"push": tf.constant(PLAN[:1]), "gear": [[0, 1, 1, 0]]}
    state = agent.predict({key: np.array(x)[0] for key, x in seen.items()})[1]
    pooled = agent.imagine(state=state, future_actions=plan, samples=1000)
    many = {key: np.repeat(x, 1000, 0) for key, x in plan.items()}
    modes = agent.imagine(state=state.repeat(1000, 0), future_actions=many)["observations"]["mode"]
    differing = (modes != pooled["observations"]["mode"]).mean(0, keepdims=True)
    assert_allclose(pooled["observations_std"]["mode"], differing, atol=0.08)
    assert 0 < differing.max() < 0.7
    with tf.GradientTape() as tape:
        tape.watch(plan["push"])
        future = agent.world_model.rollout(agent.world_model.encode(seen), plan, samples=3)
    assert future["observations"]["image"].dtype == pooled["observations"]["image"].dtype == "uint8"
    assert_array_equal(np.abs(tape.gradient(future["observations"]["x"], plan["push"])) > 0, True)
