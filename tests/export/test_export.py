import json
import shutil
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tfwm
from tests.agents.test_masking import Turns
from tests.helpers import RSSM, cli, python, quick_first, random_replay, tiny_agent
from tests.toy_envs import Base, Box, Dict, Discrete, MultiDiscrete, Toy
from tfwm.export import verification
from tfwm.export.graph import served, signatures


def heading(observation, action, context):
    return -tf.square(tf.atan2(observation[:, 1], observation[:, 0]) - action[:, 0])


def speed(observation, action, context):
    return tf.norm(action, axis=-1) - 0.9


def track(observation, action, context):
    return -tf.reduce_sum(tf.square(action - context), -1)


CHUNKS = {"offline": {"history": 2, "chunk": 4, "execute": 3}}
CASES = {
    "actor": ([], Toy(), RSSM),
    "pixels": (
        ["plan2explore"],
        Toy("image", "discrete"),
        {"jit": "auto", "rssm.act_on": "sample"},
    ),
    "tdmpc2": (["tdmpc2"], Toy(), {"jit": "auto", "tdmpc2.critics": 5}),
    "diffusion": (["diffusion_bc"], Toy(), CHUNKS),
    "model_loss": (["model_loss"], Toy(), {"jit": "auto"}),
    "random": ([], Toy(), {"behavior": "random"}),
    "rssm_planner": (["mppi"], Toy(), {}),
    "aimed": (["dreamer_v1"], Toy(), {"mppi": {"objective": heading, "constraint": speed}}),
    "dreamer_v1": (["dreamer_v1"], Toy(), {}),
    "dreamer_v3": (["dreamer_v3"], Toy("image"), {}),
    "prior": (["tdmpc2"], Toy("image"), {"behavior": "actor_critic"}),
    "flow": (["flow_bc"], Toy(), {"offline": {"chunk": 5, "execute": 2, "latency": 3}}),
    "q_chunking": (["q_chunking"], Toy(), {}),
    "ranking": (["ibc"], Toy(), {"ibc.optimizer": "ranking"}),
    "idql": (["idql"], Toy(), {}),
    "ibc": (["ibc"], Toy(), {"ibc.optimizer": "derivative_free"}),
    "langevin": (["ibc"], Toy(), {"ibc.optimizer": "langevin"}),
    "autoregressive": (["ibc"], Toy(), {"ibc.optimizer": "autoregressive"}),
}
QUICK = list(CASES)[:2]


def build(name, **settings):
    """An agent whose weights are shaken, since heads that start at zero would hide mistakes."""
    presets, env, own = CASES[name]
    agent, rng = tiny_agent(env, *presets, **own, **settings), np.random.default_rng(0)
    for variable in agent._assembly.scope.variables.values():
        if variable.trainable:
            variable.assign_add(rng.normal(0, 0.2, variable.shape).astype(np.float32))
    return agent, env


class Scaled(tfwm.Behavior):
    """Quick to export. Its `gain` is no variable, so a rebuilt agent does not have it."""

    def __init__(self, scope, config, model):
        super().__init__()
        self.model, self.gain = model, 1.0

    def act(self, state, carry, noise, *, sample):
        return self.squash(self.gain * self.model.features(state)[:, :2]), carry

    def squash(self, x):
        return tf.tanh(x)


class Compiled(Scaled):
    def squash(self, x):
        inner = tf.function(tf.tanh, jit_compile=True)
        return tf.function(lambda x: tf.cond(x[0, 0] > 0, lambda: inner(x), lambda: -inner(x)))(x)


class Exotic(Scaled):
    def squash(self, x):
        return tf.tanh(tf.math.digamma(2 + tf.abs(x)))


def with_behavior(kind, **settings):
    tfwm.register_behavior(kind.__name__, kind)
    return tiny_agent(Toy(), behavior=kind.__name__, **settings)


@pytest.fixture(scope="module")
def agent():
    return build("actor")[0]


@pytest.fixture(scope="module")
def exported(agent, tmp_path_factory):
    agent.export(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def unchecked(monkeypatch):
    """For tests of where files go, which need not compare them with the agent."""
    for module in ("saved_model", "litert"):
        monkeypatch.setattr(f"tfwm.export.{module}.verify", lambda *_, **__: None)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def record(agent, env):
    """Twenty steps of three rows that reset at different times, and what `predict` did."""
    observations = random_replay(env).sample(3, 20, np.random.default_rng(0))["obs"].swapaxes(0, 1)
    steps = {"obs": observations, "is_first": np.arange(20)[:, None] % [11, 7, 20] == 0}
    for rows in (1, 3):
        state, actions = None, []
        for observation, is_first in zip(observations, steps["is_first"], strict=True):
            action, state = agent.predict(observation[:rows], state, is_first[:rows])
            actions.append(action)
        steps[f"action{rows}"] = np.array(actions)
    assert len(np.unique(steps["action3"])) > 1
    return steps


@pytest.mark.parametrize("names", [QUICK, pytest.param(list(CASES)[2:], marks=pytest.mark.slow)])
def test_tensorflow_alone_reproduces_predict(names, exported, tmp_path):
    for name in names:
        agent, env = build(name)
        if name == "actor":
            shutil.copytree(exported, tmp_path / name / "model")
        else:
            agent.export(tmp_path / name / "model")
        assert b"_XlaMustCompile" not in (tmp_path / name / "model/saved_model.pb").read_bytes()
        np.savez(tmp_path / name / "steps.npz", **record(agent, env))
    errors = json.loads(python(Path(__file__).with_name("serve_exports.py"), *tmp_path.iterdir()))
    assert len(errors) == 2 * len(names)
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize("name", quick_first(1, list(CASES)))
def test_litert_reproduces_predict_with_built_in_operators(name, tmp_path):
    agent, env = build(name)
    agent.export(tmp_path / "policy.tflite", "litert")
    steps = record(agent, env)
    run = Interpreter(str(tmp_path / "policy.tflite")).get_signature_runner("serving_default")
    size = json.loads((tmp_path / "policy.tflite.json").read_text())["state_size"]
    outputs = {"state": np.zeros([1, size], np.float32)}
    for t in range(20):
        outputs = run(
            obs=steps["obs"][t, :1], is_first=steps["is_first"][t, :1], state=outputs["state"]
        )
        np.testing.assert_allclose(outputs["action"], steps["action1"][t], atol=2e-3)


def runner(path, format, signature="serving_default"):
    """A signature as a function from NumPy to NumPy, the same for every format."""
    if format == "litert":
        return Interpreter(str(path)).get_signature_runner(signature)
    if format == "savedmodel":
        model = tf.saved_model.load(path)
        return lambda **x: {k: v.numpy() for k, v in model.signatures[signature](**x).items()}
    path = path if signature == "serving_default" else path.with_suffix(f".{signature}")
    session = onnxruntime.InferenceSession(path)
    names = [output.name.removeprefix("next_") for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


# One for each kind of graph. benchmarks/control.py tries every method.
@pytest.mark.parametrize("name", quick_first(1, ["actor", "pixels", "flow", "langevin"]))
def test_onnx_reproduces_predict(name, tmp_path):
    agent, env = build(name)
    agent.export(tmp_path / "policy.onnx", "onnx")
    steps, run = record(agent, env), runner(tmp_path / "policy.onnx", "onnx")
    size = json.loads((tmp_path / "policy.onnx.json").read_text())["state_size"]
    outputs = {"state": np.zeros([3, size], np.float32)}
    for t in range(20):
        outputs = run(obs=steps["obs"][t], is_first=steps["is_first"][t], state=outputs["state"])
        np.testing.assert_allclose(outputs["action"], steps["action3"][t], atol=2e-3)
        assert not outputs["fault"].any()


@pytest.mark.parametrize("format", ["savedmodel", "litert", "onnx"])
@pytest.mark.slow
def test_a_context_is_an_input_and_bad_inputs_are_flagged(format, tmp_path):
    agent = build("actor", mppi={"objective": track, "samples": 64, "context": [0, 0]})[0]
    agent.export(tmp_path / "policy", format)
    run = runner(tmp_path / "policy", format, "with_previous_action")
    obs, goal = np.zeros([1, 3], np.float32), np.float32([[0.5, -0.3]])
    last, state = agent.predict(obs, context=goal)
    inputs = {"obs": obs, "state": state, "is_first": np.array([False]), "previous_action": last}
    inputs["context"] = -goal
    outputs = run(**inputs)
    np.testing.assert_allclose(outputs["action"], -goal, atol=0.35)
    assert not outputs["fault"]
    for key in ("obs", "state", "previous_action", "context"):
        for bad in (np.nan, -np.inf):
            spoilt = inputs[key].copy()
            spoilt[0, -1] = bad
            outputs = run(**inputs | {key: spoilt})
            assert outputs["fault"] and all(np.isfinite(x).all() for x in outputs.values())
    np.testing.assert_allclose(outputs["action"], last, atol=1e-6)


class EveryActivation(tfwm.Encoder):
    def __init__(self, scope, config, shapes):
        super().__init__()
        names = set(dir(keras.activations)) - {"get", "serialize", "deserialize", "threshold"}
        self.functions = [getattr(keras.activations, x) for x in sorted(names) if x[0] != "_"]
        self.functions += [
            lambda x: keras.activations.gelu(x, approximate=True),
            lambda x: keras.activations.relu(x, 0.1, 1.5, 0.2),
        ]
        if hasattr(keras.activations, "threshold"):
            self.functions.append(lambda x: keras.activations.threshold(x, 0.3, -1.0))
        self.dense, self.prelu = keras.layers.Dense(4), keras.layers.PReLU("ones")

    def __call__(self, views, *, training):
        x = 3 * self.dense(views.vector)
        return tf.concat([f(x + i / 100) for i, f in enumerate([*self.functions, self.prelu])], -1)


@pytest.fixture(scope="module")
def mixed():
    """An agent with discrete readings, whose encoder has each of Keras's activations."""
    fields = Dict(x=Box(-9, 9, (3,)), mode=Discrete(3, start=5), keys=MultiDiscrete([2, 4]))
    settings = {"network": {"encoder": EveryActivation}, "task_args": {"password": "hunter2"}}
    return tiny_agent(lambda password: Base(fields), control_hz=20, **settings)


@pytest.mark.parametrize("format", quick_first(1, ["onnx", "litert", "savedmodel"]))
def test_any_activation_exports_and_a_reading_outside_its_space_is_a_fault(format, mixed, tmp_path):
    mixed.export(tmp_path / "policy", format)
    run = runner(tmp_path / "policy", format)
    reading = {"x": np.float32([[1, -2, 0.5]]), "mode": np.int32([7]), "keys": np.int32([[0, 3]])}
    state = mixed.predict(reading)[1]

    def step(first, **changes):
        inputs = {f"obs_{key}": value for key, value in (reading | changes).items()}
        return run(**inputs, state=state, is_first=np.array([first]))

    good, missing = step(False), step(False, x=np.full([1, 3], np.nan, np.float32))
    np.testing.assert_allclose(good["state"], mixed.predict(reading, state)[1], atol=1e-4)
    assert not good["fault"] and np.abs(good["state"] - missing["state"]).max() > 0.01
    for bad in ({"mode": [4]}, {"mode": [-(2**31)]}, {"mode": [8]}, {"keys": [[-1, 3]]}):
        outputs = step(False, **{key: np.int32(value) for key, value in bad.items()})
        assert outputs["fault"]
        np.testing.assert_array_equal(outputs["state"], missing["state"])
    nearest = step(True, mode=np.int32([99]))
    assert nearest["fault"]
    np.testing.assert_allclose(nearest["state"], state, atol=1e-4)
    assert not any(b"hunter2" in content for content in contents(tmp_path).values())


def test_the_description_has_the_timing(mixed):
    assert json.loads(served(mixed._assembly, 0).description)["control_hz"] == 20
    assert json.loads(served(build("flow")[0]._assembly, 0).description)["latency"] == 3


def test_every_signature_needs_the_masks_that_the_agent_learned_with():
    agent = tiny_agent(Turns())
    assert "action_mask" not in served(agent._assembly, 0).input_specs("serving_default")
    agent._assembly.codecs[0].masks_seen.assign(1.0)
    policy = served(agent._assembly, 0)
    shapes = [policy.input_specs(x)["action_mask"].shape for x in signatures(policy.policy)]
    assert shapes == [[None, 3]] * 4


def test_a_full_temporary_folder_is_explained(agent, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    monkeypatch.setattr("tfwm.export.litert.save_signatures", full)
    with pytest.raises(tfwm.RunError, match="temporary folder: No space left"):
        agent.export(tmp_path / "policy.tflite", "litert")


def test_an_export_is_float32_small_and_takes_the_executed_action(tmp_path):
    env = Toy(action="mixed")
    agent = tiny_agent(env, "plan2explore", precision="mixed_bfloat16", **RSSM)
    agent.export(tmp_path / "model")
    model = tf.saved_model.load(tmp_path / "model")
    assert b"BFLOAT16" not in str(model.signatures["serving_default"].graph.as_graph_def()).encode()
    kept = {"/".join(weight.name.split("/")[:2]) for weight in model.weights}
    assert kept == {"inputs/0", "model/encoder", "model/rssm", "task/actor"}

    agent.compile(precision="float32")
    observation = np.zeros((1, 3), np.float32)
    state = agent.predict(observation)[1]
    executed = {"gear": np.int32([2]), "push": np.float32([[1, -1]])}
    expected, after = agent.predict(observation, state, previous_action=executed)
    inputs = {f"previous_action_{name}": value for name, value in executed.items()}
    outputs = model.signatures["with_previous_action"](
        obs=observation, state=state, is_first=np.array([False]), **inputs
    )
    np.testing.assert_allclose(outputs["state"], after, atol=1e-5)
    assert (
        outputs["action_gear"].dtype == tf.int32
        and outputs["action_gear"][0] == expected["gear"][0]
    )


def test_xla_that_a_users_part_asks_for_is_not_demanded(tmp_path):
    with_behavior(Compiled).export(tmp_path / "model")
    graph = tf.compat.v1.saved_model.load(
        tf.compat.v1.Session(graph=tf.Graph()), ["serve"], str(tmp_path / "model")
    ).graph_def
    assert "Tanh" in str(graph) and "_XlaMustCompile" not in str(graph)


@pytest.mark.usefixtures("unchecked")
def test_exporting_again_replaces_only_its_own_files(agent, exported, tmp_path, monkeypatch):
    def save(policy, folder):
        shutil.copytree(exported, folder, ignore=shutil.ignore_patterns("assets.extra"))

    with_behavior(Scaled).export(tmp_path)
    monkeypatch.setattr("tfwm.export.saved_model.save_signatures", save)
    mine = {"notes.txt": b"1", "assets.extra/warmup": b"2", "variables/a": b"3", "b/c": b"4"}
    for name, content in mine.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    before, replace = contents(tmp_path), Path.replace

    def full_disk(source, target):
        if source.parts[-2:] == ("new", "saved_model.pb"):
            raise OSError(28, "No space left on device")
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(tfwm.RunError, match="No space"):
        patch.setattr(Path, "replace", full_disk)
        agent.export(tmp_path)
    assert contents(tmp_path) == before

    monkeypatch.chdir(tmp_path)
    agent.export(".")
    after = contents(tmp_path)
    assert after.keys() == before.keys() and mine.items() <= after.items()
    assert json.loads(after["assets.extra/tfwm.json"])["behavior"] == "actor_critic"
    assert any("task/actor" in weight.name for weight in tf.saved_model.load(tmp_path).weights)


@pytest.mark.parametrize(
    ("mine", "out", "format", "message"),
    [
        ("notes.txt", ".", "savedmodel", "not a tfwm export"),
        ("notes.txt", "notes.txt", "savedmodel", "not a tfwm export"),
        ("notes.txt", "notes.txt/model", "savedmodel", "is a file"),
        ("notes.txt", "notes.txt", "litert", "not a tfwm export"),
        ("notes.txt", "notes.txt/a.tflite", "litert", "is a file"),
        ("policy.json", "policy", "litert", "not a tfwm export"),
        ("a.with_previous_action.onnx", "a.onnx", "onnx", "not a tfwm export"),
        ("notes.txt", "lr[0.1]/model", "savedmodel", "pattern.*change into"),
        ("notes.txt", "a\\b/model", "savedmodel", "pattern.*change into"),
    ],
)
def test_a_bad_destination_is_refused_and_left_alone(mine, out, format, message, agent, tmp_path):
    (tmp_path / mine).write_text("mine")
    with pytest.raises(tfwm.UsageError, match=message):
        agent.export(tmp_path / out, format)
    assert list(tmp_path.iterdir()) == [tmp_path / mine] and contents(tmp_path) == {mine: b"mine"}


@pytest.mark.usefixtures("unchecked")
def test_exports_that_can_live_among_glob_characters_do(agent, tmp_path, monkeypatch, caplog):
    agent.save(run := tmp_path / "lr[0.1]")
    for _ in range(2):  # It may replace its own files.
        assert cli("export", run, run / "policy.tflite", "--format", "litert") == 0
    assert len(Interpreter(str(run / "policy.tflite")).get_signature_list()) == 2

    monkeypatch.chdir(run)
    agent.export("a*b?/c[d/model")
    assert len(tf.saved_model.load("a*b?/c[d/model").signatures) == 2

    agent.export("model[1]")
    assert "Rename the folder" in caplog.text
    assert len(tf.saved_model.load(Path("model[1]").rename("model")).signatures) == 2


@pytest.mark.parametrize(
    ("precision", "format"),
    quick_first(
        2,
        [
            ("mixed_bfloat16", "savedmodel"),
            ("mixed_float16", "litert"),
            ("float32", "savedmodel"),
            ("float32", "litert"),
        ],
    ),
)
@pytest.mark.slow
def test_the_check_is_against_the_live_agent(precision, format, tmp_path):
    agent = with_behavior(Scaled, precision=precision)
    agent.export(tmp_path / "model", format)
    before = contents(tmp_path)
    agent._assembly.learner.behaviors["task"].gain = 1.1
    with pytest.raises(tfwm.RunError, match="does not reproduce the agent"):
        agent.export(tmp_path / "model", format)
    assert contents(tmp_path) == before


@pytest.fixture(scope="module")
def serve(exported):
    model = tf.saved_model.load(exported)
    return lambda name, inputs: {k: v.numpy() for k, v in model.signatures[name](**inputs).items()}


@pytest.mark.parametrize(
    ("signature", "ignored"),
    [
        ("with_previous_action", "previous_action"),
        ("with_previous_action", "is_first"),
        ("serving_default", "state"),
        ("serving_default", "obs"),
    ],
)
def test_the_check_fails_a_signature_that_ignores_an_input(signature, ignored, agent, serve):
    def faulty(name, inputs):
        blank = {ignored: np.zeros_like(inputs[ignored])} if name == signature else {}
        return serve(name, inputs | blank)

    with pytest.raises(tfwm.RunError, match=f"{signature} does not reproduce"):
        verification.verify(agent._assembly.policy("evaluate"), faulty, rows=2)
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    assert not tf.config.functions_run_eagerly()


def test_the_check_fails_an_export_that_misses_a_nan(agent, serve):
    def unguarded(name, inputs):
        return serve(name, inputs | {"obs": np.nan_to_num(inputs["obs"])})

    with pytest.raises(tfwm.RunError, match="does not catch"):
        verification.verify(agent._assembly.policy("evaluate"), unguarded, rows=2)


def test_the_check_forgives_a_tipped_sample_and_runs_without_tf32(agent, serve):
    tf32 = []

    def tipping(name, inputs):
        tf32.append(tf.config.experimental.tensor_float_32_execution_enabled())
        outputs = serve(name, inputs)
        return outputs | {"state": 1 - outputs["state"]} if len(tf32) == 3 else outputs

    verification.verify(agent._assembly.policy("evaluate"), tipping, rows=2)
    assert tf32 == [False] * (verification.CHECKED_STEPS + 2)
    assert tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("name", ["pixels", "tdmpc2", "idql", "langevin"])
def test_samplers_and_argmaxes_pass_the_check_in_16_bits(name, precision, tmp_path):
    build(name, precision=precision)[0].export(tmp_path)
    assert (tmp_path / "saved_model.pb").exists()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_a_format_refuses_what_it_cannot_run_with_the_reason(format, tmp_path):
    with pytest.raises(tfwm.UsageError, match="lacks: Digamma"):
        with_behavior(Exotic).export(tmp_path / "policy", format)
    assert not list(tmp_path.iterdir())
