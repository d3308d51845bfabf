"""Run directories with logs that the tests make up."""

import json

import numpy as np

from tfwm.config.yaml_files import dump


def lines(evaluations, *, random=-1000.0, noise=30.0, trained=None, seed=0, **metrics):
    """1,000 random frames, and then 1,000 more for each evaluation, in lines of 200."""
    rng, records = np.random.default_rng(seed), []
    levels = [random, *(evaluations if trained is None else trained)]
    for step in range(200, 1000 * len(levels) + 1, 200):
        period, updates = (step - 1) // 1000, 0 if step < 1000 else 200 + (step - 1000) // 3
        record = {"step": step, "frames": step, "updates": updates, "seconds": step / 20}
        record |= {"train_return": levels[period] + rng.normal(0, noise), "train_episodes": 2}
        if period and step % 1000 == 0 and evaluations[period - 1] is not None:
            record["eval_return"] = evaluations[period - 1]
        records.append(record | {k: f(updates) for k, f in metrics.items() if updates})
    return records


def write_run(path, records, **settings):
    path.mkdir(parents=True)
    content = {"format_version": 2, "chosen": list(settings), "task": ["gym_Pendulum-v1"]}
    (path / "config.yaml").write_text(dump(content | settings), "utf-8")
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in records))
    return path
