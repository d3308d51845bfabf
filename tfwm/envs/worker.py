"""Serves one environment to the process that ran this module.

Its arguments are the connection's descriptor, the parent's ID, and 1 if the parent's main thread
started it or else 0.
"""

import contextlib
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from tfwm.config.imports import user_modules
from tfwm.core.errors import RunError, UsageError
from tfwm.core.literals import decode
from tfwm.core.rows import Rows
from tfwm.envs import channel
from tfwm.envs.contract import close_env
from tfwm.envs.environment import Environment
from tfwm.envs.factory import make_task
from tfwm.envs.lifetime import begin_closing, end_with, tolerant_output
from tfwm.envs.options import EnvOptions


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
                options = EnvOptions(**decode(request["options"]))
                task = make_task(request["task"], options)
                self._cleanup.callback(close_env, task)
                self._env = Environment(task, options)
                return {"spaces": self._env.spaces.to_json(), "modules": user_modules}, {}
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


def main(descriptor: int, parent: int, by_main_thread: int) -> None:
    # The parent decides when to stop. A simulator's own children can still be terminated.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGHUP, lambda *_: None)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)  # Ends a call that hangs.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)  # A simulator's own children must not hide our death.
    end_with(parent, started_by_main_thread=bool(by_main_thread))
    cleanup = contextlib.ExitStack()
    server = Server(cleanup)
    try:
        # Hanging up is how the parent says stop.
        with (
            contextlib.suppress(EOFError, OSError, KeyboardInterrupt),
            Connection(descriptor) as connection,
        ):
            while True:
                channel.send(connection, *server.answer(*channel.receive(connection)))
    finally:
        begin_closing()
        with tolerant_output():
            cleanup.close()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
