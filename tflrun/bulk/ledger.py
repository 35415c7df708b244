"""Which files of a folder have their line in the output. The output is the only record that outlives a run."""

import json
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any, Self

from tflrun.errors import InputError
from tflrun.files import reading, to_json

_START = b'{"input": "'


def _walk(folder: str, prefix: str, skipped: str, root: Path | None) -> Iterator[tuple[bytes]]:
    """A link is followed if it leads to a folder apart from `root`, and no link is followed behind it.

    A folder that is not entered counts as a file, so that it gets a line with an error.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.path == skipped:
                continue
            target = Path(os.path.realpath(entry)) if root and entry.is_symlink() and os.path.isdir(entry) else None
            apart = root and target and not (target.is_relative_to(root) or root.is_relative_to(target))
            if (apart or entry.is_dir(follow_symlinks=False)) and os.access(entry.path, os.R_OK | os.X_OK):
                yield from _walk(str(target or entry.path), f"{prefix}{entry.name}/", skipped, None if apart else root)
            else:
                yield (os.fsencode(prefix + entry.name),)


class Ledger:
    """The names are sorted in a temporary database, so that their number costs disk and not memory.

    `digest` stands for the model and the options. Each line carries it, so that a resumed run cannot mix two.
    """

    def __init__(self, folder: Path, output: Path, digest: str, resume: bool = False, overwrite: bool = False) -> None:
        if output.suffix.lower() not in (".jsonl", ".ndjson"):
            raise InputError(f"--output must name a .jsonl file, not {output}")
        self._folder, self._output, self._digest = folder, output, digest
        self.resumed = self.failed = self.changed = 0
        self.first_error: str | None = None  # of this run
        with ExitStack() as stack:
            self._names = stack.enter_context(closing(sqlite3.connect("")))
            self._names.execute("create table pending (name blob primary key) without rowid")
            with reading(f"the folder {folder}"):
                root = os.path.realpath(folder)
                names = _walk(root, "", os.path.realpath(output), Path(root))
                self.total = self._names.executemany("insert or ignore into pending values (?)", names).rowcount
            if not self.total:
                raise InputError(f"the folder {folder} holds no files")
            self._new = not os.path.lexists(output)
            self._file = stack.enter_context(self._opened())
            if not (resume or overwrite) and self._file.seek(0, os.SEEK_END):
                raise InputError(f"{output} exists: --resume adds to it, and --overwrite replaces it")
            self._end: int | None = self._recall() if resume else 0  # where to cut before the first new line
            self.done, self._stack = self.resumed, stack.pop_all()
        if self.done == self.total:
            self._file.truncate(self._end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        if self._new and not self.done:
            self._output.unlink(missing_ok=True)

    def pending(self) -> Iterator[str]:
        return (os.fsdecode(name) for (name,) in self._names.execute("select name from pending order by name"))

    def add(self, name: str, result: dict[str, Any]) -> None:
        if self._end is not None:
            self._file.truncate(self._end)
            self._end = None
        record = {"input": name, **result, "size": self._size(name), "settings": self._digest}
        self._file.write(to_json(record).encode() + b"\n")
        self._file.flush()
        self.done, self.failed = self.done + 1, self.failed + ("error" in result)
        self.first_error = self.first_error or result.get("error")

    def _size(self, name: str) -> int | None:
        try:
            return os.stat(os.path.join(self._folder, name)).st_size
        except OSError:
            return None

    def _opened(self) -> IO[bytes]:
        try:
            file = self._output.open("a+b")
        except OSError as error:
            raise InputError(f"cannot write {self._output}: {error.strerror}") from None
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise InputError(f"another run is writing {self._output}") from None
            except OSError:  # some network file systems have no locks
                pass
        return file

    def _recall(self) -> int:
        """Strike out what has a whole line, and give the end of the last one."""
        end = lines = records = 0
        self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[: len(_START)]):
                break
            end, lines = end + len(line), lines + 1
            if line.isspace():
                continue
            try:
                record = json.loads(line)
                name = os.fsencode(record["input"])
            except (ValueError, KeyError, TypeError, RecursionError):
                name = None
            if name is None or not line.endswith(b"\n"):
                raise InputError(f"cannot resume: line {lines} of {self._output} is no result of `tflrun batch`")
            records += 1
            if record.get("settings", self._digest) != self._digest:
                raise InputError(f"cannot resume: {self._output} was made with another model or other options")
            if self._names.execute("delete from pending where name = ?", (name,)).rowcount:
                self.resumed, self.failed = self.resumed + 1, self.failed + ("error" in record)
                self.changed += "size" in record and record["size"] != self._size(os.fsdecode(name))
        if records and not self.resumed:
            raise InputError(f"cannot resume: none of the inputs in {self._output} is in {self._folder}")
        return end
