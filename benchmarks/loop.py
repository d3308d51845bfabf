"""Where the wall time of a real run goes, over one evaluation period after all is compiled.

python -m benchmarks.loop dmc_proprio
python -m benchmarks.loop dmc_vision plan2explore
"""

import argparse
import collections
import functools
import tempfile
import time
from typing import Any

import tfwm
from tfwm.agents.policy import Policy
from tfwm.envs.group.local import LocalGroup
from tfwm.train.updates import UpdateQueue

PARTS = [
    ("updates", UpdateQueue, "put"),
    ("updates", UpdateQueue, "take"),
    ("acting", Policy, "__call__"),
    ("simulator", LocalGroup, "step"),
    ("simulator", LocalGroup, "render"),
]


def clock(owner: type, method: str, part: str, seconds: dict[str, float]) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = original(*arguments)
        seconds[part] += time.perf_counter() - start
        return result

    setattr(owner, method, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+")
    agent = tfwm.Agent(configs=parser.parse_args().presets)
    config, seconds = agent.config, collections.defaultdict[str, float](float)
    with tempfile.TemporaryDirectory() as run:
        agent.fit(steps=1100, verbose=0, logdir=run)
        for part, owner, method in PARTS:
            clock(owner, method, part, seconds)
        start = time.perf_counter()
        agent.fit(steps=config.eval_every - 1100, verbose=0, logdir=run)
        total = time.perf_counter() - start
    seconds["the rest"] = total - sum(seconds.values())
    print(", ".join(f"{part} {spent / total:.1%}" for part, spent in seconds.items()))
    ratio = config.batch_size * config.batch_length / config.train_every
    print(
        f"{(config.eval_every - 1100) / total:.1f} frames/s, replaying {ratio:.0f} steps for each"
    )


if __name__ == "__main__":
    main()
