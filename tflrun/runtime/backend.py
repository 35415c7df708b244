"""Where a model runs, on an OpenCL device or on NumPy, and the executors that both give."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tflrun.compiler import arena
from tflrun.compiler.executable import Executable
from tflrun.compiler.options import Options
from tflrun.core import limits, progress
from tflrun.core.ir import Graph, Shape
from tflrun.errors import DeviceError, HostMemoryError, InputError, UnsupportedError
from tflrun.kernels.target import Target
from tflrun.opencl import chosen_name, discovery, driver, tuning_cache
from tflrun.opencl.device import Device
from tflrun.opencl.executor import DeviceExecutor
from tflrun.opencl.loop_executor import LoopExecutor
from tflrun.opencl.tensor import Tensor
from tflrun.opencl.weights import WeightStore
from tflrun.runtime.numpy_executor import NumPyExecutor
from tflrun.runtime.plan_cache import PlanCache

if TYPE_CHECKING:
    from tflrun.compiler.plan import Plan

_MOST_GENERIC_US = 1_000_000
_OPERATORS_PER_PROGRAM = 8  # a guess, before planning, at how many helpers a model will keep busy


class Executor(Protocol):
    """Runs one specialised graph. Tensors go by their indices in that graph."""

    @property
    def inputs(self) -> Mapping[int, Tensor]:
        """Its own tensors for host I/O, if it has any. Passing these to `run` saves a copy."""

    @property
    def outputs(self) -> Mapping[int, Tensor]:
        """Its own tensors for the outputs that the host reads. Each run overwrites them."""

    @property
    def plan(self) -> Executable | None: ...

    @property
    def device_bytes(self) -> int: ...

    def run(self, tensors: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        """The outputs for the inputs among `tensors`."""


@cache
def _announce_numpy(reason: str) -> None:
    logging.getLogger("tflrun").warning("tflrun: running on NumPy, slowly: %s", reason)


def choose_device(wanted: str | Device | None, strict: bool = False) -> Device | None:
    """The device for a user's choice, or None for NumPy. With `strict`, NumPy stands in for no unusable device."""
    if isinstance(wanted, Device):
        return wanted
    if wanted is not None and not isinstance(wanted, str):
        raise InputError(f"device must be 'auto', 'gpu', 'cpu', 'numpy' or part of a device's name, not {wanted!r}")
    name = chosen_name(wanted)
    if name.lower() == "numpy":
        return None
    driver.refuse_after_fork()
    try:
        return discovery.find(name)
    except DeviceError as error:
        if name.lower() != "auto" or (strict and discovery.devices()):
            raise
        _announce_numpy(str(error))
        return None


@dataclass
class Backend:
    """A device, or None for NumPy; the user's options; and the file of the model whose weights it holds."""

    device: Device | None
    options: Options
    content: bytes | memoryview = field(default=b"", repr=False)
    runs_once: bool = False  # then a quick build matters more than few launches

    @cached_property
    def weights(self) -> WeightStore:
        assert self.device is not None
        return WeightStore(self.device, self.content)

    @cached_property
    def plans(self) -> PlanCache:
        return PlanCache(self.content)

    def with_batch(self, batch: int) -> "Backend":
        """One for another batch size, with the same weights on the device."""
        other = replace(self, options=replace(self.options, batch=batch))
        vars(other).update(weights=self.weights, plans=self.plans)
        return other

    def batched(self, data: np.ndarray) -> Tensor:
        return Tensor.of(np.broadcast_to(data, (self.options.batch, *data.shape)))

    def zeros(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """A batch of samples of this shape that can be written to."""
        limits.enforce(
            "memory_bytes", self.options.batch * math.prod(shape) * dtype.itemsize, "a tensor needs {} bytes"
        )
        with _host_memory():
            return Tensor.of(np.zeros((self.options.batch, *shape), dtype), self.device)

    def outer(self, shape: Shape) -> Shape:
        """The shape of a whole batch, from a sample's: a leading axis of 1 grows, or else a new one comes first."""
        return shape if self.options.batch == 1 else (self.options.batch, *shape[shape[:1] == (1,) :])

    def inner(self, shape: Shape, like: Shape) -> Shape:
        """The shape of a sample, from a whole batch's. It has a leading axis of 1 if the sample `like` does."""
        return shape if self.options.batch == 1 else (1,) * (like[:1] == (1,)) + shape[1:]

    def plan(
        self,
        graph: Graph,
        resident: Collection[int] = (),
        carried: Mapping[int, int] = {},
        external: Mapping[int, int] = {},
    ) -> "Plan":
        from tflrun.compiler.plan import plan_graph  # a stored plan needs neither the passes nor the kernels

        with progress.shown("Planning"):
            return plan_graph(graph, self._target(), self.options, resident, carried, external)

    def _target(self) -> Target:
        device, options = self.device, self.options
        assert device is not None
        helpers = device.builders.most if self.runs_once and device.builders else 0
        return Target(device.caps, options.batch, options.fast, tuning_cache.stored(device), options.half, 1 + helpers)

    def _start_builders(self, graph: Graph) -> None:
        if self.runs_once and self.device and self.device.builders:
            self.device.builders.start(len(graph.operators) // _OPERATORS_PER_PROGRAM)

    def _executable(self, graph: Graph, resident: Collection[int], carried: Mapping[int, int]) -> Executable:
        def planner() -> "Plan":
            self._start_builders(graph)
            return self.plan(graph, resident, carried)

        return self.plans.get(planner, self.plans.key(graph, self._target(), self.options, resident, carried))

    def executor(
        self, graph: Graph, resident: Collection[int], carried: Mapping[int, int], on_device: bool
    ) -> Executor:
        self._enforce_limit(graph)
        if self.device is None or not on_device:
            return NumPyExecutor(graph, self.options.batch)
        with _host_memory():
            executor = DeviceExecutor(self._executable(graph, resident, carried), self.weights, lends=True)
        executor.build()
        return executor

    def generic_executor(self, graph: Graph, resident: Collection[int], carried: Mapping[int, int]) -> Executor | None:
        """One of shape-generic kernels; None if they would lose more time than a build takes, or cannot do the work."""

        def planner() -> "Plan":
            from tflrun.compiler.plan import plan_generic

            self._start_builders(graph)
            plan = plan_generic(graph, self._target(), resident, carried)
            if sum(kernel.cost(plan.target) for kernel in plan.kernels) > _MOST_GENERIC_US:
                raise UnsupportedError("too slow")
            return plan

        self._enforce_limit(graph)
        try:
            with _host_memory():
                # Many lengths in one process would flood the cache.
                key = self.plans.key("generic", graph, self._target(), resident, carried) if self.runs_once else None
                executor = DeviceExecutor(self.plans.get(planner, key), self.weights)
            executor.build()
        except (UnsupportedError, DeviceError) as error:
            logging.getLogger("tflrun").debug("tflrun: no shape-generic plan: %s", error)
            return None
        return executor

    def loop_executor(self, graph: Graph, carried: Mapping[int, int]) -> LoopExecutor:
        """One for an iteration whose outputs are the predicate and the loop-carried tensors."""
        from tflrun.compiler.loops import plan_loop
        from tflrun.compiler.passes.hoist import hoist_projections

        self._enforce_limit(graph)
        invariant = () if "FULLY_CONNECTED" in self.options.simple else {*graph.inputs} - {*carried}
        hoisted, body = hoist_projections(graph, invariant, self.options.batch)
        with _host_memory():
            resident = {*hoisted.inputs, *hoisted.outputs}
            before = DeviceExecutor(self._executable(hoisted, resident, {}), self.weights) if resident else None
            target = replace(self._target(), builders=1)  # an iteration must stay one program
            executor = LoopExecutor(plan_loop(body, target, self.options, carried), self.weights, before)
        executor.build()
        return executor

    def external_executor(
        self, graph: Callable[[], Graph], key: str | None, external: Mapping[int, int]
    ) -> DeviceExecutor:
        """One that can run once it is `attached` to the memory of the `external` tensors. `key` names the graph."""

        def planner() -> "Plan":
            self._enforce_limit(made := graph())
            return self.plan(made, external=external)

        with _host_memory():
            key = key and self.plans.key(key, self._target(), self.options, external)
            return DeviceExecutor(self.plans.get(planner, key), self.weights)

    def _enforce_limit(self, graph: Graph) -> None:
        limits.enforce("memory_bytes", _peak(graph) * self.options.batch, "the model's tensors need {} bytes at once")


@contextmanager
def _host_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise HostMemoryError(f"the host has too little memory for the model: {error}") from None


def _peak(graph: Graph) -> int:
    """The most bytes that are alive at once if the operators run one by one."""
    end = len(graph.operators)
    first = dict.fromkeys(graph.inputs, 0) | {x.index: i for i, op in enumerate(graph.operators) for x in op.outputs}
    last = {x.index: i for i, op in enumerate(graph.operators) for x in op.inputs}
    last |= dict.fromkeys(graph.inputs + graph.outputs, end)
    sizes = {index: graph.operands[index].size * graph.operands[index].dtype.itemsize for index in first}
    return arena.peak([arena.Block(sizes[i], start, last.get(i, start)) for i, start in first.items()])
