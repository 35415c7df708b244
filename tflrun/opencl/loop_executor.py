"""Runs all iterations of a loop on an OpenCL device."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from tflrun.compiler.layout import EXTERNAL
from tflrun.kernels.codegen import entry, loop
from tflrun.kernels.codegen.entry import Place
from tflrun.opencl import dispatch, driver
from tflrun.opencl.dispatch import BoundKernel, Dispatch
from tflrun.opencl.driver import Buffer
from tflrun.opencl.executor import DeviceExecutor
from tflrun.opencl.tensor import Pool, Tensor, copy_into
from tflrun.opencl.weights import WeightStore

if TYPE_CHECKING:
    from tflrun.compiler.loops import LoopPlan


class LoopExecutor(DeviceExecutor):
    """A run copies the inputs to a block of their own, iterates in place there, and gives the results in that block.

    `before` computes further inputs, once for each run. To a profiler, it is the executor of one iteration.
    """

    def __init__(self, planned: "LoopPlan", weights: WeightStore, before: DeviceExecutor | None) -> None:
        super().__init__(planned.body, weights)
        self.before, self._loop, lowered = before, planned, self.plan.lowered
        views = lowered.inputs | lowered.outputs
        self.places |= {views[index].storage: Place(EXTERNAL, offset) for index, offset in planned.offsets.items()}
        self._pool = Pool(self.device, self.queue, planned.size)
        self._starts = sorted((planned.offsets[index], index) for index in lowered.inputs)
        self._results = [
            (index, (self.plan.target.batch, *x.shape), x.dtype, planned.offsets[index], x.storage.nbytes)
            for index, x in lowered.outputs.items()
            if index in planned.offsets
        ]

    @property
    def device_bytes(self) -> int:
        return super().device_bytes + self._pool.nbytes + (self.before.device_bytes if self.before else 0)

    def buffers(self, zero_copy: bool) -> dict[int, Buffer]:
        """With a spare block, since an iteration would change the results of the last run."""
        return super().buffers(zero_copy) | {EXTERNAL: self._pool.lend().buffer}

    @cached_property
    def _on_device_memory(self) -> Dispatch:
        if self._loop.in_kernel:
            return Dispatch(self.queue, [self._loop_kernel])
        return self.dispatch(self.queue, self.plan.launches, zero_copy=False)

    @cached_property
    def _loop_kernel(self) -> BoundKernel:
        """It evaluates the predicate itself. Its last argument is the most iterations of a launch."""
        plan, device = self.plan, self.device
        (predicate,) = plan.lowered.host_io(plan.lowered.outputs).values()
        parts = plan.specs, plan.waits, predicate, [*plan.lowered.error_flags], self.places, plan.target
        if self._loop.one_group:
            program, numbers = device.build(loop.one_group(*parts)), entry.buffers(plan.specs, self.places)
            kernel = BoundKernel(program, "loop", numbers, [1], 1, plan.target.caps.group_size)
        else:
            made = loop.persistent(*parts)
            kernel = dispatch.persistent(device, device.build(made.source), made, plan.target, more=[1])
        kernel.bind(self.buffers(zero_copy=False))
        return kernel

    def repeat(self, tensors: Mapping[int, Tensor], most: int) -> Mapping[int, Tensor]:
        """The outputs after the first iteration whose predicate is false, or else after `most`."""
        if self.before:
            tensors = {**tensors, **self.before.run(tensors)}
        (predicate,), kernels, done = self.outputs.values(), self._on_device_memory, 0
        with driver.driver_errors("running a loop"):
            block = self._pool.lend()
            sent = self._send(zero_copy=False, on_device=False)
            copy_into(self.queue, block.buffer, [(offset, tensors[index]) for offset, index in self._starts])
            kernels.bind({EXTERNAL: block.buffer})
            while not done or (done < most and predicate.read().all()):
                iterations = min(self._loop.burst, most - done)
                if self._loop.in_kernel:
                    self._loop_kernel.bind_last(iterations)
                kernels.enqueue()
                self._receive(only_flags=False)
                self._check_flags()
                done += iterations
            del sent
        results = {
            i: Tensor(shape, dtype, None, block, at, pitch, True) for i, shape, dtype, at, pitch in self._results
        }
        return results | self.outputs
