"""Where gradients flow, and where they must not."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import RSSM, named_weights, random_replay, tiny_agent
from tests.toy_envs import Toy
from tfwm.contracts import Trajectory
from tfwm.ops.nests import detach


def setting(*presets, env=None, **settings):
    env = env or Toy()
    agent = tiny_agent(env, *presets, **RSSM, **settings)
    assembly = agent._assembly
    rows = assembly.sample([[random_replay(env)]], np.random.default_rng(0))
    return agent, assembly.learner, *assembly.encode(tf.nest.map_structure(tf.constant, rows))


def moved(before, after):
    """The modules, such as `task/actor`, in which something changed."""
    names = [name for name in before if not np.array_equal(before[name], after[name])]
    return {"/".join(name.split("/")[:2]) for name in names}


def kl_gradients(**world_model):
    rssm = {"stoch": 1, "classes": 3, "unimix": world_model.pop("unimix", 0)}
    model = tiny_agent(Toy(), rssm=rssm, world_model=world_model, **RSSM)._assembly.learner.model
    posterior, prior = (tf.math.log([[p]]) for p in ([0.7, 0.2, 0.1], [0.2, 0.3, 0.5]))
    with tf.GradientTape() as tape:
        tape.watch([posterior, prior])
        kl, terms = model._kl_losses(Trajectory((), None, prior, posterior), tf.ones([1, 1]))
        loss = sum(scale * terms[name][0, 0] for name, scale in model._scales(terms).items())
    return float(loss), float(kl[0, 0]), *(g[0, 0] for g in tape.gradient(loss, [prior, posterior]))


@pytest.mark.parametrize("per", ["step", "batch"])
def test_kl_balancing_trains_the_prior_harder(per):
    scales = {"dynamics_scale": 0.8, "representation_scale": 0.2}
    loss, kl, prior, posterior = kl_gradients(**scales, free_nats=0, free_nats_per=per)
    np.testing.assert_allclose([loss, kl], 0.634897, atol=1e-5)
    np.testing.assert_allclose(prior, [-0.4, 0.08, 0.32], atol=1e-5)
    np.testing.assert_allclose(posterior, [0.086501, -0.041614, -0.044887], atol=1e-5)


@pytest.mark.parametrize("per", ["step", "batch"])
def test_free_nats_stop_the_gradient(per):
    scales = {"dynamics_scale": 1, "representation_scale": 0.1}
    loss, kl, prior, posterior = kl_gradients(**scales, unimix=0.01, free_nats=1, free_nats_per=per)
    np.testing.assert_allclose([loss, kl], [1.1, 0.621540], atol=1e-5)
    assert not np.any([prior, posterior])


@pytest.mark.parametrize("explorer", ["plan2explore", "model_loss"])
def test_behaviours_train_only_themselves(explorer):
    agent, learner, batch, noise = setting(explorer)
    experience = detach(learner.model.loss(batch, noise)[1])
    for role, behavior in learner.behaviors.items():
        before = named_weights(agent)
        assert behavior.update(experience, noise).feature_gradient is None
        changed = moved(before, named_weights(agent))
        assert {f"{role}/actor", f"{role}/critic"} <= changed
        assert all(name.startswith(f"{role}/") for name in changed)


def actor_gradient_norm(gradient, reward):
    own = {"gradient": gradient, "entropy": 0, "normalize_returns": False}
    _, learner, batch, noise = setting(actor_critic=own, world_model={"continue_scale": 0})
    behavior = learner.behaviors["task"]
    behavior.reward = reward
    experience = detach(learner.model.loss(batch, noise)[1])
    return float(behavior.update(experience, noise).metrics["actor/grad_norm"])


def test_only_dynamics_gradients_pass_through_the_model():
    def gradient_only(rollout):  # Worth nothing, but with a gradient towards the reached states.
        total = tf.reduce_sum(rollout.features[1:, :, -16:], -1)
        return total - tf.stop_gradient(total)

    def value_only(rollout):
        return tf.stop_gradient(rollout.action[..., 0])

    assert actor_gradient_norm("dynamics", gradient_only) > 1e-3
    assert actor_gradient_norm("reinforce", gradient_only) < 1e-6
    assert actor_gradient_norm("reinforce", value_only) > 1e-3
    assert actor_gradient_norm("dynamics", value_only) < 1e-6


@pytest.mark.parametrize("gradient", ["dynamics", "reinforce"])
@pytest.mark.parametrize("scale", [0, 0.01])
def test_the_saturation_penalty_frees_an_actor_that_tanh_has_frozen(gradient, scale):
    own = {"gradient": gradient, "saturation_scale": scale}
    _, learner, batch, noise = setting(actor_critic=own)
    behavior = learner.behaviors["task"]
    bias = behavior.actor.network.output.bias.assign([0, 0, 20, -20])
    behavior.update(detach(learner.model.loss(batch, noise)[1]), noise)
    step = behavior.config.actor_lr if scale else 0  # Adam's first step is its rate.
    np.testing.assert_allclose(bias[2:], [20 - step, step - 20], atol=1e-5)


def test_the_explorer_sees_the_task_reward_only_when_asked():
    for scale in (0, 1):
        _, learner, _, noise = setting("plan2explore", plan2explore={"extrinsic_scale": scale})
        explorer, model = learner.behaviors["explore"], learner.model
        rollout = explorer.actor_critic.imagine(model.initial(4), noise)[0]
        paid = explorer.reward(rollout._replace(reward=rollout.reward + 100))
        assert (np.mean(paid) > 10) == bool(scale)


def test_the_replay_value_loss_reaches_the_model():
    models = []
    for scale in (0, 0.3):
        own = {"replay_value_scale": scale, "starts": 0, "critic_head": "normal"}
        agent, learner, batch, noise = setting(actor_critic=own, optimizer={"clip": 0})
        learner.update(batch, noise)
        models.append({k: v for k, v in named_weights(agent).items() if k.startswith("model/")})
    assert moved(*models) == {"model/encoder", "model/rssm", "model/optimizer"}


@pytest.mark.parametrize(("terminal", "expected"), [(False, [3.3985, 2.7]), (True, [1.09, 0])])
def test_replay_returns_bootstrap_through_a_time_limit_only(terminal, expected):
    own = {"return_lambda": 0.95}
    _, learner, batch, noise = setting(batch_size=1, batch_length=4, actor_critic=own)
    experience = learner.model.loss(batch, noise)[1]
    batch = batch._replace(
        reward=tf.constant([[0.5, 1, 0, 2]]),
        is_first=tf.constant([[False, False, False, True]]),
        is_terminal=tf.constant([[False, False, terminal, False]]),
    )
    critic, imagined = learner.behaviors["task"].critic, tf.constant([[1.0, 2, 3, 4]])
    targets = critic.replay_targets(experience._replace(batch=batch), imagined, 0.9)
    np.testing.assert_allclose(targets.returns[0, :2], expected, atol=1e-5)
    np.testing.assert_array_equal(targets.weights, [[1, 1, 0]])


def test_a_slow_critic_is_copied_after_the_first_update_and_then_periodically():
    own = {"slow_critic": "target", "slow_rate": 1, "slow_every": 3, "critic_head": "normal"}
    critic = setting(actor_critic=own)[1].behaviors["task"].critic
    features, ones, equal = tf.ones([2, 3, 32]), tf.ones([2, 3]), []
    for _ in range(5):
        critic.update(features, 5 * ones, ones, None)
        equal.append(np.allclose(critic.bootstrap(features), critic.value(features), atol=1e-6))
    assert equal == [True, False, False, True, False]


def test_an_unexplained_reward_trains_its_head_in_full_and_the_state_hardly():
    gradients = []
    for rule in ("full", "explained"):
        own = {"reward_gradient": rule, "reward_head": "normal", "reward_from": "state"}
        _, learner, batch, noise = setting(world_model=own, precision="float32")
        model = learner.model
        features = model.loss(batch, noise)[1].features
        batch = batch._replace(reward=-model.reward.network(features).mean())
        with tf.GradientTape() as tape:
            tape.watch(features)
            loss = model.reward.losses(batch, Trajectory((), features, None, None), noise)["reward"]
        gradients.append(
            tape.gradient(loss, [features, model.reward.network.network.output.kernel])
        )
    (state, head), (damped, same) = gradients
    assert np.abs(state).max() > 0.1
    np.testing.assert_allclose(damped, 0.03 * state, atol=1e-6)
    np.testing.assert_allclose(same, head, atol=1e-5)


def test_the_reward_head_learns_from_the_move_that_it_is_asked_about():
    _, learner, batch, noise = setting(world_model={"reward_head": "normal"}, precision="float32")
    model, never = learner.model, tf.zeros_like(batch.is_first)
    batch = batch._replace(is_first=never, is_terminal=never)
    features = model.loss(batch, noise)[1].features
    move = [features[:, :-1], batch.action[:, 1:], features[:, 1:]]
    with tf.GradientTape() as tape:
        tape.watch(move)
        predicted, _ = model.outcome_at(*move)
    assert all(np.abs(gradient).max() > 0.01 for gradient in tape.gradient(predicted, move))
    loss = model.reward.losses(batch, Trajectory((), features, None, None), noise)["reward"]
    expected = 0.5 * (np.square(predicted - batch.reward[:, 1:]) + np.log(2 * np.pi))
    np.testing.assert_allclose(loss[:, 1:], expected, atol=1e-4)
    assert not np.any(loss[:, 0])  # The state that it left is not in the window.


@pytest.mark.parametrize(("stoch", "gain"), [(18, 3), (1, 1)])
def test_a_short_action_is_boosted_to_the_latents_weight(stoch, gain):
    reached = []
    for boost, factor in ((True, 1), (False, gain)):
        _, learner, _, noise = setting(rssm={"stoch": stoch, "boost_action": boost})
        model, action = learner.model, factor * tf.constant([[0.3, -0.1]] * 4)
        start = tf.nest.map_structure(tf.ones_like, model.initial(4))
        reached.append(model.transition(start, action, noise).deter)
    np.testing.assert_allclose(*reached, atol=1e-6)


def test_padding_adds_no_loss():
    _, learner, batch, noise = setting()
    last = tf.range(6)[None] == tf.fill([4, 1], 5)
    padded = batch._replace(is_padding=last)
    vector = tf.where(last[..., None], 9.0, batch.observation["vector"])
    garbled = padded._replace(observation={"vector": vector})
    assert learner.error(padded, noise) == learner.error(garbled, noise)
    assert learner.error(batch, noise) != learner.error(
        garbled._replace(is_padding=last & False), noise
    )
