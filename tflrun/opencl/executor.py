"""Runs a plan on an OpenCL device. Everything is allocated, built and bound once; `run` only enqueues and waits."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np

from tflrun.compiler.executable import Executable
from tflrun.compiler.launches import Launch
from tflrun.compiler.layout import ARENA, CONSTANTS, EXTERNAL, INPUTS, OUTPUTS
from tflrun.errors import OperatorError
from tflrun.kernels.codegen.entry import Place
from tflrun.kernels.expr import View
from tflrun.opencl import dispatch, driver
from tflrun.opencl.dispatch import Dispatch
from tflrun.opencl.driver import Buffer, Event, Queue
from tflrun.opencl.lending import LENT_BYTES, Lender
from tflrun.opencl.resident import ResidentTensors
from tflrun.opencl.tensor import Block, Tensor
from tflrun.opencl.weights import WeightStore

_LARGE_BYTES = 4 << 20  # the driver sends such an input piece by piece, each crossing the bus while it pins the next
_PINNED_BYTES = 16 << 20  # of one sample's inputs; beyond that, as with a KV cache, host I/O is not held twice
_GAP_BYTES = 4096  # outputs that are nearer to each other share a transfer
_DIRECT_BYTES = 64 << 10  # then tensors of this size move one by one


class DeviceExecutor:
    """Host I/O is zero-copy, or else one transfer each way. Once an input is on the device, outputs stay there too.

    If it `lends`, a GPU's large outputs stay there as well, and `Tensor.fetch` gives the caller a transferred copy.
    """

    def __init__(self, plan: Executable, weights: WeightStore, lends: bool = False) -> None:
        self.plan, self.device, sizes = plan, weights.device, plan.layout.sizes
        device, lowered = self.device, plan.lowered
        with driver.driver_errors(f"allocating {sum(sizes)} bytes for the model"):
            self.queue = device.queue()
            self._segments, constants = weights.place(self.queue, plan.constants)
            self.places = plan.layout.places | constants
            self.arena, *blocks = (Block(device, self.queue, sizes[number]) for number in (ARENA, INPUTS, OUTPUTS))
            self._blocks = dict(zip((INPUTS, OUTPUTS), blocks))
            self._fixed = {ARENA: self.arena.buffer} | {i: x.buffer for i, x in enumerate(self._segments, CONSTANTS)}
            self._pinned = sizes[INPUTS] <= _PINNED_BYTES * plan.target.batch
            self._resident = ResidentTensors(plan, self.arena)
        flags = {self.places[flag].offset: message for flag, message in lowered.error_flags.items()}
        self._first_flag = min(flags, default=sizes[OUTPUTS])  # they come behind the outputs
        self._errors = {offset - self._first_flag: message for offset, message in flags.items()}
        caps, outputs = plan.target.caps, lowered.host_io(lowered.outputs).values()
        large = any(x.storage.nbytes * plan.target.batch in LENT_BYTES for x in outputs)
        self._lends = lends and large and self._pinned and caps.host_memory and not caps.cpu
        self._only_launches = not flags and not lowered.resident and not self._lends
        self._allocate_host_io()

    def _allocate_host_io(self) -> None:
        plan, lowered, sizes = self.plan, self.plan.lowered, self.plan.layout.sizes
        with driver.driver_errors(f"allocating {sum(sizes)} bytes for the model"):
            reached = [INPUTS] if self._lends else self._blocks
            mapped = {i: self.device.zero_copy_buffer(self.queue, sizes[i]) for i in reached if plan.zero_copy}
            self._mapped = {number: buffer for number, (buffer, _) in mapped.items()}
            self._host = {i: mapped[i][1] if i in mapped else self._staging(sizes[i]) for i in self._blocks}
        self.inputs = {index: self._tensor(view) for index, view in lowered.host_io(lowered.inputs).items()}
        self.outputs = {index: self._tensor(view) for index, view in lowered.host_io(lowered.outputs).items()}
        self._flags = self._host[OUTPUTS][self._first_flag :]

    def _staging(self, size: int) -> np.ndarray:
        """Pages that are not pinned take no memory until they are written."""
        return self.device.pinned(self.queue, size) if self._pinned else np.zeros(max(size, 1), np.uint8)

    def _tensor(self, view: View) -> Tensor:
        number, offset = self.places[view.storage]
        host = np.ndarray((self.plan.target.batch, *view.shape), view.dtype, self._host[number], offset)
        large = number == INPUTS and host.nbytes >= _LARGE_BYTES if self._pinned else host.nbytes >= _DIRECT_BYTES
        direct = large and not self.plan.zero_copy
        tensor = Tensor(host.shape, host.dtype, host, self._blocks[number], offset, view.storage.nbytes, False, direct)
        if self._lends and number == OUTPUTS and host.nbytes in LENT_BYTES:
            tensor.lender = Lender(partial(self.device.pinned, self.queue), host.nbytes)
        return tensor

    @property
    def device_bytes(self) -> int:
        """The plan's device memory without the weights, which belong to the model."""
        return sum(self.plan.layout.sizes[: OUTPUTS + 1]) + self._resident.pool.nbytes

    def attached(self, buffer: Buffer, offsets: Mapping[int, int]) -> Self:
        """An executor that finds the external tensors at these offsets of `buffer`, and shares all else with this."""
        other, views = copy.copy(self), self.plan.lowered.inputs | self.plan.lowered.outputs
        other.places = self.places | {views[i].storage: Place(EXTERNAL, offset) for i, offset in offsets.items()}
        other._fixed = self._fixed | {EXTERNAL: buffer}
        other.build()
        return other

    def twin(self) -> Self:
        """Of one that is not built yet: an executor with host I/O of its own, on the same queue and device memory."""
        other = copy.copy(self)
        other._allocate_host_io()
        return other

    def build(self) -> None:
        """Build and bind the kernels now, which is otherwise done by the first `run`."""
        with driver.driver_errors("binding the kernels"):
            self._on_host_memory if self.plan.zero_copy else self._on_device_memory  # noqa: B018

    def buffers(self, zero_copy: bool) -> dict[int, Buffer]:
        """The buffers of the last run, by their numbers."""
        mapped = self._mapped if zero_copy else {}
        io = {number: mapped.get(number) or block.buffer for number, block in self._blocks.items()}
        return self._fixed | io | self._resident.buffers

    def dispatch(
        self, queue: Queue, launches: Sequence[Launch], zero_copy: bool, traces: Mapping[Launch, Buffer] = {}
    ) -> Dispatch:
        """Kernels that repeat the last run, on this queue."""
        bound = Dispatch(queue, dispatch.build(self.device, self.plan, launches, self.places, traces))
        bound.bind(self.buffers(zero_copy))
        return bound

    @cached_property
    def _on_host_memory(self) -> Dispatch:
        return self.dispatch(self.queue, self.plan.launches, zero_copy=True)

    @cached_property
    def _on_device_memory(self) -> Dispatch:
        return self.dispatch(self.queue, self.plan.launches, zero_copy=False)

    def run(self, tensors: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        on_device = False
        for index, own in self.inputs.items():
            if tensors[index] is not own:
                own.assign(tensors[index])
            on_device |= own.on_device
        zero_copy = self.plan.zero_copy and not on_device
        try:
            if zero_copy and self._only_launches:
                self._on_host_memory.enqueue()
                self.queue.finish()
                for tensor in self.outputs.values():
                    tensor.on_device = False
                return self.outputs
            for tensor in self.outputs.values():
                tensor.prefetched = None
            sent = self._send(zero_copy, on_device) if self._errors or not zero_copy else None
            kernels = self._on_host_memory if zero_copy else self._on_device_memory
            results = self._resident.enqueue(kernels, tensors)
            on_host, received = self._receive_each() if self._lends and not on_device else ((), None)
            if not zero_copy or self._lends:
                self._receive(on_device or self._lends)
            self.queue.finish()
            del sent, received  # dropping the event of a copy waits for it, so it must outlive the launches
        except driver.DriverError as error:
            raise driver.failure("running the model", error) from None
        for tensor in self.outputs.values():
            tensor.on_device = on_device or (tensor.lender is not None and tensor not in on_host)
        self._check_flags()
        return results | self.outputs if results else self.outputs

    def start(self) -> Event:
        """Enqueue a run of a zero-copy plan without resident tensors. Its inputs must stay as they are until `wait`."""
        self._flags[:] = 0
        with driver.driver_errors("running the model"):
            last = self._on_host_memory.enqueue()[-1]
            self.queue.flush()
        return last

    def wait(self, started: Event) -> None:
        with driver.driver_errors("running the model"):
            started.wait()
        self._check_flags()

    def _send(self, zero_copy: bool, on_device: bool) -> object:
        """Clear the error flags, and enqueue the transfer of whatever the kernels cannot reach."""
        copies = []
        if self._errors:
            self.queue.finish()  # the kernels of an interrupted run may still set one
            self._flags[:] = 0
            if not zero_copy or self._lends:
                sink = self._blocks[OUTPUTS].buffer
                copies.append(
                    driver.copy(self.queue, sink, self._flags, dst_offset=self._first_flag, is_blocking=False)
                )
        if on_device:
            for tensor in self.inputs.values():
                tensor.upload()
        elif self.inputs and not zero_copy:
            copies.append(driver.copy(self.queue, self._blocks[INPUTS].buffer, self._host[INPUTS], is_blocking=False))
        return copies

    def _receive_each(self) -> tuple[list[Tensor], list[object]]:
        """Enqueue the outputs' transfers. Gives those that go to their own room on the host, and the events.

        Large ones go to lent memory, or wait to be asked for if they would take long.
        """
        own, copies = [], []
        for x in self.outputs.values():
            if x.lender and self.plan.zero_copy:
                x.prefetched = x.lent()
            if x.prefetched is not None:
                copies.append(x.download(x.prefetched, wait=False))
            elif self.plan.zero_copy or not x.lender:
                own.append(x)
        host, source, spans = self._host[OUTPUTS], self._blocks[OUTPUTS].buffer, list[tuple[int, int]]()
        for at, _, length in sorted(piece for x in own for piece in x.pieces()):
            spans.append((spans.pop()[0] if spans and at - spans[-1][1] < _GAP_BYTES else at, at + length))
        copies += [driver.copy(self.queue, host[at:end], source, src_offset=at, is_blocking=False) for at, end in spans]
        return own, copies

    def _receive(self, only_flags: bool) -> None:
        start = self._first_flag if only_flags else 0
        if start < self.plan.layout.sizes[OUTPUTS]:
            driver.copy(self.queue, self._host[OUTPUTS][start:], self._blocks[OUTPUTS].buffer, src_offset=start)

    def _check_flags(self) -> None:
        if self._errors and self._flags.any():
            raise OperatorError(next(message for offset, message in self._errors.items() if self._flags[offset]))
