"""Several cameras, a frozen encoder of one's own and LeRobot's task index, all at once."""

import itertools

import imageio.v3 as iio
import numpy as np
import pytest
import tensorflow as tf

import tfwm
from tests.datasets.test_lerobot import write, write_video
from tests.helpers import named_weights, quick_first, tiny_agent

SHAPE = (32, 48)
CASES = np.array(list(itertools.product((0, 1), repeat=3)))  # Top lit, wrist lit, task.


class Brightness(tfwm.Encoder):
    """Stands in for a pretrained network."""

    frozen = True

    def __init__(self, scope, config, shapes):
        super().__init__()
        self.gain = scope.variable("gain", 4.0)

    def __call__(self, views, *, training):
        means = [tf.reduce_mean(views.cameras[name], (1, 2, 3)) for name in sorted(views.cameras)]
        return tf.concat([self.gain * (tf.stack(means, -1) - 0.5), views.vector], -1)


def frames(lit):
    return np.uint8(40 + 160 * lit[:, None, None] * np.ones(SHAPE))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An episode for each of `CASES`, whose three entries its actions repeat."""
    path, rows = tmp_path_factory.mktemp("robot"), CASES.repeat(4, 0)
    write_video(path / "top.mp4", frames=frames(rows[:, 0]))
    wrist = [iio.imwrite("<bytes>", x, extension=".png") for x in frames(rows[:, 1])]
    columns = {
        "observation.images.wrist": [{"bytes": image, "path": None} for image in wrist],
        "observation.state": None,
        "task_index": rows[:, 2],
        "action": rows.astype(float).tolist(),
        "next.reward": [1.0] * len(rows),
    }
    return write(path, columns, (4,) * 8, starts=[0.4 * episode for episode in range(8)])


@pytest.mark.parametrize(
    "method", quick_first(1, ["flow_bc", "diffusion_bc", "ibc", "idql", "q_chunking"])
)
def test_a_policy_follows_each_camera_and_the_task_through_a_frozen_encoder(method, folder):
    quick = {"lr": 0.01, "units": 32}
    settings = {
        "ibc": {"proposal": quick},
        "flow_bc": {"flow": quick},
        "q_chunking": {"flow": quick},
    }.get(method, {"diffusion": quick})
    agent = tiny_agent(
        folder,
        method,
        network={"encoder": f"{__file__}:Brightness"},
        offline={"history": 2, "chunk": 2, "execute": 2},
        batch_size=32,
        updates=250,
        holdout=0,
        **settings,
    )
    agent.fit(verbose=0)
    assert [x for name, x in named_weights(agent).items() if name.endswith("encoder/gain")] == [4]
    images = {"top": frames(CASES[:, 0])[..., None].repeat(3, -1), "wrist": frames(CASES[:, 1])}
    actions, _ = agent.predict({"images": images, "task_index": CASES[:, 2]})
    np.testing.assert_allclose(actions, CASES, atol=0.35)
