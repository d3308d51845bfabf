import csv
import json

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import tfwm
from tests.helpers import ROOT, RSSM, python, quick_first, same_weights, tiny_agent, toy_dataset
from tests.toy_envs import Toy
from tests.train.probe import Probe, probe_agent

OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32)
METHODS = ["plan2explore", "tdmpc2", "idql", "ibc", "diffusion_bc"]


def source_for(method):
    offline = method in ("idql", "ibc", "diffusion_bc")
    return (toy_dataset(), {"updates": 10}) if offline else (Toy(), {"steps": 100})


@pytest.fixture(scope="module")
def agent():
    agent = tiny_agent(Toy(), eval_every=50, eval_eps=2, **RSSM)
    agent.fit(Toy(), steps=100, verbose=0)
    return agent


def test_keras_callbacks_drive_and_record_a_fit(tmp_path):
    agent, seen = tiny_agent(Toy(), eval_every=50, eval_eps=2, **RSSM), []

    class Scripted(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            seen.append(self.model.get_weights())
            logs["score"] = [0, 1, 5, 2, 1, 0][epoch]

    batches = []
    callbacks = [
        Scripted(),
        keras.callbacks.EarlyStopping("score", mode="max", patience=2, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau("score", mode="max", patience=1, factor=0.5),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "best.keras", "score", mode="max", save_best_only=True
        ),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path / "board"),
        keras.callbacks.TerminateOnNaN(),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batches.append(logs)),
    ]
    history = agent.fit(Toy(), steps=1000, validation_data=Toy(), callbacks=callbacks, verbose=0)
    assert isinstance(history, keras.callbacks.History)
    assert history.history["step"] == [50, 100, 150, 200, 250]
    assert len(history.history["eval_return"]) == len(history.history["model/kl"]) == 5
    assert len(batches) == history.history["updates"][-1]
    assert history.history["learning_rate"][-1] == pytest.approx(1e-3)
    assert same_weights(agent.get_weights(), seen[2])
    assert same_weights(tfwm.load(tmp_path / "best.keras").get_weights(), seen[2])
    agent.load_weights(tmp_path / "2.weights.h5")
    assert same_weights(agent.get_weights(), seen[1])
    with (tmp_path / "log.csv").open() as file:
        assert float(list(csv.DictReader(file))[-1]["model/kl"]) > 0
    assert list((tmp_path / "board").rglob("events.out.*"))


@pytest.mark.parametrize("method", quick_first(1, METHODS))
def test_a_saved_agent_acts_the_same_and_goes_on_fitting(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, budget = source_for(method)
    agent = tiny_agent(source, method)
    first = agent.fit(source, **budget, verbose=0).history["updates"][-1]
    second = agent.fit(source, **budget, verbose=0).history["updates"][-1]
    assert second == first + 10
    assert agent._assembly.compiled_update.experimental_get_tracing_count() == 1
    assert not list(tmp_path.iterdir())
    agent.save("agent")
    loaded = tfwm.load("agent")
    np.testing.assert_array_equal(loaded.predict(OBSERVATIONS)[0], agent.predict(OBSERVATIONS)[0])
    assert loaded.fit(source, **budget, verbose=0).history["updates"][-1] > second


@pytest.mark.slow
def test_a_new_process_with_no_main_guard_loads_acts_and_fits(agent, tmp_path):
    agent.save(tmp_path / "agent")
    (tmp_path / "script.py").write_text(
        f"""import numpy as np, tfwm
agent = tfwm.load({str(tmp_path / "agent")!r}, envs=2)
print(agent.predict(np.array({OBSERVATIONS.tolist()}))[0].tolist())
print(agent.fit("tests/toy_envs.py:Toy", steps=100, verbose=0).history["frames"][-1])
"""
    )
    actions, frames = python(tmp_path / "script.py", cwd=ROOT).splitlines()
    # Only that process has Grappler's rewrites, which round differently.
    np.testing.assert_allclose(json.loads(actions), agent.predict(OBSERVATIONS)[0], atol=1e-7)
    assert float(frames) == 200


@pytest.mark.slow
def test_acting_and_other_models_do_not_disturb_training():
    quiet, busy = tiny_agent(Toy), tiny_agent(Toy)
    for agent in (quiet, busy):
        agent.fit(Toy, steps=80, verbose=0)
    weights = busy.get_weights()
    busy.evaluate(Toy, 2)
    busy.predict(OBSERVATIONS, deterministic=False)
    tiny_agent(Toy, precision="mixed_bfloat16", seed=5).predict(OBSERVATIONS)
    assert keras.layers.Dense(1)(OBSERVATIONS).dtype == "float32"
    assert same_weights(weights, busy.get_weights())
    for agent in (quiet, busy):
        agent.fit(Toy, steps=40, verbose=0)
    assert same_weights(quiet.get_weights(), busy.get_weights())


def test_predict_answers_in_kind(agent):
    actions, states = agent.predict(OBSERVATIONS)
    action, state = agent.predict(OBSERVATIONS[2].tolist())
    assert (actions.shape, action.shape, action.dtype) == ((5, 2), (2,), np.float32)
    np.testing.assert_allclose(action, actions[2], atol=1e-5)
    np.testing.assert_allclose(state, states[2], atol=1e-5)

    starts = np.array([True, False, False, False, False])
    again = agent.predict(OBSERVATIONS, states, starts)[0]
    np.testing.assert_array_equal((again == actions).all(1), starts)
    told = agent.predict(OBSERVATIONS, states, starts, previous_action=actions)[0]
    np.testing.assert_allclose(told, again, atol=1e-6)
    overruled = agent.predict(OBSERVATIONS, states, starts, previous_action=np.ones((5, 2)))[0]
    np.testing.assert_array_equal((overruled == again).all(1), starts)

    same = np.tile(OBSERVATIONS[:1], (5, 1))
    draws = [agent.predict(same, deterministic=False)[0] for _ in range(2)]
    assert len(np.unique(draws)) == 20


def test_a_hand_written_loop_scores_what_evaluate_scores(agent):
    env, state, returns = Toy(), None, []
    for seed in (7, 8):
        observation, start, done = env.reset(seed=seed)[0], True, False
        returns.append(0)
        while not done:
            action, state = agent.predict(observation, state, start)
            observation, reward, _, done, _ = env.step(action)
            returns[-1], start = returns[-1] + reward, False
    np.testing.assert_allclose(agent.evaluate(Toy(), 2, seed=7)["returns"], returns, rtol=1e-5)
    vector = gymnasium.vector.SyncVectorEnv([Toy] * 3)
    np.testing.assert_allclose(agent.evaluate(vector, 2, seed=7)["returns"], returns, rtol=1e-4)


def test_compile_keeps_what_was_learned(agent, tmp_path):
    agent.save(tmp_path / "agent")
    other = tfwm.load(tmp_path / "agent")
    other.compile(precision="mixed_bfloat16", jit_compile=False)
    assert same_weights(agent.get_weights(), other.get_weights())
    lines = []
    other.summary(lines.append)
    assert "bfloat16" in lines[0] and "model/rssm" in lines[0]


def test_fit_with_a_logdir_writes_a_run_that_a_new_agent_resumes(tmp_path):
    first = probe_agent(Toy)
    first.fit(Toy, steps=70, verbose=0, logdir=tmp_path)
    first.fit(Toy, steps=30, verbose=0, logdir=tmp_path)
    assert probe_agent(Toy).fit(Toy, steps=50, verbose=0, logdir=tmp_path).history["step"] == [150]
    assert tfwm.load_dataset(tmp_path).steps == 150
    with pytest.raises(tfwm.UsageError, match="not this agent"):
        first.fit(Toy, steps=10, verbose=0, logdir=tmp_path)


@pytest.mark.filterwarnings("ignore:.*(infinity|spec)")
def test_the_model_is_a_valid_gymnasium_environment(agent, tmp_path):
    agent.save(tmp_path / "agent", include_private=True)
    check_env(tfwm.load(tmp_path / "agent").as_env())


def test_a_saved_agent_holds_no_observation_and_says_how_to_start(agent, tmp_path):
    agent.save(tmp_path)
    assert not [name for name in np.load(tmp_path / "agent.npz") if name.startswith("starts")]
    dream = tfwm.load(tmp_path).as_env()
    with pytest.raises(tfwm.UsageError, match=r"options=.*include_private"):
        dream.reset()
    first, _ = dream.reset(options={"observation": OBSERVATIONS[0]})
    np.testing.assert_array_equal(first, OBSERVATIONS[0])
    assert agent.as_env().reset()[0].shape == (3,)


def test_a_saved_agent_holds_no_arguments_and_is_not_scored_without_them(tmp_path):
    agent = probe_agent("gym_Pendulum-v1", task_args={"g": 1.2345})
    agent.save(tmp_path)
    assert "1.2345" not in str(np.load(tmp_path / "agent.npz")["header"])
    with pytest.raises(tfwm.UsageError, match="include_private"):
        tfwm.load(tmp_path).evaluate()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.predict(np.zeros(4)), r"shape \[3\]"),
        (lambda a: a.predict([0, np.nan, 0]), "NaN"),
        (lambda a: a.predict(OBSERVATIONS, a.predict(OBSERVATIONS[0])[1]), "state must have shape"),
        (lambda a: a.fit(Toy(), updates=3), "updates with a dataset"),
        (lambda a: a.fit(Toy(action="discrete"), steps=3), "discrete"),
        (lambda a: a.fit(env := Toy(), steps=3, validation_data=env), "second one"),
        (lambda a: a.evaluate(), "no named task"),
        (lambda a: a.imagine(OBSERVATIONS, np.zeros((5, 2)), np.zeros((3, 2))), r"expected \[4\]"),
        (lambda a: a.set_weights(a.get_weights()[1:]), "were given"),
        (lambda a: a.export("out", format="torch"), "savedmodel"),
        (lambda a: tfwm.load("nowhere"), "does not exist"),
        (lambda a: tfwm.Agent(Toy(), rssm={"detr": 3}), "rssm.deter"),
        (lambda a: tiny_agent(Toy(), "tdmpc2").as_env(), "no decoder"),
        (lambda a: tiny_agent(Toy(), "ibc").imagine(0, 0, 0), "no world model"),
    ],
)
def test_wrong_input_is_a_usage_error(agent, call, message):
    with pytest.raises(tfwm.UsageError, match=message):
        call(agent)


def test_a_scheduled_rate_reaches_the_compiled_update():
    agent, seen = probe_agent(Toy(), eval_every=100, train_every=10), []
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, _: [1e-3, 0.0, 1e-3][epoch]),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append([w.numpy() for w in agent.optimizer.weights])
        ),
    ]
    agent.fit(Toy(), steps=300, callbacks=callbacks, verbose=0)
    assert same_weights(seen[0], seen[1]) and not same_weights(seen[1], seen[2])


def test_loading_keeps_a_scheduled_rate_unless_another_is_given(tmp_path):
    agent = tiny_agent(Toy())
    assert agent.optimizer is agent._assembly.learner.optimizer  # Though the critic is larger.
    agent.optimizer.learning_rate = 0.25
    agent.save(tmp_path)
    assert tfwm.load(tmp_path).optimizer.learning_rate.numpy() == 0.25
    assert tfwm.load(tmp_path, world_model={"lr": 0.5}).optimizer.learning_rate.numpy() == 0.5


@pytest.mark.parametrize("name", ["config.yaml", "episodes/steps-0-9.npz"])
def test_fit_leaves_the_files_of_a_folder_that_is_no_run(agent, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("seed: 1\n")
    with pytest.raises(tfwm.UsageError, match="Choose another logdir"):
        agent.fit(Toy(), steps=1, logdir=tmp_path, verbose=0)
    assert path.read_text() == "seed: 1\n"


def test_settings_for_the_source_are_kept(tmp_path):
    given = []
    agent = tiny_agent(
        lambda length: given.append(length) or Toy(), task_args={"length": np.int64(7)}
    )
    assert given == [7]
    agent.save(tmp_path, include_private=True)
    assert tfwm.load(tmp_path).config.task_args == {"length": 7}
    assert tiny_agent(Toy(), "idql", dataset="demos.hdf5").config.dataset == ("demos.hdf5",)


@pytest.mark.parametrize(("settings", "expected"), [({}, [20, 50]), ({"updates": 40}, [40, 50])])
def test_the_rates_decay_over_the_updates_that_fit_is_asked_for(settings, expected):
    class Decaying(Probe):
        def __init__(self, scope, config, shapes):
            super().__init__(scope, config, shapes)
            self.optimizer = tfwm.Optimizer(
                scope / "decaying", [self.weight], 0.1, config.optimizer, decay_steps=config.updates
            )

    agent, rates = probe_agent(Toy(), method=Decaying, **settings), []
    optimizer = agent._assembly.learner.optimizer
    for updates in (20, 30):
        agent.fit(toy_dataset(), updates=updates, verbose=0)
        rates.append(float(optimizer._rate(np.float32(10))))
    assert rates == pytest.approx([0.1 * (0.55 + 0.45 * np.cos(np.pi * 10 / n)) for n in expected])
    assert agent.config.updates == 50
    assert agent._assembly.compiled_update.experimental_get_tracing_count() == 1


def test_fine_tuning_from_python_runs_at_the_full_rate():
    agent = tiny_agent(Toy(), "idql", prefill=0)
    assert agent.optimizer.decay_steps
    agent.fit([toy_dataset(), Toy()], updates=1, steps=1, verbose=0)
    assert not any(optimizer.decay_steps for optimizer in agent._assembly.optimizers)


def test_a_copied_reward_scale_is_unused_where_rewards_are_not_scaled(agent, tmp_path):
    agent.save(tmp_path)
    (codec,) = tiny_agent(Toy(), init_from=tmp_path, normalize_reward="none")._assembly.codecs
    assert codec.rewards.decode(3.0, 1.0) == codec.rewards.encode(3.0, False, False) == 3.0


def test_each_evaluation_episode_has_noise_of_its_own():
    agent = tiny_agent("gym_CartPole-v1", behavior="random", time_limit=0)
    returns = agent.evaluate(episodes=200)["returns"]
    assert np.mean(returns) == pytest.approx(22.2, abs=2.5)  # Random play, with a std of 12.
    assert agent.evaluate(episodes=5, seed=100)["returns"] == returns[100:105]


def test_imagine_takes_a_list_of_dict_observations():
    env = Toy("both")
    agent, seen = tiny_agent(env), [env.reset(seed=seed)[0] for seed in range(3)]
    stacked = {key: np.stack([step[key] for step in seen]) for key in seen[0]}
    actions = np.zeros((2, 2))
    np.testing.assert_equal(*(agent.imagine(x, actions, actions) for x in (seen, stacked)))
