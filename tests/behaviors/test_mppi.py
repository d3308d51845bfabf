"""MPPI on hand-written worlds, whose best plans are known."""

import math

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tfwm.behaviors.mppi import MPPI
from tfwm.config.loading import load_config
from tfwm.contracts import Guide, Shapes, WorldModel
from tfwm.nn.actions import nearest_valid, uniform_action
from tfwm.ops.noise import Noise


class World(WorldModel):
    """Its state is one tensor [N, D], which actions push along."""

    def __init__(self, reward, discount=None, move=None, continuous=1, choices=(), mask=None):
        super().__init__()
        self.shapes = Shapes(0, None, continuous, choices, (1.0,))
        self.reward, self.mask = reward, mask
        self.goes_on = discount or (lambda reached: 1.0)
        self.move = move or (lambda state, action, noise: state + action)

    def transition(self, state, action, noise):
        return self.move(state, action, noise)

    def outcome(self, state, action, reached):
        return self.reward(state, action, reached), self.goes_on(reached)

    def action_mask(self, state):
        return super().action_mask(state) if self.mask is None else tf.constant(self.mask)

    def decode(self, state):
        return {"vector": state}

    initial = observe = features = loss = None


class FixedGuide(Guide):
    """Its mode is always the same action, and its samples are uniform."""

    def __init__(self, shapes, mode, value):
        super().__init__()
        self.shapes, self.mode, self.worth = shapes, mode, value

    def act(self, state, carry, noise, *, sample):
        mode = nearest_valid(self.shapes, tf.zeros_like(state[:, :1]) + self.mode)
        return uniform_action(self.shapes, noise) if sample else mode, carry

    def value(self, state, noise):
        return self.worth(state)


def planner(world, mode=0.0, value=lambda state: 0.0, objective=None, constraint=None, **settings):
    guide = FixedGuide(world.shapes, tf.zeros(world.shapes.action) + mode, value)
    return MPPI(load_config(["tdmpc2"], {"mppi": settings}), world, guide, objective, constraint)


def keys(rows, seed=0):
    return Noise.from_seed(seed).expand(rows)


def plan(mppi, state, carry=None, *, sample=False):
    state = tf.constant(state, tf.float32)
    carry = mppi.initial(len(state)) if carry is None else carry
    action, carry = mppi.act(state, carry, keys(len(state)), sample=sample)
    return action.numpy(), carry.numpy()


def near(goal):
    return lambda state, action, reached: -tf.reduce_sum(tf.square(action - goal), -1)


def homeward(state, action, reached):
    return -tf.reduce_sum(tf.square(reached), -1)


def test_cost_is_within_five_percent_of_the_riccati_optimum():
    a, b, effort = np.float32([[1, 0.3], [0, 1]]), np.float32([[0], [0.5]]), 1.0
    p = np.eye(2)
    for _ in range(200):
        gain = np.linalg.solve(effort + b.T @ p @ b, b.T @ p @ a)
        p = np.eye(2) + a.T @ p @ (a - b @ gain)

    def cost_to_go(state):
        return tf.reduce_sum(state @ tf.constant(p, tf.float32) * state, -1)

    def reward(state, action, reached):
        return -tf.reduce_sum(state**2, -1) - effort * action[:, 0] ** 2

    world = World(reward, move=lambda state, action, noise: state @ a.T + action @ b.T)
    mppi = planner(world, value=lambda state: -cost_to_go(state))
    act = tf.function(lambda *inputs: mppi.act(*inputs, sample=False), autograph=False)
    state = start = tf.constant([[1.0, 0], [-1, 0.3], [0.3, 0.5]])
    carry, cost = mppi.initial(3), 0
    for step in range(30):
        action, carry = act(state, carry, keys(3, step))
        state, earned, _ = world.step(state, action, None)
        cost -= earned
    ratio = (cost / cost_to_go(start)).numpy()
    assert (ratio > 0.999).all() and (ratio < 1.05).all(), ratio


@pytest.mark.parametrize("trap_ends_the_task", [True, False])
def test_a_well_paid_step_is_refused_if_it_ends_the_task(trap_ends_the_task):
    def in_trap(state):
        return state[:, 0] > 0.5

    world = World(
        lambda state, action, reached: tf.where(in_trap(reached), 5.0, 1.0),
        lambda reached: tf.where(in_trap(reached) & trap_ends_the_task, 0.0, 0.9),
    )
    action, _ = plan(planner(world, value=lambda state: 10.0), np.zeros((8, 1)))
    assert_array_equal(in_trap(action), not trap_ends_the_task)


def test_score_discounts_by_the_chance_of_going_on():
    world = World(
        lambda state, action, reached: reached[:, 0],
        lambda reached: 0.9 * tf.where(reached[:, 0] > 1, 0.5, 1.0),
    )
    mppi = planner(world, value=lambda state: 10.0)
    assert_allclose(
        mppi.score(tf.zeros([1, 1]), tf.ones([1, 1, 2, 1]), keys(1))[0], 6.85, rtol=1e-6
    )


def test_nothing_counts_after_a_termination():
    world = World(lambda state, *_: tf.where(state[:, 0] > 0, math.nan, 3.0), lambda reached: 0.0)
    mppi = planner(world, value=lambda state: math.inf)
    assert mppi.score(tf.zeros([1, 1]), tf.ones([1, 1, 3, 1]), keys(1))[0] == 3


def windy(state, action, noise):
    return state + action + noise.normal(state.shape[-1])


def test_plans_share_their_luck_and_particles_average_it():
    world = World(lambda state, action, reached: reached[:, 0], move=windy)
    inputs = tf.zeros([200, 1]), tf.tile([[[[0.0]], [[1.0]]]], [200, 1, 1, 1]), keys(200)
    for particles in (1, 16):
        scores = planner(world, particles=particles).score(*inputs)[0].numpy()
        assert_allclose(scores[:, 1] - scores[:, 0], 1, atol=1e-5)
        assert_allclose(scores[:, 0].std(), particles**-0.5, rtol=0.15)


def test_a_compiled_batch_of_any_size_equals_each_row_alone():
    world = World(homeward, move=windy, continuous=2, choices=(3,))
    mppi = planner(world, samples=32, guided=4, elites=4, iterations=2, particles=2)
    inputs = keys(3, 1).normal(5), keys(3, 2).uniform(3, 5), keys(3).keys

    def act(state, carry, keys):
        return mppi.act(state, carry, Noise(keys), sample=True)

    signature = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in inputs]
    actions, carries = tf.function(act, signature, autograph=False, jit_compile=True)(*inputs)
    for row in range(3):
        action, carry = act(*(x[row : row + 1] for x in inputs))
        assert_allclose(action[0], actions[row], atol=1e-4)
        assert_allclose(carry[0], carries[row], atol=1e-4)


def test_the_carry_is_the_rest_of_the_plan():
    world = World(
        lambda time, action, _: -100 * (action - 0.3 * time)[:, 0] ** 2,
        move=lambda time, action, noise: time + 1,
    )
    action, carry = plan(planner(world), [[1]])
    assert_allclose(action, 0.3, atol=0.1)
    assert_allclose(carry[0, :, 0], [0.6, 0.9, 0], atol=0.05)


def test_a_zeroed_carry_forgets_the_plan():
    mppi = planner(World(near(0.8)), guided=0, iterations=1, min_std=0.01, max_std=0.01)
    action, _ = plan(mppi, [[0], [0]], tf.ones([2, 3, 1]) * [[[0.7]], [[0.0]]])
    assert_allclose(action, [[0.7], [0]], atol=0.05)


def test_the_search_can_start_from_the_guide():
    narrow = {"guided": 0, "iterations": 1, "min_std": 0.01, "max_std": 0.01}
    mppi = planner(World(near(0.8)), mode=-0.5, start_from_guide=True, **narrow)
    assert_allclose(plan(mppi, [[0]], tf.ones([1, 3, 1]))[0], -0.5, atol=0.05)


def test_the_guides_mode_is_among_the_plans():
    needle = World(lambda state, action, _: 100 * tf.cast(action[:, 0] == 0.625, tf.float32))
    assert plan(planner(needle, mode=0.625, iterations=1), [[0]])[0] == 0.625


def test_only_sampling_adds_noise_and_the_spread_has_a_floor():
    mppi = planner(World(near(0.0)), samples=8, guided=1, elites=1, iterations=1, min_std=0.1)
    assert_array_equal(plan(mppi, np.zeros((400, 1)))[0], 0)
    assert_allclose(plan(mppi, np.zeros((400, 1)), sample=True)[0].std(), 0.1, rtol=0.15)


def test_actions_stay_within_their_bounds():
    action, carry = plan(planner(World(near(5.0))), np.zeros((8, 1)), sample=True)
    assert action.max() == carry.max().round(3) == 1


@pytest.mark.parametrize("guided", [0, 4])
def test_the_guide_acts_when_no_score_is_finite(guided):
    world = World(lambda state, action, _: state[:, 0] - 100 * action[:, 0] ** 2)
    action, carry = plan(planner(world, mode=-0.75, guided=guided), [[-math.inf], [0]])
    assert action[0] == -0.75 and abs(action[1]) < 0.5
    assert np.isfinite(carry).all()


def test_masked_entries_stay_zero():
    goal = [0.5, 0.5, 0.0, 0.6, 1.0]
    world = World(near(goal), continuous=2, choices=(3,), mask=[[1.0, 0, 1, 1, 0]])
    mppi = planner(world, mode=0.5, temperature=10)
    action, carry = plan(mppi, np.zeros((16, 5)), tf.ones([16, 3, 5]), sample=True)
    assert not action[:, [1, 4]].any() and not carry[..., [1, 4]].any()
    assert_array_equal(action[:, 2:].sum(-1), 1)
    assert_allclose(np.median(action, 0), [0.5, 0, 0, 1, 0], atol=0.1)


@pytest.mark.parametrize(("samples", "exhaustive"), [(128, False), (256, True)])
def test_discrete_actions_find_the_best_sequence(samples, exhaustive):
    world = World(
        lambda time, action, _: tf.gather(action, tf.cast(time[:, 0], tf.int32), batch_dims=1),
        move=lambda time, action, noise: time + 1,
        choices=(6,),
        continuous=0,
    )
    mppi = planner(world, samples=samples, elites=16)
    action, carry = plan(mppi, [[1], [3]])
    assert mppi.exhaustive == exhaustive
    assert_array_equal(action, np.eye(6)[[1, 3]])
    assert_array_equal(carry[:, :2].argmax(-1), [[2, 3], [4, 5]])


def test_mixed_actions_get_every_part_right():
    goal = [-0.4, 0, 1, 0, 0, 1]
    mppi = planner(World(near(goal), choices=(2, 3)), horizon=1)
    assert_allclose(plan(mppi, np.zeros((2, 6)))[0], [goal, goal], atol=0.1)


@pytest.mark.parametrize(("size", "iterations"), [(19, 6), (20, 8)])
def test_large_actions_get_two_more_iterations(size, iterations):
    values = []
    world = World(homeward, continuous=size)
    plan(planner(world, value=lambda state: values.append(state) or 0.0), np.zeros((1, size)))
    assert len(values) == iterations


def test_an_objective_replaces_reward_and_value_and_each_row_has_its_context():
    def objective(move):
        return -100 * tf.square(move.observation["vector"] - move.context)[:, 0]

    mppi = planner(World(near(-1.0)), 0.0, lambda x: -1e4 * x[:, 0], objective, horizon=1)
    context = tf.constant([[[0.3]], [[0.7]]])
    action, _ = mppi.act(tf.zeros([2, 1]), mppi.initial(2), keys(2), sample=False, context=context)
    assert_allclose(action, context[:, 0], atol=0.05)


def test_an_objective_keeps_the_value_at_which_the_task_ended():
    world = World(homeward, lambda reached: 0.9 * tf.where(reached[:, 0] == 1, 0.25, 1.0))
    world.shapes = Shapes(0, None, 1, (), (0.9,))
    mppi = planner(world, objective=lambda move: move.observation["vector"][:, 0])
    score, _ = mppi.score(tf.zeros([1, 1]), tf.ones([1, 1, 3, 1]), keys(1))
    assert_allclose(score, 1 + 0.9 * (0.25 * 2 + 0.75) + 0.81 * (0.25 * 3 + 0.75), rtol=1e-6)


def beyond(edge):
    return lambda move: move.observation["vector"][:, 0] - edge


def rightward(state, action, reached):
    return 1e6 * reached[:, 0]


def test_no_reward_buys_a_breach_and_the_least_breach_wins_if_all_breach():
    mppi = planner(World(rightward), constraint=beyond(0.5), normalize_scores=True)
    action, carry = plan(mppi, [[0], [3]])
    assert 0.4 < action[0] <= 0.5 and action[0] + carry[0, 0] <= 0.5
    assert action[1] == -1


def test_the_excess_adds_up_by_the_chance_of_going_on_and_without_discount():
    world = World(homeward, lambda reached: 0.9 * 0.5)
    world.shapes = Shapes(0, None, 1, (), (0.9,))
    plans = tf.ones([1, 2, 3, 1]) * [[[1.0]], [[-0.5]]]
    mppi = planner(world, constraint=lambda move: move.action[:, 0])
    _, excess = mppi.score(tf.zeros([1, 1]), plans, keys(1))
    assert_allclose(excess, [[1 + 0.5 + 0.25, 0]], rtol=1e-6)


def test_a_feasible_plan_is_not_lost_once_found():
    def needle(move):
        return tf.cast(move.action[:, 0] != 0.625, tf.float32)

    mppi = planner(
        World(rightward), constraint=needle, objective=lambda x: x.action[:, 0], guided=0
    )
    action, carry = plan(mppi, [[0]], tf.fill([1, 3, 1], 0.625))
    assert action == 0.625 and (carry == 0.625).all()


def test_a_cost_that_is_not_a_number_is_not_feasible():
    def unknown(move):
        return tf.where(move.action[:, 0] > 0, math.nan, 0.0)

    assert -0.2 < plan(planner(World(rightward), constraint=unknown), [[0]])[0] <= 0


def test_a_forbidden_choice_is_passed_over():
    world = World(near([0.0, 0.6, 1.0]), continuous=0, choices=(3,))
    mppi = planner(world, constraint=lambda move: move.action[:, 2])
    assert_array_equal(plan(mppi, np.zeros((1, 3)))[0], [[0, 1, 0]])
