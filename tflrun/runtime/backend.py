"""What runs a specialised graph, on a device or in NumPy, and the forms in which tensors pass between runners."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflrun.compiler import arena
from tflrun.compiler.options import Settings
from tflrun.compiler.plan import Plan, plan_graph
from tflrun.core import limits
from tflrun.core.ir import Graph, Shape
from tflrun.errors import HostMemoryError, InputError
from tflrun.kernels.target import Target
from tflrun.opencl import tuning_cache
from tflrun.opencl.device import Device
from tflrun.opencl.executor import Executor
from tflrun.opencl.tensor import Resident
from tflrun.ops import reference


class HostRunner:
    """An `Executor` in NumPy. Without operators it just holds inputs."""

    def __init__(self, graph: Graph, batch: int, kept: Collection[int] = ()) -> None:
        self._graph, self._batch, self._kept = graph, batch, kept
        self._inputs, self._outputs = (
            [np.zeros((batch, *graph.operands[i].shape), graph.operands[i].dtype) for i in indices]
            for indices in (graph.inputs, graph.outputs)
        )
        self._resident: dict[int, Any] = {}

    def put(self, position: int, array: Any) -> None:
        if isinstance(array, np.ndarray):
            self._inputs[position][...] = array.reshape(self._inputs[position].shape)
            self._resident.pop(position, None)
        else:
            self._resident[position] = array.copy().reshape(self._inputs[position].shape)

    def held(self, position: int) -> Any:
        """An input where it is: on the host, or in a device array."""
        return self._resident.get(position, self._inputs[position])

    def input(self, position: int) -> np.ndarray:
        if position in self._resident:
            self.put(position, self._resident[position].get())
        return self._inputs[position]

    def run(self) -> None:
        inputs = [self.input(position) for position in range(len(self._inputs))]
        samples = [reference.run(self._graph, [x[sample, ...] for x in inputs]) for sample in range(self._batch)]
        for output, *results in zip(self._outputs, *samples):
            output[...] = results

    def exchange(self, given: Mapping[int, "Tensor"]) -> list[np.ndarray]:
        for position, tensor in given.items():
            self.put(position, on_host(tensor))
        self.run()
        return [x.copy() for index, x in zip(self._graph.outputs, self._outputs) if index in self._kept]

    def output(self, position: int) -> np.ndarray:
        return self._outputs[position]


Runner = HostRunner | Executor


@dataclass(frozen=True, slots=True)
class Slot:
    """An input or output that is still with its runner. `outer` is its shape as users see it."""

    runner: Runner
    position: int
    is_input: bool
    shape: Shape
    dtype: np.dtype
    outer: Shape

    def get(self) -> np.ndarray:
        return self.runner.input(self.position) if self.is_input else self.runner.output(self.position)

    def held(self) -> Any:
        """As `get`, but an input that came as a device array stays one."""
        return self.runner.held(self.position) if self.is_input and isinstance(self.runner, HostRunner) else self.get()


Tensor = np.ndarray | Resident | Slot  # each has a leading axis for the batch


def on_host(tensor: Tensor) -> np.ndarray:
    return tensor if isinstance(tensor, np.ndarray) else tensor.get()


def agreed(tensor: Tensor, name: str) -> np.ndarray:
    """The value that all samples have."""
    values = on_host(tensor)
    if len(values) > 1 and any(sample.tobytes() != values[0].tobytes() for sample in values[1:]):
        raise InputError(f"tensor '{name}' decides a shape or a branch, so it must be the same for the whole batch")
    return values[0, ...].copy()


@dataclass(frozen=True)
class Backend:
    """A device, or None for NumPy, and the user's choices."""

    device: Device | None
    settings: Settings

    def batched(self, data: np.ndarray) -> np.ndarray:
        return np.broadcast_to(data, (self.settings.batch, *data.shape))

    def outer(self, shape: Shape) -> Shape:
        """The shape of a whole batch, from a sample's: a leading axis of 1 grows, or else a new one comes first."""
        return shape if self.settings.batch == 1 else (self.settings.batch, *shape[shape[:1] == (1,) :])

    def inner(self, shape: Shape, like: Shape) -> Shape:
        """The shape of a sample, from a whole batch's. It has a leading axis of 1 if the sample `like` does."""
        return shape if self.settings.batch == 1 else (1,) * (like[:1] == (1,)) + shape[1:]

    def plan(self, graph: Graph, kept: Collection[int] = (), carried: Mapping[int, int] = {}) -> Plan:
        assert self.device is not None
        target = Target(self.device.caps, self.settings.batch, self.settings.fast, tuning_cache.stored(self.device))
        return plan_graph(graph, target, self.settings, kept, carried)

    def runner(
        self, graph: Graph, kept: Collection[int] = (), on_device: bool = True, carried: Mapping[int, int] = {}
    ) -> Runner:
        limits.enforce("memory_bytes", _peak(graph) * self.settings.batch, "the model's tensors need {} bytes at once")
        try:
            if self.device is None or not on_device:
                return HostRunner(graph, self.settings.batch, kept)
            executor = Executor(self.plan(graph, kept, carried), self.device)
        except MemoryError as error:
            raise HostMemoryError(f"the host has too little memory for the model: {error}") from None
        executor.build()
        return executor


def _peak(graph: Graph) -> int:
    """The most bytes that are alive at once if the operators run one by one."""
    end = len(graph.operators)
    first = dict.fromkeys(graph.inputs, 0) | {x.index: i for i, op in enumerate(graph.operators) for x in op.outputs}
    last = {x.index: i for i, op in enumerate(graph.operators) for x in op.inputs}
    last |= dict.fromkeys(graph.inputs + graph.outputs, end)
    sizes = {index: graph.operands[index].size * graph.operands[index].dtype.itemsize for index in first}
    return arena.peak([arena.Block(sizes[i], start, last.get(i, start)) for i, start in first.items()])
