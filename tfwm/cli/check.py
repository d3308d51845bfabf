"""`tfwm check`: what the agent would see of a task, and what is wrong with it."""

import time

import numpy as np

from tfwm.config.schema import Config
from tfwm.core.errors import RunError, UsageError
from tfwm.core.spaces import bounds
from tfwm.envs.audit import Finding, audit
from tfwm.envs.contract import close_env
from tfwm.envs.environment import Environment
from tfwm.envs.factory import make_task
from tfwm.envs.options import EnvOptions
from tfwm.envs.overview import replay_footprint, summarize
from tfwm.train.sources import Sources

TIMED_DECISIONS = 200
TIMED_SECONDS = 2.0


def check(config: Config, with_pixels: Config) -> int:
    """Prints a report on each task. Returns 2 if training could not work, and otherwise 0.

    `with_pixels` is what the config becomes for a task that has images.
    """
    if not config.task:
        raise UsageError("There is no task to check. Name one, as in --task gym_Pendulum-v1.")
    works = True
    for task in config.task:
        print(task)
        findings = _check_task(task, config, with_pixels)
        for finding in findings:
            print(f"  {'Error' if finding.fatal else 'Warning'}: {finding.message}")
        if not findings:
            print("  No problems found.")
        works &= not any(finding.fatal for finding in findings)
    return 0 if works else 2


def _check_task(task: str, config: Config, with_pixels: Config) -> list[Finding]:
    options = EnvOptions.from_config(config)
    with Sources() as sources:
        try:
            env = sources.manage(lambda: make_task(task, options), close_env)
        except (UsageError, RunError) as error:
            return [Finding(str(error), fatal=True)]
        findings = audit(env, options)
        broken = any(finding.fatal for finding in findings)
        try:
            environment = Environment(env, options)
            config = with_pixels if environment.spaces.has_images else config
            findings += _report(environment, config, play=not broken)
        except (UsageError, RunError) as error:
            findings.append(Finding(str(error), fatal=True))
    return list(dict.fromkeys(findings))


def _report(environment: Environment, config: Config, *, play: bool) -> list[Finding]:
    """Prints the task as training would meet it."""
    for line in summarize(environment.find_masks(), config.observation.image_size):
        print(f"  {line}")
    if play:
        print(f"  Speed: {_frames_per_second(environment):,.0f} frames a second")
        frame = environment.render()
        print("  Video:", "none" if frame is None else f"{frame.shape[0]}x{frame.shape[1]}")
    line, fits = replay_footprint(environment.spaces, config)
    if not fits:
        return [Finding(line, fatal=False)]
    print(f"  {line}")
    return []


def _frames_per_second(environment: Environment) -> float:
    low, high = bounds(environment.spaces.action)
    random = np.random.default_rng(0)
    row = environment.reset(0)
    frames, start = 0, time.perf_counter()
    for _ in range(TIMED_DECISIONS):
        if row["is_last"]:
            environment.reset(None)
        row, used = environment.step(random.uniform(low, high).astype(np.float32))
        frames += used
        if time.perf_counter() - start > TIMED_SECONDS:
            break
    return frames / (time.perf_counter() - start)
