"""Users' environments, as they are, through training and acting."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete

import tfwm
from tests.helpers import (
    TOYS,
    cli,
    quick_first,
    random_replay,
    same_weights,
    tiny_agent,
    train_words,
)
from tests.toy_envs import (
    Base,
    InPlace,
    MixedObservations,
    OldStep,
    Stacked,
    Toy,
    UnusualAction,
    UnusualImage,
    WrongShape,
    unusual_action_spaces,
)
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions
from tfwm.ops.nests import each
from tfwm.train.collector import Collector

SLOW = pytest.mark.slow


@pytest.mark.slow
def test_an_instance_a_factory_and_an_import_path_train_alike():
    results = []
    for source, settings in [
        (Toy(length=7), {}),
        (lambda: Toy(length=7), {}),
        (f"{TOYS}:Toy", {"task_args": {"length": 7}}),
    ]:
        agent = tiny_agent(source, **settings)
        assert agent.fit(source, steps=70, verbose=0).history["train_length"] == [7]
        results.append(agent.get_weights())
    assert same_weights(results[0], results[1]) and same_weights(results[0], results[2])


def test_training_announces_its_encoders_and_resizing(tmp_path, capsys):
    assert cli(*train_words(tmp_path, "--steps", 0, task=f"{TOYS}:UnusualImage")) == 0
    assert "CNN, resized from 50x70 to 64x64" in capsys.readouterr().err


def test_mixed_observations_are_treated_alike_everywhere(tmp_path):
    env = MixedObservations()
    with pytest.raises(tfwm.UsageError, match="note"):
        tiny_agent(env)
    agent = tiny_agent(env, **{"observation.exclude": ["note"]})
    assert agent.fit(env, steps=70, verbose=0).history["train_return"] == [20]
    observation = env.reset(seed=0)[0]
    action, _ = agent.predict(observation)
    np.testing.assert_array_equal(action, agent.predict(dict(reversed(observation.items())))[0])
    assert agent.evaluate(MixedObservations(reverse=True), 1)["mean_return"] == 20

    agent.export(tmp_path / "export")
    serve = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    inputs = {
        k: v[None]
        for k, v in agent._assembly.tasks[0].spaces.flatten_observation(observation).items()
    }
    assert {"obs_reward", "obs_arm_grip", "obs_cameras_wrist"} <= inputs.keys()
    state = np.zeros([1, serve.structured_outputs["state"].shape[1]], np.float32)
    served = serve(**inputs, state=state, is_first=np.array([True]))
    np.testing.assert_allclose(served["action"][0], action, atol=1e-5)


@pytest.mark.parametrize(
    "kind", quick_first(1, ["grey", "depth", "large", "channels_first", "flags"])
)
def test_unusual_images_train_and_come_back_in_their_own_shape(kind):
    env = UnusualImage(kind)
    agent = tiny_agent(env)
    assert np.isfinite(agent.fit(env, steps=70, verbose=0).history["loss"]).all()
    future = agent.imagine(env.reset(seed=0)[0][None], None, np.zeros((2, 1)))["observations"]
    assert (future.shape[1:], future.dtype) == (
        env.observation_space.shape,
        env.observation_space.dtype,
    )


@pytest.mark.parametrize(
    "env", [MixedObservations(text=False), UnusualImage("depth"), UnusualImage("channels_first")]
)
def test_decoding_undoes_encoding(env):
    size = max(getattr(env.observation_space, "shape", None) or [16])
    codec = tiny_agent(env, **{"observation.image_size": size})._assembly.codecs[0].observations
    rows = random_replay(env, 30).read(0, 30)
    columns = {key: tf.constant(rows[key][:, 0]) for key in (*codec.images, *codec.vectors)}
    codec.update(columns)
    encoded = codec.encode(columns)
    assert max(np.abs(part).max() for part in encoded.values()) < 3
    for key, decoded in codec.decode(encoded).items():
        if key != "obs_cameras_wrist":  # It is resized, which loses detail.
            np.testing.assert_allclose(decoded, columns[key], atol=1e-3)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    ("shape", "to_last"),
    [
        ((4, 16, 16), (1, 2, 0)),
        ((4, 16, 16, 3), (1, 2, 0, 3)),
        ((4, 3, 16, 16), (2, 3, 0, 1)),
        ((16, 16, 3, 4), (0, 1, 2, 3)),
    ],
)
def test_stacked_frames_become_channels_and_come_back(shape, to_last, dtype):
    env = Stacked(shape, dtype)
    codec = tiny_agent(env)._assembly.codecs[0].observations
    stack = env.observe()
    columns = {"obs": tf.constant(stack[None])}
    codec.update(columns)
    encoded = codec.encode(columns)
    assert encoded.keys() == {"image"}
    expected = stack.transpose(to_last).reshape(16, 16, -1)
    assert np.corrcoef(np.ravel(encoded["image"]), expected.ravel())[0, 1] > 0.98
    np.testing.assert_allclose(codec.decode(encoded)["obs"][0], stack, atol=1e-2)


@pytest.mark.parametrize(
    ("shape", "dtype"), quick_first(1, [((2, 20, 24, 3), "uint8"), ((2, 3, 20, 24), "float32")])
)
def test_frame_stacks_train_film_imagine_and_export(shape, dtype, tmp_path):
    env = Stacked(shape, dtype)
    agent = tiny_agent(env, eval_eps=1, video=True)
    history = agent.fit(
        env, steps=70, validation_data=Stacked(shape, dtype), logdir=tmp_path / "run", verbose=0
    )
    assert np.isfinite(history.history["loss"]).all()
    assert len(list(tmp_path.glob("run/videos/*70.gif"))) == 2
    observation = env.reset(seed=0)[0]
    future = agent.imagine(observation[None], None, np.zeros((2, 1)))["observations"]
    assert (future.shape, future.dtype) == ((2, *shape), dtype)

    agent.export(tmp_path / "export")
    serve = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    state = np.zeros([1, serve.structured_outputs["state"].shape[1]], np.float32)
    served = serve(obs=observation[None], state=state, is_first=np.array([True]))
    np.testing.assert_allclose(served["action"][0], agent.predict(observation)[0], atol=1e-5)


@pytest.mark.parametrize("layouts", [{}, {"obs": "vector"}])
def test_a_dataset_of_frame_stacks_is_read_as_its_environment_is(layouts):
    env = Stacked((2, 16, 16, 3))
    data = tfwm.Dataset.from_arrays(
        np.array([env.observe() for _ in range(40)]),
        np.linspace(-1, 1, 40, dtype=np.float32)[:, None],
        timeouts=np.arange(1, 41) % 20 == 0,
    )
    agent = tiny_agent(data, "diffusion_bc", **{"observation.layouts": layouts})
    assert agent._assembly.tasks[0].spaces.has_images == (not layouts)
    assert np.isfinite(agent.fit(data, updates=2, verbose=0).history["loss"]).all()
    assert agent.evaluate(env, 1)["mean_return"] == 20


@pytest.mark.parametrize("kind", quick_first(2, unusual_action_spaces()))
def test_every_action_is_legal_and_the_whole_range_is_reachable(kind):
    env = UnusualAction(kind)
    assembly = tiny_agent(env, behavior="random")._assembly
    collector = Collector(open_group(env, EnvOptions()), np.random.default_rng(0))
    while len(env.actions) < 1000:  # The environment refuses illegal actions.
        collector.step(None if len(env.actions) < 500 else assembly.policy("sample"))
    spaces, codec = assembly.tasks[0].spaces, assembly.codecs[0].actions
    taken = np.array([spaces.flatten_action(action) for action in env.actions])
    slack = 0.08 * (codec.high - codec.low)
    for part in (taken[:500], taken[500:]):  # The prefill, then the policy.
        assert (part.min(0) <= codec.low + slack).all() and (
            part.max(0) >= codec.high - slack
        ).all()
    encoded = codec.encode(tf.constant(taken))
    np.testing.assert_allclose(codec.decode(encoded), taken, atol=1e-4)


@SLOW
@pytest.mark.parametrize("method", [[], ["mppi"], ["tdmpc2"]])
@pytest.mark.parametrize("kind", ["multi_discrete", "dict", "equal"])
def test_learners_train_on_unusual_actions(method, kind):
    env = UnusualAction(kind)
    history = tiny_agent(env, *method).fit(env, steps=90, verbose=0).history
    assert np.isfinite(history["loss"]).all() and len(env.actions) == 90


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (WrongShape(), r"\[8\].*\[7\]"),
        (OldStep(), "4"),
        (UnusualAction("infinite"), "(?i)infinite|finite"),
    ],
)
def test_a_broken_contract_fails_at_once(env, message):
    with pytest.raises(tfwm.UsageError, match=message):
        tiny_agent(env).fit(env, steps=2, verbose=0)


@pytest.fixture(scope="module")
def grid_agent():
    fields = Dict(grid=Box(0, 1, (16, 16), np.uint8), mode=Discrete(3, start=1))
    return tiny_agent(Base(fields, Discrete(3)))


READING = {"grid": np.eye(16, dtype=np.uint8), "mode": 1}


def test_bytes_are_scaled_from_their_declared_range(grid_agent):
    codec = grid_agent._assembly.codecs[0].observations
    encoded = codec.encode(
        {"obs_grid": tf.constant([READING["grid"]]), "obs_mode": tf.constant([1])}
    )
    np.testing.assert_array_equal(encoded["image"][0, ..., 0], np.eye(16) - 0.5)
    np.testing.assert_array_equal(codec.decode(encoded)["obs_grid"][0], np.eye(16))


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({"mode": 0}, {}, "mode holds 0.*from 1 to 3"),
        ({"mode": 4}, {}, "mode holds 4"),
        ({"mode": 1.5}, {}, "mode holds 1.5"),
        ({"mode": np.int64(2**32 + 1)}, {}, "mode"),
        ({"grid": 255 * READING["grid"]}, {}, "grid holds 255.*from 0 to 1"),
        ({"grid": READING["grid"] / 2}, {}, "grid holds 0.5"),
        ({}, {"previous_action": 3}, "previous_action holds 3"),
    ],
)
def test_predict_refuses_values_outside_their_space(grid_agent, fields, arguments, message):
    with pytest.raises(tfwm.UsageError, match=message):
        grid_agent.predict(READING | fields, **arguments)


def test_a_state_that_is_not_finite_is_refused_unless_the_episode_starts(grid_agent):
    action, state = grid_agent.predict(READING)
    with pytest.raises(tfwm.UsageError, match="state holds NaN"):
        grid_agent.predict(READING, state * np.nan)
    with pytest.raises(tfwm.UsageError, match="state holds NaN"):
        grid_agent.imagine(state=state * np.nan, future_actions=[0])
    np.testing.assert_equal(grid_agent.predict(READING, state * np.nan, True), (action, state))


def test_a_task_without_masks_has_no_mask_head_but_predict_honours_one(grid_agent):
    assert not [name for name in grid_agent._assembly.get_weights() if "mask" in name]
    for choice, mask in enumerate(np.eye(3, dtype=bool)):
        assert grid_agent.predict(READING, action_masks=mask)[0] == choice


def test_an_observation_overwritten_in_place_leaves_history_intact():
    np.testing.assert_array_equal(random_replay(InPlace(), 5).read(0, 5)["obs"][:, 0, 0], range(5))


def test_history_repeats_the_first_observation_of_an_episode():
    env = InPlace(length=4)
    settings = {"offline.history": 3, "observation.normalize": "none", "batch_size": 64}
    assembly = tiny_agent(env, "diffusion_bc", **settings)._assembly
    rows = each(tf.constant, assembly.sample([[random_replay(env, 20)]], np.random.default_rng(0)))
    trained_on = {
        tuple(row) for row in assembly.encode(rows)[0].observation["vector"][:, 0, ::3].numpy()
    }
    expected = [(0, 0, 0), (0, 0, 1), (0, 1, 2), (1, 2, 3), (2, 3, 4)]
    assert trained_on == set(expected)

    policy = assembly.policy("evaluate")
    state = policy.initial(1) + 9
    for time, stack in enumerate(expected):
        observation = {"obs": np.full((1, 3), time, np.float32)}
        state = policy(observation, state, np.array([time == 0]))[1]
        assert tuple(state[0, [3, 6]]) == stack[1:]
