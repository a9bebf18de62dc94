"""A process that holds one engine, so that engines share no threads or memory and a crash ends only its own row."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from benchmarks.engines import Engine
from benchmarks.probe import Probe

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class EngineError(Exception):
    """An engine raised, crashed or hung."""


class Worker:
    """Calls methods of a `Probe` in a new process."""

    def __init__(self, engine: Engine) -> None:
        self._patience = engine.patience
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, **engine.environment},
                cwd=_ROOT,
                stdout=2,  # standard output is for the tables
            )
        self._connection.send(engine)

    def call(
        self,
        method: Callable[Concatenate[Probe, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run `method` there and wait for its result."""
        try:
            self._connection.send((method, arguments, keywords))
            if not self._connection.poll(self._patience):
                self._process.kill()
                raise EngineError(f"no answer in {self._patience:g} s")
            result, problem = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            raise EngineError(f"the process ended with {cause}") from None
        if problem:
            raise EngineError(problem)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Closing the pipe asks for an orderly exit, which lets an engine finish writing its cache.
        self._connection.close()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _serve(connection: Connection) -> None:
    probe = Probe(connection.recv())
    while True:
        method, arguments, keywords = connection.recv()
        reply: tuple[Any, str]
        try:
            reply = method(probe, *arguments, **keywords), ""
        except Exception as error:
            reply = None, f"{type(error).__name__}: {error}"
        connection.send(reply)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
