"""The JSON Lines file of a run: locked against other runs, and written line by line."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tflrun.core.files import replacing
from tflrun.errors import InputError

_CHECK_SECONDS = 1  # between looks at the path, each of which flushes a network file system


class Output:
    def __init__(self, path: Path) -> None:
        self.path, self._new = path, not os.path.lexists(path)
        self._file = self._opened()
        self.size, self._next_check = self._file.seek(0, os.SEEK_END), 0.0

    def lines(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(self._file.readline, b"")

    def append(self, line: bytes) -> None:
        with self._writing():
            self._file.write(line)
            self._file.flush()
        self.size += len(line)
        if time.monotonic() >= self._next_check:
            self._check()

    def truncate(self, size: int) -> None:
        if size < self.size:
            with self._writing():
                self.size = self._file.truncate(size)

    def remove_lines(self, unwanted: Callable[[int], bool]) -> None:
        """Lines count from 1. A complete copy takes the file's place, so a crash leaves one or the other."""
        self._check()
        with replacing(self.path) as copy:
            copy.writelines(line for number, line in enumerate(self.lines(), 1) if not unwanted(number))
            copy.flush()
            os.fsync(copy.fileno())
            self.size = copy.tell()
            self._file.close()  # Windows replaces no open file
        self._file = self._opened()

    def finish(self) -> None:
        """Raises unless the path holds all that was written."""
        self._check()
        with self._writing():
            self._file.close()

    def close(self) -> None:
        """Leaves no empty file where there was none."""
        with suppress(OSError):  # closing repeats a write that has failed and been reported
            self._file.close()
            if self._new and not self.path.stat().st_size:
                self.path.unlink()

    def _check(self) -> None:
        self._next_check = time.monotonic() + _CHECK_SECONDS
        with suppress(OSError):
            status = self.path.stat()
            if os.path.samestat(status, os.fstat(self._file.fileno())) and status.st_size == self.size:
                return
        raise InputError(f"{self.path} was deleted, moved or changed during the run; --resume adds what it lacks")

    @contextmanager
    def _writing(self, advice: str = "; its whole lines stay, and --resume goes on") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}{advice}") from None

    def _opened(self) -> IO[bytes]:
        with self._writing(advice=""):
            file = self.path.open("a+b")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise InputError(f"another run is writing {self.path}") from None
            except OSError:  # some network file systems have no locks
                pass
        return file
