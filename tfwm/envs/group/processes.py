"""A group whose members step at the same time, each in a process of its own."""

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from tfwm.config.imports import user_modules
from tfwm.core.errors import RunError, UsageError
from tfwm.core.literals import encode
from tfwm.core.rows import Array, Rows, stack_rows
from tfwm.core.spaces import Spaces
from tfwm.envs import channel
from tfwm.envs.arguments import is_literal
from tfwm.envs.factory import make_task
from tfwm.envs.group.base import EnvGroup, common_spaces
from tfwm.envs.info import Info
from tfwm.envs.lifetime import CLOSE_SECONDS, descendants, kill_all, kill_group
from tfwm.envs.options import EnvOptions

_REPLY_SECONDS = 1.5  # For a call to end by itself, and then again once it is interrupted.

log = logging.getLogger("tfwm")


def can_start_workers() -> bool:
    """Workers need POSIX: an inherited descriptor, process groups and signals."""
    return sys.platform != "win32" and hasattr(os, "register_at_fork")


class ProcessGroup(EnvGroup):
    """Runs `count` copies of the task called `task`."""

    def __init__(self, task: str, options: EnvOptions, count: int) -> None:
        request = {"command": "open", "task": task, "options": _as_json(options)}
        self._workers: list[Worker] = []
        self._make = functools.partial(make_task, task, options)
        try:
            for index in range(count):
                self._workers.append(Worker(f"Environment {index} of {task}"))
                self._workers[-1].ask(request, {})
            replies = [worker.reply()[0] for worker in self._workers]
            user_modules.update(replies[0]["modules"])
            self.spaces = common_spaces([Spaces.from_json(reply["spaces"]) for reply in replies])
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._workers)

    def step(self, actions: Array, seeds: dict[int, int]) -> tuple[Rows, int]:
        for index, worker in enumerate(self._workers):
            if index in seeds:
                worker.ask({"command": "reset", "seed": int(seeds[index])}, {})
            else:
                worker.ask({"command": "step"}, {"action": actions[index]})
        replies = [worker.reply() for worker in self._workers]
        return stack_rows([row for _, row in replies]), sum(reply["frames"] for reply, _ in replies)

    def info(self, member: int) -> Info:
        self._workers[member].ask({"command": "info"}, {})
        return self._workers[member].reply()[0]["info"]

    def render(self) -> Array | None:
        self._workers[0].ask({"command": "render"}, {})
        _, arrays = self._workers[0].reply()
        return arrays["frame"].copy() if arrays else None

    def goal_reward(self) -> Any:
        return self._spare(self._make)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        with contextlib.ExitStack() as afterwards:  # Also if the wait is interrupted.
            afterwards.callback(self._close_spare)
            for worker in workers:
                afterwards.callback(worker.kill)
                afterwards.callback(worker.hang_up)
            stuck = _hang_up(_hang_up(workers, 0), _REPLY_SECONDS)
            for worker in stuck:
                worker.interrupt()
            stuck = _hang_up(stuck, _REPLY_SECONDS)
            deadline = time.monotonic() + CLOSE_SECONDS
            for worker in workers:
                worker.wait(0 if worker in stuck else deadline - time.monotonic())


class Worker:
    """The parent's end of one `tfwm.envs.worker`, which errors refer to as `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._owes_reply = self._killed = False
        self._connection, theirs = multiprocessing.Pipe()
        # A fresh interpreter, unlike multiprocessing's, never runs the user's script again.
        command = [sys.executable, "-P", "-m", "tfwm.envs.worker"]
        search_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
        by_main_thread = int(threading.current_thread() is threading.main_thread())
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid()), str(by_main_thread)],
                env={**os.environ, "PYTHONPATH": search_path},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C, from the start.
            )

    def ask(self, request: dict[str, Any], arrays: Rows) -> None:
        try:
            if self._owes_reply:  # An interrupt, or another worker's error, left it unread.
                channel.receive(self._connection)
            channel.send(self._connection, request, arrays)
        except (EOFError, OSError) as error:
            raise self._death() from error
        self._owes_reply = True

    def reply(self) -> channel.Message:
        try:
            fields, arrays = channel.receive(self._connection)
        except (EOFError, OSError) as error:
            raise self._death() from error
        self._owes_reply = False
        if "error" in fields:
            kind = UsageError if fields["usage"] else RunError
            raise kind(f"{self._name}: {fields['error']}")
        return fields, arrays

    def is_free(self, seconds: float) -> bool:
        """Whether it is outside its environment's calls, now or within `seconds`."""
        return not self._owes_reply or self._connection.poll(max(seconds, 0))

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGUSR1)

    def hang_up(self) -> None:
        self._connection.close()

    def wait(self, seconds: float) -> None:
        try:
            self._process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            log.warning("%s did not close and is killed, so the plant MAY NOT BE SAFE.", self._name)

    def kill(self) -> int:
        """Ends the process and all that its simulator started, and returns its exit status."""
        if not self._killed:  # Later, its ID may be another process's.
            if self._process.poll() is None:
                kill_all(descendants(self._process.pid))  # Some may have left the group.
            kill_group(self._process.pid)
            self._killed = True
        return self._process.wait()

    def _death(self) -> RunError:
        self.wait(CLOSE_SECONDS)
        status = self.kill()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return RunError(
            f"{self._name}: its process {how}. The simulator may have crashed or run out of "
            "memory; set envs to 1 to run it in the main process."
        )


def _hang_up(workers: list[Worker], seconds: float) -> list[Worker]:
    """Has those close their environments that are free within `seconds`. Returns the others."""
    deadline, busy = time.monotonic() + seconds, []
    for worker in workers:
        if worker.is_free(deadline - time.monotonic()):
            worker.hang_up()
        else:
            busy.append(worker)
    return busy


def _as_json(options: EnvOptions) -> dict[str, Any]:
    for name, value in options.task_args.items():
        if not is_literal(value):
            raise UsageError(
                f"task_args.{name} cannot be sent to worker processes: it is {value!r}. Use "
                "numbers, strings, paths, arrays and containers of those, or set envs to 1."
            )
    return encode(vars(options))
