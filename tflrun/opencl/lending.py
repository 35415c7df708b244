"""Pinned arrays that callers keep, so that a large output crosses the bus and is not copied again."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np

LENT_BYTES = range(192 << 10, 64 << 20)  # the copy of a smaller output costs no more than a transfer of its own
_MOST_LENT = 3
_MAP_FIXED = 0x10


class _Loan:
    """The base of a lent array, and of every slice of it."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory, self.__array_interface__ = memory, memory.__array_interface__


class Lender:
    """Pinned memory of one size. What its borrower has dropped goes to the next."""

    def __init__(self, pinned: Callable[[int], np.ndarray], size: int) -> None:
        self._pinned, self._size = pinned, size
        self._memories: dict[weakref.ref[_Loan], np.ndarray] = {}
        self._ended: list[weakref.ref[_Loan]] = []

    def lend(self) -> np.ndarray | None:
        """None if the caller keeps many: pinned memory is scarce."""
        if not self._ended and len(self._memories) >= _MOST_LENT:
            return None
        loan = _Loan(self._memories.pop(self._ended.pop()) if self._ended else self._allocate())
        self._memories[weakref.ref(loan, self._ended.append)] = loan.memory
        _loans.add(loan)
        return np.asarray(loan)

    def _allocate(self) -> np.ndarray:
        """It shares no page with anything else."""
        memory = self._pinned(self._size + 2 * mmap.PAGESIZE)
        return memory[-memory.ctypes.data % mmap.PAGESIZE :][: self._size]


_loans: weakref.WeakSet[_Loan] = weakref.WeakSet()
_saved: list[tuple[np.ndarray, np.ndarray]] = []  # during a fork: each lent memory, and a copy
_inherited: list[np.ndarray] = []  # releasing them would call the driver


def _save_loans() -> None:
    _saved.extend((loan.memory, loan.memory.copy()) for loan in list(_loans))


def _restore_loans() -> None:
    """A child shares a driver's pinned pages with its parent, or lacks them. It gets ordinary ones in their place."""
    if not _saved:
        return
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for memory, content in _saved:
        remap(memory.ctypes.data, memory.nbytes, access, kind, -1, 0)
        memory[...] = content
    _inherited.extend(memory for memory, _ in _saved)
    _saved.clear()
    _loans.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_save_loans, after_in_parent=_saved.clear, after_in_child=_restore_loans)
