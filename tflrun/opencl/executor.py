"""Runs a plan on an OpenCL device. Everything is allocated, built and bound once; `run` only enqueues."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tflrun.compiler.plan import ARENA, CONSTANTS, INPUTS, OUTPUTS, RESULTS, Plan, constant_image
from tflrun.errors import InputError, OperatorError
from tflrun.kernels.expr import View
from tflrun.opencl import device as driver
from tflrun.opencl.device import Buffer, Device, Queue
from tflrun.opencl.dispatch import Launches
from tflrun.opencl.resident import Given, Keeper
from tflrun.opencl.tensor import Lease, Resident

_LARGE_BYTES = 4 << 20  # the driver sends such an input piece by piece, each crossing while it pins the next


class Executor:
    """Inputs and outputs have a leading axis for the batch.

    Kernels reach them in host memory, or they cross in one transfer each way. Once an input comes from the device,
    only what the caller asks for crosses. The tensors that the plan keeps on the device go through `exchange`.
    """

    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self.device, sizes = plan, device, plan.sizes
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
            self.kept = Keeper(plan, device, self.queue, self._own[ARENA])
        self._inputs = [self._on_host(view, self._sent) for view in plan.program.inputs]
        self._outputs = [self._on_host(view, self._received) for view in plan.program.outputs]
        self._resident: set[int] = set()  # inputs that are current on the device alone
        self._fetched = True  # whether the outputs are current on the host
        self._stored = False  # and whether on the device
        self._flags = {plan.places[flag].offset: message for flag, message in plan.program.faults.items()}
        self._flag_bytes = self._received.data
        self._unchecked = False  # whether an interrupted run may have left a flag raised

    @property
    def device_bytes(self) -> int:
        return sum(self.plan.sizes[:RESULTS]) + self.kept.pool.nbytes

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
    def _launches(self) -> Launches:
        return self.launches(self.queue, self.plan.one_launch)

    @cached_property
    def _on_device(self) -> list[Buffer]:
        """The first four buffers, all in the device's own memory."""
        return [
            *self._own,
            self.device.buffer(self.plan.sizes[INPUTS]),
            self.device.upload(np.zeros_like(self._received)),
        ]

    @cached_property
    def _resident_launches(self) -> Launches:
        return self.launches(self.queue, self.plan.one_launch, self._on_device) if self.plan.shared else self._launches

    def _offset(self, view: View) -> int:
        return self.plan.places[view.storage].offset

    def _on_host(self, view: View, memory: np.ndarray) -> np.ndarray:
        if view.storage in self.plan.program.kept:
            return np.empty(0)
        return np.ndarray((self.plan.target.batch, *view.shape), view.dtype, memory, self._offset(view))

    def launches(
        self, queue: Queue, one_launch: bool, buffers: Sequence[Buffer] = (), traces: Sequence[Buffer] = ()
    ) -> Launches:
        """Kernels that repeat the last run, on this queue."""
        all_buffers = [*(buffers or self.buffers), *self.kept.bound]
        return Launches(self.plan, self.device, queue, one_launch, all_buffers, traces)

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

    def exchange(self, given: Given) -> list[Resident]:
        """Run with these kept inputs, and return the kept outputs."""
        with driver.driver_errors("passing tensors on"):
            self.kept.fill_arena(given)
            earlier = self.kept.earlier(given)
        if self.kept.layouts:
            return self.kept.results(self.advance(earlier))
        self.run()
        return []

    def advance(self, earlier: Lease | None, times: int = 1) -> Lease:
        """Run with the carried inputs from `earlier` and the others as they were, and give the results' buffer.

        A plan whose inputs are all kept can run several `times`, each on the results before, with one wait at the end.
        """
        try:
            self._begin()
            lease = self.kept.line_up(self._resident_launches if self._resident else self._launches, earlier, times)
            self._complete()
        except driver.DriverError as error:
            raise driver.failure("running the model", error) from None
        except OperatorError:
            for _ in range(times if times > 1 else 0):  # later runs may have failed too, so find the first fault
                earlier = self.advance(earlier)
            raise
        return lease

    def run(self) -> None:
        try:
            self._begin()
            self._complete()
        except driver.DriverError as error:
            raise driver.failure("running the model", error) from None

    def _begin(self) -> None:
        if self._unchecked:
            self._clear_outputs()
        self._unchecked = bool(self._flags)

    def _clear_outputs(self) -> None:
        self.queue.finish()
        self._received[:] = 0
        if "_on_device" in vars(self):  # it is allocated on first use
            driver.copy(self.queue, self._on_device[OUTPUTS], self._received)
        self._unchecked = False

    def _complete(self) -> None:
        """Launch the kernels, wait for them, and raise the first fault that they flagged."""
        if self._resident:
            self._run_resident()
        elif self.plan.shared:
            for launch in self._launches.calls:
                launch()
            self.queue.finish()
            self._fetched, self._stored = True, False
        else:
            sending = self.plan.sizes[INPUTS]
            uploaded = sending and driver.copy(self.queue, self.buffers[INPUTS], self._sent, is_blocking=False)
            for launch in self._launches.calls:
                launch()
            driver.copy(self.queue, self._received, self.buffers[OUTPUTS])
            self._fetched = self._stored = True
            del uploaded  # dropping this event waits for it, so it must outlive the launches
        for offset, message in self._flags.items():
            if self._flag_bytes[offset]:
                self._clear_outputs()
                raise OperatorError(message)
        self._unchecked = False

    def _run_resident(self) -> None:
        for position, (host, view) in enumerate(zip(self._inputs, self.plan.program.inputs)):
            if position not in self._resident and host.size:
                driver.copy(self.queue, self._on_device[INPUTS], host, dst_offset=self._offset(view))
        for launch in self._resident_launches.calls:
            launch()
        self._fetched, self._stored = False, True
        if self._flags:
            first = min(self._flags)
            driver.copy(self.queue, self._received[first:], self._on_device[OUTPUTS], src_offset=first)
        self.queue.finish()
