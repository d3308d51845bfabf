"""What a GPU needs, as far as a CPU can show it."""

import gc

import numpy as np
import pytest
import tensorflow as tf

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
from tfwm.nn import hardware

METHODS = ["random", "plan2explore", "model_loss", "dreamer_v1", "dreamer_v2", "dreamer_v3"]
METHODS += ["r2dreamer", "tdmpc2", "idql", "ibc", "diffusion_bc"]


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
