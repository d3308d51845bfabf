"""Seeds, step counts, exploration schedules and numerical failure."""

import keras
import numpy as np
import pytest

import tfwm
from tests.helpers import TOYS, named_weights, same_weights, tiny_agent, toy_dataset
from tests.toy_envs import Clock, Faulty, Toy, UnusualAction
from tfwm.run.checkpoints import read_agent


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

    first, second, other = trained(0, 13), trained(0, 1000), trained(1, 1000)
    assert same_weights(first.get_weights(), second.get_weights())
    assert first.evaluate(Toy, 3) == second.evaluate(Toy, 3) == first.evaluate(Toy, 3)
    assert first.evaluate(Toy, 3) != other.evaluate(Toy, 3)


def test_parallel_environments_keep_their_episodes_apart():
    task = f"{TOYS}:Clock"
    settings = {"task_args": {"length": 5, "spread": 7}, "envs": 4, "action_repeat": 2}
    agent = tiny_agent(task, **settings, train_every=2.5)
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
    agent = tiny_agent(Clock(spread=100))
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
    agent = tiny_agent(env)

    def poison(*_, **__):
        agent._assembly.scope.variables["task/actor/out/bias"].assign([np.nan] * 8)

    with pytest.raises(tfwm.RunError, match="not finite"):
        agent.fit(
            env,
            steps=100,
            verbose=0,
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=poison)],
        )
    assert len(env.actions) == 60 and np.isfinite(env.actions).all()
