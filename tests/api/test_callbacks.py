"""Each of Keras's own callbacks works, or is refused before training with the alternative."""

import math

import keras
import numpy as np
import pytest
from keras import callbacks as kc
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfwm
from tests.helpers import RSSM, same_weights, tiny_agent
from tests.toy_envs import Toy
from tests.train.probe import probe_agent
from tfwm.storage.checkpoints import read_agent


@pytest.fixture(scope="module")
def agent():
    return probe_agent(Toy(), eval_every=50, eval_eps=1, train_every=10)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: kc.BackupAndRestore("backup"), "logdir="),
        (kc.SwapEMAWeights, "Leave it out"),
        (lambda: kc.TensorBoard(embeddings_freq=1), "histogram_freq"),
        (kc.EarlyStopping, 'val_loss.*monitor="eval_return", mode="max"'),
        (kc.ReduceLROnPlateau, "val_loss.*eval_return"),
        (lambda: kc.ModelCheckpoint("a.keras", save_best_only=True), "val_loss.*eval_return"),
        (lambda: kc.ModelCheckpoint("{val_loss:.2f}.keras"), "{eval_return}"),
        (lambda: kc.EarlyStopping("val_accuracy", mode="max"), "val_accuracy.*eval_return"),
        (lambda: kc.EarlyStopping("eval_return"), 'mode="max"'),
        (lambda: kc.ReduceLROnPlateau("eval_return"), 'mode="max"'),
        (lambda: kc.ModelCheckpoint("a.keras", "eval_return", save_best_only=True), 'mode="max"'),
        (lambda: [kc.History(), kc.EarlyStopping()], "val_loss"),
        (lambda: kc.EarlyStopping, "instances"),
        (lambda: print, "LambdaCallback"),
    ],
)
def test_what_cannot_work_is_refused_before_training(make, advice, agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = Toy()
    env.step = lambda action: pytest.fail("Training began.")
    with pytest.raises(tfwm.UsageError, match=advice):
        agent.fit(env, steps=100, callbacks=[make()], verbose=0)
    assert not list(tmp_path.iterdir())


def test_every_callback_of_keras_has_been_considered():
    working = {"Callback", "CallbackList", "CSVLogger", "EarlyStopping", "History"}
    working |= {"LambdaCallback", "LearningRateScheduler", "ModelCheckpoint", "ProgbarLogger"}
    working |= {"ReduceLROnPlateau", "RemoteMonitor", "TensorBoard", "TerminateOnNaN"}
    refused = {"BackupAndRestore", "OrbaxCheckpoint", "SwapEMAWeights"}
    assert {name for name in dir(keras.callbacks) if name[0].isupper()} <= working | refused


def test_the_reporting_callbacks_report(tmp_path, monkeypatch, capsys):
    agent, posted = tiny_agent(Toy(), eval_every=50, eval_eps=1, **RSSM), []
    monkeypatch.setattr("requests.post", lambda url, json, headers: posted.append(json))
    # Keras also drops an epoch's summaries unless update_freq divides the updates so far, here 6.
    options = {"write_images": True, "write_steps_per_second": True, "update_freq": 3}
    callbacks = [
        kc.TensorBoard(tmp_path / "board", histogram_freq=1, **options),
        kc.ModelCheckpoint(tmp_path / "{epoch}.keras"),  # It never reads its `val_loss`.
        kc.RemoteMonitor(send_as_json=True),
        kc.ProgbarLogger(),
        own := kc.History(),
    ]
    history = agent.fit(Toy(), steps=100, validation_data=Toy(), callbacks=callbacks).history
    returns = history["eval_return"]
    assert own.history["eval_return"] == [x["eval_return"] for x in posted] == returns
    assert "eval_return" in capsys.readouterr().out
    assert same_weights(tfwm.load(tmp_path / "2.keras").get_weights(), agent.get_weights())

    events = EventAccumulator(str(tmp_path / "board" / "train")).Reload()
    name = "model/rssm/posterior/out/kernel"
    assert {"epoch_eval_return", "batch_loss", f"{name}/image"} <= set(events.Tags()["tensors"])
    histograms = events.Tensors(f"{name}/histogram")
    buckets = np.frombuffer(histograms[-1].tensor_proto.tensor_content).reshape(-1, 3)
    weight = agent._assembly.get_weights()[name]
    assert len(histograms) == 2 and buckets[:, 2].sum() == weight.size
    assert buckets[-1, 1] == pytest.approx(weight.max())


def test_a_val_loss_of_your_own_is_watched(agent):
    rising = kc.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(val_loss=epoch))
    history = agent.fit(Toy(), steps=500, callbacks=[rising, kc.EarlyStopping()], verbose=0)
    assert history.history["val_loss"] == [0, 1]


def test_a_key_that_never_comes_is_named_by_keras(agent):
    stop = kc.EarlyStopping("eval_return", mode="max")
    with pytest.warns(UserWarning, match="`eval_return` which is not available"):
        agent.fit(Toy(), steps=50, callbacks=[stop], verbose=0)


def test_a_resumed_run_goes_on_counting_epochs_and_overwrites_nothing(tmp_path):
    epochs, first = [], []
    for _ in range(3):  # Each ends in the middle of a period.
        saver = kc.ModelCheckpoint(tmp_path / "{epoch}.weights.h5", save_weights_only=True)
        callbacks = [saver, kc.CSVLogger(tmp_path / "log.csv")]
        agent = probe_agent(Toy())
        history = agent.fit(
            Toy(), steps=15, logdir=tmp_path / "run", callbacks=callbacks, verbose=0
        )
        epochs.append((*history.epoch, history.params["epochs"]))
        first.append((tmp_path / "1.weights.h5").read_bytes())
    assert epochs == [(0, 1), (1, 2), (2, 3)] and len(set(first)) == 1
    lines = (tmp_path / "log.csv").read_text().split()
    assert [line.split(",")[0] for line in lines] == ["epoch", "0", "1", "2"]
    assert agent.fit(Toy(), steps=1, verbose=0).epoch == [0]


def test_the_run_holds_the_weights_that_early_stopping_restored(tmp_path):
    agent = probe_agent(Toy(), eval_every=20)
    stop = kc.EarlyStopping("step", mode="min", patience=1, restore_best_weights=True)
    history = agent.fit(Toy(), steps=200, logdir=tmp_path, callbacks=[stop], verbose=0).history
    assert history["updates"] == [12, 32]
    assert read_agent(tmp_path).weights["count"] == 12


def test_the_nan_of_a_period_without_updates_is_not_the_best(agent, tmp_path):
    losses = [math.nan, 3.0, 2.0, 4.0, 5.0, 6.0]
    callbacks = [
        kc.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(loss=losses[epoch])),
        stop := kc.EarlyStopping("loss", patience=2),
        save := kc.ModelCheckpoint(tmp_path / "best.keras", "loss", save_best_only=True),
    ]
    history = agent.fit(Toy(), steps=300, callbacks=callbacks, verbose=0)
    assert (stop.best, save.best, len(history.epoch)) == (2, 2, 5)
