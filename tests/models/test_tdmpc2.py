"""TD-MPC2's model, Q ensemble and prior."""

import math

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tfwm.behaviors.mppi import MPPI
from tfwm.behaviors.prior_distribution import Proposal
from tfwm.behaviors.q_prior import QPrior
from tfwm.config.loading import load_config
from tfwm.contracts import Batch, Shapes
from tfwm.execution.graphs import Execution
from tfwm.models.tdmpc2 import LatentModel
from tfwm.nn.actions import uniform_action
from tfwm.nn.layers import Split
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import detach, each, merge_axes
from tfwm.ops.noise import Noise
from tfwm.ops.planning import random_pair

ONE_TASK = Shapes(3, None, 2, (), (0.9,))
TWO_TASKS = Shapes(3, None, 2, (), (0.9, 0.5), task_actions=(2, 1))
ROWS, LENGTH = 4, 4
NOISE = Noise.from_seed(0).expand(ROWS)


def build(shapes=ONE_TASK, scope=None, **settings):
    scope, config = scope or Scope(), load_config(["tdmpc2", "debug"], {"tdmpc2": settings})
    model = LatentModel(scope / "model", config, shapes)
    return model, QPrior(scope / "guide", config, model)


def shaken(shapes=ONE_TASK, **settings):
    """With random weights, since heads that start at zero pass no gradient on."""
    model, guide = build(shapes, **settings)
    rng = np.random.default_rng(0)
    for weight in guide.trainable_variables:
        weight.assign_add(rng.normal(0, 0.2, weight.shape).astype(np.float32))
    return model, guide


def windows(shapes=ONE_TASK, rows=ROWS, seed=1):
    noise, observation = Noise.from_seed(seed).expand(rows).expand(LENGTH), {}
    if shapes.vector:
        observation["vector"] = noise.split("vector").normal(shapes.vector)
    if shapes.image:
        observation["image"] = noise.split("image").uniform(*shapes.image) - 0.5
    if shapes.task_actions:
        observation["task"] = tf.tile(tf.range(rows)[:, None] % 2, [1, LENGTH])
    never = tf.zeros([rows, LENGTH], bool)
    return Batch(observation, uniform_action(shapes, noise), noise.normal(), never, never, never)


def at(step):
    return tf.tile([tf.range(LENGTH) == step], [ROWS, 1])


def first_state(model, batch):
    return model.encode(each(lambda x: x[:, 0], batch.observation))


def experience_of(model, batch):
    return model.loss(batch, NOISE)[1]


def weights_of(module):
    return np.concatenate([weight.numpy().ravel() for weight in module.trainable_variables])


class BlankScope(Scope):
    """Makes shapes in place of variables, so that the largest models cost nothing to count."""

    def kernel(self, shape, *_):
        self.registry[f"{self.path}/kernel"] = math.prod(shape)
        return 0.0

    def variable(self, name, value, *, trainable=True):
        if trainable:
            self.registry.setdefault(f"{self.path}/{name}", np.size(value))


@pytest.mark.parametrize(
    ("size", "one_task", "eighty_tasks"),
    [
        ("size1m", 1_214_651, 1_435_067),
        ("size5m", 4_960_618, 5_389_930),
        ("size19m", 18_062_442, 18_970_218),
        ("size48m", 47_208_298, 48_791_146),
        ("size317m", 312_595_417, 317_383_129),
    ],
)
def test_published_parameter_counts(size, one_task, eighty_tasks):
    config = load_config(["tdmpc2", size], {"tdmpc2.termination_scale": 0})

    def count(shapes):
        scope = BlankScope()
        QPrior(scope / "guide", config, LatentModel(scope / "model", config, shapes))
        return sum(size for name, size in scope.registry.items() if "target" not in name)

    assert count(Shapes(24, None, 6, (), (0.99,))) == one_task
    assert count(Shapes(39, None, 6, (), (0.99,) * 80, (6,) * 80)) == eighty_tasks


def test_the_published_pixel_encoder_has_convolutions_only():
    model, _ = build(Shapes(0, (64, 64, 9), 2, (), (0.9,)), latent=512)
    assert len(weights_of(model.encoder)) == 32 * (49 * 9 + 25 * 32 + 9 * 32 + 9 * 32 + 4)


@pytest.mark.parametrize(("side", "vector"), [(16, 0), (21, 3), (64, 0), (84, 3)])
def test_images_of_any_size_are_encoded_and_shifted_in_training_only(side, vector):
    shapes = Shapes(vector, (side, side, 3), 2, (), (0.9,))
    model, batch = build(shapes)[0], windows(shapes)
    observation = merge_axes(batch.observation)
    acting = model.observe(None, None, observation, None).latent.numpy()
    training = merge_axes(experience_of(model, batch).states).latent.numpy()
    assert_allclose(acting.reshape(-1, 2, 8).sum(-1), 1, rtol=1e-5)
    assert (np.abs(training - acting).max(-1) > 1e-6).mean() > 0.8


def test_reward_and_value_start_at_zero_with_distinct_members_and_an_equal_target():
    model, guide = build()
    batch = windows()
    state = first_state(model, batch)
    assert_allclose(model.step(state, batch.action[:, 1], NOISE)[1], 0, atol=1e-5)
    assert_allclose(guide.value(state, NOISE), 0, atol=1e-5)
    assert not np.allclose(*guide.q.hidden[0].dense.kernel.numpy())
    assert_array_equal(weights_of(guide.target.network), weights_of(guide.q))


def test_losses_equal_a_step_by_step_calculation():
    """It would notice an action, a reward or a flag taken from the neighbouring row."""
    model, guide = shaken(dropout=0)
    batch = windows()._replace(is_terminal=at(3))
    loss, experience, _ = model.loss(batch, NOISE)
    targets = guide.targets(batch, experience.states, NOISE)
    state, expected = first_state(model, batch), 0
    for t in range(3):
        action, reward = batch.action[:, t + 1], batch.reward[:, t + 1]
        assert_allclose(experience.features[:, t], state.latent, atol=1e-5)
        reward_error = -model._reward(state.latent, action).log_prob(reward)
        state = model.transition(state, action)
        drift = np.square(state.latent - experience.states.latent[:, t + 1]).mean(-1)
        end_error = -model.termination(state.latent).log_prob(float(t == 2))
        expected += np.mean(0.5**t * (20 * drift + 0.1 * reward_error) + end_error) / 3
    assert_allclose(loss, expected, rtol=1e-5)

    guide.targets = lambda *_: targets
    inputs = tf.concat([experience.features[:, :3], batch.action[:, 1:]], -1)
    errors = [0.5**t * -guide.q(inputs[:, t]).log_prob(targets[:, t]) for t in range(3)]
    assert_allclose(guide.update(experience, NOISE).metrics["q/loss"], 0.1 * np.mean(errors), 1e-5)


def test_targets_take_the_lower_target_member_and_each_tasks_discount():
    model, guide = build(TWO_TASKS)
    guide.target.network.output.bias.assign(100 * tf.one_hot([[60], [55]], 101))
    batch = windows(TWO_TASKS)._replace(is_terminal=at(3))
    future = np.outer([0.9, 0.5, 0.9, 0.5], [1, 1, 0]) * math.expm1(1)
    targets = guide.targets(batch, experience_of(model, batch).states, NOISE)
    assert_allclose(targets, batch.reward[:, 1:] + future, atol=1e-5)


def test_a_likely_termination_ends_the_rollout():
    model, _ = build(TWO_TASKS)
    batch = windows(TWO_TASKS)
    for logit, expected in [(-1.0, [0.9, 0.5, 0.9, 0.5]), (1.0, 0)]:
        model.termination.network.output.bias.assign([logit])
        assert_allclose(
            model.step(first_state(model, batch), batch.action[:, 0], NOISE)[2], expected
        )


def test_the_model_loss_reaches_the_first_observation_and_no_target():
    model, _ = shaken(TWO_TASKS)
    batch = windows(TWO_TASKS)
    vector = batch.observation["vector"]
    with tf.GradientTape() as tape:
        tape.watch(vector)
        loss = model.loss(batch, NOISE)[0]
    by_step, by_weight = tape.gradient(loss, (vector, model.trainable_variables))
    assert_array_equal(np.any(by_step, (0, 2)), [True, False, False, False])
    assert all(np.any(gradient) for gradient in by_weight)


def test_an_update_trains_the_guide_and_sends_the_model_the_value_gradient_only():
    model, guide = shaken(TWO_TASKS, entropy=1)
    experience = experience_of(model, windows(TWO_TASKS))
    parts = model, guide.q, guide.prior, guide.target.network
    old_model, old_q, old_prior, old_target = map(weights_of, parts)
    gradient = guide.update(experience, NOISE).feature_gradient
    # The last features feed the prior's loss alone.
    assert_array_equal(np.all(gradient, (0, 2)), [True, True, True, False])
    assert_array_equal(weights_of(model), old_model)
    assert (weights_of(guide.q) != old_q).any() and (weights_of(guide.prior) != old_prior).any()
    expected = 0.99 * old_target + 0.01 * weights_of(guide.q)
    assert_allclose(weights_of(guide.target.network), expected, atol=1e-6)


def test_the_priors_loss_leaves_q_alone():
    model, guide = shaken(value_scale=0)
    before = weights_of(guide.q)
    feedback = guide.update(experience_of(model, windows()), NOISE)
    assert feedback.metrics["prior/grad_norm"] > 0 and not np.any(feedback.feature_gradient)
    assert_array_equal(weights_of(guide.q), before)


@pytest.mark.parametrize("flag", ["is_first", "is_padding"])
def test_nothing_is_learned_beyond_a_boundary(flag):
    def losses(batch):
        model, guide = shaken()
        loss, experience, _ = model.loss(batch, NOISE)
        metrics = guide.update(experience, NOISE).metrics
        return np.array([loss, metrics["q/loss"], metrics["prior/loss"]])

    def replaced_from(step):
        return each(lambda x, y: tf.concat([x[:, :step], y[:, step:]], 1), batch, other)

    batch, other = (windows(seed=seed)._replace(**{flag: at(2)}) for seed in (1, 2))
    expected = losses(batch)
    assert_array_equal(losses(replaced_from(2)), expected)
    assert (losses(replaced_from(1)) != expected).all()


def test_dropout_differs_between_members_and_is_off_in_planning():
    model, guide = shaken(dropout=0.5)
    state = first_state(model, windows())
    assert_array_equal(guide.value(state, NOISE), shaken(dropout=0)[1].value(state, NOISE))
    for weight in guide.q.trainable_variables:
        weight.assign(tf.stack([weight[0], weight[0]]))
    inputs = Split(state.latent, tf.zeros([ROWS, 2])), Noise.from_seed(0)
    assert np.allclose(*guide.q.pair(*inputs).numpy().T)
    assert not np.allclose(*guide.q.pair(*inputs, dropout=NOISE).numpy().T)


@pytest.mark.parametrize("rows_agree", [True, False])
def test_running_only_the_pair_in_use_gives_the_same_values(rows_agree):
    model, guide = shaken(critics=5)
    inputs = Split(first_state(model, windows()).latent, tf.zeros([ROWS, 2]))
    for seed in range(3):
        noise = Noise.from_seed(seed).expand(ROWS)
        if rows_agree:
            noise = each(lambda keys: tf.repeat(keys[:1], ROWS), noise)
        expected = random_pair(tf.transpose(guide.q(inputs).mean()), noise)
        assert_allclose(guide.q.pair_by_row(inputs, noise), expected, rtol=1e-5, atol=1e-6)


def test_q_equals_a_network_on_its_inputs_side_by_side():
    model, guide = shaken(critics=3)
    batch = windows()
    inputs = [first_state(model, batch).latent, batch.action[:, 0]]
    first, second = guide.q.hidden
    expected = guide.q.output(second(first(tf.concat(inputs, -1))))
    assert_allclose(guide.q(Split(*inputs)).logits, expected, atol=1e-5)


@pytest.mark.parametrize("horizon", [1, 3])
def test_plans_that_branch_from_one_state_score_as_they_do_step_by_step(horizon):
    model, guide = shaken(TWO_TASKS)
    model.termination.network.output.bias.assign([-20.0])
    config = load_config(["tdmpc2", "debug"], {"mppi": {"horizon": horizon, "particles": 1}})
    state, plans = first_state(model, windows(TWO_TASKS)), NOISE.normal(5, horizon, 2)
    scores, _ = MPPI(config, model, guide).score(state, plans, NOISE)
    luck = merge_axes(NOISE.expand(1))
    for index in range(5):
        reached, total, weight = state, 0, 1
        for time in range(horizon):
            reached, reward, discount = model.step(reached, plans[:, index, time], luck)
            total, weight = total + weight * reward, weight * discount
        total += weight * guide.value(reached, luck.split("value"))
        assert_allclose(scores[:, index], total, rtol=1e-4, atol=1e-5)


def test_a_batchs_targets_share_one_pair_and_every_pair_gets_its_turn():
    model, guide = build(critics=4)
    guide.target.network.output.bias.assign(100 * tf.one_hot([[50], [55], [60], [65]], 101))
    batch = windows()
    states, lowest = experience_of(model, batch).states, []
    for _ in range(120):
        future = (guide.targets(batch, states, NOISE) - batch.reward[:, 1:]) / 0.9
        (member,) = np.unique(np.log1p(future).round())
        lowest.append(int(member))
        guide.q_optimizer.iterations.assign_add(1)
    # Of the six pairs, three hold the lowest member, two the next, and one the third.
    assert_allclose(np.bincount(lowest) / 120, [3 / 6, 2 / 6, 1 / 6], atol=0.1)


def test_the_entropy_is_scaled_by_the_number_of_entries_in_use():
    output = tf.constant([[1.0, 1, 0, 0]] * ROWS)  # The log of each std is -4.
    policy = Proposal(TWO_TASKS, output, mask=tf.constant([[1.0, 1], [1, 0]] * 2))
    action = policy.draw(NOISE)
    normal = 0.5 * math.log(2 * math.pi * math.e) - 4
    expected = np.array([4, 1, 4, 1]) * normal + np.log(1 - action**2).sum(-1)
    assert_allclose(policy.scaled_entropy(action), expected, atol=1e-4)


@pytest.mark.parametrize("shapes", [TWO_TASKS, Shapes(3, None, 0, (3,), (0.9, 0.5), (3, 2))])
def test_the_prior_uses_only_its_tasks_entries(shapes):
    model, guide = shaken(shapes)
    state = first_state(model, windows(shapes, rows=200))
    action = guide.act(state, (), Noise.from_seed(0).expand(200), sample=True)[0].numpy()
    mode = guide.act(state, (), None, sample=False)[0].numpy()
    assert action[::2, -1].any() and action.any(-1).all()
    assert not action[1::2, -1].any() and not mode[1::2, -1].any()


def test_only_long_embeddings_are_shortened():
    model, _ = build(TWO_TASKS)
    model.embeddings.assign([[3.0, 4, 0, 0], [0.3, 0.4, 0, 0]])
    model.constrain()
    assert_allclose(model.embeddings, [[0.6, 0.8, 0, 0], [0.3, 0.4, 0, 0]], rtol=1e-6)


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16])
def test_half_precision_agrees_with_float32(dtype):
    def losses(dtype):
        model, guide = build(scope=Scope(execution=Execution(dtype)))
        loss, experience, _ = model.loss(windows(), NOISE)
        metrics = guide.update(experience, NOISE).metrics
        return loss, metrics["q/grad_norm"], metrics["prior/grad_norm"]

    assert_allclose(losses(dtype), losses(tf.float32), rtol=0.05)


def test_prior_and_planner_learn_the_best_mixed_action_of_a_bandit():
    shapes, scope = Shapes(1, None, 1, (2,), (0.0,)), Scope()
    settings = {"tdmpc2": {"lr": 3e-3, "units": 32}, "mppi": {"samples": 64, "temperature": 10}}
    config = load_config(["tdmpc2", "debug"], settings)
    model = LatentModel(scope / "model", config, shapes)
    mppi = MPPI(config, model, QPrior(scope / "guide", config, model))
    optimizer = Optimizer(scope / "model", [model], config.tdmpc2.lr, config.optimizer)

    def reward(sign, action):
        return sign * (action[..., 0] + action[..., 1] - action[..., 2])

    batch = windows(shapes, rows=32)
    sign = tf.sign(batch.observation["vector"][:, :1]) * tf.ones([1, LENGTH, 1])

    @tf.function(autograph=False)
    def update(step):
        noise = Noise.from_seed(0).split(step).expand(32)
        action = uniform_action(shapes, noise.expand(LENGTH))
        fresh = Batch({"vector": sign}, action, reward(sign[..., 0], action), *batch[3:])
        with tf.GradientTape() as tape:
            loss, experience, _ = model.loss(fresh, noise)
            with tape.stop_recording():
                gradient = mppi.update(detach(experience), noise).feature_gradient
            loss += tf.reduce_sum(experience.features * gradient)
        optimizer.step(tape, loss)

    # Long enough for Q to flatten around the one-hot actions, where its gradient then misleads.
    for step in tf.range(600):
        update(step)
    signs = tf.constant([1.0, -1, 1, -1])
    state = model.encode({"vector": signs[:, None]})
    for behavior in (mppi, mppi.guide):
        action, _ = behavior.act(state, behavior.initial(ROWS), NOISE, sample=False)
        assert reward(signs, action).numpy().min() > 1.5
