"""Reading the tables of a flatbuffer. The generated accessors take ten times as long, which a large graph shows."""

import mmap
from functools import cache
from struct import Struct
from typing import Any

import numpy as np

Bytes = bytes | mmap.mmap | memoryview
INT8, UINT8, INT32, UINT32, UINT64 = map(Struct, ("<b", "<B", "<i", "<I", "<Q"))
_UINT16 = Struct("<H")
_MOST_FIELDS = 16


@cache
def _offsets(count: int) -> Struct:
    return Struct(f"<{count}H")


class Table:
    """Fields go by their numbers in the schema. An offset beyond the file raises `struct.error` or `ValueError`."""

    __slots__ = ("_fields", "content", "position")

    def __init__(self, content: Bytes, reference: int = 0) -> None:
        """The table to which the word at `reference` points."""
        self.content = content
        self.position = position = reference + UINT32.unpack_from(content, reference)[0]
        layout = position - INT32.unpack_from(content, position)[0]
        if layout < 0:
            raise ValueError("a table's layout lies before the file")
        count = min(max(_UINT16.unpack_from(content, layout)[0] // 2 - 2, 0), _MOST_FIELDS)
        self._fields = _offsets(count).unpack_from(content, layout + 4) + (0,) * (_MOST_FIELDS - count)

    def has(self, field: int) -> bool:
        return self._fields[field] > 0

    def number(self, field: int, kind: Struct, default: int = 0) -> int:
        offset = self._fields[field]
        return kind.unpack_from(self.content, self.position + offset)[0] if offset else default

    def table(self, field: int) -> "Table | None":
        offset = self._fields[field]
        return Table(self.content, self.position + offset) if offset else None

    def vector(self, field: int) -> tuple[int, int]:
        """Where its elements start, and how many it claims to have."""
        if not (offset := self._fields[field]):
            return 0, 0
        start = self.position + offset + UINT32.unpack_from(self.content, self.position + offset)[0]
        return start + 4, UINT32.unpack_from(self.content, start)[0]

    def length(self, field: int) -> int:
        return self.vector(field)[1]

    def array(self, field: int, dtype: Any) -> np.ndarray:
        start, count = self.vector(field)
        return np.frombuffer(self.content, dtype, count, start)

    def ints(self, field: int) -> tuple[int, ...]:
        return tuple(self.array(field, np.int32).tolist()) if self._fields[field] else ()

    def text(self, field: int) -> str:
        start, count = self.vector(field)
        return str(self.content[start : start + count], errors="replace")

    def tables(self, field: int) -> list["Table"]:
        start, count = self.vector(field)
        return [Table(self.content, reference) for reference in range(start, start + 4 * count, 4)]
