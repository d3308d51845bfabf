"""Small environments for tests, usable as tasks: `tests/toy_envs.py:Toy`."""

import ctypes
import os
import subprocess
import sys
import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple


def unit_box(*shape):
    return Box(-1, 1, shape, np.float32)


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


class Base(gymnasium.Env):
    """Observes noise, pays 1 a step and is truncated after `length`. Refuses illegal actions."""

    def __init__(self, observation_space=None, action_space=None, length=20):
        self.observation_space = unit_box(3) if observation_space is None else observation_space
        self.action_space = unit_box(1) if action_space is None else action_space
        self.length = length
        self.time = 0
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.start()
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.time += 1
        reward = self.act(action)
        terminated = self.is_terminal()
        return self.observe(), reward, terminated, self.time == self.length and not terminated, {}

    def close(self):
        self.closed = True

    def start(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))

    def observe(self):
        return self.observation_space.sample()

    def act(self, action):
        return 1.0

    def is_terminal(self):
        return False


class Toy(Base):
    """A point on a line, paid from 0 to 1 for being near the centre. It cannot render.

    The vector is (position, velocity, distance), and the 16x16 image a bar at the position.
    """

    def __init__(self, observation="vector", action="continuous", length=20):
        views = {"vector": unit_box(3), "image": pixels(16, 16, 3)}
        actions = {
            "continuous": unit_box(2),
            "discrete": Discrete(3),
            "mixed": Dict(push=unit_box(2), gear=Discrete(3)),
        }
        super().__init__({**views, "both": Dict(views)}[observation], actions[action], length)
        self.observation, self.action = observation, action
        self.position = self.velocity = 0.0

    def start(self):
        self.position, self.velocity = self.np_random.uniform(-1, 1), 0.0

    def act(self, action):
        if self.action == "mixed":
            push = (action["push"][0] + action["gear"] - 1) / 2
        else:
            push = action - 1 if self.action == "discrete" else action[0]
        self.velocity = 0.25 * float(push)
        self.position = float(np.clip(self.position + self.velocity, -1, 1))
        return 1 - abs(self.position)

    def observe(self):
        vector = np.array([self.position, self.velocity, abs(self.position)], np.float32)
        views = {"vector": vector, "image": self.draw(16)}
        return views if self.observation == "both" else views[self.observation]

    def draw(self, size):
        image = np.zeros((size, size, 3), np.uint8)
        left = round((self.position + 1) / 2 * (size - size // 8))
        image[:, left : left + size // 8] = (255, 128, 0)
        return image


class Drawn(Toy):
    """A `Toy` that renders 32x32 frames, and counts them."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, length=20):
        super().__init__(length=length)
        self.render_mode = render_mode
        self.renders = 0

    def render(self):
        self.renders += 1
        return self.draw(32)


class MixedObservations(Base):
    """Every kind of field. The text `note`, unless turned off, has to be excluded."""

    def __init__(self, text=True, reverse=False, length=20):
        fields = [
            ("cameras", Dict(front=pixels(16, 16, 3), wrist=pixels(20, 24, 3))),
            ("arm", Dict(joints=Box(-1, 1, (4,), np.float64), grip=Box(0, 1, (), np.float32))),
            ("mode", Discrete(3, start=1)),
            ("contacts", MultiBinary(2)),
            ("reward", Box(5, 6, (1,), np.float32)),
            *([("note", Text(5))] if text else []),
        ]
        super().__init__(Dict(fields[::-1] if reverse else fields), length=length)


class UnusualImage(Base):
    """Observes one of `large`, `grey`, `channels_first`, `depth` and `flags`."""

    def __init__(self, kind="grey", length=20):
        spaces = {
            "large": pixels(84, 84, 3),
            "grey": pixels(50, 70),
            "channels_first": pixels(3, 64, 64),
            "depth": Box(0, 10, (32, 32, 1), np.float32),
            "flags": Box(0, 1, (7, 7, 6), np.uint8),
        }
        super().__init__(spaces[kind], length=length)


def unusual_action_spaces():
    return {
        "multi_discrete": MultiDiscrete([3, 4]),
        "offset": Discrete(3, start=-1),
        "binary": MultiBinary(3),
        "dict": Dict(move=unit_box(2), tool=Discrete(3)),
        "tuple": Tuple([Discrete(2), unit_box(1)]),
        "matrix": unit_box(2, 2),
        "uneven": Box(np.array([0, -0.1]), np.array([500, 0.1]), dtype=np.float64),
        "equal": Box(np.float32([-1, 0.5]), np.float32([1, 0.5])),
        "integer": Box(0, 5, (2,), np.int32),
    }


class UnusualAction(Base):
    """Takes one of `unusual_action_spaces`, or `infinite`, and keeps the `actions` it was given."""

    def __init__(self, kind="multi_discrete", length=20):
        spaces = {**unusual_action_spaces(), "infinite": Box(-np.inf, np.inf, (2,))}
        super().__init__(action_space=spaces[kind], length=length)
        self.actions = []

    def act(self, action):
        self.actions.append(action)
        return 1.0


class Clock(Base):
    """Observes (time, its first reset's seed) and terminates at `length`, plus seed % `spread`."""

    def __init__(self, length=5, spread=1):
        super().__init__(Box(0, np.inf, (2,), np.float32), length=None)
        self.shortest, self.spread = length, spread

    def observe(self):
        return np.array([self.time, self.np_random_seed % 1000], np.float32)

    def is_terminal(self):
        return self.time == self.shortest + self.np_random_seed % self.spread


class Reporting(Clock):
    """Succeeds if its seed is even, and reports the time beside things not to be logged."""

    def step(self, action):
        info = {"is_success": np.bool_(self.np_random_seed % 2 == 0), "log_time": self.time + 1}
        info |= {"log_text": "high", "log_pair": np.ones(2), "log_gap": np.nan, "other": 1}
        return *super().step(action)[:4], info


class FiveSteps(Base):
    """Pays 1 a step and shows no clock. Step five terminates it, or else truncates it."""

    def __init__(self, terminate=True):
        super().__init__(length=5)
        self.terminate = terminate

    def observe(self):
        return np.zeros(3, np.float32)

    def is_terminal(self):
        return self.terminate and self.time == 5


class ShortEpisodes(Base):
    """Terminates after one to six steps, shows how many are left, and pays only for the last."""

    def __init__(self):
        super().__init__(Box(0, 6, (1,), np.float32), length=None)

    def start(self):
        self.duration = int(self.np_random.integers(1, 7))

    def observe(self):
        return np.array([self.duration - self.time], np.float32)

    def act(self, action):
        return float(self.is_terminal())

    def is_terminal(self):
        return self.time == self.duration


class Endless(Toy):
    def __init__(self):
        super().__init__(length=None)


class WrongShape(Base):
    """Declares eight values and returns seven."""

    def __init__(self):
        super().__init__(unit_box(8))

    def observe(self):
        return np.zeros(7, np.float32)


class OldStep(Base):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or truncated, info


class SixValues(Base):
    """Returns a cost after the reward, as Safety-Gymnasium does."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, 0.0, *rest


class OldReset(Base):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class InPlace(Base):
    """Writes the time into the same array on every step."""

    def __init__(self, length=20):
        super().__init__(Box(0, length, (3,), np.float32), length=length)
        self.buffer = np.zeros(3, np.float32)

    def observe(self):
        self.buffer[:] = self.time
        return self.buffer


class Faulty(Base):
    """Goes wrong at step `at` of an episode.

    The `fault` is `observation` (a NaN in `sensor`), `reward` (infinite), `choice` (out of range),
    `raise`, `exit` (the process dies) or `hang`.
    """

    def __init__(self, fault="observation", at=40, length=100):
        super().__init__(Dict(sensor=unit_box(3), mode=Discrete(3)), length=length)
        self.fault, self.at = fault, at

    def strikes(self, fault):
        return self.fault == fault and self.time == self.at

    def act(self, action):
        if self.strikes("raise"):
            raise OSError("The motor overheated.")
        if self.strikes("exit"):
            os._exit(3)
        if self.strikes("hang"):
            print("hanging", flush=True)
            time.sleep(60)
        return np.inf if self.strikes("reward") else 1.0

    def observe(self):
        observation = super().observe()
        if self.strikes("observation"):
            observation["sensor"][1] = np.nan
        if self.strikes("choice"):
            observation["mode"] = 7
        return observation


def make_toy(length=20):
    return Toy(length=length)


def position_reward(observation, action):
    """For `Toy`: pays for being far to the right."""
    return float(observation[0])


class Stacked(Base):
    """Observes a stack of frames of any shape."""

    def __init__(self, shape=(4, 20, 24, 3), dtype="uint8", length=20):
        super().__init__(Box(0, 255, tuple(shape), dtype), length=length)


class Quitter(Base):
    """Calls `sys.exit(status)` in the method called `where`."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, where="step", status=0):
        super().__init__()
        self.where, self.status = where, status
        self.quit_in("init")

    def quit_in(self, where):
        if where == self.where:
            sys.exit(self.status)

    def start(self):
        self.quit_in("reset")

    def act(self, action):
        self.quit_in("step")
        return 1.0

    def render(self):
        self.quit_in("render")
        return np.zeros((16, 16, 3), np.uint8)

    def close(self):
        self.quit_in("close")


class Stuck(Base):
    """Starts `helpers` processes of its own, and hangs in `step`, `close`, `native` or `never`.

    A `native` hang is a step that keeps the GIL, as compiled simulators do.
    """

    def __init__(self, where="step", helpers=2):
        super().__init__()
        self.where = where
        self.helpers = [
            subprocess.Popen(["sleep", "60"], start_new_session=index > 0)
            for index in range(helpers)
        ]

    def act(self, action):
        if self.where in ("step", "native"):
            os.write(1, b"hanging\n")
            (ctypes.PyDLL(None) if self.where == "native" else time).sleep(60)
        return 1.0

    def close(self):
        if self.where == "close":
            time.sleep(60)


class Echo(Base):
    """Observes the text of its arguments as bytes, and then empties those that it can."""

    def __init__(self, **arguments):
        super().__init__(Box(0, 255, (400,), np.uint8))
        self.text = repr(arguments)
        for value in arguments.values():
            if isinstance(value, dict | list):
                value.clear()

    def observe(self):
        return np.frombuffer(self.text.ljust(400).encode(), np.uint8)
