"""Users' own behaviours, encoders, dynamics, methods and callbacks."""

import os
import re

import numpy as np
import pytest
import tensorflow as tf

import tfwm
from examples.own_dynamics import Transformer
from examples.own_encoder import TwoCameras
from tests.api import own_parts as parts
from tests.helpers import (
    ROOT,
    cli,
    metrics_of,
    named_weights,
    python,
    quick_first,
    random_replay,
    tiny_agent,
    toy_dataset,
    train_on,
    train_words,
)
from tests.toy_envs import Toy
from tfwm.config.loading import load_config

EXAMPLES = ROOT / "examples"
SMALL = {"observation": {"image_size": 16}}
TRANSFORMER = {"world_model": {"dynamics": f"{EXAMPLES}/own_dynamics.py:Transformer"}}


@pytest.mark.slow
def test_plain_variables_and_keras_layers_are_trained_saved_and_transferred(tmp_path):
    env = Toy()
    agent, observation = tiny_agent(env, behavior=parts.Plain), env.reset(seed=0)[0]
    before = named_weights(agent)
    train_on(agent, random_replay(env), 150)
    after = named_weights(agent)
    own = {name for name in after if name.startswith("task/") and "optimizer" not in name}
    moved = {name for name in own if not np.array_equal(before[name], after[name])}
    assert moved == {"task/offset", "task/head/0", "task/head/1"}
    assert own - moved == {"task/layers/frozen/0", "task/layers/frozen/1"}
    action = agent.predict(observation)[0]
    np.testing.assert_allclose(action, 0.5, atol=0.2)

    agent.save(tmp_path)
    np.testing.assert_array_equal(tfwm.load(tmp_path).predict(observation)[0], action)
    heir = named_weights(tiny_agent(env, behavior=parts.Plain, init_from=tmp_path, seed=1))
    assert all(np.array_equal(heir[name], after[name]) for name in own)


@pytest.mark.parametrize(
    ("part", "problem"),
    quick_first(
        1,
        [
            (parts.UsesAGlobal, "none of them holds.*stray"),
            (parts.MakesLayersLate, "in the constructor"),
            (parts.HasAnIdleWeight, "No gradient reaches task/offset"),
            (parts.LearnsOutsideVariables, "differently once saved"),
        ],
    ),
)
def test_a_faulty_part_is_named(part, problem):
    with pytest.raises(tfwm.UsageError, match=problem):
        tfwm.check_agent(Toy(), behavior=part)


def test_cloning_through_a_frozen_backbone_conforms():
    network = {"encoder": parts.TinyBackbone}
    frames = {
        name: np.random.default_rng(0).integers(256, size=(60, 16, 16, 3), dtype="u1")
        for name in "ab"
    }
    data = tfwm.Dataset.from_arrays(
        frames, np.linspace(-1, 1, 60)[:, None], timeouts=np.arange(60) % 10 == 9
    )
    tfwm.check_agent(data, method=f"{EXAMPLES}/own_method.py:Cloning", network=network, **SMALL)


def test_cloning_takes_under_sixty_lines():
    path = EXAMPLES / "own_method.py"
    assert len(path.read_text().splitlines()) < 60


@pytest.mark.parametrize(
    ("env", "configs", "settings"),
    quick_first(
        0,
        [
            (Toy, ["plan2explore", "mppi"], TRANSFORMER),
            (Toy, [], {"expl_behavior": f"{EXAMPLES}/own_explorer.py:Distillation"}),
            (Toy, ["model_loss", "mppi"], {"mppi": {"guide": parts.Constant}}),
            (Toy, ["tdmpc2"], {"network": {"encoder": parts.Spy}}),
            (toy_dataset(), ["idql"], {"network": {"encoder": parts.Spy, "share_encoder": True}}),
            (toy_dataset(), ["ibc"], {}),
        ],
    ),
)
def test_parts_conform(env, configs, settings):
    tfwm.check_agent(env, configs, **settings)


@pytest.mark.slow
def test_the_pretrained_resnet_conforms():
    tfwm.check_agent(TwoCameras, network={"encoder": f"{EXAMPLES}/own_encoder.py:Pretrained"})


def test_an_encoder_sees_each_camera_and_knows_when_it_trains():
    env, network = TwoCameras(), {"encoder": parts.Spy, "encoder_args": {"size": 5}}
    agent = tiny_agent(env, network=network)
    assert agent._assembly.learner.model.encoder.size == 5
    tf.config.run_functions_eagerly(True)  # As the manual says to, for debugging.
    try:
        observation = env.reset(seed=0)[0]
        observation["top"][:] = 255
        agent.predict(observation)
        views, training = parts.Spy.calls[-1]
        assert not training and list(views.cameras) == ["front", "top"]
        assert np.min(views.cameras["front"]) == 0 and np.all(views.cameras["top"] == 1)
        train_on(agent, random_replay(env, 20), 1)
        assert parts.Spy.calls[-1][1]
    finally:
        tf.config.run_functions_eagerly(False)


def test_a_frozen_encoder_is_made_once_and_never_changes():
    network = {"encoder": parts.Spy, "freeze_encoder": True}
    agent = tiny_agent(data := toy_dataset(), "idql", network=network)
    before = {name: x for name, x in named_weights(agent).items() if "encoder" in name}
    agent.fit(data, updates=2, verbose=0)
    assert len(before) == 5  # A kernel, and the batch norm's four.
    assert all(np.array_equal(x, named_weights(agent)[name]) for name, x in before.items())


def test_the_transformers_cache_gives_what_its_whole_window_gives():
    config = load_config([], {"world_model.dynamics_args": {"layers": 2, "context": 3}})
    core = Transformer(tfwm.Scope(), config, tfwm.Shapes(3, None, 2, (), (0.9,)), 3)
    action, embed = (tf.random.stateless_normal([2, 7, n], [0, n]) for n in (2, 3))
    is_first = tf.constant(np.arange(14).reshape(2, 7) == 10)
    noise = tfwm.Noise(tf.range(2)).expand(7)
    seen = core.observe_sequence(action, embed, is_first, noise)
    starts = core.starts(seen.states, slice(None))
    for t in (1, 2, 4, 6):
        state = tf.nest.map_structure(lambda x, t=t: x[:, t - 1], starts)
        state = core.observe(state, action[:, t], embed[:, t], tfwm.Noise(noise.keys[:, t]))
        np.testing.assert_allclose(core.features(state), seen.features[:, t], atol=1e-4)


def test_a_registered_method_states_its_needs():
    tfwm.register_method("mine", f"{EXAMPLES}/own_method.py:Cloning", needs_dataset=True)
    with pytest.raises(tfwm.UsageError, match="dataset"):
        tiny_agent(Toy(), method="mine").fit(Toy(), steps=10)
    with pytest.raises(tfwm.UsageError, match="no fact 'need_rewards'"):
        tfwm.register_method("other", object, need_rewards=False)
    with pytest.raises(tfwm.UsageError, match="cannot be called"):
        tfwm.register_method("TDMPC2", object)


def test_nothing_branches_on_a_methods_name():
    branch = re.compile(r"\.method (==|!=|in|not in) ")
    assert [path for path in ROOT.glob("tfwm/**/*.py") if branch.search(path.read_text())] == []


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_examples_use_only_public_names(path):
    used = re.findall(r"\btfwm\.([A-Za-z_]+)", path.read_text())
    assert set(used) <= {*tfwm.__all__, "json"}


@pytest.mark.slow
def test_a_callback_from_the_command_line_gets_every_figure_and_video(tmp_path):
    words = ["--callbacks", "tests.api.own_parts:Recorder", "--callback_args", "{label: a}"]
    words += ["--task_args", "{observation: image}", "--observation.image_size", 16]
    assert cli(*train_words(tmp_path, *words)) == 0
    heard = [{"a": figures.keys()}[label] for label, figures in parts.Recorder.lines]
    assert heard == [line.keys() for line in metrics_of(tmp_path)]
    assert {video[1:] for video in parts.Recorder.videos} == {(np.dtype("uint8"), 4)}
    assert len(parts.Recorder.videos) >= len(list((tmp_path / "videos").iterdir())) > 1


@pytest.mark.slow
def test_mlflow_logs_from_the_command_line(tmp_path):
    store = {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "1"}
    words = ["--callbacks", f"{EXAMPLES}/own_logger.py:MLflow", "--observation.image_size", 16]
    words = train_words(tmp_path / "run", *words, "--task_args", "{observation: image}")
    python("-m", "tfwm", *words, env=os.environ | store | {"DO_NOT_TRACK": "true"})
    (logged,) = tmp_path.glob("store/*/*/metrics/eval_return")
    returns = [
        line["eval_return"] for line in metrics_of(tmp_path / "run") if "eval_return" in line
    ]
    assert np.loadtxt(logged, ndmin=2)[:, 1] == pytest.approx(returns)
    assert list(tmp_path.glob("store/*/*/artifacts/videos/*.gif"))
