"""All the tensors of a large model's run, which would take several times its own memory."""

import weakref
from collections.abc import Iterator, MutableMapping
from tempfile import TemporaryFile
from typing import IO

import numpy as np

_HELD_BYTES = 32 << 20
_SMALL_BYTES = 4096


class Spill(MutableMapping[int, np.ndarray]):
    """Arrays by their indices. Once it holds enough, further ones go to a temporary file and are read at each use."""

    def __init__(self) -> None:
        self._entries: dict[int, np.ndarray | tuple[int, tuple[int, ...], np.dtype]] = {}
        self._held = 0
        self._file: IO[bytes] | None = None

    def __setitem__(self, index: int, x: np.ndarray) -> None:
        if x.dtype.hasobject or x.nbytes <= _SMALL_BYTES or self._held + x.nbytes <= _HELD_BYTES:
            self._entries[index], self._held = np.array(x), self._held + x.nbytes  # a view would keep its base alive
            return
        if self._file is None:
            self._file = TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._entries[index] = self._file.seek(0, 2), x.shape, x.dtype
        self._file.write(x.tobytes())

    def __getitem__(self, index: int) -> np.ndarray:
        if isinstance(entry := self._entries[index], np.ndarray):
            return entry
        assert self._file is not None
        self._file.seek(entry[0])
        x = np.empty(*entry[1:])
        self._file.readinto(x.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return x

    def __delitem__(self, index: int) -> None:
        del self._entries[index]

    def __contains__(self, index: object) -> bool:
        return index in self._entries

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
