import itertools

import pytest

from tfwm import UsageError
from tfwm.cli.flags import parse_flags
from tfwm.config.keys import key_types, to_settings
from tfwm.config.loading import defaults, defaults_path, load_config, preset_names
from tfwm.config.yaml_files import read_mapping
from tfwm.storage.settings import write_settings

CLEAN = "steps: 100000\nvideo: false\nworld_model:\n  lr: 0.001\nexpl_behavior: random\n"


def from_flags(line):
    return load_config(*parse_flags(line.split()))


def test_the_defaults_set_every_key_and_no_other():
    assert defaults().keys() == key_types().keys()


def test_every_section_of_configs_yaml_resolves():
    titles = set(read_mapping(defaults_path())) - {"defaults", "recipe+pixels"}
    titles -= {"constraint", "objective"}
    for title in titles:
        names = [name for name in title.split("+") if name not in ("recipe", "pixels")]
        assert set(names) <= set(preset_names())
        assert load_config(names, pixels="pixels" in title).batch_size > 0


@pytest.mark.parametrize(
    "names",
    [
        ["dmc_proprio", "dreamer_v3", "size12m", "plan2explore"],
        ["atari", "dreamer_v2", "debug", "mppi"],
        ["atari", "dreamer_v3", "laptop"],
        ["dmc_vision", "tdmpc2", "size1m", "laptop"],
    ],
)
def test_presets_compose_in_any_order(names):
    results = {repr(load_config(order)) for order in itertools.permutations(names)}
    assert len(results) == 1


def test_a_pair_has_its_own_values_and_a_size_beats_it():
    assert load_config(["dreamer_v2"]).rssm.deter == 1024
    assert load_config(["atari", "dreamer_v2"]).rssm.deter == 600
    assert load_config(["size12m", "dmc_proprio", "dreamer_v3"]).rssm.deter == 2048


def test_later_wins_and_flags_win_over_all(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("action_repeat: 7")
    assert load_config([str(file), "dmc_vision"]).action_repeat == 2
    assert load_config(["dmc_vision", str(file)]).action_repeat == 7
    assert from_flags(f"--action_repeat 3 --configs dmc_vision {file}").action_repeat == 3


def test_a_file_beats_every_preset_before_it(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("rssm.deter: 64\nbatch_size: 8")
    config = load_config(["size1m", str(file), "dreamer_v3"])
    assert (config.rssm.deter, config.batch_size) == (64, 16)


def test_every_key_is_a_flag():
    expected = load_config(["dreamer_v2", "atari"])
    words = []
    for key, value in to_settings(expected).items():
        values = value if isinstance(value, tuple) else [value]
        words += [f"--{key}", *map(str, values)]
    assert load_config(*parse_flags(words)) == expected


def test_flags_as_people_type_them():
    config = from_flags(
        "--batch-size=8 --steps 1e5 --precision Mixed_BFloat16 --configs Plan2Explore --online "
        "--task a b --task_args.size 3 --task_args {name: x, fast: true} --discount AUTO --jit off"
    )
    assert (config.batch_size, config.steps, config.precision) == (8, 100_000, "mixed_bfloat16")
    assert (config.expl_behavior, config.online, config.jit) == ("plan2explore", True, False)
    assert (config.task, config.task_args) == (("a", "b"), {"size": 3, "name": "x", "fast": True})


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.001", "1e-3").replace("100000", "1e5").replace("false", "False").encode(),
        CLEAN.replace("100000", "100_000").replace("false", "no").encode(),
        ("---\n# réglages\n\n" + CLEAN.replace("\n", "  # why\n")).encode(),
        b"steps: '100000'\nvideo: off\nworld-model.lr: 0.001\nexpl_behavior: random\nrssm:\n",
    ],
)
def test_files_as_people_write_them_equal_clean_ones(tmp_path, content):
    clean, typed = tmp_path / "clean.yaml", tmp_path / "mes réglages.yml"
    clean.write_text(CLEAN)
    typed.write_bytes(content)
    assert load_config([str(typed)]) == load_config([str(clean)]) != load_config()


BOMB = "task_args:\n  a0: &a0 [1, 1]\n" + "".join(
    f"  a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nsteps: 2\nseed: 3", 'line 3: found duplicate key "seed"'),
        ("seed: 1\nrssm:\n  detr: 3", "line 3: Unknown key 'rssm.detr'. Did you mean 'rssm.deter'"),
        ("\nsteps: 1.5", "line 2: steps is 1.5; it must be a whole number"),
        ("discount: 0,99", "discount is '0,99'"),
        ("rssm:\n\tdeter: 3", "line 2"),
        ("- seed", "must hold a mapping"),
        ("rssm: 3", "rssm is a section"),
        ("# " + "x" * 200_000, "over 100,000 bytes"),
        ("task_args: " + "[" * 500 + "]" * 500, "depth"),
        (BOMB, "over 20,000 values"),
    ],
    ids=range(10),
)
def test_bad_files_are_refused_with_the_place(tmp_path, text, message):
    file = tmp_path / "bad.yaml"
    file.write_text(text)
    with pytest.raises(UsageError, match=r"bad\.yaml") as error:
        load_config([str(file)])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--configs tdmpc2 size12m", "size1m, size5m"),
        ("--configs size1m", "belongs to dreamer_v3"),
        ("--configs idql ibc", "both methods"),
        ("--horizon 3", "'actor_critic.horizon' or 'mppi.horizon'"),
        ("--batch_size 0", "1 or more"),
        ("--seed 1 2", "takes one value"),
        ("--steps", "needs a value"),
        ("--world_model.lr nan", "must be a number"),
        ("dmc_vision", "--configs dmc_vision"),
        ("--configs missing.yaml", "Could not read"),
    ],
)
def test_bad_flags_are_refused_with_the_fix(line, message):
    with pytest.raises(UsageError, match=message):
        from_flags(line)


def test_a_runs_config_repeats_it_elsewhere(tmp_path):
    presets = ["dmc_proprio", "tdmpc2", "size1m"]
    write_settings(tmp_path, load_config(presets, {"logdir": str(tmp_path)}), presets)
    assert load_config([str(tmp_path / "config.yaml")]) == load_config(presets)
