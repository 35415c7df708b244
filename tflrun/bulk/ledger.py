"""Which files of a folder have their line in the output. The output is the only record that outlives a run."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from tflrun.bulk.folder import identify, names
from tflrun.bulk.output import Output
from tflrun.core.files import reading, to_json
from tflrun.errors import InputError

_START = b'{"input": "'
_SPOT_CHECKS = 16


class Ledger:
    """The names are sorted in a temporary database, so that their number costs disk and not memory.

    A digest stands for the model and the options. Each new line carries the first of `digests`, and a resumed output
    may hold any of them. The output stays as it is until there is a new line for it.
    """

    def __init__(
        self,
        folder: Path,
        output: Path,
        digests: Sequence[str],
        resume: bool = False,
        overwrite: bool = False,
        retry: bool = False,
    ) -> None:
        if output.suffix.lower() not in (".jsonl", ".ndjson"):
            raise InputError(f"--output must name a .jsonl file, not {output}")
        self._folder, self._digests = folder, digests
        self.resumed = self.failed = self.changed = self.retried = 0
        self.by_size = self.relabelled = 0  # kept lines that have no checksum, and that have another of the digests
        self.spot_checks: dict[str, dict[str, Any]] = {}  # the first answers that have no checksum, by name
        self.first_error: str | None = None  # of this run
        with ExitStack() as stack:
            self._database = stack.enter_context(closing(sqlite3.connect("")))
            self._database.execute("create table pending (name blob primary key) without rowid")
            self._database.execute("create table stale (line integer primary key)")
            with reading(f"the folder {folder}"):
                rows = ((os.fsencode(name),) for name in names(folder, output))
                self.total = self._database.executemany("insert or ignore into pending values (?)", rows).rowcount
            if not self.total:
                raise InputError(f"the folder {folder} holds no files")
            self._output = stack.enter_context(closing(Output(output)))
            if not (resume or retry or overwrite) and self._output.size:
                raise InputError(f"{output} exists: --resume adds to it, and --overwrite replaces it")
            self._end: int | None = self._recall(retry) if resume or retry else 0  # of the lines to keep
            self.done, self._stack = self.resumed, stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack:
            if failure is None:
                self._drop_stale_lines()
                self._output.finish()

    def pending(self) -> Iterator[str]:
        return (os.fsdecode(name) for (name,) in self._database.execute("select name from pending order by name"))

    def add(self, name: str, result: dict[str, Any]) -> None:
        """`result` is an answer or an error, with the file's identity."""
        self._drop_stale_lines()
        self._output.append(to_json({"input": name, **result, "settings": self._digests[0]}).encode() + b"\n")
        self.done, self.failed = self.done + 1, self.failed + ("error" in result)
        self.first_error = self.first_error or result.get("error")

    def _drop_stale_lines(self) -> None:
        if self._end is not None:
            self._output.truncate(self._end)
            self._end = None
            if self.changed or self.retried:
                self._output.remove_lines(lambda number: self._has("stale where line = ?", number))

    def _has(self, rows: str, key: int | bytes) -> bool:
        return self._database.execute(f"select 1 from {rows}", (key,)).fetchone() is not None

    def _recall(self, retry: bool) -> int:
        """Strike out the names whose lines still hold, mark the other lines, and give the end of the last whole one."""
        output, end, records = self._output.path, 0, 0
        changed_answers, example = 0, ""
        for number, line in enumerate(self._output.lines(), 1):
            if not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[: len(_START)]):
                break
            end += len(line)
            if line.isspace():
                continue
            try:
                record = json.loads(line)
                name = os.fsencode(record["input"])
            except (ValueError, KeyError, TypeError, RecursionError):
                name = None
            if name is None or not line.endswith(b"\n"):
                raise InputError(f"cannot resume: line {number} of {output} is no result of `tflrun batch`")
            records += 1
            if record.get("settings", self._digests[0]) not in self._digests:
                raise InputError(f"cannot resume: {output} was made with another model or other options")
            if not self._has("pending where name = ?", name):
                continue
            if retry and "error" in record:
                self.retried += 1
            elif self._has_changed(record):
                self.changed += 1
                if "error" not in record:
                    changed_answers, example = changed_answers + 1, example or record["input"]
            else:
                self._keep(name, record)
                continue
            self._database.execute("insert into stale values (?)", (number,))
        if records and not (self.resumed or self.changed or self.retried):
            raise InputError(f"cannot resume: none of the inputs in {output} is in {self._folder}")
        if changed_answers > self.resumed - self.failed:
            raise InputError(
                f"cannot resume: most answers in {output} are for other files than those of the same names in "
                f"{self._folder} ({changed_answers:,} changed, such as {example}); use another --output"
            )
        return end

    def _has_changed(self, record: dict[str, Any]) -> bool:
        """A file that cannot be read now keeps its line."""
        now = identify(self._folder / record["input"], by_content="checksum" in record)
        return any(value is not None and record.get(key, value) != value for key, value in now.items())

    def _keep(self, name: bytes, record: dict[str, Any]) -> None:
        self._database.execute("delete from pending where name = ?", (name,))
        self.resumed, self.failed = self.resumed + 1, self.failed + ("error" in record)
        self.relabelled += record.get("settings") in self._digests[1:]
        if "checksum" not in record:
            self.by_size += 1
            if "error" not in record and len(self.spot_checks) < _SPOT_CHECKS:
                self.spot_checks[record["input"]] = record
