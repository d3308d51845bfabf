"""Seconds from launch to the exit after one update, with nothing cached and on a second start.

    python -m benchmarks.start
    python -m benchmarks.start --configs dmc_vision --checkouts . ../older

The evaluation is one episode of at most 50 frames, on the run that the command trained.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETTINGS = {"prefill": 50, "pretrain": 1, "time_limit": 50, "eval_eps": 0, "video": False}


def seconds(checkout: Path, cache: Path, *words: object) -> float:
    variables = {
        "PYTHONPATH": str(checkout),
        "XDG_CACHE_HOME": str(cache),
        "XDG_STATE_HOME": str(cache),
    }
    command, start = [sys.executable, *map(str, words)], time.perf_counter()
    result = subprocess.run(command, cwd=checkout, env=os.environ | variables, capture_output=True)
    if result.returncode:
        sys.exit(result.stderr.decode())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", nargs="+", default=[], help="presets; by default Pendulum")
    parser.add_argument("--checkouts", nargs="+", type=Path, default=[Path(__file__).parents[1]])
    args = parser.parse_args()
    settings = SETTINGS | ({} if args.configs else {"task": "gym_Pendulum-v1"})
    flags = [f"--{key}={value}" for key, value in settings.items()]
    flags += ["--configs", *args.configs] if args.configs else []
    script = f"import tfwm; tfwm.Agent(configs={args.configs}, **{settings}).fit(steps=50)"
    for checkout in map(Path.resolve, args.checkouts):
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            train = ["-m", "tfwm", "train", *flags, "--steps=50", "--logdir"]
            evaluate = ["-m", "tfwm", "eval", root / "first", "--episodes=1"]
            cases = {
                "tfwm train": ("command", [*train, root / "first"], [*train, root / "second"]),
                "tfwm eval": ("command", evaluate, evaluate),
                "Python": ("python", ["-c", script], ["-c", script]),
            }
            for case, (cache, *starts) in cases.items():
                first, second = (seconds(checkout, root / cache, *words) for words in starts)
                print(f"{checkout}, {case}: {first:.1f} s, then {second:.1f} s", flush=True)


if __name__ == "__main__":
    main()
