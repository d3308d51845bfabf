"""The `--set KEY=VALUE ...` option of the benchmarks."""

import argparse
from typing import Any

from ruamel.yaml import YAML


def add_settings(parser: argparse.ArgumentParser) -> None:
    """`args.set` is then a list of pairs."""
    parser.add_argument("--set", nargs="+", type=_setting, default=[], metavar="KEY=VALUE")


def _setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    return key, YAML(typ="safe").load(value)
