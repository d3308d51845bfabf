"""Seeds, step counts, exploration schedules and numerical failure."""

import gymnasium
import keras
import numpy as np
import pytest

import tfwm
from tests.helpers import TOYS, named_weights, same_weights, tiny_agent, toy_dataset
from tests.toy_envs import Clock, Faulty, Toy, UnusualAction
from tests.train.probe import Plant, probe_agent
from tfwm.storage.checkpoints import read_agent
from tfwm.train import evaluation


@pytest.mark.parametrize(
    "method",
    [
        ["plan2explore"],
        *(
            pytest.param([m], marks=pytest.mark.slow)
            for m in ("tdmpc2", "idql", "ibc", "diffusion_bc")
        ),
    ],
)
def test_a_seed_fixes_the_weights_whatever_the_evaluation_period(method):
    offline = method[0] in ("idql", "ibc", "diffusion_bc")

    def trained(seed, eval_every):
        source, budget = (toy_dataset(), {"updates": 30}) if offline else (Toy, {"steps": 150})
        agent = tiny_agent(Toy, *method, seed=seed, eval_every=eval_every, eval_eps=1)
        agent.fit(source, **budget, validation_data=Toy, verbose=0)
        return agent

    first, second = trained(0, 13), trained(0, 1000)
    assert same_weights(first.get_weights(), second.get_weights())
    assert first.evaluate(Toy, 3) == second.evaluate(Toy, 3) == first.evaluate(Toy, 3)
    one, other = (tiny_agent(Toy, *method, seed=seed) for seed in (0, 1))
    assert one.evaluate(Toy, 3) != other.evaluate(Toy, 3)


def test_parallel_environments_keep_their_episodes_apart():
    task = f"{TOYS}:Clock"
    settings = {"task_args": {"length": 5, "spread": 7}, "envs": 4, "action_repeat": 2}
    agent = probe_agent(task, **settings, prefill=60, train_every=2.5)
    history = agent.fit(task, steps=400, verbose=0).history
    progress, replay = agent._trainer.progress, agent._trainer.replays[0]
    assert 400 <= history["frames"][-1] < 408 and history["decisions"][-1] < 260
    assert progress.decisions - 40 < progress.earning < progress.decisions - 29
    assert history["updates"][-1] == 2 + int(progress.earning / 2.5)

    rows = replay.read(0, replay.added)
    time, seed = rows["obs"][..., 0], rows["obs"][..., 1]
    assert len(set(seed[0])) == 4
    np.testing.assert_array_equal(rows["is_first"][1:], rows["is_last"][:-1])
    within = ~rows["is_first"][1:]
    assert (seed[1:] == seed[:-1])[within].all()
    np.testing.assert_array_equal((time[1:] - time[:-1])[within], rows["reward"][1:][within])
    assert rows["reward"].sum() == progress.frames


def test_evaluation_episode_i_has_seed_plus_i():
    agent = probe_agent(Clock(spread=100))
    assert agent.evaluate(Clock(spread=100), 3, seed=10)["returns"] == [15, 16, 17]


def test_the_explorer_hands_over_at_expl_until_and_noise_is_added():
    class Constant(tfwm.Behavior):
        def __init__(self, scope, config, model):
            super().__init__()
            self.value = config.behavior_args[scope.path]

        def act(self, state, carry, noise, *, sample):
            return 0 * noise.uniform(4) + self.value, carry

    tfwm.register_behavior("constant", Constant)
    env = UnusualAction("matrix")
    settings = {"behavior_args": {"explore": -0.5, "task": 0.5}, "expl_noise": 0.05, "expl_hold": 1}
    agent = tiny_agent(
        env, behavior="constant", expl_behavior="constant", expl_until=100, **settings
    )
    agent.fit(env, steps=140, verbose=0)
    prefill, exploring, exploiting = np.split(np.array(env.actions), [60, 100])
    np.testing.assert_allclose([exploring.mean(), exploiting.mean()], [-0.5, 0.5], atol=0.02)
    np.testing.assert_allclose([exploring.std(), prefill.std()], [0.05, 0.577], rtol=0.2)
    np.testing.assert_array_equal(agent.predict(np.zeros(3))[0], 0.5)


@pytest.mark.parametrize(("fault", "key"), [("observation", "sensor"), ("reward", "reward")])
def test_non_finite_data_is_reported_and_never_stored(fault, key):
    agent = tiny_agent(Faulty(fault), time_limit=0)
    with pytest.raises(tfwm.RunError, match=f"(?s){key}.*40|40.*{key}"):
        agent.fit(Faulty(fault), steps=100, verbose=0)
    rows = agent._trainer.replays[0].read(0, 40)
    assert len(agent._trainer.replays[0]) == 40
    assert all(np.isfinite(column).all() for column in rows.values())


def test_overflowing_updates_are_skipped_and_at_last_stop_the_run(tmp_path):
    agent = tiny_agent(
        Toy,
        normalize_reward="none",
        train_every=1,
        world_model={"reward_head": "normal"},
        save_every=0,
    )
    agent.fit(Toy, steps=70, verbose=0, logdir=tmp_path)
    assembly = agent._assembly
    sample, poisoned = assembly.sample, [True] * 3

    def overflowing(*arguments):
        batches = sample(*arguments)
        batches[0]["reward"] += 1e30 * bool(poisoned and poisoned.pop())
        return batches

    overflowing.shares, assembly.sample = sample.shares, overflowing
    assert agent.fit(Toy, steps=10, verbose=0, logdir=tmp_path).history["model/skipped"] == [3]

    healthy, poisoned = read_agent(tmp_path), [True] * 1000
    with pytest.raises(tfwm.RunError, match="50 updates of model were not finite"):
        agent.fit(Toy, steps=100, verbose=0, logdir=tmp_path)
    kept = read_agent(tmp_path)
    assert kept.progress.updates == healthy.progress.updates
    assert all(np.isfinite(value).all() for value in named_weights(agent).values())


def test_a_non_finite_action_never_reaches_the_environment():
    env = UnusualAction("matrix")
    agent = probe_agent(env, prefill=60)

    def poison(*_, **__):
        agent._assembly.scope.variables["count"].assign(np.nan)

    with pytest.raises(tfwm.RunError, match="not finite"):
        agent.fit(
            env,
            steps=100,
            verbose=0,
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=poison)],
        )
    assert len(env.actions) == 60 and np.isfinite(env.actions).all()


@pytest.mark.parametrize("how", ["load_weights", "set_weights", "init_from"])
def test_trained_weights_collect_the_prefill(how, tmp_path):
    trained, plant = probe_agent(Plant()), Plant()
    trained.fit(Plant(), steps=13, verbose=0)
    trained.save(tmp_path / "agent")
    trained.save_weights(tmp_path / "a.weights.h5")
    agent = probe_agent(plant, init_from=tmp_path / "agent" if how == "init_from" else "")
    if how == "load_weights":
        agent.load_weights(tmp_path / "a.weights.h5")
    if how == "set_weights":
        agent.set_weights(trained.get_weights())
    agent.fit(plant, steps=10, verbose=0)
    assert plant.updates_seen == [5] * 10


def test_episodes_that_end_are_played_out_and_endless_ones_cut_alike(monkeypatch):
    monkeypatch.setattr(evaluation, "ENDLESS_LENGTH", 10)
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 50)
    agent, endless = probe_agent(Plant(), time_limit=0), Plant(length=-1)
    assert agent.evaluate(Plant(length=45), 2)["returns"] == [45, 45]
    assert agent.evaluate(endless, 3)["returns"] == [10] * 3
    assert len(endless.actions) == 50 + 30


@pytest.mark.slow
def test_a_year_of_quarter_hours_is_played_out():
    agent = probe_agent(Plant(), time_limit=0)
    assert agent.evaluate(Plant(length=35_040), 1)["returns"] == [35_040]


@pytest.mark.parametrize(
    ("returns", "costs", "best"),
    [([9, 1, 8, 2, 0], [5, 1, 2, 0, 0], 3), ([9, 1, 8, 2, 0], [5, 2, 3, 4, 9], 1)],
)
def test_the_best_checkpoint_keeps_the_cost_limit_or_comes_nearest(returns, costs, best, tmp_path):
    class Costly(Plant):
        episodes = 0

        def step(self, action):
            self.episodes += 1
            observation, *_ = super().step(action)
            index = (self.episodes - 1) % 5
            return observation, returns[index], False, True, {"cost": costs[index]}

    judge, settings = Costly(), {"cost_limit": 1, "eval_every": 4, "eval_eps": 1, "prefill": 99}
    for steps in (8, 12):  # The second resumes.
        agent = probe_agent(Costly(), **settings)
        agent.fit(Costly(), steps=steps, validation_data=judge, logdir=tmp_path, verbose=0)
    assert read_agent(tmp_path, "best").progress.step == 4 * (best + 1)


@pytest.mark.parametrize("with_logdir", [0, 1, 2])
def test_a_second_fit_with_other_environments_keeps_the_replay(with_logdir, tmp_path):
    agent, (first, logdir) = (
        probe_agent(Plant()),
        [None, None, tmp_path, tmp_path][with_logdir:][:2],
    )
    agent.fit(Plant(), steps=19, logdir=first, verbose=0)  # With the resets, 21 rows.
    three = gymnasium.vector.SyncVectorEnv([Plant] * 3)
    history = agent.fit(three, steps=3, logdir=logdir, verbose=0).history
    assert len(agent._trainer.replays[0]) == 21 + 6
    assert (history["frames"], history["updates"]) == ([22], [2 + 12])
    if logdir:  # Rows that are cut into three streams before they are written start anew twice.
        assert tfwm.load_dataset(tmp_path).steps == (22 if first else 20)
