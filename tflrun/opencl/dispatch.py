"""A plan's kernels, built and bound to their buffers."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from tflrun.compiler.plan import RESULTS, Plan
from tflrun.kernels.codegen import entry
from tflrun.opencl import device as driver
from tflrun.opencl.device import Buffer, Device, Event, Queue


class Launches:
    """`calls` enqueue the kernels: one for each part, which fills its trace if given, or else one for each step."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        queue: Queue,
        one_launch: bool,
        buffers: Sequence[Buffer],
        traces: Sequence[Buffer] = (),
    ) -> None:
        self.calls: list[Callable[..., Event]] = []
        self._alive = [*buffers]  # a kernel does not hold on to its arguments
        self._changing: list[tuple[Any, int, int]] = []  # a kernel, a position in its arguments, a buffer's number
        target = plan.target

        def add(program: Any, name: str, numbers: Sequence[int], others: Sequence[Any], groups: int) -> None:
            bound = driver.kernel(program, name, [*(buffers[number] for number in numbers), *others])
            self.calls.append(driver.launcher(queue, bound, groups, target.caps.group_size))
            self._changing += [(bound, i, n) for i, n in enumerate(numbers) if n in range(RESULTS, len(plan.sizes))]

        if one_launch:
            parts = [
                entry.combine(plan.launches, plan.waits, part, plan.places, len(buffers), target, bool(traces))
                for part in plan.parts
            ]
            for part, program, trace in zip_longest(parts, device.build_all([part.source for part in parts]), traces):
                counters = np.zeros(part.counter_bytes, np.uint8)
                tables = [device.upload(x) for x in (counters, part.tickets, part.records)]
                self._alive += tables
                trace = tables[0] if trace is None else trace  # then it goes unused, but older PyOpenCL takes no None
                add(program, "graph", range(len(buffers)), [*tables, trace], part.groups)
            return
        sources = [entry.separate([plan.launches[i] for i in part], plan.places, target) for part in plan.parts]
        programs = device.build_all([text for text, _ in sources])
        kernels = [(program, name) for program, (_, names) in zip(programs, sources) for name in names]
        for launch, (program, name) in zip(plan.launches, kernels):
            numbers, words = entry.buffers(launch, plan.places), entry.words(launch, plan.places)
            add(program, name, numbers, words, launch.tiles * target.batch)

    def rebind(self, results: Buffer, earlier: Buffer) -> None:
        """Kernels that are already in the queue keep the buffers that they had."""
        for kernel, position, number in self._changing:
            kernel.set_arg(position, results if number == RESULTS else earlier)
