import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import tfwm
from tests.helpers import RSSM, named_weights, random_replay, tiny_agent, train_on
from tests.toy_envs import Base, Toy, unit_box
from tfwm.agents.masking import MaskedModel
from tfwm.behaviors import q_actor_critic, q_critic
from tfwm.behaviors.q_actor_critic import Closings, QActorCritic
from tfwm.ops.nests import detach, each, merge_axes
from tfwm.ops.noise import Noise


def setting(env, *presets, **settings):
    agent = tiny_agent(env, *presets, **settings)
    assembly = agent._assembly
    rows = assembly.sample([[random_replay(env)]], np.random.default_rng(0))
    batch, noise = assembly.encode(each(tf.constant, rows))
    experience = detach(assembly.learner.model.loss(batch, noise)[1])
    return agent, assembly.learner.behaviors, experience, noise


@pytest.mark.parametrize(
    ("horizon", "steps"), [(1, [0, 1]), (3, [0, 2, 3]), (16, [0, 2, 4, 8, 16])]
)
@pytest.mark.parametrize("lambda_", [0, 0.9, 1])
def test_the_return_mixes_the_n_step_returns_at_its_closings(horizon, steps, lambda_):
    closings, rng = Closings.of(horizon, lambda_), np.random.default_rng(0)
    reward, discount = rng.random((2, horizon, 3), np.float32)
    values = rng.random((len(steps), 3), np.float32)
    weights = np.cumprod(np.r_[np.ones((1, 3)), discount], 0)
    each_return = [
        (weights[:n] * reward[:n]).sum(0) + weights[n] * value
        for n, value in zip(steps, values, strict=True)
    ]
    shares = -np.diff([*(lambda_**n for n in steps), 0])
    returns = closings.returns(*map(tf.constant, (reward, discount, values)))
    mixed = values[0] + closings.lambdas[0] * (returns[0] - values[0])
    assert closings.steps == steps
    assert_allclose(mixed, shares @ each_return, rtol=1e-5)
    parts = [shares[np.array(steps) >= step].sum() for step in range(horizon + 1)]
    assert_allclose(closings.reach[:, 0], parts, rtol=1e-5)


@pytest.mark.parametrize("terminal", [False, True])
def test_real_returns_stop_at_an_ending_and_fade_where_the_data_leaves_the_policy(
    terminal, monkeypatch
):
    _, behaviors, experience, noise = setting(Base(), batch_size=1, batch_length=6, discount=0.9)
    values, usual = tf.constant([10.0, 20, 30, 40, 50]), tf.zeros([5, 1])
    monkeypatch.setattr(behaviors["task"], "_expect", lambda *_: (values, usual))
    batch = experience.batch._replace(
        action=tf.constant([0, 1, 0, 0.5, 0, 1], shape=[1, 6, 1]),
        reward=tf.constant([[0.0, 1, 2, 3, 0, 5]]),
        is_first=tf.constant((np.arange(6) == 4)[None]),
        is_terminal=tf.constant((np.arange(6) == 3)[None] & terminal),
    )
    targets = behaviors["task"].real_targets(experience._replace(batch=batch), noise)
    full = q_actor_critic._REAL_LAMBDA
    faded = full * np.exp(-q_actor_critic._TRACE_CUT * 0.5**2)
    third = 3 + (0 if terminal else 0.9 * 30)
    second = 2 + 0.9 * ((1 - faded) * 20 + faded * third)
    first = 1 + 0.9 * ((1 - full) * 10 + full * second)
    assert_allclose(targets.returns.numpy()[[0, 1, 2, 4]], [first, second, third, 50], rtol=1e-5)
    assert_array_equal(targets.weights, [1, 1, 1, 0, 1])
    assert_array_equal(targets.action[:, 0], [1, 0, 0.5, 0, 1])
    assert_array_equal(targets.features, experience.features[0, :-1])


def test_odds_give_the_expectation_and_disagreement_lowers_a_value():
    critic = setting(Base(action_space=Discrete(3)))[1]["task"].critic
    table, odds = tf.constant([[[1.0, 4, 8, -4]]] * 2), np.float32([[0.2, 0.3, 0.5]])
    each_value = [critic.value(table, np.eye(3, dtype="f")[[i]])[0] for i in range(3)]
    assert_allclose(each_value, [40, 60, 0])
    assert_allclose(critic.value(table, odds), odds @ each_value, rtol=1e-6)
    apart = table + tf.constant([[[0.5, 0, 0, 0]], [[-0.5, 0, 0, 0]]])
    assert_allclose(critic.value(apart, odds), odds @ each_value - 5, rtol=1e-6)


@pytest.mark.parametrize("size", [1, 2, 9, 10, 60, 500])
def test_only_many_values_share_what_they_learn_and_any_table_can_still_be_learned(size):
    sharing = q_critic.Neighbours([1, size, 3])(tf.eye(size + 4)).numpy()
    assert_allclose(sharing.sum(0), 1, rtol=1e-5)
    assert np.linalg.cond(sharing) < 12
    assert_array_equal(np.diag(sharing) == 1, [True, *[size < 10] * size, *[True] * 3])
    assert not sharing[1:-3, [0, -1]].any()


def test_sharing_grows_in_proportion_to_the_values():
    neighbours = q_critic.Neighbours([20_000])
    assert neighbours.pool.size + neighbours.spread.size < 60 * 20_000


class Bandit(Base):
    """Pays for an action near `best` times the reading."""

    def __init__(self, best):
        super().__init__(unit_box(1), unit_box(1))
        self.best = best

    def observe(self):
        self.reading = np.float32([self.np_random.choice([-1, 1])])
        return self.reading

    def act(self, action):
        return -float((action - self.best * self.reading)[0] ** 2)


@pytest.mark.parametrize("best", [0.4, pytest.param(2.0, marks=pytest.mark.slow)])
def test_real_returns_teach_the_actor_what_the_model_never_learns(best):
    env, own = Bandit(best), {"return_lambda": 0, "actor_lr": 3e-3, "critic_lr": 5e-3}
    frozen = {"lr": 0, "continue_scale": 0}
    agent = tiny_agent(env, actor_critic=own, world_model=frozen, discount=0.5, batch_size=16)
    train_on(agent, random_replay(env, 1000), 500)
    assert not np.ptp(agent.imagine(np.ones((2, 1, 1)), None, [[[0]], [[1]]])["rewards"])
    actions = [agent.predict(np.float32([x]))[0][0] for x in (-1, 1)]
    assert_allclose(actions, np.clip([-best, best], -1, 1), atol=0.15 if best < 1 else 0)


@pytest.mark.parametrize(("action", "flows"), [("continuous", True), ("discrete", False)])
def test_only_amounts_take_gradients_through_the_model(action, flows):
    def gradient_only(rollout):  # Worth nothing, but with a gradient towards the reached states.
        total = tf.reduce_sum(rollout.features[1:], -1)
        return total - tf.stop_gradient(total)

    own = {"entropy": 0, "discrete_entropy": 0}
    _, behaviors, experience, noise = setting(Toy(action=action), actor_critic=own)
    behaviors["task"].reward = gradient_only
    norm = behaviors["task"].update(experience, noise).metrics["actor/grad_norm"]
    assert norm > 1e-3 if flows else norm < 1e-6


def test_each_behaviour_trains_only_itself_and_an_explorer_ignores_real_rewards():
    results = []
    for offset in (0, 100):
        agent, behaviors, experience, noise = setting(Toy(), "plan2explore")
        batch = experience.batch._replace(reward=experience.batch.reward + offset)
        for role, behavior in behaviors.items():
            before = named_weights(agent)
            behavior.update(experience._replace(batch=batch), noise)
            after = named_weights(agent)
            changed = {name for name in after if not np.array_equal(before[name], after[name])}
            assert f"{role}/critic/out/kernel" in changed and f"{role}/actor/out/kernel" in changed
            assert all(name.startswith(f"{role}/") for name in changed)
        results.append(after)
    same = [name for name in after if np.array_equal(results[0][name], after[name])]
    assert "explore/critic/out/kernel" in same and "task/critic/out/kernel" not in same


def test_the_best_action_is_the_averaged_actors_and_a_draw_the_newest():
    _, behaviors, experience, _ = setting(Toy())
    behavior, state = behaviors["task"], merge_axes(experience.states)
    noise = Noise(tf.range(len(state.past.age)))
    behavior.actor.network.output.bias.assign([-20, -20, 20, -20])
    best, drawn = (behavior.act(state, (), noise, sample=x)[0] for x in (False, True))
    assert_allclose(best, 0, atol=0.1)
    assert_array_equal(np.median(drawn, 0), [1, -1])


@pytest.mark.parametrize(
    ("env", "settings", "is_q"),
    [
        (Toy(), {}, True),
        (Toy("image"), {}, False),
        (Toy(), RSSM, False),
        (Toy(), {**RSSM, "actor_critic.critic": "q"}, True),
        (Toy(), {"actor_critic.gradient": "reinforce"}, False),
        (Toy(), {"actor_critic.distribution": "tanh_normal"}, False),
        (Toy(), {"actor_critic.replay_value_scale": 0.3}, False),
    ],
)
def test_auto_takes_q_with_the_residual_rssm_unless_a_setting_needs_v(env, settings, is_q, caplog):
    agent = tiny_agent(env, **settings, **{"actor_critic.lead": 2})
    assert isinstance(agent._assembly.learner.behaviors["task"], QActorCritic) == is_q
    assert ("actor_critic.lead has no effect" in caplog.text) == is_q


def test_q_refuses_what_only_v_has():
    with pytest.raises(tfwm.UsageError, match=r"cannot take actor_critic\.gradient reinforce"):
        tiny_agent(Toy(), actor_critic={"critic": "q", "gradient": "reinforce"})


def test_changing_the_action_costs_only_while_the_readings_are_at_rest():
    behavior = setting(Toy())[1]["task"]
    swings = np.float32([0, 0, 20, 0]) * np.float32([1, -1, 1])[:, None, None] * np.ones([3, 2, 1])
    features = np.zeros([3, 2, behavior.model.feature_size], np.float32)
    features[:, 1] = np.arange(3)[:, None]
    cost = behavior._chatter(behavior.actor.distribution(tf.constant(swings, tf.float32)), features)
    assert_allclose(cost, np.outer([0, 1, 1], [0.1 * 2.4**2, 0]), atol=1e-6)


def test_a_masked_mixed_action_is_calm_too():
    mixed = Base(action_space=Dict(amount=unit_box(1), gear=Discrete(3)))
    mixed.action_masks = lambda: np.array([True, False, True])
    behavior = setting(mixed)[1]["task"]
    outputs = tf.constant([[[0.0, centre, 0, 0, 0]] for centre in (20, -20)])
    features = tf.zeros([2, 1, behavior.model.feature_size])
    assert isinstance(behavior.model, MaskedModel)
    cost = behavior._chatter(behavior.actor.distribution(outputs), features)
    assert_allclose(cost[:, 0], [0, 0.1 * 2.4**2], atol=1e-6)


def test_another_agent_starts_from_the_weights_and_not_from_the_rollouts(tmp_path):
    agent = tiny_agent(Toy())
    train_on(agent, random_replay(Toy()), 2)
    agent._assembly.learner.behaviors["task"].continuations.goes_on.assign(np.ones(64))
    agent.save(tmp_path / "agent")
    before, after = map(named_weights, (agent, tiny_agent(Toy(), init_from=tmp_path / "agent")))
    assert_array_equal(after["task/critic/out/kernel"], before["task/critic/out/kernel"])
    assert not after["task/continuations/goes_on"].any()


@pytest.mark.parametrize("trust", [0.0, 0.3, 1.0])
def test_lambda_and_the_rollouts_that_go_on_follow_the_models_trust(trust, monkeypatch):
    own = {"horizon": 4, "return_lambda": 0.9, "starts": 128}
    settings = {"actor_critic": own, "world_model.continue_scale": 0, "discount": 0.999}
    _, behaviors, experience, noise = setting(Toy(), batch_size=16, batch_length=8, **settings)
    behavior, trusting, reaches = behaviors["task"], QActorCritic._trusting, []

    def spy(self, usual):
        reaches.append(trusting(self, usual).reach[-1, 0])
        return trusting(self, usual)

    monkeypatch.setattr(behavior.model, "trust", lambda state: tf.constant([trust]))
    monkeypatch.setattr(QActorCritic, "_trusting", spy)
    start, alive, noise = behavior._starts(experience, noise)
    targets, _ = behavior._improve_actor(start, alive, noise)
    assert_allclose(targets.weights[: len(alive)], alive * trust * 0.9**2 * trust**0.5, rtol=1e-5)
    assert_allclose(reaches, [0.9**4 * trust], rtol=1e-5)
    assert_allclose(np.mean(behavior.continuations.goes_on), trust, atol=trust / 2)


@pytest.mark.parametrize(("spread", "std", "held"), [(-20, 0.2, 0), (-1, 0.6, 0.5), (20, 1, 1)])
def test_a_policy_holds_as_much_of_its_noise_as_it_is_wide(spread, std, held):
    behavior, rows = setting(Base())[1]["task"], 8000
    output = behavior.actor.network.output
    output.kernel.assign(0 * output.kernel)
    output.bias.assign([spread, 0])
    state, noise = behavior.model.initial(rows), Noise(tf.range(rows))
    first, carry = behavior.act(state, behavior.initial(rows), noise, sample=True)
    second, _ = behavior.act(state, carry, noise, sample=True)
    assert_allclose(np.median(np.abs(first)), 0.6745 * std, rtol=0.05)
    # Clipping keeps the signs, which agree as Sheppard's formula says.
    assert_allclose(np.mean(first * second > 0), 0.5 + np.arcsin(held) / np.pi, atol=0.02)


def test_with_no_reward_in_sight_the_actions_return_to_the_middle():
    _, behaviors, experience, noise = setting(Base(), actor_critic={"actor_lr": 0.02})
    behavior = behaviors["task"]
    behavior.actor.network.output.bias.assign([0, 0.8])
    behavior.reward = lambda rollout: 0 * rollout.reward
    improve = tf.function(behavior._improve_actor, autograph=False)
    for _ in range(100):
        improve(*behavior._starts(experience, noise))
    assert np.abs(behavior.actor(merge_axes(experience.features)).mode()).mean() < 0.1


def test_the_critic_also_learns_what_an_action_changes():
    own = {"critic_lr": 0.01}
    critic, rng = setting(Base(), actor_critic=own)[1]["task"].critic, np.random.default_rng(0)
    inputs, changes = critic.network.hidden[0].dense.kernel.shape[1], critic.change.kernel.shape[1]
    features, action = tf.zeros([64, inputs - 1]), np.float32(rng.uniform(-1, 1, [64, 1]))
    change = np.tile(50 * action, changes)
    targets = q_critic.Targets(features, action, change, tf.zeros(64), tf.ones(64))
    update = tf.function(critic.update, autograph=False)
    for _ in range(200):
        update(each(tf.constant, targets))
    predicted = critic.change(critic.network.trunk(critic._inputs(features, action)))
    assert np.square(predicted - change / np.sqrt(np.mean(change**2))).mean() < 0.05


def test_lambda_falls_with_practice_but_not_for_an_explorer_or_an_exact_model():
    behaviors = setting(Toy(), "plan2explore")[1]
    task, explorer = behaviors["task"], behaviors["explore"].actor_critic
    trust = 0.98**3  # Over the three moves of `debug`.
    for updates, lambda_ in [(0, 0.99 * 0.98), (2500, 0.9), (5000, 0.8), (10**6, 0.8)]:
        for behavior in (task, explorer):
            behavior.optimizer.iterations.assign(updates)
        assert_allclose(task._trusting(trust).lambda_, lambda_, rtol=1e-6)
        assert_allclose(explorer._trusting(trust).lambda_, 0.99 * 0.98, rtol=1e-6)
    assert_allclose(task._trusting(0.5**3).lambda_, 0.99 * 0.5, rtol=1e-6)
    assert_allclose(task._trusting(1.0).lambda_, 0.99, rtol=1e-6)
