"""A plant that notes what is done to it in a file, and at one step does what a test asks for."""

import os
import signal
import sys
import time
from pathlib import Path

from tests.toy_envs import Base

AT = 15


class Rig(Base):
    """Does each of `way` at its step `AT`, and takes `ramp` seconds to close.

    Those are raise, exit, print, hang or a signal for the process `pid`, with commas between.
    """

    def __init__(self, log, way="", ramp=0.0, pid=0):
        super().__init__(length=10)
        self.log, self.way, self.ramp, self.pid, self.steps = log, way, ramp, pid or os.getpid(), 0

    def act(self, action):
        self.steps += 1
        for way in self.way.split(",") if self.steps == AT else ():
            if way == "raise":
                raise OSError("The motor overheated.")
            if way == "exit":
                sys.exit(0)
            if way == "hang":
                time.sleep(600)
            if way == "print":
                print("Still here.", flush=True)
            if way.startswith("SIG"):
                os.kill(self.pid, getattr(signal, way))
                time.sleep(0.02)  # Or two would arrive as one.
        self.note("step")
        return 1.0

    def close(self):
        print("Ramping down.", flush=True)
        time.sleep(self.ramp)
        self.note("safe")

    def note(self, event):
        with Path(self.log).open("a") as file:
            print(event, file=file)


def events(log):
    return Path(log).read_text().split() if Path(log).exists() else []
