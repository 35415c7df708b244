"""A generator in a process of its own, so that a crash or a hang in a driver loses only its own figures."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

Reply = dict[str, Any]


def failure(error: Exception) -> Reply:
    return {"failure": " ".join(f"{type(error).__name__}: {error}".split())[:300]}


def _serve(pipe: Connection, generator: Callable[..., Iterator[Reply]], arguments: tuple[Any, ...]) -> None:
    os.dup2(2, 1)  # what libraries print stays out of the tables
    try:
        for reply in generator(*arguments):
            pipe.send(reply)
            pipe.recv()
    except Exception as error:
        pipe.send(failure(error))
    finally:
        os._exit(0)  # LiteRT's GPU path can hang while Python shuts down


class Worker:
    """The generator runs up to its first `yield` at once, and to each further one only after `resume`."""

    def __init__(self, generator: Callable[..., Iterator[Reply]], *arguments: Any, timeout: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, generator, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self._timeout, self._deadline = timeout, time.monotonic() + timeout

    def reply(self) -> Reply:
        """Wait for what the generator yields, or for the reason why it does not."""
        try:
            if self._pipe.poll(max(self._deadline - time.monotonic(), 0)):
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            return {"failure": f"the process ended with status {self._process.exitcode}"}
        self.close()
        return {"failure": f"no result within {self._timeout:g} s"}

    def resume(self) -> None:
        with suppress(OSError):  # `reply` reports that the process has ended
            self._pipe.send(None)
        self._deadline = time.monotonic() + self._timeout

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
