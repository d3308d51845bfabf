import gymnasium
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.helpers import RSSM, tiny_agent
from tfwm.ops.noise import Noise


def test_half_of_the_starts_move_ahead_and_count_by_their_chance_of_getting_there(monkeypatch):
    agent = tiny_agent(gymnasium.make("Pendulum-v1"), actor_critic={"lead": 3}, **RSSM)
    learner = agent._assembly.learner
    model = learner.model

    def count_and_halve(state, action, noise):
        return state._replace(deter=state.deter + 1), None, tf.fill([2], model.discount(state) / 2)

    monkeypatch.setattr(model, "step", count_and_halve)
    start = model.initial(4)
    start = start._replace(deter=start.deter + 10 * tf.range(4.0)[:, None])
    moved, alive = learner.behaviors["task"]._roll_starts_ahead(
        start, tf.constant([1.0, 1.0, 1.0, 0.0]), Noise(tf.range(4))
    )
    assert_allclose(moved.deter[:, 0], [0, 20, 13, 33])
    assert_allclose(alive, [1, 1, 1 / 8, 0], rtol=1e-6)
