"""Runs kernels on callers' `pyopencl` arrays, outside any model."""

import threading
from collections.abc import Callable, Sequence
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
from tflrun.opencl.driver import Queue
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

    def __init__(self, device: Device, build: Callable[..., Value], layouts: Sequence[Layout], plain: bool) -> None:
        *inputs, output = self._views = [layout.view() for layout in layouts]
        target = Target(device.caps)
        kernel = (select.plain if plain else select.best)(build(*inputs), output, target)
        if reason := kernel.validate(target):
            raise InputError(reason)
        self._launch = kernel.configure(target)
        constants = [view.storage for view in self._launch.pointers if view.storage.data is not None]
        with driver.driver_errors("preparing a kernel"):
            self._segments, self._constants = WeightStore(device).place(device.queue(), constants, len(layouts))
            self._assumed, self._bases = [layout.offset for layout in layouts], [0] * len(layouts)
            text, (name,) = entry.separate([self._launch], places := self._places(self._bases), target)
            self._kernel = dispatch.plain(device.build(text), name, self._launch, places, target)
            self._kernel.bind({i: segment.buffer for i, segment in enumerate(self._segments, len(layouts))})
        self._lock = threading.Lock()

    def _places(self, bases: Sequence[int]) -> dict[Storage, Place]:
        return self._constants | {
            view.storage: Place(i, base) for i, (view, base) in enumerate(zip(self._views, bases))
        }

    def run(self, queue: Queue, arrays: Sequence[Any]) -> None:
        """Enqueue it behind the arrays' events, and add its own to the output's."""
        bases = [array.offset - offset for array, offset in zip(arrays, self._assumed)]
        with self._lock, driver.driver_errors("launching a kernel"):
            self._kernel.bind({number: array.base_data for number, array in enumerate(arrays)})
            if bases != self._bases:
                self._kernel.bind_others(entry.words(self._launch, self._places(bases)))
                self._bases = bases
            arrays[-1].add_event(self._kernel.enqueue(queue, [event for array in arrays for event in array.events]))
