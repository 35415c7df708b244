"""Kernels that are built and have their arguments bound, so that running them only enqueues."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from tflrun.compiler.plan import Plan
from tflrun.kernels.base import KernelSpec
from tflrun.kernels.codegen import entry
from tflrun.kernels.codegen.entry import Places
from tflrun.kernels.target import Target
from tflrun.opencl import driver
from tflrun.opencl.device import Device
from tflrun.opencl.driver import Buffer, Event, Queue

Buffers = Mapping[int, Buffer]  # by their numbers


class BoundKernel:
    """A kernel and its grid. Its arguments are the buffers of the given numbers, and then `others`."""

    def __init__(
        self, program: Any, name: str, numbers: Sequence[int], others: Sequence[Buffer | int], groups: int, size: int
    ) -> None:
        self._kernel, self._grid = driver.kernel(program, name, ()), ((groups * size,), (size,))
        self._positions = {number: position for position, number in enumerate(numbers)}
        self._bound: dict[int, Any] = {}  # a kernel does not hold on to its arguments
        self.bind_others(others)

    def bind(self, buffers: Buffers) -> None:
        """Kernels that are already in a queue keep the buffers that they had."""
        for number in self._positions.keys() & buffers.keys():
            self._kernel.set_arg(self._positions[number], buffers[number])

    def bind_others(self, others: Sequence[Buffer | int]) -> None:
        for position, argument in enumerate(others, len(self._positions)):
            if self._bound.get(position) != argument:
                self._kernel.set_arg(position, np.uint32(argument) if isinstance(argument, int) else argument)
                self._bound[position] = argument

    def enqueue(self, queue: Queue, wait_for: Sequence[Event] | None = None) -> Event:
        return driver.enqueue(queue, self._kernel, *self._grid, None, wait_for)


def separate(
    device: Device, programs: Sequence[Sequence[KernelSpec]], places: Places, target: Target
) -> list[BoundKernel]:
    """A kernel for each spec, from an OpenCL program for each list of them."""
    sources = [entry.separate(specs, places, target) for specs in programs]
    size = target.caps.group_size
    return [
        BoundKernel(program, name, entry.buffers([x], places), entry.words(x, places), x.tiles * target.batch, size)
        for program, (_, names), specs in zip(device.build_all([text for text, _ in sources]), sources, programs)
        for name, x in zip(names, specs)
    ]


def persistent(device: Device, plan: Plan, places: Places, traces: Sequence[Buffer] = ()) -> list[BoundKernel]:
    """A persistent kernel for each of the plan's programs, which fills its trace if one is given."""
    target, kernels = plan.target, []
    sources = [entry.persistent(plan.specs, plan.waits, steps, places, target, bool(traces)) for steps in plan.programs]
    built = device.build_all([made.source for made in sources])
    for made, program, trace in zip_longest(sources, built, traces):
        counters = np.zeros(made.counter_bytes, np.uint8)
        tables = [device.upload(x) for x in (counters, made.tickets, made.records)]
        others = [*tables, tables[0] if trace is None else trace]  # older PyOpenCL takes no None for an unused buffer
        kernels.append(BoundKernel(program, "persistent", made.buffers, others, made.groups, target.caps.group_size))
    return kernels


@dataclass
class Dispatch:
    """The kernels of a plan on a queue."""

    queue: Queue
    kernels: list[BoundKernel]

    def bind(self, buffers: Buffers) -> None:
        for kernel in self.kernels:
            kernel.bind(buffers)

    def enqueue(self) -> list[Event]:
        return [kernel.enqueue(self.queue) for kernel in self.kernels]
