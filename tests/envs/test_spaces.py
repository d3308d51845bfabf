import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple

from tests.toy_envs import (
    Base,
    MixedObservations,
    Stacked,
    UnusualImage,
    unit_box,
    unusual_action_spaces,
)
from tfwm.core.errors import UsageError
from tfwm.core.spaces import Spaces
from tfwm.envs.frames import observed_frame
from tfwm.envs.gym_spaces import (
    action_leaves,
    describe_spaces,
    observation_leaf,
    select_leaves,
    to_gymnasium,
)
from tfwm.envs.options import EnvOptions


def describe(env, **options):
    return describe_spaces(env.observation_space, env.action_space, EnvOptions(**options))


def kinds(leaves):
    return {leaf.label: leaf.kind for leaf in leaves}


def test_mixed_observations_are_described_in_any_order():
    spaces = describe(MixedObservations(), exclude=("note",))
    assert kinds(spaces.observation) == {
        "arm/grip": "vector",
        "arm/joints": "vector",
        "cameras/front": "image",
        "cameras/wrist": "image",
        "contacts": "vector",
        "mode": "discrete",
        "reward": "vector",
    }
    assert (spaces.observations["obs_mode"].low, spaces.observations["obs_mode"].high) == (
        (1,),
        (3,),
    )
    assert spaces == describe(MixedObservations(reverse=True), exclude=("note",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'note' is a Text.*exclude note"),
        ({"exclude": ("note", "arm/joint")}, "Did you mean 'arm/joints'"),
        ({"exclude": ("note",), "layouts": {"contact": "vector"}}, "Did you mean 'contacts'"),
        ({"exclude": ("note",), "layouts": {"reward": "channels_last"}}, r"shape is \[1\]"),
        ({"exclude": ("note",), "layouts": {"reward": "vectr"}}, "Did you mean 'vector'"),
        ({"exclude": ("cameras",), "inputs": "image"}, "has no image"),
    ],
)
def test_unusable_observations_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        describe(MixedObservations(), **options)


def test_selection_by_kind_and_by_subtree():
    leaves = describe(MixedObservations(text=False)).observation
    images = select_leaves(leaves, EnvOptions(inputs="image"))
    assert list(kinds(images)) == ["cameras/front", "cameras/wrist"]
    vectors = select_leaves(leaves, EnvOptions(inputs="vector", exclude=("arm",)))
    assert list(kinds(vectors)) == ["contacts", "mode", "reward"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("large", ("image", False, "uint8")),
        ("grey", ("image", False, "uint8")),
        ("channels_first", ("image", True, "uint8")),
        ("depth", ("image", False, "float32")),
        ("flags", ("vector", False, "float32")),
    ],
)
def test_layout_is_guessed_from_the_shape(name, expected):
    (leaf,) = describe(UnusualImage(name)).observation
    assert (leaf.kind, leaf.channels_first, leaf.stored_dtype) == expected


def test_layouts_override_the_guess():
    def leaf(shape, layout):
        return observation_leaf((), shape, np.uint8, EnvOptions(layouts={"obs": layout}))

    assert leaf((32, 32), "vector").kind == "vector"
    assert leaf((7, 7, 6), "channels_last").kind == "image"
    assert leaf((16, 16, 16), "channels_first").channels_first


@pytest.mark.parametrize(("name", "space"), unusual_action_spaces().items())
def test_action_spaces_survive_a_round_trip(name, space):
    assert to_gymnasium(action_leaves(space)) == space


def test_observations_come_back_without_vector_bounds():
    space = Dict(a=Tuple([unit_box(2), MultiDiscrete([2, 3], start=[1, -1])]), b=Discrete(4))
    restored = to_gymnasium(describe_spaces(space, Discrete(2), EnvOptions()).observation)
    assert restored == Dict(a=Tuple([Box(-np.inf, np.inf, (2,)), space["a"][1]]), b=Discrete(4))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Dict(force=Box(0, np.inf, (2,))), "'force' has infinite bounds.*Declare"),
        (Box(0, np.finfo(np.float32).max, (2,)), "infinite bounds"),
        (Text(3), "is a Text space"),
    ],
)
def test_unusable_actions_are_refused(space, message):
    with pytest.raises(UsageError, match=message):
        action_leaves(space)


@pytest.mark.parametrize(
    ("shape", "newest"),
    [
        ((4, 20, 24, 3), lambda stack: stack[-1]),
        ((4, 3, 20, 24), lambda stack: stack[-1].transpose(1, 2, 0)),
        ((4, 1, 20, 24), lambda stack: stack[-1, [0, 0, 0]].transpose(1, 2, 0)),
        ((32, 20, 24, 3), lambda stack: stack[-1]),
        ((2, 4, 20, 24, 3), lambda stack: stack[-1, -1]),
        ((20, 24, 3, 4), lambda stack: stack[..., -1]),
    ],
)
def test_a_frame_stack_is_an_image_and_shows_its_last_frame(shape, newest):
    env = Stacked(shape)
    spaces, stack = describe(env), env.observe()
    (leaf,) = spaces.observation
    assert (leaf.kind, leaf.resolution, leaf.stored_dtype) == ("image", (20, 24), "uint8")
    np.testing.assert_array_equal(observed_frame(spaces, {"obs": stack}), newest(stack))


def test_a_frame_stack_can_be_read_as_a_vector():
    (leaf,) = describe(Stacked(), layouts={"obs": "vector"}).observation
    assert (leaf.kind, leaf.stored_dtype) == ("vector", "float32")


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (Box(-np.inf, np.inf, (30, 20)), "vector"),
        (Box(0, 1, (30, 20)), "vector"),
        (Box(-1, 1, (100, 40)), "vector"),
        (Box(0, np.tile(np.arange(1, 41, dtype=np.float32), (100, 1))), "vector"),
        (Box(0, 10, (48, 64)), "image"),
        (Box(0, 5000, (48, 64), np.uint16), "image"),
        (Box(0, 255, (30, 20), np.uint8), "image"),
    ],
)
def test_a_table_of_readings_is_no_image(space, kind):
    spaces = describe(Base(space))
    assert spaces.observation[0].kind == kind
    recorded = observation_leaf((), space.shape, space.dtype, EnvOptions())
    spaces.require_same(Spaces((recorded,), spaces.action), "the task", "its dataset")


def test_bytes_keep_their_declared_range():
    space = Box(1, 3, (16, 16), np.uint8)
    spaces = Spaces.from_json(json.loads(json.dumps(describe(Base(space)).to_json())))
    assert to_gymnasium(spaces.observation) == space
    frame = observed_frame(spaces, {"obs": np.resize(np.uint8([1, 2, 3]), (16, 16))})
    assert frame[0, :3, 0].tolist() == [0, 127, 255]


def test_small_arrays_with_many_axes_are_vectors_unless_told_otherwise():
    assert not describe(Stacked((4, 7, 8, 6))).has_images
    (leaf,) = describe(Stacked((4, 7, 8, 6)), layouts={"obs": "channels_last"}).observation
    assert (leaf.kind, leaf.resolution) == ("image", (7, 8))
