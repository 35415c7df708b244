"""Tensors that stay on the device between launches: states, and what one stage of a graph hands to the next."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tflrun.core.ir import Shape
from tflrun.opencl import device as driver
from tflrun.opencl.device import Buffer, Device, Queue

_GAP = 128  # the most padding between tensors that are copied as one


@dataclass(eq=False, slots=True, weakref_slot=True)
class Lease:
    """A buffer, which is its pool's again once nothing refers to this."""

    buffer: Buffer
    queue: Queue


class Pool:
    """Buffers of one size."""

    def __init__(self, device: Device, queue: Queue, size: int) -> None:
        self._device, self._queue, self._size = device, queue, size
        self._buffers: dict[weakref.ref[Lease], Buffer] = {}
        self._ended: list[weakref.ref[Lease]] = []

    @property
    def nbytes(self) -> int:
        return len(self._buffers) * self._size

    def lend(self) -> Lease:
        buffer = self._buffers.pop(self._ended.pop()) if self._ended else self._device.buffer(self._size)
        lease = Lease(buffer, self._queue)
        self._buffers[weakref.ref(lease, self._ended.append)] = buffer  # a callback in Python could swallow a Ctrl-C
        return lease


@dataclass(eq=False, slots=True, weakref_slot=True)  # frozen, it would take several times as long to make
class Resident:
    """A tensor that never changes. The first axis is the batch, whose samples are `pitch` bytes apart."""

    lease: Lease
    offset: int
    pitch: int
    shape: Shape
    dtype: np.dtype

    @classmethod
    def upload(cls, device: Device, array: np.ndarray) -> Self:
        with driver.driver_errors(f"allocating {array.nbytes} bytes for a variable"):
            lease = Lease(device.upload(np.ascontiguousarray(array)), device.queue())
        return cls(lease, 0, array.nbytes // len(array), array.shape, array.dtype)

    def head(self, rows: int) -> Self:
        """The first rows of each sample."""
        return replace(self, shape=(self.shape[0], min(rows, self.shape[1]), *self.shape[2:]))

    def pieces(self) -> list[tuple[int, int, int]]:
        """For each stretch of bytes: where it is, where it belongs in the dense tensor, and its length."""
        size, batch = math.prod(self.shape[1:]) * self.dtype.itemsize, self.shape[0]
        if size == self.pitch or not size:
            return [(self.offset, 0, size * batch)] if size else []
        return [(self.offset + sample * self.pitch, sample * size, size) for sample in range(batch)]

    def get(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        with driver.driver_errors("copying a tensor to the host"):
            for source, start, length in self.pieces():
                piece = array.reshape(-1).view(np.uint8)[start : start + length]
                driver.copy(self.lease.queue, piece, self.lease.buffer, src_offset=source)
        return array


def place(queue: Queue, buffer: Buffer, tensors: Iterable[tuple[int, Resident | np.ndarray]]) -> None:
    """Enqueue copies to offsets in `buffer`. Neighbours that are neighbours at their source too go as one."""
    copies: list[tuple[Lease, int, int, int]] = []
    for offset, tensor in tensors:
        if isinstance(tensor, np.ndarray):
            if tensor.size:
                driver.copy(queue, buffer, np.ascontiguousarray(tensor), dst_offset=offset)
            continue
        for source, start, length in tensor.pieces():
            sink = offset + start
            if copies:
                lease, first, at, size = copies[-1]
                if lease is tensor.lease and source - first == sink - at and 0 <= sink - at - size < _GAP:
                    source, sink, length = first, at, sink + length - copies.pop()[2]
            copies.append((tensor.lease, source, sink, length))
    for lease, source, sink, length in copies:
        driver.copy(queue, buffer, lease.buffer, src_offset=source, dst_offset=sink, byte_count=length)
