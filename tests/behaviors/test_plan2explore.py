"""What the ensemble is trained to predict."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import RSSM, tiny_agent
from tests.toy_envs import Toy
from tfwm.contracts import Batch, Experience


@pytest.mark.parametrize(
    ("offset", "targets", "pairs"), [(0, [1, 2, 4], 4), (1, [2, 3, 5], 4), (2, [3], 3)]
)
def test_the_target_lies_offset_steps_ahead_within_the_episode(offset, targets, pairs):
    agent = tiny_agent(Toy, "plan2explore", plan2explore={"offset": offset}, **RSSM)
    explorer = agent._assembly.learner.behaviors["explore"]
    explorer.predictor = lambda inputs: tf.zeros([1, len(inputs), 1])
    rows, first = tf.constant([[[1.0], [2], [3], [4], [5]]]), tf.constant([[0, 0, 0, 1, 0]]) > 0
    batch = Batch({}, rows, rows[..., 0], first, first & False, first & False)
    loss = explorer.predictor_loss(Experience(batch, None, rows, {"stoch": rows}, {}))
    np.testing.assert_allclose(loss, 0.5 * np.sum(np.square(targets)) / pairs, rtol=1e-5)
