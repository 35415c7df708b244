"""One device buffer for many tensors, so that kernels tell them apart by offsets, which are run-time arguments."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from tflrun.compiler.arena import align
from tflrun.compiler.layout import ALIGNMENT
from tflrun.errors import DeviceError
from tflrun.opencl import driver
from tflrun.opencl.device import Device
from tflrun.opencl.tensor import Block


@dataclass(frozen=True, eq=False)
class Allocation:
    """Bytes of a heap, which are free again once nothing refers to this."""

    heap: "Heap"
    offset: int
    size: int


class Heap:
    """When it grows, `block` is a new one with the same contents at the same offsets."""

    def __init__(self, device: Device) -> None:
        with driver.driver_errors("creating a queue"):
            self.block = Block(device, device.queue(), 0)
        self._live: weakref.WeakSet[Allocation] = weakref.WeakSet()

    def allocate(self, sizes: Sequence[int]) -> list[Allocation]:
        """First fit, growing at most once."""
        taken, made = sorted((x.offset, x.offset + x.size) for x in self._live), []
        for size in sizes:
            size, start = align(size, ALIGNMENT), 0
            for first, end in taken:
                if first - start >= size:
                    break
                start = max(start, end)
            taken = sorted([*taken, (start, start + size)])
            made.append(Allocation(self, start, size))
        if (needed := max((end for _, end in taken), default=0)) > self.block.size:
            self._grow(needed)
        self._live.update(made)
        return made

    def _grow(self, needed: int) -> None:
        old, largest = self.block, self.block.device.caps.max_allocation
        if needed > largest:
            raise DeviceError(f"the tensor buffers need {needed} bytes, but the device allocates at most {largest}")
        new = Block(old.device, old.queue, min(max(needed, old.size * 3 // 2), largest))
        with driver.driver_errors(f"allocating {new.size} bytes for tensor buffers"):
            buffer = new.buffer
            if old.size:
                driver.copy(old.queue, buffer, old.buffer, byte_count=old.size).wait()
        self.block = new
