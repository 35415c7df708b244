"""Runs kernels on callers' `pyopencl` arrays, outside any model."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tflrun.compiler import arena
from tflrun.compiler.layout import ALIGNMENT
from tflrun.errors import InputError
from tflrun.kernels import select
from tflrun.kernels.codegen import entry
from tflrun.kernels.codegen.entry import Place
from tflrun.kernels.expr import MAX_ELEMENTS, Storage, Value, View
from tflrun.kernels.strides import row_major
from tflrun.kernels.target import Target
from tflrun.opencl import dispatch, driver
from tflrun.opencl.arrays import alignment
from tflrun.opencl.device import Device
from tflrun.opencl.driver import COMPLETE, QUEUE_OF_EVENT, STATUS_OF_EVENT, Event, Queue
from tflrun.opencl.weights import WeightStore


class Layout(NamedTuple):
    """All that a kernel bakes in about an array. In bytes: strides, and an offset as aligned as its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: np.dtype

    @classmethod
    def of(cls, array: Any, dtype: np.dtype) -> "Layout":
        return cls(array.shape, array.strides, alignment(array) % ALIGNMENT, dtype)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: np.dtype) -> "Layout":
        return cls(shape, tuple(stride * dtype.itemsize for stride in row_major(shape)), 0, dtype)

    def view(self) -> View:
        size = self.dtype.itemsize
        reach = sum(abs(stride) * (n - 1) for n, stride in zip(self.shape, self.strides))
        if any(count % size for count in (self.offset, *self.strides)) or reach // size > MAX_ELEMENTS:
            raise InputError(
                f"an array with the strides {self.strides} is misaligned or spans over {MAX_ELEMENTS} elements"
            )
        storage = Storage(arena.align(self.offset + reach + size, ALIGNMENT))
        return View(self.shape, self.dtype, (), tuple(s // size for s in self.strides), self.offset // size, storage)


def overlap(a: Any, b: Any) -> bool:
    """Whether two device arrays may have a byte in common."""
    if not (a.size and b.size and a.base_data == b.base_data):
        return False

    def stand_in(array: Any) -> np.ndarray:
        """A NumPy array at a made-up address, which is never read."""
        layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.dtype.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (ALIGNMENT + array.offset, True)}))

    return np.may_share_memory(stand_in(a), stand_in(b), max_work=10_000)  # type: ignore[arg-type]


class ArrayKernel:
    """One built kernel for arrays of the given layouts: the inputs of `build`, then the output."""

    def __init__(
        self, device: Device, queue: Queue, build: Callable[..., Value], layouts: Sequence[Layout], plain: bool
    ) -> None:
        *inputs, output = views = [layout.view() for layout in layouts]
        target = Target(device.caps)
        kernel = (select.plain if plain else select.best)(build(*inputs), output, target)
        if reason := kernel.validate(target):
            raise InputError(reason)
        spec = kernel.configure(target)
        constants = [view.storage for view in spec.pointers if view.storage.data is not None]
        self._offsets = [layout.offset for layout in layouts]

        def places(offsets: Sequence[int]) -> dict[Storage, Place]:
            return placed | {x.storage: Place(i, offsets[i] - layouts[i].offset) for i, x in enumerate(views)}

        with driver.driver_errors("preparing a kernel"):
            self._segments, placed = WeightStore(device).place(device.queue(), constants, len(layouts))
            text, (name,) = entry.separate([spec], places(self._offsets), target)
            self._kernel = dispatch.plain(device.build(text), name, spec, places(self._offsets), target)
            self._kernel.bind({i: segment.buffer for i, segment in enumerate(self._segments, len(layouts))})
        self._words = lru_cache(256)(lambda *offsets: entry.words(spec, places(offsets)))
        self._lock = threading.Lock()
        self._ordering = queue if driver.in_order(queue) else False  # the queue whose events need no wait
        self._last: object = None  # one of those, which spares asking the driver
        self._setters, self._launch = [*map(self._kernel.setter, range(len(layouts)))], self._kernel.launcher(queue)

    def run(self, *arrays: Any) -> None:
        """Enqueue it behind the arrays' pending events, and drop the others. The last array is the output."""
        output, offsets, waits = arrays[-1], [], []
        try:
            for array in arrays[:-1]:
                if array.base_data == output.base_data and overlap(array, output):
                    raise InputError("out must not overlap an input")
            with self._lock:
                for array, setter in zip(arrays, self._setters):
                    setter(array.base_data)
                    offsets.append(array.offset)
                    for event in (*array.events,):
                        if event is self._last:
                            continue
                        if event.get_info(STATUS_OF_EVENT) == COMPLETE:  # asking about it in every call costs 2 µs
                            with suppress(ValueError):  # another thread has dropped it
                                array.events.remove(event)
                        elif event.get_info(QUEUE_OF_EVENT) != self._ordering:
                            waits.append(event)
                if offsets != self._offsets:
                    self._kernel.bind_others(self._words(*offsets))
                    self._offsets = offsets
                event = self._launch(None, waits) if waits else self._launch()
                self._last = self._ordering and event
            # The new event stands for the earlier ones, so the list need not grow until `add_event` waits. The events
            # of transfers have another type and stay, since dropping one waits for it.
            events = output.events
            if events and type(events[-1]) is Event:
                events[-1] = event
            else:
                output.add_event(event)
        except driver.DriverError as error:
            raise driver.failure("launching a kernel", error) from None
