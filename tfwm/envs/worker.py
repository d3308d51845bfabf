"""Serves one environment to the process that ran `python -m tfwm.envs.worker FD PARENT_PID`."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from tfwm.core.errors import RunError, UsageError
from tfwm.core.rows import Rows
from tfwm.envs import channel
from tfwm.envs.environment import Environment
from tfwm.envs.options import EnvOptions
from tfwm.envs.tasks import make_task


class Server:
    """Answers the commands `open`, `reset`, `step`, `info` and `render`."""

    _env: Environment

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup

    def answer(self, request: dict[str, Any], arrays: Rows) -> channel.Message:
        """The reply to one request. An exception becomes a reply too."""
        try:
            return self._execute(request, arrays)
        except (UsageError, RunError) as error:
            return {"error": str(error), "usage": isinstance(error, UsageError)}, {}
        except Exception:
            return {"error": traceback.format_exc().rstrip(), "usage": False}, {}

    def _execute(self, request: dict[str, Any], arrays: Rows) -> channel.Message:
        match request["command"]:
            case "open":
                options = EnvOptions(**request["options"])
                task = self._cleanup.enter_context(make_task(request["task"], options))
                self._env = Environment(task, options)
                return {"spaces": self._env.spaces.to_json()}, {}
            case "reset":
                return {"frames": 0}, self._env.reset(request["seed"])
            case "step":
                row, frames = self._env.step(arrays["action"])
                return {"frames": frames}, row
            case "info":
                return {"info": self._env.info()}, {}
            case "render":
                frame = self._env.render()
                return {}, {} if frame is None else {"frame": frame}
        raise ValueError(f"Unknown command in {request}.")


def main(descriptor: int, parent: int) -> None:
    # The parent decides when to stop. A simulator's own children can still be terminated.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)  # A simulator's own children must not hide our death.
    threading.Thread(target=_exit_when_orphaned, args=[parent], daemon=True).start()
    with contextlib.ExitStack() as cleanup, Connection(descriptor) as connection:
        server = Server(cleanup)
        with contextlib.suppress(EOFError, OSError):  # Hanging up is how the parent says stop.
            while True:
                channel.send(connection, *server.answer(*channel.receive(connection)))


def _exit_when_orphaned(parent: int) -> None:
    """Ends a worker that is stuck in its simulator, where it cannot see the parent hang up."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(1)  # One that is not stuck is closing its environment.
    os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
