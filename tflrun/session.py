"""One graph on one back end: its inputs, and a cache of runners for the shapes and parameters seen so far."""

import logging
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

import numpy as np

from tflrun import device as driver
from tflrun import reference, tuning
from tflrun.device import Device
from tflrun.errors import DeviceError, InputError
from tflrun.executor import Executor
from tflrun.ir import Graph, Shape
from tflrun.kernels.target import Target
from tflrun.passes.prune import prune
from tflrun.passes.specialize import check_support, specialize
from tflrun.schedule import Plan, plan_graph
from tflrun.settings import Settings

KEPT_PLANS = 16
_SHAPE_ELEMENTS = 64  # a computation counts as shape arithmetic if none of its tensors is larger


@cache
def _announce_numpy(reason: str) -> None:
    logging.getLogger("tflrun").warning("tflrun: running on NumPy, slowly: %s", reason)


def choose_device(wanted: str | Device | None) -> Device | None:
    """The device for a user's choice, or None for NumPy."""
    if isinstance(wanted, Device):
        return wanted
    if wanted is not None and not isinstance(wanted, str):
        raise InputError(f"device must be 'auto', 'gpu', 'cpu', 'numpy' or part of a device's name, not {wanted!r}")
    name = (wanted or os.environ.get("TFLRUN_DEVICE", "")).strip() or "auto"
    try:
        return None if name.lower() == "numpy" else driver.find(name)
    except DeviceError as error:
        if name.lower() != "auto":
            raise
        _announce_numpy(str(error))
        return None


class Runner(Protocol):
    """Runs a specialised graph. Every array has a leading axis for the batch."""

    def put(self, position: int, array: Any) -> None: ...

    def input(self, position: int) -> np.ndarray: ...

    def run(self) -> None: ...

    def output(self, position: int) -> np.ndarray: ...


class HostRunner:
    def __init__(self, graph: Graph, batch: int) -> None:
        self._graph, self._batch = graph, batch
        self._inputs, self._outputs = (
            [np.zeros((batch, *graph.operands[i].shape), graph.operands[i].dtype) for i in indices]
            for indices in (graph.inputs, graph.outputs)
        )

    def put(self, position: int, array: Any) -> None:
        self._inputs[position][...] = _on_host(array).reshape(self._inputs[position].shape)

    def input(self, position: int) -> np.ndarray:
        return self._inputs[position]

    def run(self) -> None:
        for sample in range(self._batch):
            for output, result in zip(
                self._outputs, reference.run(self._graph, [x[sample, ...] for x in self._inputs])
            ):
                output[sample] = result

    def output(self, position: int) -> np.ndarray:
        return self._outputs[position]


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


@dataclass(frozen=True)
class Stage:
    """With `pending` tensors, the runner computes their values, on which the shapes in the rest of the graph depend."""

    graph: Graph
    runner: Runner
    pending: tuple[int, ...]


class Session:
    def __init__(self, graph: Graph, device: Device | None, settings: Settings) -> None:
        self.graph, self.device, self.settings = graph, device, settings
        self.shapes: dict[int, Shape] = {index: graph.operands[index].shape for index in graph.inputs}
        self.first: Stage | None = None  # holds the inputs; None until allocated
        self.last: Stage | None = None  # holds the outputs; None until their shapes are known
        self.host_operators: dict[int, str] = {}  # the names of those that have been set to run on the host
        self._stages: OrderedDict[tuple[Any, ...], Stage] = OrderedDict()

    def resize(self, index: int, shape: Shape) -> None:
        if shape != self.shapes[index]:
            self.shapes[index] = shape
            self.first = self.last = None

    def allocate(self) -> None:
        if self.first is None:
            check_support(self.graph)
            self.first = self._stage({})
            self.last = None if self.first.pending else self.first

    def invoke(self) -> None:
        first = stage = self.first
        assert first is not None and stage is not None
        stage.runner.run()
        known: dict[int, np.ndarray] = {}
        while stage.pending:
            for position, index in enumerate(stage.pending):
                values = stage.runner.output(position)
                if (values != values[0]).any():
                    name = self.graph.operands[index].name
                    raise InputError(f"tensor '{name}' decides a shape, so it must be the same for the whole batch")
                known[index] = values[0, ...].copy()
            stage = self._stage(known)
            for position in range(len(self.graph.inputs)):
                stage.runner.put(position, first.runner.input(position))
            stage.runner.run()
        self.last = stage

    def _stage(self, known: Mapping[int, np.ndarray]) -> Stage:
        key = (*self.shapes.values(), *((index, value.tobytes()) for index, value in known.items()))
        if key not in self._stages:
            graph, pending = specialize(self.graph, self.shapes, known)
            self._stages[key] = Stage(graph, self._runner(graph, pending), pending)
            if len(self._stages) > KEPT_PLANS:
                self._stages.popitem(last=False)
        self._stages.move_to_end(key)
        return self._stages[key]

    def _runner(self, graph: Graph, pending: Sequence[int]) -> Runner:
        graph = prune(replace(graph, outputs=tuple(pending) or graph.outputs))
        small = all(operand.size <= _SHAPE_ELEMENTS for op in graph.operators for operand in op.inputs + op.outputs)
        if self.device is None or (pending and small):
            self.host_operators |= {op.index: op.name for op in graph.operators}
            return HostRunner(graph, self.settings.batch)
        executor = Executor(self.plan(graph), self.device)
        executor.build()
        return executor

    def plan(self, graph: Graph) -> Plan:
        assert self.device is not None
        target = Target(self.device.caps, self.settings.batch, self.settings.fast, tuning.stored(self.device))
        return plan_graph(prune(graph), target, self.settings)
