import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, TOY, cli, metrics_of
from tfwm.analysis.sweep.local import share_machine
from tfwm.analysis.sweep.slurm import Job, read_minutes
from tfwm.analysis.sweep.trial import Trial
from tfwm.cli.flags import parse_flags
from tfwm.storage.directory import RunDirectory, Worker

SWEEP = ["sweep", "--configs", "debug", "--task", TOY, "--logdir", "runs"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a shell script that comes first on the PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def write(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    return write


def planned(capsys, *words):
    assert cli(*SWEEP, *words, "--dry_run") == 0
    commands = capsys.readouterr().out.splitlines()
    return [parse_flags(shlex.split(command)[2:]) for command in commands]


def test_every_combination_gets_a_folder_however_it_is_typed(capsys):
    first = planned(capsys, "--grid", "world_model.lr=1e-3,2e-3", "batch_size=8", "--seeds", 2)
    again = planned(
        capsys, "--seeds=2", "--grid=batch-size=8.0", "--grid", "world_model.lr=.001, .002"
    )
    assert [flags["logdir"] for _, flags in first] == [
        f"runs/batch_size=8,world_model.lr={rate}/seed{seed}"
        for seed in (0, 1)
        for rate in (0.001, 0.002)
    ]
    assert [flags["logdir"] for _, flags in again] == [flags["logdir"] for _, flags in first]


def test_presets_lists_and_paths_can_be_varied(capsys):
    runs = planned(capsys, "--seed", 7, "--grid", "configs=none,TDMPC2+laptop")
    assert [(presets, flags["seed"]) for presets, flags in runs] == [
        (["debug"], "7"),
        (["debug", "tdmpc2", "laptop"], "7"),
    ]
    runs = planned(capsys, "--grid", "task_args.x=[1,2],../a b,../a/b", "seed=4")
    assert [flags["task_args.x"] for _, flags in runs] == [[1, 2], "../a b", "../a/b"]
    folders = {flags["logdir"] for _, flags in runs}
    assert len(folders) == 3 and all(folder.count("/") == 2 for folder in folders)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--grid batch_sise=8,16", "'batch_size'"),
        ("--grid batch_size=8,big", "whole number"),
        ("--grid batch_size=8 16", "no space"),
        ("--grid batch_size=8,", "empty value"),
        ("--grid discount=0.9,9e-1", "twice"),
        ("--grid batch_size=8,16 --batch_size 4", "set twice"),
        ("--grid seed=1,2 --seeds 2", "set twice"),
        ("--grid configs=none,tdmpc2+plan2explore", "RSSM"),
        ("--seeds 0", "seeds is 0"),
        ("--seeds 9999 --grid batch_size=1,2", "19,998 runs"),
        ("--slurm time=soon", "12:00:00"),
    ],
)
def test_a_mistake_starts_nothing(line, cause, tmp_path, capsys):
    assert cli(*SWEEP, *line.split()) == 2
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_failed_run_stops_no_other(script, tmp_path, monkeypatch, capsys):
    fake = 'case "$*" in *seed=1*) echo "tfwm: It broke."; exit 1;; esac; echo done'
    monkeypatch.setattr(sys, "executable", script("python", fake))
    assert cli(*SWEEP, "--seeds", 4, "--jobs", 2) == 1
    assert "It broke." in capsys.readouterr().err
    endings = [(tmp_path / f"runs/seed{n}/train.log").read_text().split()[-1] for n in range(4)]
    assert endings == ["done", "broke.", "done", "done"]


def test_a_run_that_another_process_has_is_busy(tmp_path):
    trial = Trial(tmp_path, (), 1, 0)
    with RunDirectory(tmp_path, Worker()):
        assert trial.is_busy()
    assert not trial.is_busy()


def test_runs_get_cores_and_gpus_of_their_own(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 4})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    slots = [(cores, *variables.values()) for cores, variables in share_machine(2, 9)]
    assert slots == [([0, 1], "3"), ([2, 3, 4], "5")]
    assert [slot.cores for slot in share_machine(6, 9)] == [[0], [0], [1], [2], [3], [4]]


def test_slurm_gets_each_run_once(script, tmp_path):
    script("srun", "")
    script("sbatch", 'cat "$1" >> submitted; echo "Submitted batch job 7"')
    words = [
        *SWEEP,
        "--seeds",
        3,
        "--jobs",
        2,
        "--slurm",
        "time=1-0",
        "gpus-per-node=1",
        "exclusive",
    ]
    for queue in ("", "7_0 7_1 7_2"):
        script("squeue", f"echo {queue}")
        assert cli(*words) == 0
    text = (tmp_path / "submitted").read_text()
    for option in ("time=1440", "gpus-per-node=1", "exclusive", "array=0-2%2", "requeue"):
        assert text.count(f"#SBATCH --{option}\n") == 1
    assert [read_minutes(x) for x in ("90", "9:30", "2:00:00", "1-1:30")] == [90, 10, 120, 1530]


def test_at_the_time_limit_a_job_saves_before_it_is_requeued(script, tmp_path, monkeypatch):
    fake = f"trap 'echo saved; exit 143' TERM; sleep 0.5; kill -USR2 $$ {os.getpid()}; sleep 1"
    monkeypatch.setattr(sys, "executable", script("python", fake))
    job = Job(Trial(tmp_path, (), 1, 0))
    previous = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(job.checkpoint()))
    with pytest.raises(SystemExit) as requeued:
        job()
    signal.signal(signal.SIGUSR2, previous)
    assert job.trial.last_words() == "saved" and requeued.value.code.function.trial == job.trial


def test_a_run_does_not_begin_if_its_sweep_was_killed_while_starting_it(tmp_path, monkeypatch):
    monkeypatch.setattr("os.getppid", lambda: -1)
    trial = Trial(tmp_path, ("--help",), 1, 0)
    assert trial.start().wait() == 128 + signal.SIGTERM
    assert trial.last_words() == f"$ {trial.command}"


@pytest.mark.slow
def test_a_killed_sweep_finishes_on_the_same_command_and_repeats_no_run(tmp_path, capsys):
    words = [
        *SWEEP,
        "--configs",
        "random",
        "--grid",
        "batch_size=2,4",
        "--seeds",
        "3",
        "--jobs",
        "2",
    ]
    command = [sys.executable, "-m", "tfwm", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        finished = (line.split()[1] for line in process.stderr if line.startswith("Finished"))
        done = [tmp_path / next(finished) for _ in range(3)]
        process.kill()
    logs = [(run / "train.log").read_text() for run in done]
    assert cli(*words) == 0
    assert [(run / "train.log").read_text() for run in done] == logs
    steps = [[line["step"] for line in metrics_of(run)] for run in tmp_path.glob("runs/*/seed*")]
    assert steps == [[100, 200]] * 6
    assert cli(*words) == 0 and "6 of the 6 runs" in capsys.readouterr().err
    assert cli(*words, "--discount", 0.5) == 2 and "learns differently" in capsys.readouterr().err
    assert len(planned(capsys, *words[len(SWEEP) :], "--steps", 300)) == 6
