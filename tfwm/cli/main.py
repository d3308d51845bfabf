"""Parses the command line, runs a command, and turns errors into exit statuses."""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tfwm import __version__
from tfwm.core.errors import RunError, UsageError, suggest

_CONFIG_HELP = """\
presets: %s

Every config key is a flag, such as --steps 1e5, --seed 1 or --rssm.deter 256.
`tfwm configs` lists the keys with their defaults and meanings.

examples:
  tfwm train --configs dmc_vision plan2explore
  tfwm train --task gym_Pendulum-v1 --steps 5000
  tfwm train --task my_env.py:MyEnv --logdir runs/mine
  tfwm train --configs idql --dataset demos.hdf5 --updates 20000
"""
_LOG_HELP = (
    "For a CSV or Parquet log, add --dataset_args.observation NAME... --dataset_args.action "
    "NAME..., and likewise any reward, episode and time; or --configs FILE with dataset_args in it."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See: {self.prog} --help")


def main(words: Sequence[str] | None = None) -> int:
    log = logging.getLogger("tfwm")
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # Libraries add a root handler, which would repeat every line.
    # As with `python -m`, so that `module:Name` finds modules in the working directory.
    sys.path.append("")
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
        return _run_configured(args.command, words[1:])
    if args.command == "data":
        from tfwm.cli.data import info, parse_columns

        return info(args.path, args.json, parse_columns(rest))
    if rest:
        flags = commands[args.command]._option_string_actions
        raise UsageError(f"Unknown argument '{rest[0]}'. {suggest(rest[0].split('=')[0], flags)}")
    if args.command == "configs":
        from tfwm.cli.configs import show

        return show(args.names)
    if args.command == "plot":
        from tfwm.cli.plot import plot

        return plot(args.runs, args.out, args.x, args.y)
    from tfwm.cli import deploy

    return deploy.evaluate(args) if args.command == "eval" else deploy.export(args)


def _run_configured(command: str, words: list[str]) -> int:
    from tfwm.cli.flags import parse_flags
    from tfwm.core.config.fields import coerce

    presets, overrides = parse_flags(words)
    trust = coerce("trust", overrides.pop("trust", False), bool)
    if command == "check":
        from tfwm.cli.check import check
        from tfwm.core.config.loading import load_config
        from tfwm.run.trust import require_trusted_files

        configs = [load_config(presets, overrides, pixels=each) for each in (False, True)]
        if not trust:
            require_trusted_files(configs[0], presets, overrides)
        return check(*configs)
    from tfwm.cli.train import train

    return train(presets, overrides, trust=trust)


def _build_parser() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    from tfwm.core.config.loading import preset_names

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
            epilog=_CONFIG_HELP % ", ".join(preset_names()),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_trained(name: str, purpose: str) -> argparse.ArgumentParser:
        command = add(name, purpose)
        command.add_argument("run", metavar="RUN", help="a run directory or a saved agent")
        command.add_argument("--checkpoint", default="latest", help="latest (default) or best")
        command.add_argument("--task", help="one of the agent's tasks, or another that fits")
        command.add_argument("--behavior", help="actor_critic, mppi or random")
        command.add_argument("--trust", action="store_true", help="run whatever code it names")
        return command

    add_configured("train", "Train an agent, or resume its run.")
    command = add_trained("eval", "Score a trained agent.")
    command.add_argument("--episodes", type=int, default=10)
    command.add_argument("--seed", type=int, default=0, help="episode i is reset with SEED + i")
    command.add_argument("--video", metavar="FILE", help="the first episode, as .gif or .mp4")
    command.add_argument("--json", action="store_true")
    command = add_trained("export", "Write a trained policy for deployment.")
    command.add_argument("out", metavar="OUT")
    command.add_argument("--format", default="savedmodel", help="savedmodel (default) or litert")
    command = add("plot", "Draw learning curves, with a band across seeds.")
    command.add_argument("runs", metavar="RUN", nargs="+")
    command.add_argument("--out", metavar="FILE", default="curves.png")
    command.add_argument("--x", default="step", help="step (default), frames, updates or minutes")
    command.add_argument("--y", help="a key of metrics.jsonl; by default the return")
    add_configured("check", "Step an environment and show what the agent would make of it.")
    command = add("data", "Describe a dataset.", epilog=_LOG_HELP)
    command.add_argument("action", choices=["info"])
    command.add_argument("path", metavar="PATH")
    command.add_argument("--json", action="store_true")
    command = add("configs", "List every key and preset, or show what presets resolve to.")
    command.add_argument("names", metavar="NAME", nargs="*")
    return parser, dict(commands.choices)
