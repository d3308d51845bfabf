"""The world model in users' hands: samples, novelty, gradients and its export."""

import json
import runpy

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tfwm
from tests.export.test_export import runner
from tests.helpers import ROOT, cli, quick_first, random_replay, tiny_agent, toy_dataset, train_on
from tests.toy_envs import Base, Box, Dict, Discrete, Toy
from tfwm.export.graph import ServedModel, served
from tfwm.export.verification import verify
from tfwm.models.rssm import RSSM
from tfwm.models.world_model import DreamerModel

RNG = np.random.default_rng(0)
SEEN, TAKEN, PLAN = (
    RNG.uniform(-0.9, 0.9, shape).astype(np.float32) for shape in ([2, 3, 3], [2, 2, 2], [2, 4, 2])
)


@pytest.fixture(scope="module", autouse=True)
def novelty_is_the_size_of_the_action():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RSSM, "knows_limits", True)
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


def test_a_policy_is_served_with_the_novelty_of_its_action(agent):
    state = np.zeros_like(agent.predict(SEEN[:, 0])[1])
    inputs = {"obs": SEEN[:, 0], "state": state, "is_first": [True, True]}
    outputs = served(agent._assembly, 0)(**{key: tf.constant(x) for key, x in inputs.items()})
    assert_allclose(outputs["novelty"], np.abs(outputs["action"]).sum(-1), 1e-5)


@pytest.mark.parametrize("format", quick_first(1, ["onnx", "litert", "savedmodel"]))
def test_the_model_of_a_log_without_rewards_exports(format, tmp_path):
    agent = shaken(data := toy_dataset(rewards=False))
    if format == "savedmodel":
        agent.fit(data, updates=1, verbose=0)
    agent.save(tmp_path / "run")
    out = tmp_path / "model"
    assert cli("export", tmp_path / "run", out, "--part", "model", "--format", format) == 0
    observe = runner(out, format, "serving_default" if format == "onnx" else "filter")
    step = runner(out, format, "step")
    description = out / "assets.extra/tfwm.json" if out.is_dir() else out.with_suffix(".json")
    state = np.ones([1, json.loads(description.read_text())["state_size"]], np.float32)
    for time in range(3):
        inputs = {"obs": SEEN[:1, time], "previous_action": TAKEN[:1, time - 1]}
        state = observe(**inputs, state=state, is_first=np.array([time == 0]))["state"]
    latent = tf.nest.flatten(agent.world_model.encode(SEEN[:1], TAKEN[:1]))
    assert_allclose(state[0, 2:], np.concatenate([x[0].numpy().ravel() for x in latent]), 0, 1e-4)

    streams = [np.hstack([[[index]], state[:, 1:]], dtype=np.float32) for index in range(300)]
    futures = [step(state=x, action=PLAN[:1, 0]) for x in streams]
    readings = np.concatenate([future["obs"] for future in futures])
    expected = agent.imagine(SEEN[0], TAKEN[0], PLAN[0, :1], samples=1000)
    spread = expected["observations_std"][0]
    assert (np.abs(readings.mean(0) - expected["observations"][0]) < 0.3 * spread).all()
    assert_allclose(readings.std(0), spread, 0.3)
    assert_allclose(futures[0]["novelty"], expected["novelty"], 1e-4)
    spoilt = step(state=state, action=np.float32([[np.nan, 0]]))
    assert spoilt["fault"] and not futures[0]["fault"]
    assert all(np.isfinite(x).all() for x in spoilt.values())


def test_the_check_fails_a_model_whose_predictions_are_off(agent):
    live = ServedModel(agent._assembly.imagination)

    def serve(name, inputs):
        outputs = {
            k: x.numpy() for k, x in live(**tf.nest.map_structure(tf.constant, inputs)).items()
        }
        return outputs | ({"obs": outputs["obs"] + 0.1} if name == "step" else {})

    with pytest.raises(tfwm.RunError, match=r"step does not reproduce .*obs is off by 0\.1"):
        verify(live, serve, rows=1)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "litert", "savedmodel"])
def test_a_model_of_images_and_choices_exports(format, tmp_path):
    agent = shaken(Toy("both", "mixed"), **{"rssm.classes": 4})
    agent.export(tmp_path / "model", format, part="model")
    state = np.zeros([1, ServedModel(agent._assembly.imagination).flat.size], np.float32)
    step = runner(tmp_path / "model", format, "step")
    good, bad = (
        step(state=state, action_push=PLAN[:1, 0], action_gear=np.int32([x])) for x in (0, -1)
    )
    assert good["obs_image"].dtype == np.uint8 and bad["fault"] and not good["fault"]
    assert_array_equal(good["state"], bad["state"])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "litert", "savedmodel"])
def test_every_format_of_a_policy_has_the_novelty(agent, format, tmp_path):
    agent.export(tmp_path / "policy", format)
    state = agent.predict(SEEN[:1, 0])[1]
    run = runner(tmp_path / "policy", format)
    outputs = run(obs=SEEN[:1, 1], state=state, is_first=np.array([False]))
    assert_allclose(outputs["novelty"], np.abs(outputs["action"]).sum(-1), 1e-4)


@pytest.mark.slow
def test_the_example_fits_actions_that_come_closer_in_the_real_task():
    example, env = runpy.run_path(ROOT / "examples/fit_actions.py"), gymnasium.make("Pendulum-v1")
    sizes = {"network.units": 64, "rssm.deter": 64, "rssm.hidden": 64, "batch_size": 16}
    agent = tiny_agent(env, jit=True, **sizes, **{"rssm.classes": 0, "world_model.lr": 3e-3})
    train_on(agent, random_replay(env, 3000), 1000)

    def miss(plan):
        env.reset(seed=0)
        env.unwrapped.state[:] = np.pi, 0
        return abs([env.step(torque)[0][2] for torque in plan][-1] - example["SPEED"])

    model = agent.world_model
    plan = example["fit_actions"](model, model.encode([[[-1.0, 0.0, 0.0]]])).numpy()
    assert miss(plan) < 0.5 * miss(0 * plan)
