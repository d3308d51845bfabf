"""This process's place in a multi-worker job, from TF_CONFIG."""

import dataclasses
import json
import os

from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Worker:
    index: int = 0
    count: int = 1

    @property
    def is_chief(self) -> bool:
        return self.index == 0


def find_worker(config: Config) -> Worker:
    if config.strategy != "multi_worker":
        return Worker()
    try:
        job = json.loads(os.environ["TF_CONFIG"])
        chiefs, workers = (len(job["cluster"].get(role, [])) for role in ("chief", "worker"))
        index = int(job["task"]["index"]) + chiefs * (job["task"]["type"] == "worker")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"strategy is multi_worker, but TF_CONFIG is missing or malformed ({error!r}). Set it "
            'like {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", '
            '"index": 0}}.'
        ) from None
    if not 0 <= index < chiefs + workers:
        raise UsageError(f"TF_CONFIG names worker {index} of a cluster of {chiefs + workers}.")
    return Worker(index, chiefs + workers)
