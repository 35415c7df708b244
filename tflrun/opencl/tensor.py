"""The tensors that pass into, out of and between executors, and the device memory that holds them."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tflrun.core.ir import Shape
from tflrun.errors import InputError
from tflrun.opencl import driver
from tflrun.opencl.arrays import array_type
from tflrun.opencl.device import Device
from tflrun.opencl.driver import Buffer, Queue
from tflrun.opencl.lending import Lender

_PADDING = 128  # the most padding between tensors that are copied as one
_GATHERED_BYTES = 256 << 10  # up to this size, a copy on the host costs less than a transfer of its own


class Block:
    """Device memory that is allocated on first use, and the queue that orders the commands on it."""

    def __init__(self, device: Device, queue: Queue, size: int) -> None:
        self.device, self.queue, self.size = device, queue, size

    @cached_property
    def buffer(self) -> Buffer:
        return self.device.buffer(self.size)


class Pool:
    """Blocks of one size. The buffer of a block that nothing refers to any more goes to the next one."""

    def __init__(self, device: Device, queue: Queue, size: int) -> None:
        self._device, self._queue, self._size = device, queue, size
        self._buffers: dict[weakref.ref[Block], Buffer] = {}
        self._ended: list[weakref.ref[Block]] = []

    @property
    def nbytes(self) -> int:
        return len(self._buffers) * self._size

    def lend(self) -> Block:
        block = Block(self._device, self._queue, self._size)
        if self._ended:
            block.buffer = self._buffers.pop(self._ended.pop())
        self._buffers[weakref.ref(block, self._ended.append)] = block.buffer  # a Python callback could swallow a Ctrl-C
        return block


@dataclass(eq=False, slots=True, weakref_slot=True)
class Tensor:
    """A batch of samples along the first axis, with room on the `host`, in a `block` of the device, or both.

    `on_device` says which of the two has the current value. One without room on the host never changes.
    """

    shape: Shape
    dtype: np.dtype
    host: np.ndarray | None
    block: Block | None = None
    offset: int = 0
    pitch: int = 0  # bytes from one sample to the next in the block
    on_device: bool = False
    direct: bool = False  # whether a caller's arrays go straight to and from the device, past its room on the host
    view: np.ndarray | None = None  # `host` in the user's shape, if setting and getting it is a plain copy
    lender: Lender | None = None  # of pinned memory, into which a caller gets its value from the device
    prefetched: np.ndarray | None = None  # such memory that has the device's value, and that no caller has seen

    @classmethod
    def of(cls, array: np.ndarray, device: Device | None = None) -> Self:
        """With a device, it can also be given a value there."""
        if device is None or array.dtype.hasobject:
            return cls(array.shape, array.dtype, array)
        with driver.driver_errors("creating a queue"):
            block = Block(device, device.queue(), array.nbytes)
        return cls(array.shape, array.dtype, array, block, 0, array.nbytes // len(array))

    def resident(self, device: Device) -> Self:
        """Its value, on the device alone."""
        if self.host is None or not self.host.size or self.dtype.hasobject:
            return self
        tensor = self.of(np.ascontiguousarray(self.read()), device)
        tensor.upload()
        return replace(tensor, host=None, on_device=True)

    def read(self) -> np.ndarray:
        """Its value on the host. If it has room there, this is that memory, and what is written to it counts."""
        array = np.empty(self.shape, self.dtype) if self.host is None else self.host
        if self.on_device and self.prefetched is not None:
            array[...] = self.prefetched
        elif self.on_device:
            with driver.driver_errors("copying a tensor to the host"):
                self.download(array)
        self.on_device, self.prefetched = self.on_device and self.host is None, None
        return array

    def download(self, array: np.ndarray, wait: bool = True) -> object:
        """Copy the device's value into a dense array. Dropping the result waits for that."""
        assert self.block is not None
        queue, buffer, raw = self.block.queue, self.block.buffer, array.reshape(-1).view(np.uint8)
        pieces = ((raw[start : start + length], source) for source, start, length in self.pieces())
        return [driver.copy(queue, piece, buffer, src_offset=source, is_blocking=wait) for piece, source in pieces]

    def lent(self) -> np.ndarray | None:
        """Pinned memory of its shape, if its lender has some to spare."""
        memory = self.lender.lend() if self.lender else None
        return None if memory is None else memory.view(self.dtype).reshape(self.shape)

    def fetch(self) -> np.ndarray:
        """Its value on the device, in an array that is the caller's."""
        if (lent := self.prefetched) is not None:
            self.prefetched = None
            return lent
        with driver.driver_errors("pinning memory for an output"):
            lent = self.lent()
        if self.lender and lent is None:
            return self.read().copy()
        return replace(self, host=lent).read()

    def write(self, array: Any) -> None:
        """Take the value of a NumPy array or a `pyopencl.array.Array` of the same size."""
        assert self.host is not None
        self.prefetched = None
        if isinstance(array, np.ndarray) and not self.direct:
            self.host[...] = array.reshape(self.shape)
            self.on_device = False
        elif isinstance(array, np.ndarray):
            self.assign(self.of(array), to_device=True)
        elif self.block is None:
            self.write(array.get())
        elif array.context != self.block.device.context or not array.flags.c_contiguous:
            raise InputError("a device array must be C-contiguous and belong to the interpreter's context")
        elif array.size and not isinstance(array.base_data, driver.MemoryObject):
            raise InputError("a device array must be in an OpenCL buffer, not in shared virtual memory")
        elif array.size:
            where = {"src_offset": array.offset, "dst_offset": self.offset, "byte_count": array.nbytes}
            with driver.driver_errors("copying an input"):
                queue = array.queue or self.block.queue
                driver.copy(queue, self.block.buffer, array.base_data, wait_for=array.events, **where).wait()
            self.on_device = True

    def assign(self, other: "Tensor", to_device: bool = False) -> None:
        """Take another tensor's value, without a trip through the host if that is on the device."""
        self.prefetched = None
        if self.block is None or not (other.on_device or to_device):
            return self.write(other.read())
        with driver.driver_errors("copying a tensor to the device"):
            copy_into(self.block.queue, self.block.buffer, [(self.offset, other)])
            self.block.queue.finish()
        self.on_device = True
        return None

    def upload(self) -> None:
        """Make its room on the device hold the current value too."""
        if not self.on_device:
            assert self.block is not None
            with driver.driver_errors("copying a tensor to the device"):
                copy_into(self.block.queue, self.block.buffer, [(self.offset, self)])

    def device_array(self, device: Device, shape: Shape) -> Any:
        """A copy as a `pyopencl.array.Array`."""
        with driver.driver_errors("copying an output"):
            array = array_type()(self.block.queue if self.block else device.queue(), shape, self.dtype)
            copy_into(array.queue, array.base_data, [(0, self)])
            array.queue.finish()
        return array

    def head(self, rows: int) -> Self:
        """The first rows of each sample."""
        if self.host is None:
            return replace(self, shape=(self.shape[0], min(rows, self.shape[1]), *self.shape[2:]))
        return self.of(self.read()[:, :rows])

    def pieces(self) -> list[tuple[int, int, int]]:
        """For each stretch of bytes in the block: where it is, where it belongs in the dense tensor, and its length."""
        size, batch = math.prod(self.shape[1:]) * self.dtype.itemsize, self.shape[0]
        if size == self.pitch or not size:
            return [(self.offset, 0, size * batch)] if size else []
        return [(self.offset + sample * self.pitch, sample * size, size) for sample in range(batch)]


def copy_into(queue: Queue, buffer: Buffer, tensors: Iterable[tuple[int, Tensor]]) -> None:
    """Enqueue copies to offsets in `buffer`. Neighbours go as one if they are small, or neighbours at their source."""
    copies: list[tuple[Block, int, int, int]] = []
    uploads: list[list[tuple[int, np.ndarray]]] = []
    for offset, tensor in tensors:
        if not tensor.on_device or tensor.block is None:
            if (array := tensor.read()).size:
                at, last = uploads[-1][-1] if uploads else (offset, array)
                if not 0 <= offset - at - last.nbytes < _PADDING or max(array.nbytes, last.nbytes) > _GATHERED_BYTES:
                    uploads.append([])
                uploads[-1].append((offset, array))
            continue
        for source, start, length in tensor.pieces():
            sink = offset + start
            if copies:
                block, first, at, size = copies[-1]
                if block is tensor.block and source - first == sink - at and 0 <= sink - at - size < _PADDING:
                    source, sink, length = first, at, sink + length - copies.pop()[2]
            copies.append((tensor.block, source, sink, length))
    for arrays in uploads:
        driver.copy(queue, buffer, _gathered(arrays), dst_offset=arrays[0][0])
    for block, source, sink, length in copies:
        driver.copy(queue, buffer, block.buffer, src_offset=source, dst_offset=sink, byte_count=length)


def _gathered(arrays: Sequence[tuple[int, np.ndarray]]) -> np.ndarray:
    """The bytes from the first array's offset to the last one's end."""
    (first, array), (last, final) = arrays[0], arrays[-1]
    if len(arrays) == 1:
        return np.ascontiguousarray(array)
    whole = np.zeros(last + final.nbytes - first, np.uint8)
    for offset, array in arrays:
        np.ndarray(array.shape, array.dtype, whole, offset - first)[...] = array
    return whole
