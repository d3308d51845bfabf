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
