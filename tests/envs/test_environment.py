import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit, TransformObservation

from tests import toy_envs as toys
from tfwm.core.errors import RunError, UsageError
from tfwm.core.rows import stack_rows
from tfwm.envs.environment import Environment
from tfwm.envs.options import EnvOptions


def wrap(env, **options):
    return Environment(env, EnvOptions(**options))


def play(environment, action=0.0):
    rows, frames = [environment.reset(0)], []
    while not rows[-1]["is_last"]:
        row, used = environment.step(np.full(environment.spaces.action_size, action, np.float32))
        rows.append(row)
        frames.append(used)
    return stack_rows(rows), frames


def test_rows_have_the_declared_columns_and_keep_user_keys_apart():
    environment = wrap(toys.MixedObservations(length=2), exclude=("note",))
    episode, _ = play(environment, action=0.5)
    columns = {key: (column.shape[1:], column.dtype.name) for key, column in episode.items()}
    assert columns == environment.spaces.columns
    assert episode["reward"].tolist() == [0, 1, 1]
    assert episode["action"].tolist() == [[0], [0.5], [0.5]]
    assert episode["is_first"].tolist() == [True, False, False]
    assert (episode["obs_reward"] >= 5).all()


@pytest.mark.parametrize("terminate", [True, False])
def test_repeat_stops_at_the_end_and_sums_rewards(terminate):
    episode, frames = play(wrap(toys.FiveSteps(terminate), action_repeat=3))
    assert frames == [3, 2]
    assert episode["reward"].tolist() == [0, 3, 2]
    assert episode["is_terminal"].tolist() == [False, False, terminate]


def test_time_limit_counts_frames_and_is_not_terminal():
    environment = wrap(toys.Endless(), action_repeat=2, time_limit=5)
    episode, frames = play(environment)
    assert (frames, environment.spaces.episode_length) == ([2, 2, 1], 3)
    assert not episode["is_terminal"].any()
    assert wrap(TimeLimit(toys.Endless(), 7), time_limit=50).spaces.episode_length == 7
    with pytest.raises(UsageError, match="Reset it"):
        environment.step(np.zeros(2, np.float32))


@pytest.mark.parametrize("kind", toys.unusual_action_spaces())
@pytest.mark.parametrize(("action", "bound"), [(-1e4, "low"), (1e4, "high")])
def test_actions_reach_their_bounds_and_rows_hold_what_was_executed(kind, action, bound):
    environment = wrap(env := toys.UnusualAction(kind, length=1))
    episode, _ = play(environment, action)
    expected = np.float32(np.concatenate([getattr(x, bound) for x in environment.spaces.action]))
    np.testing.assert_array_equal(episode["action"][1], expected)
    np.testing.assert_array_equal(environment.spaces.flatten_action(env.actions[0]), expected)


def test_history_survives_an_observation_that_is_overwritten():
    episode, _ = play(wrap(toys.InPlace(length=3)))
    assert episode["obs"][:, 0].tolist() == [0, 1, 2, 3]


def transformed(env, function):
    return TransformObservation(env, function, env.observation_space)


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (toys.WrongShape(), UsageError, r"shape \[8\], but received \[7\]"),
        (transformed(toys.Toy(), lambda x: x[None]), UsageError, r"\[3\], but received \[1, 3\]"),
        (transformed(toys.Toy("image"), lambda x: x / 255), UsageError, "uint8 values.*float64"),
        (
            transformed(toys.Base(Box(0, 1, (16, 16), np.uint8)), lambda x: 255 * x),
            UsageError,
            "0 to 1, but received 255",
        ),
        (toys.SixValues(), UsageError, r"received 6 values.*info\['cost'\]"),
        (toys.OldStep(), UsageError, "5 values.*received 4 values"),
        (TimeLimit(toys.OldStep(), 5), UsageError, "5 values.*received 4 values"),
        (toys.OldReset(), UsageError, r"\(observation, info\).*, but received one ndarray"),
        (toys.Faulty("choice"), UsageError, "'mode'.*0 to 2, but received 7 at step 40"),
        (toys.Faulty("observation"), RunError, "non-finite observation 'sensor' at step 40"),
        (toys.Faulty("reward"), RunError, r"non-finite reward \(inf\) at step 40"),
    ],
)
def test_breaches_are_named(env, error, message):
    with pytest.raises(error, match=message):
        play(wrap(env))


def test_non_finite_action_never_reaches_the_simulator():
    env = toys.UnusualAction("matrix")
    with pytest.raises(RunError, match=r"action.*not finite"):
        play(wrap(env), np.nan)
    assert env.actions == []


def test_frame_is_rendered_once_per_decision():
    env = toys.Drawn("rgb_array", length=6)
    environment = wrap(env, inputs="both", image_size=16, action_repeat=3)
    episode, _ = play(environment)
    assert episode["obs_image"].shape == (3, 16, 16, 3)
    assert episode["obs_image"][..., 0].max() == 255
    assert episode["obs_state"][-1, 0] == np.float32(env.position)
    assert environment.render().shape == (32, 32, 3)
    assert env.renders == 3


def test_images_are_refused_when_nothing_can_render():
    with pytest.raises(UsageError, match="cannot render"):
        wrap(toys.Toy(), inputs="image")


@pytest.mark.parametrize(
    ("kind", "shape"), [("grey", (50, 70)), ("channels_first", (64, 64)), ("depth", (32, 32))]
)
def test_render_falls_back_on_an_observed_image(kind, shape):
    environment = wrap(toys.UnusualImage(kind))
    environment.reset(0)
    frame = environment.render()
    assert (frame.shape, frame.dtype) == ((*shape, 3), np.uint8)
    assert frame.max() > 250


def test_failed_rendering_warns_once():
    class Blind(toys.Drawn):
        def render(self):
            raise gymnasium.error.DependencyNotInstalled("no pygame")

    environment = wrap(Blind("rgb_array"))
    environment.reset(0)
    with pytest.warns(UserWarning, match="no pygame") as warned:
        assert [environment.render(), environment.render()] == [None, None]
    assert len(warned) == 1


def test_reward_function_sees_where_the_decision_led():
    reference = "tests/toy_envs.py:position_reward"
    episode, _ = play(wrap(toys.Toy(length=4), reward=reference, action_repeat=2), action=-0.5)
    assert episode["reward"].tolist() == [0, *episode["obs"][1:, 0]]
    with pytest.raises(UsageError, match=r"must take \(observation, action\)"):
        wrap(toys.Toy(), reward="tests/toy_envs.py:make_toy")
