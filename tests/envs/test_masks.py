"""Every form in which Gymnasium and sb3-contrib give a mask."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from tests.toy_envs import Base, unit_box
from tfwm.api.inputs import observed_masks, read_masks
from tfwm.core.errors import UsageError
from tfwm.core.masks import flatten_masks, observed_mask
from tfwm.envs.environment import Environment
from tfwm.envs.group import open_group
from tfwm.envs.gym_spaces import describe_spaces
from tfwm.envs.options import EnvOptions

UNSORTED = Dict([("tool", Discrete(3)), ("push", unit_box(1)), ("gear", Discrete(2))])
SPACES = [
    Discrete(4, start=-1),
    MultiDiscrete([2, 3], start=[1, 0]),
    MultiDiscrete([[2, 3], [3, 2]]),
    MultiBinary(3),
    MultiBinary([2, 2]),
    UNSORTED,
    Tuple([unit_box(1), MultiBinary(2), Dict(b=MultiDiscrete([2, 2]), a=MultiBinary(2))]),
]


def spaces_of(action, observation=None):
    return describe_spaces(observation or unit_box(1), action, EnvOptions())


def draw_mask(space, rng):
    """One that `space.sample` takes."""

    def flags(sizes):
        if np.ndim(sizes):
            return tuple(map(flags, sizes))
        return np.int8(rng.permutation(sizes) <= rng.integers(sizes))

    if isinstance(space, Box) or rng.random() < 0.1:
        return None
    if isinstance(space, Dict):
        return {key: draw_mask(part, rng) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(draw_mask(part, rng) for part in space)
    if isinstance(space, MultiBinary):
        return rng.integers(3, size=space.shape, dtype=np.int8)
    return flags(space.n if isinstance(space, Discrete) else space.nvec)


@pytest.mark.parametrize("space", SPACES)
def test_a_mask_allows_just_what_gymnasium_samples(space):
    spaces, rng = spaces_of(space), np.random.default_rng(0)
    lowest = np.concatenate([leaf.low for leaf in spaces.action])[spaces.is_choice]
    starts = np.cumsum([0, *spaces.choices[:-1]])
    space.seed(0)
    masks, expected = [draw_mask(space, rng) for _ in range(6)], np.zeros([6, sum(spaces.choices)])
    for row, _ in itertools.product(range(6), range(50)):
        values = spaces.flatten_action(space.sample(masks[row]))[spaces.is_choice]
        expected[row, starts + (values - lowest).astype(int)] = 1
    np.testing.assert_array_equal(read_masks(spaces, [masks], (6,)), expected)


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (Discrete(3), [True, False, True], [1, 0, 1]),
        (Discrete(3), [0, 0, 0], [1, 1, 1]),
        (MultiDiscrete([2, 3]), [0, 0, 0, 1, 0], [1, 1, 0, 1, 0]),
        (MultiDiscrete([2, 2]), np.eye(2), [1, 0, 0, 1]),
        (MultiBinary(2), [True, False, True, True], [1, 0, 1, 1]),
        (UNSORTED, [1, 0, 0, 0, 1], [0, 1, 1, 0, 0]),
        (UNSORTED, ([1, 0, 0], [0, 1]), [0, 1, 1, 0, 0]),
        (Tuple([Discrete(2), unit_box(1), Discrete(2)]), ([1, 0], [0, 1]), [1, 0, 0, 1]),
    ],
)
def test_flat_masks_follow_the_order_of_the_space(space, mask, expected):
    assert flatten_masks(spaces_of(space), [mask]).tolist() == expected


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (MultiDiscrete([2, 3]), [0, 1], "has 2 entries.*needs 5"),
        (MultiBinary(2), [True, False], "needs 4.*or 2 integers"),
        (Discrete(2), [0, -np.inf], "1 to allow"),
        (Discrete(2), ["a", "b"], "1 to allow"),
        (Discrete(2), {"a": [1, 0]}, "has the keys"),
        (UNSORTED, {"tool": [1, 0, 0], "gears": [0, 1]}, "has the keys"),
        (UNSORTED, [1] * 6, "has 3 entries"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(space, mask, message):
    with pytest.raises(UsageError, match=message):
        flatten_masks(spaces_of(space), [mask])


def test_batches_of_masks_come_by_row_or_by_field():
    spaces, expected = spaces_of(UNSORTED), [[0, 1, 1, 0, 0], [1, 0, 0, 1, 0]]
    tool, gear, flat = np.eye(3)[:2], np.eye(2)[::-1], np.array([[1, 0, 0, 0, 1], [0, 1, 0, 1, 0]])
    for masks in (flat, tuple(flat), (tool, gear), {"gear": gear, "tool": tool, "push": None}):
        assert read_masks(spaces, [masks], (2,)).tolist() == expected
    observations = [{"action_masks": row} for row in flat]
    assert read_masks(spaces, observed_masks(observations), (2,)).tolist() == expected
    with pytest.raises(UsageError, match="each of the 3"):
        read_masks(spaces, [flat], (3,))


@pytest.mark.parametrize(
    ("action", "mask"),
    [
        (MultiBinary(3), Box(0, 2, (3,), np.int8)),
        (UNSORTED, MultiBinary(5)),
        (UNSORTED, Dict(tool=MultiBinary(3), gear=MultiBinary(2))),
        (MultiDiscrete([2, 3]), Tuple([MultiBinary(2), MultiBinary(3)])),
    ],
)
def test_a_graph_can_read_the_observations_mask_alike(action, mask):
    observation = Dict(x=unit_box(1), action_mask=mask, seed=0)
    spaces = spaces_of(action, observation)
    layout = observed_mask(spaces)
    for seen in (observation.sample() for _ in range(10)):
        columns = spaces.flatten_observation(seen)
        flags = np.concatenate([columns[key] for key in layout.keys])[layout.index] != layout.banned
        plain = spaces_of(MultiDiscrete(spaces.choices))
        expected = flatten_masks(spaces, [seen["action_mask"]])
        np.testing.assert_array_equal(flatten_masks(plain, [flags]), expected)


class Gated(Base):
    """Allows one choice in turn from step `since` on, and says so under the info key `where`."""

    def __init__(self, where=None, since=0):
        super().__init__(action_space=Discrete(3), length=4)
        self.where, self.since = where, since

    def mask(self):
        return np.arange(3) == self.time % 3

    def info(self):
        return {self.where: self.mask()} if self.where and self.time >= self.since else {}

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


class WithMethod(Gated):
    def action_masks(self):
        return list(self.mask())


@pytest.mark.parametrize(
    "make", [WithMethod, *(functools.partial(Gated, k) for k in ("action_mask", "action_masks"))]
)
@pytest.mark.parametrize("kind", [None, SyncVectorEnv, AsyncVectorEnv])
def test_every_source_of_masks_is_honoured(make, kind):
    assert Environment(make(), EnvOptions()).find_masks().signals == ("action_mask",)
    with contextlib.closing(VectorWrapper(kind([make] * 2)) if kind else make()) as env:
        group = open_group(env, EnvOptions())
        zeros = np.zeros((len(group), 1), np.float32)
        group.step(zeros, dict.fromkeys(range(len(group)), 0))
        assert [group.step(zeros, {})[0]["action"][-1, 0] for _ in range(4)] == [0, 1, 2, 0]


def test_the_method_is_not_called_after_an_episodes_end():
    env = WithMethod()
    env.action_masks = lambda: np.eye(4, 3)[env.time]
    environment = Environment(env, EnvOptions())
    environment.reset(0)
    assert [environment.step(np.zeros(1))[0]["is_last"] for _ in range(4)][-1]


def test_a_task_without_masks_is_not_masked_and_a_late_one_is_refused():
    environment = Environment(Gated("action_mask", since=1), EnvOptions())
    assert environment.find_masks().signals == ()
    with pytest.raises(UsageError, match="none at its first reset"):
        environment.step(np.zeros(1, np.float32))


@pytest.mark.parametrize(
    "env", [Base(), Base(Dict(action_mask=MultiBinary(2)), action_space=Discrete(2))]
)
def test_no_reset_is_spent_where_the_spaces_tell(env):
    env.reset = None
    assert bool(Environment(env, EnvOptions()).find_masks().signals) == (
        env.action_space.shape == ()
    )
