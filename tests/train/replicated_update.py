"""Run by the tests in a process of its own, since devices must be set up before TensorFlow runs.

Makes the same updates, on the same global batches, with a strategy and on one device, and prints
how far apart the weights end up.
"""

import json
import sys

import numpy as np
import tensorflow as tf

from tests import quick_graphs
from tests.helpers import random_replay, tiny_agent
from tests.toy_envs import Toy
from tfwm.storage.directory import find_worker


def uncompiled(graph):
    """The operations that TensorFlow runs one by one, outside XLA."""
    for op in graph.get_operations():
        if not op.type.endswith("PartitionedCall"):
            yield op
        elif not op.node_def.attr["_XlaMustCompile"].b:
            yield from uncompiled(graph._get_function(op.get_attr("f").name).graph)


strategy, jit, *methods = sys.argv[1:]
if strategy == "mirrored":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

quick_graphs.skip_bookkeeping()
if methods == ["random"]:  # The longer cases meet TensorFlow's rewrites.
    quick_graphs.skip_rewrites(True)
env, results = Toy(), {}
for method in methods:
    # Adam turns rounding noise in a vanishing gradient into a full step, unless epsilon hides it.
    settings = {"optimizer": {"epsilon": 1e-4, "warmup": 0}}
    if method == "r2dreamer":  # While its bins are about equally likely, the huge ones do the same.
        settings |= {"world_model.reward_head": "twohot", "actor_critic.critic_head": "twohot"}
    several = tiny_agent(env, method, strategy=strategy, jit=jit, **settings)._assembly
    one = tiny_agent(env, method, strategy="single", **settings)._assembly
    start, worker = one.get_weights(), find_worker(several.config)
    replay, rng = random_replay(env), np.random.default_rng(0)
    for _ in range(3):
        (rows,) = one.sample([[replay]], rng)
        one.update([rows])
        share = {k: np.split(v, worker.count)[worker.index] for k, v in rows.items()}
        several.update([share])
    copies = {
        name: [x.numpy() for x in several.execution.strategy.experimental_local_results(variable)]
        for name, variable in several.scope.variables.items()
    }
    end = one.get_weights()
    trained = [name for name, variable in one.scope.variables.items() if variable.trainable]
    moments = [optimizer.square.shape for optimizer in several.optimizers]
    plain = list(uncompiled(several.trace_update([share]).graph))
    results[method] = {
        "plain_loops": sum(op.type.endswith("While") for op in plain),
        "plain_steps": sum(op.type == "Sqrt" and op.outputs[0].shape in moments for op in plain),
        "replicas": several.execution.replicas,
        "identical": all(np.array_equal(own[0], own[-1]) for own in copies.values()),
        "checksum": float(sum(own[0].sum(dtype=np.float64) for own in copies.values())),
        "moved": float(max(np.abs(end[name] - start[name]).max() for name in trained)),
        "apart": float(max(np.abs(end[name] - copies[name][0]).max() for name in trained)),
    }
print(json.dumps(results))
