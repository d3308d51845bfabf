import dataclasses
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from tfwm.core.errors import UsageError
from tfwm.datasets import columns
from tfwm.datasets.dataset import Dataset, conform, fingerprint, merge, relabel, select, split
from tfwm.envs.gym_spaces import describe_spaces
from tfwm.envs.options import EnvOptions

STEPS = np.arange(6.0)


def rows_of(dataset):
    return {key: dataset._table.column(key) for key in dataset.spaces.columns}


def numbered(episodes, length=3, start=0, **overrides):
    """Observation, action and reward all hold the step's number."""
    steps = start + np.arange(episodes * length, dtype=float)
    arrays = {
        "observations": {"id": steps, "camera": np.zeros((len(steps), 16, 16, 3), np.uint8)},
        "actions": steps[:, None],
        "rewards": steps,
        "timeouts": steps % length == length - 1,
    }
    return Dataset.from_arrays(**arrays | overrides)


def task(observation, action):
    return describe_spaces(observation, action, EnvOptions(), episode_length=77)


def box(*shape, low=-100, high=100, dtype=np.float32):
    return Box(low, high, shape, dtype)


def test_a_one_step_episode_a_timeout_and_an_unfinished_tail():
    dataset = Dataset.from_arrays(
        STEPS + 10,
        np.stack([STEPS * 100, np.full(6, 7.0)], axis=1),
        rewards=STEPS + 1,
        terminals=[1, 0, 0, 0, 0, 0],
        timeouts=[0, 0, 0, 1, 0, 0],
    )
    np.testing.assert_equal(
        rows_of(dataset),
        {
            "obs": [10, 10, 11, 12, 13, 13, 14, 15, 15],
            "action": np.transpose(
                [[0, 0, 0, 100, 200, 300, 0, 400, 500], [0, 7, 0, 7, 7, 7, 0, 7, 7]]
            ),
            "reward": [0, 1, 0, 2, 3, 4, 0, 5, 6],
            "is_first": [1, 0, 1, 0, 0, 0, 1, 0, 0],
            "is_last": [0, 1, 0, 0, 0, 1, 0, 0, 1],
            "is_terminal": [0, 1, 0, 0, 0, 0, 0, 0, 0],
            "is_padding": [0, 0, 0, 0, 0, 1, 0, 0, 1],
        },
    )
    assert (len(dataset), dataset.episodes, dataset.steps, dataset.mean_return) == (9, 3, 6, 5)
    (action,) = dataset.spaces.action
    assert (action.low, action.high, dataset.spaces.episode_length) == ((0, 7), (500, 7), None)
    assert "3 episodes, 6 steps, mean return 5" in repr(dataset)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=8),
    st.booleans(),
    st.integers(1, 9),
    st.sampled_from([0, 40, 2**20]),
)
def test_rows_match_a_plain_loop_whatever_the_slabs(episodes, has_next, slab, spill):
    expected, ends, step = [], [], 0
    for length, terminated in episodes:
        expected.append((step, 0, 0, 1, 0, 0, 0))
        for last in np.arange(length) == length - 1:
            ends.append((last and terminated, last and not terminated))
            seen = step + (0.5 * has_next if last else 1)
            padded = last and not terminated and not has_next
            expected.append((seen, step + 100, -step, 0, last, last and terminated, padded))
            step += 1
    steps = np.arange(step, dtype=float)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "SLAB_VALUES", slab)
        patch.setattr(columns, "SPILL_BYTES", spill)
        following = steps + 0.5 if has_next else None
        dataset = Dataset.from_arrays(steps, steps + 100, -steps, *np.transpose(ends), following)
    np.testing.assert_equal(np.column_stack(list(rows_of(dataset).values())), np.array(expected))


def test_the_mean_return_leaves_out_an_unfinished_episode_wherever_it_goes():
    def recorded(steps, ends):
        timeouts = np.isin(range(steps), ends)
        return Dataset.from_arrays(np.zeros(steps), np.zeros(steps), np.ones(steps), None, timeouts)

    dataset = recorded(9, [3, 7])
    assert (dataset.episodes, dataset.mean_return) == (3, 4)
    assert merge([dataset, recorded(3, [0])]).mean_return == 3
    assert {split(dataset, 0.3, seed)[0].mean_return for seed in range(6)} == {4}
    assert recorded(5, []).mean_return == 5
    assert fingerprint(dataset).startswith("3 episodes, 9 steps, mean return 3, checksum")


def test_windows_run_on_through_episodes_and_round_the_end():
    dataset = numbered(2)
    batch = dataset.sample(64, 20, np.random.default_rng(0))
    assert {k: (v.shape[2:], v.dtype.name) for k, v in batch.items()} == dataset.spaces.columns
    cycle = np.column_stack([rows_of(dataset)[key] for key in ("obs_id", "reward", "is_first")])
    expected = {cycle[(start + np.arange(20)) % 8].tobytes() for start in range(8)}
    windows = np.stack([batch["obs_id"], batch["reward"], batch["is_first"]], axis=-1)
    assert {window.tobytes() for window in windows} == expected


def test_without_rewards_they_are_zeros():
    dataset = numbered(2, rewards=None)
    assert (dataset.has_rewards, dataset.mean_return) == (False, None)
    assert not rows_of(dataset)["reward"].any()
    assert dataset.spaces.episode_length == 3


def test_integer_actions_are_choices_and_a_declared_space_wins():
    (guessed,) = Dataset.from_arrays(STEPS, [1, 2, 1, 1, 2, 1]).spaces.action
    assert (guessed.kind, guessed.low, guessed.high) == ("discrete", (1,), (2,))
    space = Dict(move=box(1, low=0, high=9), grip=Discrete(4, start=-1))
    actions = {"move": STEPS[:, None], "grip": np.ones(6, int)}
    dataset = Dataset.from_arrays(STEPS, actions, action_space=space)
    assert [(leaf.low, leaf.high) for leaf in dataset.spaces.action] == [
        ((-1,), (2,)),
        ((0,), (9,)),
    ]
    assert rows_of(dataset)["action"][-1].tolist() == [1, 5]


def test_without_timeouts_a_jump_in_the_observations_ends_an_episode(caplog):
    dataset = Dataset.from_arrays(STEPS, STEPS, next_observations=[1, 2, 9, 4, 5, 6])
    assert rows_of(dataset)["obs"].tolist() == [0, 1, 2, 9, 3, 4, 5, 6]
    assert "no timeouts" in caplog.text


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"rewards": STEPS[:5]}, "'rewards' .* has 5 rows, but 'actions' calls for 6"),
        ({"terminals": [0] * 7}, "'terminals' .* has 7 rows"),
        ({"observations": {"a": STEPS, "b": STEPS[1:]}}, "'observations/b' .* has 5 rows"),
        ({"observations": [0, 1, 2, np.nan, 4, 5]}, "'observations' .* nan in row 3"),
        ({"observations": np.full(6, np.inf, np.float16)}, "'observations' .* inf in row 0"),
        ({"rewards": STEPS * 1e60}, "'rewards' .* 1e\\+60 in row 1"),
        ({"rewards": np.zeros((6, 2))}, "'rewards' .* one value a row"),
        ({"observations": ["a"] * 6}, "'observations' .* must hold numbers"),
        ({"observations": [[1], [1, 2]]}, "'observations' must be an array"),
        ({"next_observations": np.zeros((6, 2))}, r"'next_observations' .* shape \[6, 2\]"),
        ({"observations": [], "actions": []}, "'actions' .* is empty"),
        ({"actions": {}}, "'actions' is empty"),
        ({"action_space": Discrete(3)}, "3 is not a choice from 0 to 2"),
        ({"action_space": box(2)}, r"vector \[\].*vector \[2\]"),
    ],
)
def test_bad_arrays_are_refused_by_field(arrays, message):
    with pytest.raises(UsageError, match=message):
        Dataset.from_arrays(**{"observations": STEPS, "actions": STEPS} | arrays)


def test_big_columns_stay_out_of_memory(monkeypatch):
    monkeypatch.setattr(columns, "SPILL_BYTES", 2**18)
    monkeypatch.setattr(columns, "SLAB_VALUES", 2**17)
    steps = np.arange(1000)
    frames = np.broadcast_to(steps.astype(np.uint8)[:, None, None, None], (1000, 64, 64, 3))
    tracemalloc.start()
    dataset = Dataset.from_arrays({"id": steps, "camera": frames}, steps * 1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 10
    batch = dataset.sample(8, 4, np.random.default_rng(0))
    assert (batch["obs_camera"][..., -1, -1, -1] == batch["obs_id"] % 256).all()


def test_split_takes_whole_episodes_and_shares_the_images():
    dataset = numbered(10)
    train, held_out = split(dataset, 0.2, seed=0)
    assert (train.episodes, held_out.episodes, held_out.steps) == (8, 2, 6)
    assert 0.8 * train.mean_return + 0.2 * held_out.mean_return == pytest.approx(43.5)
    train_ids, held_ids = (
        set(part.sample(200, 3, np.random.default_rng(0))["obs_id"].flat)
        for part in (train, held_out)
    )
    assert (len(train_ids), len(held_ids), len(train_ids | held_ids)) == (24, 6, 30)
    assert held_out._table.columns["obs_camera"] is dataset._table.columns["obs_camera"]
    assert split(dataset, 0.2, seed=0)[1].mean_return == held_out.mean_return
    assert set(rows_of(split(train, 0.5, seed=1)[1])["obs_id"]) < train_ids


@pytest.mark.parametrize(("episodes", "fraction"), [(10, 0), (1, 0.5), (3, 0.1)])
def test_split_may_hold_nothing_out(episodes, fraction):
    dataset = numbered(episodes)
    assert split(dataset, fraction, seed=0) == (dataset, None)


def test_relabel_scores_the_observation_that_an_action_led_to(tmp_path):
    (tmp_path / "goal.py").write_text("def score(obs, action): return 10 * obs['id'] + action[0]")
    dataset = numbered(2, rewards=None)
    relabelled = relabel(dataset, f"{tmp_path}/goal.py:score")
    assert rows_of(relabelled)["reward"].tolist() == [0, 10, 21, 22, 0, 43, 54, 55]
    assert (relabelled.mean_return, dataset.mean_return) == (102.5, None)


def test_conform_finds_the_one_field_of_the_right_shape():
    state = np.tile(STEPS[:, None], 5)
    dataset = Dataset.from_arrays({"state": state, "keypoint": np.zeros((6, 9, 2))}, state[:, :2])
    spaces = task(box(5, dtype=np.float64), box(2, low=0, high=512))
    fitted = conform(dataset, spaces, "demos", "the task")
    assert fitted.spaces == spaces
    batch = fitted.sample(2, 3, np.random.default_rng(0))
    assert {k: (v.shape[2:], v.dtype.name) for k, v in batch.items()} == spaces.columns
    assert rows_of(fitted)["obs"][:, 0].tolist() == [0, 1, 2, 3, 4, 5, 5]


def test_conform_adopts_the_tasks_kinds_and_bounds(caplog):
    spaces = task(Dict(id=Discrete(6)), box(1, low=1, high=4))
    rows = rows_of(conform(numbered(2), spaces, "demos", "the task"))
    assert rows["obs_id"].dtype == np.int32
    assert rows["action"][:, 0].tolist() == [0, 1, 1, 2, 0, 3, 4, 4]
    assert "33.3% of the actions in demos" in caplog.text


def test_bounds_that_were_read_off_data_widen_for_more_data(caplog):
    spaces = dataclasses.replace(numbered(1).spaces, bounds_from_data=True)
    fitted = conform(numbered(1, start=3), spaces, "demos", "the agent")
    assert (fitted.spaces.action[0].low, fitted.spaces.action[0].high) == ((0,), (5,))
    assert rows_of(fitted)["action"][1:, 0].tolist() == [3, 4, 5] and not caplog.text


def test_conform_decodes_one_hot_actions():
    dataset = Dataset.from_arrays(STEPS, np.eye(3)[[0, 2, 1, 1, 0, 2]])
    fitted = conform(dataset, task(box(), Discrete(3, start=-1)), "demos", "the task")
    assert rows_of(fitted)["action"][:, 0].tolist() == [0, -1, 1, 0, 0, -1, 1]


@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (box(3), box(1), r"demos is \(.*id vector \[\]\), but that of T is \(vector \[3\]\)"),
        (Dict(speed=box()), box(1), r"no one field matches \(speed vector \[\]\)"),
        (Dict(id=Discrete(4)), box(1), "holds 4, but T has int64 values from 0 to 3"),
        (box(), box(2), r"demos is \(vector \[1\]\), but that of T is \(vector \[2\]\)"),
        (box(), Discrete(2), "2 is not a choice from 0 to 1"),
    ],
)
def test_conform_refuses_with_both_shapes(observation, action, message):
    with pytest.raises(UsageError, match=message):
        conform(numbered(2), task(observation, action), "demos", "T")


def test_pixels_must_lie_in_the_range_that_the_task_declares():
    spaces = task(box(16, 16, low=0, high=1, dtype=np.uint8), box())
    images = np.ones((6, 16, 16), np.uint8)
    fitted = conform(Dataset.from_arrays(images, STEPS), spaces, "demos", "T")
    options = EnvOptions(layouts={"obs": "channels_last"})
    assert select(fitted, options).spaces.observation[0].pixel_range == (0, 1)
    with pytest.raises(UsageError, match="holds 255, but T has uint8 values from 0 to 1"):
        conform(Dataset.from_arrays(255 * images, STEPS), spaces, "demos", "T")


def test_choices_do_not_fit_a_continuous_task():
    env = gymnasium.make("MountainCarContinuous-v0")
    dataset = Dataset.from_arrays(np.zeros((3, 2)), [0, 1, 1])
    with pytest.raises(UsageError, match=r"discrete \[\] of 0..1.*vector \[1\]"):
        conform(dataset, task(env.observation_space, env.action_space), "demos", "T")


def test_select_applies_inputs_exclude_and_layouts():
    def selected(**options):
        batch = select(numbered(1), EnvOptions(**options)).sample(1, 1, np.random.default_rng(0))
        return {key: column.dtype.name for key, column in batch.items() if "obs" in key}

    assert selected(inputs="image") == selected(exclude=("id",)) == {"obs_camera": "uint8"}
    assert selected(layouts={"camera": "vector"}) == {"obs_camera": "float32", "obs_id": "float32"}
    with pytest.raises(UsageError, match="Did you mean 'camera'"):
        selected(exclude=("camra",))


def test_merge_joins_episodes_and_widens_the_bounds():
    first, second = numbered(2), split(numbered(4, start=30), 0.5, seed=0)[0]
    merged = merge([first, second])
    assert (merged.episodes, merged.steps) == (4, 12)
    assert merged.mean_return == (first.mean_return + second.mean_return) / 2
    (action,) = first.spaces.action
    assert merged.spaces.action == (dataclasses.replace(action, high=(41,)),)
    assert rows_of(merged)["obs_id"][8:].tolist() == rows_of(second)["obs_id"].tolist()
    assert merge([first, numbered(1, rewards=None)]).mean_return is None
    with pytest.raises(UsageError, match=r"dataset 1 is \(vector \[1\]\).*\(vector \[2\]\)"):
        merge([first, numbered(2, actions=np.zeros((6, 2)))])


@pytest.mark.parametrize(
    ("steps", "absurd", "count"), [(6, 1e30, 1), (500, -1e30, 50), (500, 9999, 1), (10**5, 3e38, 1)]
)
def test_absurd_actions_do_not_stretch_the_bounds(caplog, steps, absurd, count):
    actions = np.resize([-2.0, 0.5, 1.0], (steps, 2))
    actions[4 : 4 + count, 1] = absurd
    dataset = Dataset.from_arrays(np.zeros(steps), actions, timeouts=np.arange(steps) == 2)
    (leaf,) = dataset.spaces.action
    assert (leaf.low, leaf.high) == ((-2, -2), (1, 1))
    assert f"{absurd:g} in element 1 at step 1 of episode 1" in caplog.text
    assert np.abs(rows_of(conform(dataset, dataset.spaces, "it", "T"))["action"]).max() == 2


def test_large_and_rare_actions_are_not_absurd(caplog):
    actions = np.stack([np.linspace(0, 1e7, 1000), np.arange(1000) == 7], axis=1) * [1, 255]
    assert Dataset.from_arrays(np.zeros(1000), actions).spaces.action[0].high == (1e7, 255)
    assert not caplog.text
