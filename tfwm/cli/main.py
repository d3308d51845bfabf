"""Parses the command line, runs a command, and turns errors into exit statuses."""

import argparse
import logging
import os
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tfwm import __version__
from tfwm.core.errors import RunError, UsageError, suggest

_CONFIG_HELP = """\
presets: %s

Every config key is a flag, such as --steps 1e5, --seed 1 or --rssm.deter 256.
`tfwm configs` lists the keys with their defaults and meanings.

%s

examples:
  tfwm train --configs dmc_vision plan2explore
  tfwm train --task gym_Pendulum-v1 --steps 5000
  tfwm train --task my_env.py:MyEnv --logdir runs/mine
  tfwm train --configs idql --dataset demos.hdf5 --updates 20000
"""
_LOG_HELP = (
    "For a log (CSV, Excel or Parquet), add --dataset_args.observation NAME... "
    "--dataset_args.action NAME..., and likewise any disturbance, reward, episode and time; or "
    "--configs FILE with dataset_args in it. Its other keys include action_bounds (the actuators' "
    "true range), period (the seconds to resample to) and episodes (those to keep)."
)
_PLANNER_FLAGS: dict[str, Any] = {
    "mppi.objective": {
        "metavar": "FILE:NAME",
        "help": "plan to maximise f(observation, action, context); any mppi key is a flag",
    },
    "mppi.constraint": {"metavar": "FILE:NAME", "help": "plan to keep it at or below zero"},
    "mppi.context": {"metavar": "X", "nargs": "+", "help": "the numbers that they get as context"},
    "mppi.preview": {"nargs": "?", "const": True, "help": "export a context for each planned step"},
    "mppi.move_cost": {"metavar": "X", "nargs": "+", "help": "weights of squared action changes"},
    "mppi.max_move": {"metavar": "X", "nargs": "+", "help": "limits on each action entry's change"},
}
_DOTTED_FLAGS = {"eval": "--task_args", "report": "--dataset_args"}
_TRUST_HELP = "run whatever code it names, also if that was edited since"
_SWEEP_HELP = """\
Every other flag is passed to `tfwm train`. The same command resumes.

  --grid KEY=A,B ...     one run for each combination; configs=A,B varies the presets
  --seeds N              seeds of each, counted from --seed (default: 1)
  --logdir DIR           the folder of all the runs
  --jobs N               runs at a time (default: one for each GPU, or else core)
  --slurm [KEY=VALUE ...]
                         submit to Slurm with these sbatch options, such as time=4:00:00 gpus=1
  --dry_run              print the commands that are left to run

example:
  tfwm sweep --task gym_Pendulum-v1 --steps 3000 --grid batch_size=8,16 --seeds 5 --logdir batch
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See: {self.prog} --help")


def main(words: Sequence[str] | None = None) -> int:
    log = logging.getLogger("tfwm")
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # Libraries add a root handler, which would repeat every line.
    try:
        return _run(list(sys.argv[1:] if words is None else words))
    except (UsageError, RunError) as error:
        print(f"tfwm: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
        log.propagate = True


def _run(words: list[str]) -> int:
    parser, commands = _build_parser()
    if words and not words[0].startswith("-") and words[0] not in commands:
        raise UsageError(f"Unknown command '{words[0]}'. {suggest(words[0], commands)}")
    args, rest = parser.parse_known_args(words or ["--help"])
    if args.command in ("train", "check"):
        return _run_stoppable(_run_configured, args.command, words[1:])
    if args.command == "data":
        from tfwm.cli.data import info, parse_columns

        return info(args.path, args.json, parse_columns(rest))
    if args.command == "sweep":
        from tfwm.cli.sweep import sweep

        return sweep(words[1:])
    if unknown := _unknown(rest, _DOTTED_FLAGS.get(args.command)):
        flags = [*commands[args.command]._option_string_actions]
        flags += filter(None, [_DOTTED_FLAGS.get(args.command)])
        raise UsageError(f"Unknown argument '{unknown}'. {suggest(unknown.split('=')[0], flags)}")
    if args.command == "configs":
        from tfwm.cli.configs import show

        return show(args.names)
    if args.command == "plot":
        from tfwm.cli.plot import plot

        return plot(args)
    if args.command == "compare":
        from tfwm.cli.compare import show_comparison

        return show_comparison(args)
    if args.command == "report":
        from tfwm.cli.report import report

        return report(args, rest)
    from tfwm.cli import deploy

    if args.command == "eval":
        return _run_stoppable(deploy.evaluate, args, rest)
    return deploy.export(args)


def _run_stoppable(command: Callable[..., int], *arguments: Any) -> int:
    """For a command that opens environments. A signal becomes its exit status."""
    from tfwm.train import signals

    with signals.stoppable(resend=False):
        try:
            status = command(*arguments)
        except KeyboardInterrupt:
            status = 130
        if not (number := signals.received()):
            return status
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # The terminal is gone, which would make Python exit with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return 128 + number


def _unknown(rest: list[str], flag: str | None) -> str | None:
    """The first word that argparse left over and that is no part of `flag` or its dotted forms."""
    for index, word in enumerate(rest):
        is_value = index > 0 and not word.startswith("--")
        if not (flag and (is_value or re.match(flag.replace("_", "[_-]") + "($|[.=])", word))):
            return word
    return None


def _run_configured(command: str, words: list[str]) -> int:
    from tfwm.cli.flags import parse_flags
    from tfwm.config.values import coerce

    presets, overrides = parse_flags(words)
    trust = coerce("trust", overrides.pop("trust", False), bool)
    if command == "check":
        from tfwm.cli.check import check
        from tfwm.config.loading import load_config
        from tfwm.storage.trust import require_trusted_files

        configs = [load_config(presets, overrides, pixels=each) for each in (False, True)]
        if not trust:
            require_trusted_files(configs[0], presets, overrides)
        return check(*configs)
    from tfwm.cli.train import train

    return train(presets, overrides, trust=trust)


def _build_parser() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    from tfwm.config.keys import key_types
    from tfwm.config.loading import preset_names

    parser = _Parser(prog="tfwm", description="Agents that learn a model of their world.")
    parser.add_argument("--version", action="version", version=f"tfwm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=purpose, description=purpose, allow_abbrev=False, **options
        )

    def add_configured(name: str, purpose: str) -> None:
        add(
            name,
            purpose,
            usage=f"tfwm {name} [--configs PRESET_OR_FILE ...] [--KEY VALUE ...] [--trust]",
            epilog=_CONFIG_HELP % (", ".join(preset_names()), textwrap.fill(_LOG_HELP, 80)),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_trained(name: str, purpose: str) -> argparse.ArgumentParser:
        command = add(name, purpose)
        command.add_argument("run", metavar="RUN", help="a run directory or a saved agent")
        command.add_argument("--checkpoint", default="latest", help="latest (default) or best")
        command.add_argument("--task", help="one of the agent's tasks, or another that fits")
        command.add_argument("--behavior", help="actor_critic, mppi or random")
        for key in (key for key in key_types() if key.startswith("mppi.")):
            command.add_argument(
                *dict.fromkeys([f"--{key}", f"--{key.replace('_', '-')}"]),
                default=argparse.SUPPRESS,
                **_PLANNER_FLAGS.get(key, {"help": argparse.SUPPRESS}),
            )
        command.add_argument("--trust", action="store_true", help=_TRUST_HELP)
        return command

    def add_showing(name: str, purpose: str) -> argparse.ArgumentParser:
        command = add(name, purpose)
        command.add_argument(
            "--show_args", "--show-args", action="store_true", help="show task_args' values too"
        )
        return command

    def add_comparing(name: str, purpose: str) -> argparse.ArgumentParser:
        command = add_showing(name, purpose)
        command.add_argument("runs", metavar="DIR", nargs="+", help="runs, or folders of them")
        command.add_argument("--y", help="a key of metrics.jsonl; by default the return")
        command.add_argument("--raw", action="store_true", help="do not normalise Atari scores")
        return command

    add_configured("train", "Train an agent, or resume its run.")
    add(
        "sweep",
        "Train a grid of settings over seeds, here or on Slurm.",
        usage="tfwm sweep [train's flags] --grid KEY=A,B ... --seeds N --logdir DIR",
        epilog=_SWEEP_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command = add_trained("eval", "Score a trained agent.")
    command.epilog = "--task_args.NAME VALUE changes an argument of the environment's constructor."
    command.add_argument("--episodes", type=int, default=10)
    command.add_argument("--seed", type=int, default=0, help="episode i is reset with SEED + i")
    command.add_argument("--video", metavar="FILE", help="the first episode, as .gif or .mp4")
    command.add_argument("--dataset", metavar="PATH", help="measure prediction error on this data")
    command.add_argument(
        "--control_hz", "--control-hz", metavar="HZ", help="by default the run's; 0 is no clock"
    )
    command.add_argument("--horizon", type=int, default=30, help="steps ahead to predict")
    command.add_argument("--json", action="store_true")
    command = add_trained("export", "Write a trained policy or world model for deployment.")
    command.add_argument("out", metavar="OUT")
    command.add_argument(
        "--format", default="savedmodel", help="savedmodel (default), litert or onnx"
    )
    command.add_argument("--part", default="policy", help="policy (default) or model")
    command.add_argument("--force", action="store_true", help="despite the verdict on its log")
    command = add_showing("report", "Write an HTML page about a run, with what went wrong in it.")
    command.epilog = "--dataset_args.KEY names the columns of --dataset, if not as in the run."
    command.add_argument("run", metavar="RUN", help="a run directory, finished or not")
    command.add_argument("--out", metavar="FILE", help="by default RUN/report.html")
    command.add_argument("--checkpoint", default="latest", help="latest (default) or best")
    command.add_argument(
        "--dataset",
        metavar="PATH",
        help="the run's data if it has moved, or another log to test on",
    )
    command.add_argument(
        "--video",
        action=argparse.BooleanOptionalAction,
        help="play and film an episode; by default only in a built-in simulator",
    )
    command.add_argument("--trust", action="store_true", help=_TRUST_HELP)
    command = add_comparing("compare", "Compare settings over seeds, with bootstrap intervals.")
    command.add_argument("--at", metavar="FRAMES", help="by default the most that all runs have")
    command.add_argument(
        "--better", choices=["higher", "lower"], help="which way a metric of your own improves"
    )
    command.add_argument("--json", action="store_true")
    command = add_comparing("plot", "Draw learning curves, with an interval across seeds.")
    command.add_argument("--out", metavar="FILE", default="curves.png")
    command.add_argument("--x", default="step", help="step (default), frames, updates or minutes")
    command.add_argument("--stat", default="mean", help="mean (default) or iqm")
    command.add_argument(
        "--over_tasks", "--over-tasks", action="store_true", help="one curve for all tasks"
    )
    add_configured("check", "Step an environment and show what the agent would make of it.")
    command = add("data", "Describe a dataset.", epilog=_LOG_HELP)
    command.add_argument("action", choices=["info"])
    command.add_argument("path", metavar="PATH")
    command.add_argument("--json", action="store_true")
    command = add("configs", "List every key and preset, or show what presets resolve to.")
    command.add_argument("names", metavar="NAME", nargs="*")
    return parser, dict(commands.choices)
