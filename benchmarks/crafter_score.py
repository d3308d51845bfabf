"""Crafter's standard score (Hafner, 2022), over all the training episodes of a run.

python -m benchmarks.crafter_score RUN
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.storage.metrics import read_metrics

PREFIX = "train_info/log_"


def success_rates(lines: list[dict[str, Any]]) -> dict[str, float]:
    """The percentage of episodes that unlocked each achievement."""
    lines = [line for line in lines if "train_episodes" in line]
    weights = [line["train_episodes"] for line in lines]
    return {
        key.removeprefix(PREFIX): 100 * np.average([line[key] for line in lines], weights=weights)
        for key in (lines[0] if lines else ())
        if key.startswith(PREFIX)
    }


def score(rates: dict[str, float]) -> float:
    """Their geometric mean, offset by one so that a rate of zero does not erase the rest."""
    return float(np.expm1(np.log1p(list(rates.values())).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    if not (rates := success_rates(read_metrics(run))):
        parser.error(f"{run} has no finished Crafter episodes. Give a crafter run's directory.")
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f}%")
    print(f"score: {score(rates):.2f}%")


if __name__ == "__main__":
    main()
