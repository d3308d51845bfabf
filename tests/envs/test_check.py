import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TimeLimit

from tests import toy_envs as toys
from tests.helpers import TOY
from tfwm.cli.check import check
from tfwm.cli.main import main
from tfwm.config.loading import load_config
from tfwm.envs.audit import audit
from tfwm.envs.environment import Environment
from tfwm.envs.options import EnvOptions
from tfwm.envs.overview import replay_footprint, summarize


def config_for(*names, **task_args):
    task = [f"tests/toy_envs.py:{name}" for name in names]
    sizes = {"steps": 10**6, "replay_capacity": 2**16, "observation.image_size": 32}
    return load_config([], {"task": task, "task_args": task_args, **sizes})


class Sloppy(toys.Base):
    """Breaks the contract in eight ways at once."""

    def __init__(self):
        fields = {name: toys.unit_box(2) for name in ("short", "wide", "absent", "reused")}
        super().__init__(Dict(fields), Box(-np.inf, np.inf, (1,)))
        self.buffer = np.zeros(2, np.float32)
        self.unseeded = np.random.default_rng()

    def observe(self):
        self.buffer[:] = self.unseeded.random()
        return {"short": np.zeros(1, np.float32), "wide": np.full(2, 3.0), "reused": self.buffer}

    def act(self, action):
        return np.nan if self.time == 15 else 0.0


def test_audit_lists_every_breach_once():
    findings = audit(Sloppy(), EnvOptions())
    expected = [
        ("infinite bounds", True),
        ("'absent' cannot be read", True),
        ("'short' should have shape [2] but has [1]", True),
        ("reward is nan at step 15", True),
        ("'wide' should be float32 but is float64", False),
        ("'wide' is 3.0, outside -1.0 to 1.0", False),
        ("'reused' is overwritten in place", False),
        ("Equal seeds and actions gave different episodes", False),
    ]
    assert len(findings) == len(expected)
    for wording, fatal in expected:
        assert [finding.fatal for finding in findings if wording in finding.message] == [fatal]


def test_audit_passes_a_sound_environment():
    assert audit(toys.MixedObservations(), EnvOptions(exclude=("note", "cameras"))) == []


def test_check_describes_a_working_task(capsys):
    assert check(*[config_for("Toy", observation="both", action="mixed")] * 2) == 0
    report = capsys.readouterr().out
    assert "Observation image: image [16, 16, 3] uint8 -> CNN, resized from 16x16 to 32" in report
    assert "Observation vector: vector [3] float32 -> MLP" in report
    assert "Action gear: discrete [] int64, 0 to 2" in report
    assert "frames a second" in report and "mask" not in report
    assert "Replay: 50.0 MiB for 65,536 rows" in report
    assert "No problems found." in report


@pytest.mark.parametrize(
    ("name", "status", "wording"),
    [
        ("InPlace", 0, "Warning: The observation 'obs' is overwritten in place"),
        ("OldStep", 2, "Error: step() must return 5 values"),
        ("OldReset", 2, "Error: reset() must return (observation, info)"),
        ("Faulty", 2, "Error: The observation 'sensor' is not finite at step 40"),
        ("MixedObservations", 2, "Error: The observation 'note' is a Text space"),
        ("Nothing", 2, "has no class or function 'Nothing'"),
    ],
)
def test_check_reports_trouble_and_goes_on_to_the_next_task(name, status, wording, capsys):
    assert check(*[config_for(name, "Toy")] * 2) == status
    report = capsys.readouterr().out
    assert report.count(wording) == 1
    assert report.endswith("No problems found.\n")


def test_summary_announces_what_is_done_to_each_input():
    fields = Dict(depth=Box(0, 9, (1, 32, 32)), mode=Discrete(3, start=1))
    env = toys.Base(fields, toys.unusual_action_spaces()["uneven"])
    assert summarize(Environment(env, EnvOptions(time_limit=1000)).spaces, 32) == [
        "Observation depth: image [1, 32, 32] float32 -> CNN, transposed from channels first, "
        "not scaled as pixels",
        "Observation mode: discrete [] int64, 1 to 3 -> MLP, one-hot",
        "Action: continuous [2] float64, 0 to 500, -0.1 to 0.1",
        "Episode: at most 1,000 decisions",
    ]


def test_replay_that_cannot_fit_says_so():
    spaces = Environment(toys.Toy(), EnvOptions()).spaces
    small, huge = (load_config([], {"replay_capacity": n, "steps": 2**43}) for n in (1024, 2**42))
    assert replay_footprint(spaces, small) == ("Replay: 28.0 KiB for 1,024 rows", True)
    line, fits = replay_footprint(spaces, huge)
    assert not fits
    assert line.startswith("Replay: 112.0 TiB")
    assert line.endswith("Lower replay_capacity.")


def test_check_sizes_the_replay_as_training_would_for_images(capsys):
    words = ["--task", TOY, "--task_args.observation", "image", "--steps", "1e6"]
    assert main(["check", *words]) == 0
    assert "200,000" in capsys.readouterr().out


class Rebuilding(toys.Base):
    """Seeded, but it makes a new action space on reset, and has a clock that runs on."""

    def __init__(self):
        super().__init__(Dict(push=toys.unit_box(1), clock=Box(0, np.inf, (), np.float64)))

    def start(self):
        self.action_space, self.push = toys.unit_box(1), np.zeros(1, np.float32)
        self.resets = getattr(self, "resets", 0) + 1

    def act(self, action):
        self.push = action
        return 0.0

    def observe(self):
        return {"push": self.push, "clock": np.float64(self.resets)}


def test_only_what_the_agent_sees_can_look_unseeded():
    assert audit(Rebuilding(), EnvOptions(exclude=("clock",))) == []
    (finding,) = audit(Rebuilding(), EnvOptions())
    assert "Equal seeds" in finding.message


@pytest.mark.parametrize("where", ["init", "reset", "step"])
def test_an_exit_is_a_finding(where, capsys):
    config = config_for("Quitter", where=where)
    assert check(config, config) == 2
    assert "Error: The environment called sys.exit(0)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "suspect"),
    [
        (toys.FiveSteps(terminate=True), True),
        (toys.Clock(length=1000), True),
        (toys.FiveSteps(terminate=False), False),
        (toys.ShortEpisodes(), False),
        (toys.Clock(length=1), False),
    ],
)
def test_a_time_limit_given_as_terminated_is_pointed_out(env, suspect):
    findings = audit(env, EnvOptions())
    assert ["report it as truncated" in x.message and not x.fatal for x in findings] == [
        True
    ] * suspect


@pytest.mark.parametrize("env", [toys.SixValues(), TimeLimit(toys.SixValues(), 5)])
def test_a_sixth_value_is_not_blamed_on_old_gym(env):
    (finding,) = audit(env, EnvOptions())
    assert finding.fatal and "info['cost']" in finding.message and "old" not in finding.message
