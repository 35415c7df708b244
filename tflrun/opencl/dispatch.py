"""Kernels that are built and have their arguments bound, so that running them only enqueues."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import call
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tflrun.compiler.executable import Executable
from tflrun.compiler.launches import FEWEST_BODIES, Launch, programs
from tflrun.kernels.base import KernelSpec
from tflrun.kernels.codegen import entry
from tflrun.kernels.codegen.entry import PersistentProgram, Places
from tflrun.kernels.generic import entry as generic
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target
from tflrun.opencl import driver
from tflrun.opencl.device import Device
from tflrun.opencl.driver import Buffer, Event, Queue

Buffers = Mapping[int, Buffer]  # by their numbers
_MOST_GENERIC = 4096
_generic_homes = WeakKeyDictionary[Device, dict[str, tuple[str, str]]]()  # a kernel's text to its program and its name


class BoundKernel:
    """A kernel and its grid. Its arguments are the buffers of the given numbers, and then `others`."""

    def __init__(
        self, program: Any, name: str, numbers: Sequence[int], others: Sequence[Buffer | int], groups: int, size: int
    ) -> None:
        self._kernel, self._grid = driver.kernel(program, name, ()), ((groups * size,), (size,))
        self._buffers = len(numbers)
        self._positions = {number: [i for i, other in enumerate(numbers) if other == number] for number in numbers}
        self._bound: dict[int, Any] = {}  # a kernel does not hold on to its arguments
        self.bind_others(others)

    def bind(self, buffers: Buffers) -> None:
        """Kernels that are already in a queue keep the buffers that they had."""
        for number, buffer in buffers.items():
            for position in self._positions.get(number, ()):
                self._kernel.set_arg(position, buffer)

    def setter(self, number: int) -> Callable[[Buffer], object]:
        """A function that binds the one argument with that number, without a call in Python between."""
        return partial(self._kernel.set_arg, *self._positions[number]) if number in self._positions else id

    def launcher(self, queue: Queue) -> Callable[..., Event]:
        """A function that enqueues it. It may be given None and the events to wait for."""
        return partial(driver.enqueue, queue, self._kernel, *self._grid)

    def bind_others(self, others: Sequence[Buffer | int]) -> None:
        for position, argument in enumerate(others, self._buffers):
            if self._bound.get(position) != argument:
                driver.set_argument(self._kernel, position, argument)
                self._bound[position] = argument

    def bind_last(self, argument: int) -> None:
        self.bind_others([*self._bound.values()][:-1] + [argument])


class ReboundKernel:
    """Binds a kernel object that other steps use too, at each launch. PyOpenCL takes up to 1 ms to make another."""

    def __init__(
        self, shared: BoundKernel, numbers: Sequence[int], words: Sequence[int], groups: int, size: int
    ) -> None:
        self._shared, self._numbers, self._words, self._held = shared, numbers, words, dict[int, Buffer]()
        self._kernel, self._grid = shared._kernel, ((groups * size,), (size,))

    def bind(self, buffers: Buffers) -> None:
        self._held.update(buffers)

    def launcher(self, queue: Queue) -> Callable[..., Event]:
        enqueue = partial(driver.enqueue, queue, self._kernel, *self._grid)

        def launch() -> Event:
            self._shared.bind({position: self._held[number] for position, number in enumerate(self._numbers)})
            self._shared.bind_others(self._words)
            return enqueue()

        return launch


def plain(program: Any, name: str, spec: KernelSpec, places: Places, target: Target) -> BoundKernel:
    arguments = entry.buffers([spec], places), entry.words(spec, places)
    return BoundKernel(program, name, *arguments, spec.groups(target.batch), target.caps.group_size)


def persistent(
    device: Device,
    program: Any,
    made: PersistentProgram,
    target: Target,
    trace: Buffer | None = None,
    more: Sequence[int] = (),
) -> BoundKernel:
    tables = [device.upload(x) for x in (np.zeros(made.state_bytes, np.uint8), made.table)]
    others: list[Buffer | int] = [
        *tables,
        trace or tables[0],
        *more,
    ]  # older PyOpenCL takes no None for an unused buffer
    return BoundKernel(program, "persistent", made.buffers, others, made.groups, target.caps.group_size)


def build(
    device: Device, plan: Executable, launches: Sequence[Launch], places: Places, traces: Mapping[Launch, Buffer] = {}
) -> list[BoundKernel] | list[ReboundKernel]:
    """A kernel for each launch. The persistent ones fill their `traces`, if there are any."""
    target, specs = plan.target, plan.specs
    if target.generic:
        return _generic(device, [specs[launch.steps.start] for launch in launches], places, target)
    fused = {
        launch: entry.persistent(specs, plan.waits, launch.steps, places, target, bool(traces))
        for launch in launches
        if launch.persistent
    }
    sources: dict[KernelSpec, tuple[str, str]] = {}  # the program of a plain kernel, and its name there
    for exclusive in (False, True):
        alike = [spec for x in launches if not x.persistent and (spec := specs[x.steps.start]).exclusive == exclusive]
        for piece in programs(alike, target):
            text, names = entry.separate(members := alike[piece.start : piece.stop], places, target)
            sources |= {spec: (text, name) for spec, name in zip(members, names)}
    texts = [*dict.fromkeys([*(made.source for made in fused.values()), *(text for text, _ in sources.values())])]
    built = dict(zip(texts, device.build_all(texts)))

    def bound(launch: Launch) -> BoundKernel:
        if not launch.persistent:
            text, name = sources[spec := specs[launch.steps.start]]
            return plain(built[text], name, spec, places, target)
        made = fused[launch]
        return persistent(device, built[made.source], made, target, traces.get(launch))

    return [*map(bound, launches)]


def _generic(device: Device, specs: Sequence[KernelSpec], places: Places, target: Target) -> list[ReboundKernel]:
    """Only the kernels that no earlier plan has had go into new programs, one for each of the builders."""
    texts, homes = [generic.text(spec, target.batch) for spec in specs], _generic_homes.setdefault(device, {})
    found = {text: homes[text] for text in texts if text in homes}
    new = sorted((text for text in dict.fromkeys(texts) if text not in found), key=len, reverse=True)
    for first in range(count := min(target.builders, ceil_div(len(new), FEWEST_BODIES))):
        share = new[first::count]
        program = entry.header(target.caps) + "".join(text.replace("$", f"k{i}_") for i, text in enumerate(share))
        found |= {text: (program, f"k{i}_kernel") for i, text in enumerate(share)}
    built = device.build_all([found[text][0] for text in texts])
    if len(homes) < _MOST_GENERIC:
        homes.update(found)
    size, programs_of = target.caps.group_size, dict(zip(texts, built))
    pointers = {text: range(len(spec.pointers)) for text, spec in zip(texts, specs)}
    shared = {text: BoundKernel(programs_of[text], found[text][1], pointers[text], (), 0, size) for text in pointers}
    return [
        ReboundKernel(
            shared[text],
            [places[view.storage].buffer for view in spec.pointers],
            generic.words(spec, places, target.batch),
            spec.groups(target.batch),
            size,
        )
        for spec, text in zip(specs, texts)
    ]


class Dispatch:
    """The kernels of a plan on a queue."""

    def __init__(self, queue: Queue, kernels: Sequence[BoundKernel | ReboundKernel]) -> None:
        self.queue, self.kernels = queue, kernels
        self._launches = [kernel.launcher(queue) for kernel in kernels]

    def bind(self, buffers: Buffers) -> None:
        for kernel in self.kernels:
            kernel.bind(buffers)

    def enqueue(self) -> list[Event]:
        return [*map(call, self._launches)]
