"""What a GPU needs, as far as a CPU can show it."""

import gc
import os

import numpy as np
import pytest
import tensorflow as tf

import tfwm
from tests.helpers import (
    ROOT,
    named_weights,
    python,
    quick_first,
    random_replay,
    tiny_agent,
    train_on,
)
from tests.toy_envs import Toy
from tfwm.config.loading import load_config
from tfwm.config.sizes import check_sizes
from tfwm.execution import hardware

METHODS = ["random", "plan2explore", "model_loss", "dreamer_v1", "dreamer_v2", "dreamer_v3"]
METHODS += ["r2dreamer", "tdmpc2", "idql", "ibc", "diffusion_bc"]


@pytest.fixture
def machine(monkeypatch):
    """Makes up a machine, and returns the execution that is chosen for it."""

    def machine(gpus=0, system="Linux", cpu="x86_64", driver="", **settings):
        hardware._gpus.cache_clear()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["GPU"] * gpus)
        monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: {})
        monkeypatch.setattr(hardware.platform, "system", lambda: system)
        monkeypatch.setattr(hardware.platform, "machine", lambda: cpu)
        monkeypatch.setattr(hardware.shutil, "which", lambda name: name == driver)
        config = load_config([], settings)
        with monkeypatch.context() as patch:
            patch.setattr(os.path, "exists", lambda path: path == driver)
            return hardware.choose_execution(config, has_images=False)

    yield machine
    hardware._gpus.cache_clear()


@pytest.mark.parametrize("gpus", [2, 3, 7])
def test_auto_takes_one_gpu_and_says_so(gpus, machine):
    execution = machine(gpus)
    assert execution.replicas == 1 and execution.on_gpu and execution.whole
    assert f"1 of {gpus} GPUs" in hardware.describe(execution)


def test_metal_gets_no_xla(machine):
    assert not machine(1, "Darwin", "arm64").jit and machine(0, "Darwin", "arm64").jit
    with pytest.raises(tfwm.UsageError, match="has no XLA"):
        machine(1, "Darwin", "arm64", jit=True)


@pytest.mark.parametrize(
    ("system", "cpu", "driver", "advice"),
    [
        ("Linux", "x86_64", "/proc/driver/nvidia/version", "[cuda]"),
        ("Linux", "x86_64", "/dev/dxg", "[cuda]"),
        ("Linux", "aarch64", "/proc/driver/nvidia/version", "NVIDIA's own"),
        ("Windows", "AMD64", "nvidia-smi", "WSL2"),
    ],
)
def test_an_unusable_gpu_gets_advice_for_its_system(system, cpu, driver, advice, machine, caplog):
    machine(0, system, cpu)
    assert not caplog.text
    machine(0, system, cpu, driver)
    assert advice in caplog.text


@pytest.mark.slow
def test_checking_a_constraint_starts_no_device_and_memory_grows_anyway():
    script = """if True:
        import os, tfwm, tensorflow as tf
        from tests.helpers import random_replay
        from tests.toy_envs import Toy
        from tfwm.agents.context import require_context
        from tfwm.config.loading import load_config
        config = load_config([], {"mppi.constraint": lambda o, a, c: tf.norm(o, axis=1) - 7})
        require_context(config, random_replay(Toy(), 1).spaces, collects=True, evaluates=True)
        tf.config.threading.set_intra_op_parallelism_threads(3)  # Raises once devices have started.
        print(os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
    """
    assert python("-c", script, cwd=ROOT).strip() == "true"


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("mppi", {"mppi": {"samples": 1e6, "horizon": 1e4, "particles": 1e4}}),
        ("tdmpc2", {"mppi": {"samples": 1e6, "particles": 1e4}}),
        ("idql", {"envs": 1000, "idql": {"samples": 1e6, "units": 1e4}}),
    ],
)
def test_a_search_that_cannot_fit_is_refused_before_anything_opens(preset, settings):
    with pytest.raises(tfwm.UsageError, match=r"samples 1,000,000 times .* GiB"):
        tfwm.Agent("gym_NoSuchTask-v0", preset, **settings)


def test_sizes_count_only_where_they_are_used():
    settings = {"batch_size": 1e6, "ibc.counter_examples": 1e6, "mppi.particles": 1e4}
    check_sizes(load_config(["ibc"], settings | {"mppi.samples": 1e6}))
    check_sizes(load_config(["flow_bc"], settings), training=True)
    with pytest.raises(tfwm.UsageError, match="counter_examples 1,000,000"):
        check_sizes(load_config(["ibc"], settings), training=True)


@pytest.mark.parametrize("method", METHODS)
def test_no_variable_is_int32(method):
    variables = tiny_agent(Toy("both"), method)._assembly.scope.variables.values()
    assert {variable.dtype for variable in variables} == {tf.float32, tf.int64}


@pytest.mark.parametrize(
    ("method", "observation"),
    quick_first(
        1, [*((name, "vector") for name in METHODS), ("mppi", "both"), ("tdmpc2", "image")]
    ),
)
def test_a_whole_update_under_xla_equals_the_one_without(method, observation):
    env = Toy(observation, "mixed" if method == "dreamer_v3" else "continuous")
    # Adam turns rounding noise in a vanishing gradient into a full step, unless epsilon hides it.
    settings = {"optimizer": {"epsilon": 1e-4, "warmup": 0}}
    if method in ("dreamer_v3", "r2dreamer"):  # Their huge bins do the same while equally likely.
        settings |= {"world_model.reward_head": "twohot", "actor_critic.critic_head": "twohot"}
    plain, compiled = (tiny_agent(env, method, jit=jit, **settings) for jit in (False, True))
    assert compiled._assembly.execution.whole
    start, replay = named_weights(plain), random_replay(env)
    expected = train_on(plain, replay, 2)
    assert train_on(compiled, replay, 2) == pytest.approx(expected, rel=2e-3, abs=1e-4)
    end, other = named_weights(plain), named_weights(compiled)
    trained = [name for name, x in plain._assembly.scope.variables.items() if x.trainable]
    moved = max(np.abs(end[name] - start[name]).max() for name in trained)
    assert max(np.abs(end[name] - other[name]).max() for name in trained) < 0.02 * moved


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"expl_behavior": "plan2explore"}])
def test_concurrent_programs_make_the_same_update_as_one(settings, monkeypatch):
    env, outcomes = Toy(), []
    settings = settings | {"optimizer": {"epsilon": 1e-4, "warmup": 0}, "jit": True}
    replay = random_replay(env)
    for cores in (1, 2):
        monkeypatch.setattr(hardware, "_cores", lambda cores=cores: cores)
        agent = tiny_agent(env, **settings)
        assembly, start = agent._assembly, named_weights(agent)
        assert assembly.is_concurrent == (cores == 2)
        outcomes.append((train_on(agent, replay, 3), named_weights(agent)))
    (metrics, end), (other_metrics, other) = outcomes
    assert other_metrics == pytest.approx(metrics, rel=1e-3, abs=1e-4)
    for name in end:
        moved = np.abs(end[name] - start[name]).max()
        assert np.abs(end[name] - other[name]).max() <= 0.01 * moved + 1e-6, name


@pytest.mark.parametrize("method", ["dreamer_v3", "tdmpc2"])
def test_a_model_waits_for_behaviours_that_train_it(method, monkeypatch):
    monkeypatch.setattr(hardware, "_cores", lambda: 2)
    assert not tiny_agent(Toy(), method, jit=True)._assembly.is_concurrent


@pytest.mark.slow
def test_an_agent_loads_to_act_on_more_devices_than_its_batch_suits():
    script = """if True:
        import numpy as np, tfwm, tensorflow as tf, pytest
        cpu = tf.config.list_physical_devices("CPU")[0]
        three = [tf.config.LogicalDeviceConfiguration()] * 3
        tf.config.set_logical_device_configuration(cpu, three)
        agent = tfwm.load("tests/stored/v1/run", strategy="mirrored")
        print(agent.predict(np.zeros(3))[0].shape)
        with pytest.raises(tfwm.UsageError, match="multiple of 3"):
            agent.fit(steps=100, verbose=0)
    """
    assert python("-c", script, cwd=ROOT).strip() == "(1,)"


@pytest.mark.slow
def test_an_agent_that_is_dropped_leaves_no_graph_behind():
    def graphs():
        gc.collect()
        return sum(issubclass(type(x), tf.Graph) for x in gc.get_objects())

    env, counts = Toy("image"), []
    for _ in range(3):
        agent = tiny_agent(env, jit="auto")
        assembly = agent._assembly
        assembly.trace_update(assembly.sample([[random_replay(env)]], np.random.default_rng(0)))
        del agent, assembly
        counts.append(graphs())
    assert counts[2] == counts[1]
