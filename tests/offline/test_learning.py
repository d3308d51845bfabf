"""What the learners learn, through the public interface."""

import numpy as np
import pytest

import tfwm
from benchmarks import maze, particle, two_valued
from tests.helpers import quick_first


@pytest.mark.slow
@pytest.mark.parametrize("name", two_valued.POLICIES)
def test_policies_commit_to_either_branch_of_a_two_valued_target(name):
    score = two_valued.fit_policy(name)
    assert score.near >= 0.95
    assert score.rarer >= 0.25


@pytest.mark.slow
def test_regression_finds_neither_branch():
    score = two_valued.fit_regression()
    assert score.near < 0.05
    assert score.rarer < 0.01


@pytest.mark.parametrize("method", quick_first(1, ["idql", "q_chunking"]))
def test_critics_find_a_delayed_reward_in_random_choices(method):
    # Choice 1 costs 1 now, and leads to a second step that pays 3. Choice 0 leads to nothing.
    choices = np.random.default_rng(0).integers(2, size=(200, 2))
    first = choices[:, 0]
    data = tfwm.Dataset.from_arrays(
        observations=np.eye(3)[np.stack([0 * first, 1 + first], 1).ravel()],
        actions=choices.ravel(),
        rewards=np.stack([-first, 3 * first], 1).ravel(),
        terminals=np.tile([False, True], 200),
    )
    settings = {"batch_size": 64, method: {"samples": 16, "lr": 0.01, "target_rate": 0.1}}
    agent = tfwm.Agent(data, [method, "debug"], updates=200, offline={"execute": 1}, **settings)
    agent.fit(data, verbose=0)
    assert agent.predict(np.eye(3)[0])[0] == 1


def test_the_particle_moves_as_published_and_its_demonstrator_succeeds():
    env = particle.Particle(1)
    env.reset(seed=0)
    env.position = np.zeros(1)
    np.testing.assert_allclose(env.step(np.ones(1))[0][:2], [0.010519, 0.445967], atol=1e-5)
    assert tfwm.Dataset.from_arrays(**particle.demonstrations(8, episodes=20)).mean_return == 1


def test_the_maze_can_be_crossed_but_not_within_an_episode_of_its_data():
    env, onward, done = maze.Maze(), maze.routes(maze.GOAL), False
    position, _ = env.reset(seed=0)
    while not done and env.steps < maze.STEPS:
        heading = np.add(onward[maze.cell_at(position)], 0.5) - position
        position, reward, done, _, _ = env.step(4 * heading)
    assert reward == 1 and env.steps > maze.PIECE
    assert 0 < tfwm.Dataset.from_arrays(**maze.mixed_data(100)).mean_return < 0.2
