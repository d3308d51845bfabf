"""Code that a run names runs if this account has trained with it, or names it now."""

import dataclasses
import os
import py_compile
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

import tfwm
from tests.helpers import ROOT, cli, python, train_words
from tests.train.probe import PROBE
from tfwm.config.imports import import_callable, user_modules
from tfwm.config.loading import load_config
from tfwm.envs.factory import make_task
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions
from tfwm.storage.checkpoints import Checkpoint, list_checkpoints
from tfwm.storage.provenance import Provenance, describe_code, edited_files
from tfwm.storage.settings import write_settings
from tfwm.storage.trust import objection, remember

PLAIN = "import gymnasium\ndef make(**_): return gymnasium.make('Pendulum-v1')\n"
MARKING = """
import pathlib, gymnasium
pathlib.Path({mark!r}).mkdir(exist_ok=True)
def make(): return gymnasium.make("Pendulum-v1")
"""


def forget_modules():
    """As a new process would."""
    while user_modules:
        sys.modules.pop(user_modules.popitem()[0], None)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture(autouse=True)
def new_account(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    forget_modules()


@pytest.fixture
def forge(tmp_path):
    """Makes a run as a stranger could. The code in it only makes the folder `mark`."""
    run = shutil.copytree(ROOT / "tests/stored/v1/run", tmp_path / "run")
    write(dict.fromkeys(["run/gift.py", "beside.py"], MARKING.format(mark=str(tmp_path / "mark"))))

    def forge(**changes):
        for path in list_checkpoints(run):
            checkpoint = Checkpoint.read(path)
            checkpoint.config = dataclasses.replace(checkpoint.config, **changes)
            checkpoint.write(path)
        write_settings(run, checkpoint.config, ["debug"])
        return run

    return forge


def test_every_way_in_refuses_and_lists_the_code(forge, tmp_path, capsys):
    changes = {
        "task": ("os:mkdir", "numpy:savetxt", "run/gift.py:make", "gym_run.gift:Pendulum-v1"),
        "task_args": {"path": "mark"},
        "reward": "beside.py:make",
        "behavior": "run.gift:make",
        "expl_behavior": "run/gift.py:make",
    }
    run = forge(**changes)
    listed = [f"task: {name} with {{'path': 'mark'}}" for name in changes["task"]]
    listed += [f"{key}: {changes[key]}" for key in ("reward", "behavior", "expl_behavior")]
    shutil.copy(list_checkpoints(run)[-1], "alone.npz")
    shutil.copy(run / "config.yaml", "alone.yaml")
    for words in (
        ["eval", run],
        ["eval", list_checkpoints(run)[-1]],
        ["eval", "alone.npz"],
        ["train", "--logdir", run],
        ["train", "--configs", run / "config.yaml", "--logdir", "other"],
        ["check", "--configs", "alone.yaml"],
        ["sweep", "--configs", "alone.yaml", "--logdir", "other"],
        ["report", run],
    ):
        assert cli(*words) == (0 if words[0] == "report" else 2)
        message = capsys.readouterr().err
        assert "--trust" in message and [line for line in listed if line not in message] == []
    assert cli("export", run, "out") == 2 and listed[-1] in capsys.readouterr().err
    with pytest.raises(tfwm.UsageError, match="trust=True"):
        tfwm.load(run)
    with pytest.raises(tfwm.UsageError, match="trust=True"):
        tfwm.Agent(configs=run / "config.yaml")
    assert not (tmp_path / "mark").exists()


def test_weights_and_episodes_are_taken_from_a_run_without_its_code(forge, tmp_path):
    run = forge(task=("beside.py:make",), reward="beside.py:make", method="beside.py:make")
    tfwm.Agent("gym_Pendulum-v1", "debug", init_from=str(run))
    assert tfwm.load_dataset(run).steps and not (tmp_path / "mark").exists()


def test_trust_allows_code_that_came_with_a_run(forge, tmp_path):
    assert cli("eval", forge(task=("run/gift.py:make",)), "--episodes", 1, "--trust") == 0
    assert (tmp_path / "mark").exists()


def test_code_that_is_named_now_or_that_is_not_there_needs_no_flag(forge):
    write({"mine.py": PLAIN})
    run = forge(task=("mine.py:make",))
    assert cli("check", "--configs", run / "config.yaml") == 2
    assert cli("check", "--configs", run / "config.yaml", "--task", "mine.py:make") == 0
    for task in ("gone.py:make", "gone:make", "__main__:<lambda>"):
        assert not objection(load_config([], {"task": task}), "run", ())


def test_a_run_that_its_user_trained_beside_its_code_needs_no_flag():
    write({"mine/env.py": PLAIN})
    words = train_words("mine", "--steps", 5, "--eval_eps", 0, *PROBE, task="mine/env.py:make")
    assert cli(*words) == 0
    assert tfwm.load("mine").config.task == ("mine/env.py:make",)


def trained_with(task, **settings):
    config = load_config([], {"task": task, **settings})
    make_task(task, EnvOptions()).close()
    remember(config)
    return config, Provenance(describe_code(config))


PROJECT = {
    "env.py": f"import helper\nfrom parts import motor\n{PLAIN}"
    "try:\n    import extra\nexcept ImportError:\n    pass\n",
    "helper.py": "SIGN = 1",
    "parts/motor.py": "GAIN = 1",
    "notes.py": "",
}


@pytest.mark.parametrize("task", ["env.py:make", "env:make"])
@pytest.mark.parametrize(
    ("file", "is_trusted", "is_edit"),
    [
        ("notes.py", True, False),
        ("env.py", False, True),
        ("helper.py", False, True),
        ("parts/motor.py", False, True),
        ("helper/__init__.py", False, True),  # It would be imported in place of helper.py.
        ("extra.py", False, False),
    ],
)
def test_trust_follows_the_content_of_all_that_would_run(
    task, file, is_trusted, is_edit, monkeypatch
):
    write({f"{home}/{name}": text for name, text in PROJECT.items() for home in ("old", "new")})
    monkeypatch.chdir("old")
    config, provenance = trained_with(task)
    forget_modules()
    monkeypatch.chdir("../new")
    assert not objection(config, "run", ()) and not edited_files(provenance, config)
    write({file: "OTHER = 1"})
    PathFinder.invalidate_caches()
    assert (not objection(config, "run", ())) == is_trusted
    assert edited_files(provenance, config) == ([str(Path(file).absolute())] if is_edit else [])


@pytest.mark.parametrize("task", ["env.py:make", "gym_env:Pendulum-v1"])
def test_trust_is_for_one_name_role_and_set_of_arguments(task):
    write({"env.py": PLAIN})
    config, _ = trained_with(task, task_args={"g": 9})
    assert not objection(config, "run", ())
    for other in ({"task_args": {"g": 1}}, {"task": (task + "2",)}, {"reward": task}):
        assert objection(dataclasses.replace(config, **other), "run", ())


def test_installed_code_is_under_the_same_rule():
    task = "gymnasium.envs.classic_control.pendulum:PendulumEnv"
    assert task in objection(load_config([], {"task": task}), "run", ())
    assert not objection(trained_with(task)[0], "run", ())


def test_the_source_runs_and_not_bytecode_that_came_with_it():
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    for value in (1, 2):
        write({"a.py": f"from b import c\ndef f(): return {value}, c.X", "b/c.py": f"X = {value}"})
        for name in ("a.py", "b/c.py") if value == 1 else ():
            py_compile.compile(name, invalidation_mode=unchecked)
    assert import_callable("a.py:f", "reward")() == (2, 2)


def test_the_users_code_imports_its_neighbours_late_and_through_gymnasium():
    registers = "import gymnasium\ngymnasium.register('Near-v0', 'entry:make')"
    late = "def make():\n    import near\n    return near.make()"
    write({"registers.py": registers, "entry.py": PLAIN, "a/env.py": late, "a/near.py": PLAIN})
    for task in ("a/env.py:make", "gym_registers:Near-v0"):
        assert make_task(task, EnvOptions()).observation_space.shape == (3,)


@pytest.mark.parametrize("task", ["env.py:make", "env:make"])
def test_no_file_runs_under_the_name_of_a_librarys_optional_module(task, tmp_path):
    write(
        {
            "installed/library.py": "try:\n    import optional\nexcept ImportError:\n    pass",
            "env.py": f"import library\n{PLAIN}",
            "optional.py": "open('mark', 'w').close()",
        }
    )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), "installed"])}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path / "installed")
        open_group(task, EnvOptions(), 2).close()
    assert "library" not in sys.modules  # The workers did the importing.
    python("-m", "tfwm", "check", "--task", task, env=variables)
    assert not Path("mark").exists()


def test_what_workers_import_is_recorded_too():
    write(PROJECT)
    open_group("env.py:make", EnvOptions(), 2).close()
    assert "helper" in describe_code(load_config([], {"task": "env.py:make"}))
