"""Runs a plan on an OpenCL device. Everything is allocated, built and bound once; `run` only enqueues."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import numpy as np

from tflrun import device as driver
from tflrun.device import Buffer, Device, Event, Queue
from tflrun.errors import InputError, OperatorError
from tflrun.kernels import entry
from tflrun.kernels.values import View
from tflrun.resident import Pool, Resident, place
from tflrun.schedule import ARENA, CONSTANTS, INPUTS, OUTPUTS, Plan, constant_image

Launcher = Callable[..., Event]
_LARGE_BYTES = 4 << 20  # the driver sends such an input piece by piece, each crossing while it pins the next


class Executor:
    """Inputs and outputs have a leading axis for the batch.

    Kernels reach them in host memory, or they cross in one transfer each way. Once an input comes from the device,
    only what the caller asks for crosses. The tensors that the plan keeps on the device go through `exchange`.
    """

    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self.device, sizes = plan, device, plan.sizes
        self._tables: list[Buffer] = []  # kept alive for the kernels that they are bound to
        with driver.driver_errors(f"allocating {sum(sizes)} bytes for the model"):
            self.queue = device.queue()
            self._own = [device.upload(constant_image(plan.places, sizes[CONSTANTS])), device.buffer(sizes[ARENA])]
            if plan.shared:
                (inputs, self._sent), (outputs, self._received) = (
                    device.shared(self.queue, sizes[i]) for i in (INPUTS, OUTPUTS)
                )
                self.buffers = [*self._own, inputs, outputs]
            else:
                self._sent, self._received = (device.pinned(self.queue, sizes[i]) for i in (INPUTS, OUTPUTS))
                self.buffers = self._on_device
        self._inputs = [self._on_host(view, self._sent) for view in plan.program.inputs]
        self._outputs = [self._on_host(view, self._received) for view in plan.program.outputs]
        self._resident: set[int] = set()  # inputs that are current on the device alone
        self._fetched = True  # whether the outputs are current on the host
        self._stored = False  # and whether on the device
        self._flags = {plan.places[flag].offset: message for flag, message in plan.program.faults.items()}
        self._flag_bytes = self._received.data
        self._kept = [view for view in plan.program.outputs if view.storage in plan.program.kept]
        ends = [self._offset(view) + view.storage.nbytes * plan.target.batch for view in self._kept]
        self._kept_bytes = range(self._offset(self._kept[0]), ends[-1]) if ends else range(0)
        self._pool = Pool(device, self.queue, len(self._kept_bytes))
        self._in_place: dict[int, weakref.ref[Resident]] = {}

    def build(self) -> None:
        """Build and bind the kernels now, which is otherwise done by the first `run`."""
        with driver.driver_errors("binding the kernels"):
            self._launches  # noqa: B018

    def take_inputs(self, other: "Executor") -> None:
        """Have another executor's inputs in place for the kernels, without running them."""
        for position, host in enumerate(self._inputs):
            host[...] = other.input(position)
        if not self.plan.shared:
            with driver.driver_errors("copying the inputs"):
                driver.copy(self.queue, self.buffers[INPUTS], self._sent)

    @cached_property
    def _launches(self) -> list[Launcher]:
        return self.launchers(self.queue, self.plan.one_launch)

    @cached_property
    def _on_device(self) -> list[Buffer]:
        """All four buffers in the device's own memory."""
        return [
            *self._own,
            self.device.buffer(self.plan.sizes[INPUTS]),
            self.device.upload(np.zeros_like(self._received)),
        ]

    @cached_property
    def _resident_launches(self) -> list[Launcher]:
        return self.launchers(self.queue, self.plan.one_launch, self._on_device) if self.plan.shared else self._launches

    def _offset(self, view: View) -> int:
        return self.plan.places[view.storage].offset

    def _on_host(self, view: View, memory: np.ndarray) -> np.ndarray:
        if view.storage in self.plan.program.kept:
            return np.empty(0)
        return np.ndarray((self.plan.target.batch, *view.shape), view.dtype, memory, self._offset(view))

    def launchers(
        self, queue: Queue, one_launch: bool, buffers: Sequence[Buffer] = (), traces: Sequence[Buffer] = ()
    ) -> list[Launcher]:
        """Calls that enqueue the kernels: one for each part, which fills its trace if given, or for each step."""
        plan, device, target, buffers = self.plan, self.device, self.plan.target, buffers or self.buffers
        calls = []
        if one_launch:
            parts = [
                entry.combine(plan.launches, plan.waits, part, plan.places, len(buffers), target, bool(traces))
                for part in plan.parts
            ]
            for part, program, trace in zip_longest(parts, device.build_all([part.source for part in parts]), traces):
                tables = [
                    device.upload(x) for x in (np.zeros(part.counter_bytes, np.uint8), part.tickets, part.records)
                ]
                self._tables += tables
                bound = driver.kernel(program, "graph", [*buffers, *tables, trace])
                calls.append(driver.launcher(queue, bound, part.groups, target.caps.group_size))
            return calls
        sources = [entry.separate([plan.launches[i] for i in part], plan.places, target) for part in plan.parts]
        programs = device.build_all([text for text, _ in sources])
        kernels = [(program, name) for program, (_, names) in zip(programs, sources) for name in names]
        for launch, (program, name) in zip(plan.launches, kernels):
            used = [buffers[number] for number in entry.buffers(launch, plan.places)]
            bound = driver.kernel(program, name, [*used, *entry.words(launch, plan.places)])
            calls.append(driver.launcher(queue, bound, launch.tiles * target.batch, target.caps.group_size))
        return calls

    def put(self, position: int, array: Any) -> None:
        host = self._inputs[position]
        if isinstance(array, np.ndarray) and host.nbytes >= _LARGE_BYTES and not self.plan.shared:
            offset = self._offset(self.plan.program.inputs[position])
            with driver.driver_errors("copying an input"):
                driver.copy(self.queue, self._on_device[INPUTS], np.ascontiguousarray(array), dst_offset=offset)
            self._resident.add(position)
        elif isinstance(array, np.ndarray):
            host[...] = array.reshape(host.shape)
            self._resident.discard(position)
        elif array.context != self.device.context or not array.flags.c_contiguous:
            raise InputError("a device array must be C-contiguous and belong to the interpreter's context")
        elif array.size and not isinstance(array.base_data, driver.MemoryObject):
            raise InputError("a device array must be in an OpenCL buffer, not in shared virtual memory")
        elif array.size:
            offsets = {"src_offset": array.offset, "dst_offset": self._offset(self.plan.program.inputs[position])}
            with driver.driver_errors("copying an input"):
                queue = array.queue or self.queue
                driver.copy(
                    queue,
                    self._on_device[INPUTS],
                    array.base_data,
                    byte_count=array.nbytes,
                    wait_for=array.events,
                    **offsets,
                ).wait()
            self._resident.add(position)

    def input(self, position: int) -> np.ndarray:
        if position in self._resident:
            self._fetch(self._inputs[position], INPUTS, self._offset(self.plan.program.inputs[position]))
            self._resident.discard(position)
        return self._inputs[position]

    def output(self, position: int) -> np.ndarray:
        if not self._fetched:
            self._fetch(self._received, OUTPUTS, 0)
            self._fetched = True
        return self._outputs[position]

    def device_output(self, position: int, shape: tuple[int, ...]) -> Any:
        """A copy of an output as a `pyopencl.array.Array`."""
        view = self.plan.program.outputs[position]
        with driver.driver_errors("copying an output"):
            if not self._stored:
                driver.copy(self.queue, self._on_device[OUTPUTS], self._received)
                self._stored = True
            array = driver.array_type()(self.queue, shape, view.dtype)
            if array.size:
                offset = self._offset(view)
                array.add_event(
                    driver.copy(
                        self.queue,
                        array.base_data,
                        self._on_device[OUTPUTS],
                        byte_count=array.nbytes,
                        src_offset=offset,
                    )
                )
                self.queue.flush()
        return array

    def _fetch(self, host: np.ndarray, buffer: int, offset: int) -> None:
        with driver.driver_errors("copying a tensor to the host"):
            driver.copy(self.queue, host, self._on_device[buffer], src_offset=offset)

    def exchange(self, given: Mapping[int, Resident | np.ndarray]) -> list[Resident]:
        """Run with the kept inputs at these positions, and return the kept outputs."""
        arena, span, moved = self.buffers[ARENA], self._kept_bytes, []
        with driver.driver_errors("passing tensors on"):
            for position, tensor in given.items():
                offset, held = self._offset(self.plan.program.inputs[position]), self._in_place.pop(position, None)
                if isinstance(tensor, np.ndarray):
                    if tensor.size:
                        driver.copy(self.queue, arena, np.ascontiguousarray(tensor), dst_offset=offset)
                elif held is None or held() is not tensor:
                    moved.append((offset, tensor))
            place(self.queue, arena, moved)
            self._in_place = {i: weakref.ref(tensor) for i, tensor in given.items() if isinstance(tensor, Resident)}
            lease = self._pool.lend()
        self.run(
            partial(driver.copy, self.queue, lease.buffer, arena, src_offset=span.start, byte_count=len(span))
            if span
            else None
        )
        return [
            Resident(lease, self._offset(x) - span.start, x.storage.nbytes, (self.plan.target.batch, *x.shape), x.dtype)
            for x in self._kept
        ]

    def run(self, afterwards: Launcher | None = None) -> None:
        try:
            if self._resident:
                self._run_resident(afterwards)
            elif self.plan.shared:
                for launch in self._launches:
                    launch()
                if afterwards:
                    afterwards()
                self.queue.finish()
                self._fetched, self._stored = True, False
            else:
                uploaded = driver.copy(self.queue, self.buffers[INPUTS], self._sent, is_blocking=False)
                for launch in self._launches:
                    launch()
                if afterwards:
                    afterwards()
                driver.copy(self.queue, self._received, self.buffers[OUTPUTS])
                self._fetched = self._stored = True
                del uploaded  # dropping this event waits for it, so it must outlive the launches
            for offset, message in self._flags.items():
                if self._flag_bytes[offset]:
                    self._received[:] = 0
                    if self._stored:
                        driver.copy(self.queue, self._on_device[OUTPUTS], self._received)
                    raise OperatorError(message)
        except driver.DriverError as error:
            raise driver.failure("running the model", error) from None

    def _run_resident(self, afterwards: Launcher | None) -> None:
        for position, (host, view) in enumerate(zip(self._inputs, self.plan.program.inputs)):
            if position not in self._resident and host.size:
                driver.copy(self.queue, self._on_device[INPUTS], host, dst_offset=self._offset(view))
        for launch in self._resident_launches:
            launch()
        if afterwards:
            afterwards()
        self._fetched, self._stored = False, True
        if self._flags:
            first = min(self._flags)
            driver.copy(self.queue, self._received[first:], self._on_device[OUTPUTS], src_offset=first)
        self.queue.finish()
