"""Updates that run ahead of the host, and beside the simulators."""

import threading

import keras
import numpy as np
import pytest

import tfwm
from tests.helpers import ROOT, TOYS, python, quick_first, same_weights, tiny_agent, toy_dataset
from tests.toy_envs import Toy
from tests.train.probe import Plant, probe_agent, updates_made
from tfwm.storage.checkpoints import read_agent
from tfwm.train.updates import AHEAD

WAIT = 60  # Seconds, which pass only if a test fails.


def before_each_update(agent, hook):
    assembly, update = agent._assembly, agent._assembly.compiled_update

    def hooked(batches):
        hook()
        return update(batches)

    hooked.get_concrete_function = update.get_concrete_function
    assembly.compiled_update = hooked


@pytest.mark.parametrize(
    ("overlap", "seen"), [(False, [2, 2, 3, 3, 4, 4, 5, 5]), (True, [0, 0, 2, 2, 3, 3, 4, 4])]
)
def test_overlapping_collection_has_the_weights_from_before_the_latest_updates(overlap, seen):
    plant = Plant(length=40)
    probe_agent(plant, overlap=overlap, train_every=2).fit(plant, steps=18, verbose=0)
    assert plant.updates_seen[10:] == seen


def test_several_environments_step_while_an_update_runs():
    plants, met, stepped = [], [], threading.Event()

    def make():
        plants.append(Plant(lambda plant: len(plant.actions) > 6 and stepped.set()))
        return plants[-1]

    def hook():  # The third update is owed after each plant's sixth step.
        met.append(len(met) != 2 or stepped.wait(WAIT))

    agent = probe_agent(make, envs=2)
    before_each_update(agent, hook)
    agent.fit(make, steps=30, verbose=0)
    assert met == [True] * 22


def test_overlap_gives_the_same_weights_whenever_the_loop_stops_to_look(tmp_path):
    def trained(settings, **arguments):
        agent = probe_agent(Plant, envs=3, **settings)
        agent.fit(Plant, steps=60, verbose=0, **arguments)
        return agent.get_weights()

    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    plain = trained({})
    assert same_weights(plain, trained({"eval_every": 17, "save_every": 0}, logdir=tmp_path))
    assert same_weights(plain, trained({}, callbacks=[watcher]))
    assert not same_weights(plain, trained({"overlap": False}))


def test_batches_are_drawn_ahead_and_metrics_read_only_for_a_line():
    agent, events, full = probe_agent(Toy, eval_every=1000), [], threading.Event()
    assembly = agent._assembly
    sample, read = assembly.sample, assembly.read_metrics

    def sampling(*arguments):
        events.append("sample")
        if len(events) > 2 + AHEAD:
            full.set()
        return sample(*arguments)

    assembly.sample = sampling
    assembly.read_metrics = lambda values: events.append("read") or read(values)
    before_each_update(agent, lambda: len(events) == 1 or full.wait(WAIT) or 1 / 0)
    agent.fit(toy_dataset(), updates=30, validation_data=Toy, verbose=0)
    assert events == ["sample", "read"] + ["sample"] * 29 + ["read"] * 29


@pytest.mark.parametrize("failing", quick_first(1, ["update", "plant"]))
def test_a_checkpoint_counts_exactly_the_updates_that_were_made(failing, tmp_path):
    def fail(where):
        if where == failing and len(plant.actions) >= 15:
            raise OSError("Gone.")

    plant = Plant(lambda _: fail("plant"))
    agent = probe_agent(plant, overlap=True, train_every=0.1)
    before_each_update(agent, lambda: fail("update"))
    with pytest.raises(OSError, match="Gone"):
        agent.fit(plant, steps=100, verbose=0, logdir=tmp_path)
    saved = read_agent(tmp_path)
    assert saved.progress.updates == saved.weights["count"] > 20
    assert saved.progress.frames == tfwm.load_dataset(tmp_path).steps

    resumed = probe_agent(plant, overlap=True, train_every=0.1)
    resumed.fit(Plant(), steps=20 - saved.progress.frames, verbose=0, logdir=tmp_path)
    assert updates_made(resumed) == 2 + 100


@pytest.mark.slow
def test_a_seed_fixes_a_world_models_weights_with_workers_and_overlap():
    task = f"{TOYS}:Toy"
    agent, outcomes = tiny_agent(task, envs=2, train_every=1, prefill=20), []
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    starts = [agent._trainer.checkpoint() for _ in range(2)]
    for start, callbacks in zip(starts, ([], [watcher]), strict=True):  # In a thread, and not.
        agent._trainer.restore(start)
        agent.fit(task, steps=60, verbose=0, callbacks=callbacks)
        outcomes.append(agent.get_weights())
    assert same_weights(*outcomes)


def test_a_stored_run_keeps_its_lock_step():
    stored = read_agent(TOYS.parent / "stored/v1/run").config
    assert (stored.overlap, stored.train_at, stored.control_hz) == (False, "step", 0)


@pytest.mark.parametrize(
    ("share", "recorded"), quick_first(1, [(0.25, 2), (0.01, 1), (0, 0), (1, 8)])
)
def test_demonstrations_fill_their_share_of_a_batch(share, recorded):
    demonstrations = tfwm.Dataset.from_arrays(
        np.zeros([50, 3], np.float32), np.zeros([50, 1], np.float32), np.full(50, -1.0)
    )
    agent, drawn = probe_agent(Plant, dataset_share=share, batch_size=8, holdout=0), []
    sample = agent._assembly.sample
    agent._assembly.sample = lambda *x: drawn.append(sample(*x)) or drawn[-1]
    agent.fit([demonstrations, Plant()], updates=0, steps=15, verbose=0)
    assert [int((rows["reward"].min(1) < 0).sum()) for (rows,) in drawn] == [recorded] * 7


@pytest.mark.slow
def test_replicas_overlap_with_the_same_lag():
    script = """
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from tests.train.probe import Plant, probe_agent
agent = probe_agent(plant := Plant(length=40), overlap=True, train_every=2, strategy="mirrored")
agent.fit(plant, steps=18, verbose=0)
print(agent._assembly.execution.replicas, *plant.updates_seen[10:])
"""
    assert python("-c", script, cwd=ROOT).strip() == "2 0 0 2 2 3 3 4 4"
