"""How often each explorer reaches the flag of MountainCarContinuous-v0, which it is not paid for.

python benchmarks/exploration.py plan2explore model_loss random --steps 20000 --seeds 0 1 2
"""

import argparse
from pathlib import Path

import numpy as np

from tfwm.cli.main import main as tfwm
from tfwm.replay.chunks import list_chunks


def flags_reached(run: Path) -> np.ndarray:
    """The steps at which an episode terminated, which happens only at the flag."""
    chunks = [chunk.read()[1] for chunk in list_chunks(run / "episodes")]
    first, terminal = (
        np.concatenate([c[k][:, 0] for c in chunks]) for k in ("is_first", "is_terminal")
    )
    return np.cumsum(~first)[terminal]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("explorers", nargs="+")
    parser.add_argument("--steps", default="20000")
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--logdir", type=Path, default=Path("logdir/benchmarks"))
    args = parser.parse_args()
    print("| explorer | seed | steps | first flag at | flags |\n|---|---|---|---|---|")
    for explorer in args.explorers:
        for seed in args.seeds:
            run = args.logdir / f"mountain_car-{explorer}-{seed}"
            words = ["train", "--configs", explorer, "--task", "gym_MountainCarContinuous-v0"]
            words += [
                "--steps",
                args.steps,
                "--seed",
                seed,
                "--eval_eps",
                "0",
                "--logdir",
                str(run),
            ]
            if (
                explorer == "random"
            ):  # Its actions owe nothing to the model, so that is not trained.
                words += ["--pretrain", "0", "--train_every", "1e9"]
            if status := tfwm(words):
                raise SystemExit(status)
            flags = flags_reached(run)
            first = flags[0] if len(flags) else "never"
            print(f"| {explorer} | {seed} | {args.steps} | {first} | {len(flags)} |")


if __name__ == "__main__":
    main()
