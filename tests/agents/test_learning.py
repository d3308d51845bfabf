"""Small tasks with known answers, learned end to end."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import RSSM, quick_first, random_replay, tiny_agent, train_on
from tests.toy_envs import Base, Endless, FiveSteps, ShortEpisodes, Toy, unit_box
from tfwm.ops.nests import each, merge_axes
from tfwm.ops.noise import Noise

QUICK = {
    "batch_size": 16,
    "batch_length": 8,
    "network": {"units": 32},
    "rssm": {"deter": 32, "hidden": 32, "stoch": 8},
    "world_model": {"lr": 5e-3},
    "actor_critic": {"starts": 64, "horizon": 5, "actor_lr": 3e-3, "critic_lr": 5e-3},
}


class Echo(Base):
    """Shows the action that was just taken, so that a shift by one step predicts nothing."""

    def __init__(self):
        super().__init__(unit_box(1), unit_box(1))

    def start(self):
        self.last = np.zeros(1, np.float32)

    def act(self, action):
        self.last = action
        return float(action[0])

    def observe(self):
        return self.last


def experience_of(agent, replay):
    assembly = agent._assembly
    rows = each(tf.constant, assembly.sample([[replay]], np.random.default_rng(1)))
    return assembly.learner.model.loss(*assembly.encode(rows))[1]


@pytest.mark.slow
def test_actions_line_up_in_the_model_the_ensemble_and_the_policy():
    own = {"target": "embed", "lr": 5e-3}
    agent = tiny_agent(Echo(), "plan2explore", plan2explore=own, **QUICK, **RSSM)
    replay = random_replay(Echo(), 2000)
    train_on(agent, replay, 600)

    future = np.random.default_rng(0).uniform(-1, 1, (50, 4, 1)).astype(np.float32)
    dream = agent.imagine(np.zeros((50, 1, 1)), None, future)
    # The actions are independent, so a model that is one step off errs by their variance, 1/3.
    assert np.mean((dream["observations"] - future) ** 2) < 0.08
    assert np.mean((dream["rewards"] - future[..., 0]) ** 2) < 0.08

    experience = experience_of(agent, replay)
    batch, explorer = experience.batch, agent._assembly.learner.behaviors["explore"]
    within = merge_axes(~batch.is_first[:, 1:]).numpy()
    target = merge_axes(experience.latents["embed"][:, 1:]).numpy()[within]
    predicted = explorer.predict(experience.features[:, :-1], batch.action[:, 1:]).numpy()
    assert np.mean((predicted[:, within] - target) ** 2) < 0.2 * target.var(0).mean()

    # In imagination, too, move i leaves state i by action i, and the ensemble is asked about those.
    start = merge_axes(experience.states)
    rollout = explorer.actor_critic.imagine(start, Noise.from_seed(0).expand(len(start.deter)))[0]
    assert np.corrcoef(np.ravel(rollout.action), np.ravel(rollout.reward))[0, 1] > 0.7
    asked = explorer.predict(rollout.features[:-1], rollout.action).numpy().std(0).mean(-1)
    np.testing.assert_allclose(np.ravel(explorer.intrinsic_reward(rollout)), asked, atol=1e-3)

    # The policy remembers the action that was executed, in the form that training uses.
    _, state = agent.predict(np.zeros(1), deterministic=False)
    action, state = agent.predict(np.zeros(1), state, deterministic=False)
    np.testing.assert_allclose(state[2], action[0], atol=1e-6)


@pytest.mark.parametrize(
    ("action", "gradient"),
    quick_first(
        1,
        [
            *((action, "auto") for action in ("continuous", "discrete")),
            *(("continuous", gradient) for gradient in ("dynamics", "reinforce")),
            ("discrete", "reinforce"),
        ],
    ),
)
def test_the_actor_critic_learns_to_centre_the_point(action, gradient):
    env = Toy(action=action)
    agent = tiny_agent(env, **QUICK, discount=0.9, **{"actor_critic.gradient": gradient})
    untrained = agent.evaluate(env, 20)["mean_return"]
    train_on(agent, random_replay(env, 2000), 700)
    assert untrained < 13 < 16 < agent.evaluate(env, 20)["mean_return"]


@pytest.mark.parametrize(("terminate", "repeat"), [(True, 1), (False, 1), (True, 3), (False, 3)])
@pytest.mark.slow
def test_only_a_time_limit_is_bootstrapped_through(terminate, repeat):
    env = FiveSteps(terminate)
    settings = {"discount": 0.8, "action_repeat": repeat, "normalize_reward": "none"}
    agent = tiny_agent(env, **QUICK, **settings, pretrain=500, prefill=600)
    history = agent.fit(env, steps=601, verbose=0).history
    assert history["train_return"][0] == 5
    experience = experience_of(agent, agent._trainer.replays[0])
    values = agent._assembly.learner.behaviors["task"].value(merge_axes(experience.states), None)
    at_start = np.mean(values[merge_axes(experience.batch.is_first)])
    if terminate:
        assert at_start == pytest.approx({1: 3.36, 3: 4.6}[repeat], rel=0.15)
    else:  # Far more than the episode could pay.
        assert at_start > {1: 4.3, 3: 8}[repeat]


@pytest.mark.slow
def test_the_last_reward_of_very_short_episodes_is_learned():
    env = ShortEpisodes()
    agent = tiny_agent(
        env, **{**QUICK, "batch_size": 4, "batch_length": 32}, prefill=300, pretrain=500
    )
    agent.fit(env, steps=301, verbose=0)
    progress, replay = agent._trainer.progress, agent._trainer.replays[0]
    assert (~replay.read(0, replay.added)["is_first"]).sum() == progress.decisions == 301
    dream = agent.imagine(np.full((40, 1, 1), 2.0), None, np.zeros((40, 2, 1)))
    np.testing.assert_allclose(np.median(dream["rewards"], 0), [0, 1], atol=0.2)
    np.testing.assert_allclose(np.median(dream["continuation"], 0), [1, 0], atol=0.2)


def test_an_episode_that_never_ends_is_learned_from():
    history = tiny_agent(Endless(), time_limit=0).fit(Endless(), steps=90, verbose=0).history
    assert history["updates"] == [5]
    assert np.isnan(history["train_return"]).all()
