"""A model on one back end: for each graph that is called from outside, its inputs and outputs, and the shared state."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property
from operator import is_not
from typing import Any

import numpy as np

from tflrun.compiler.passes.functionalize import Key, Linked, is_resource, link, start_of, variable_key
from tflrun.compiler.passes.support import check_support
from tflrun.core import limits
from tflrun.core.ir import Graph, Operand, Shape
from tflrun.errors import DeviceError, Error, InputError, OperatorError
from tflrun.opencl import device as driver
from tflrun.opencl.device import Device
from tflrun.opencl.executor import Executor
from tflrun.opencl.tensor import Resident
from tflrun.runtime.backend import Backend, Runner, Slot, Tensor, on_host
from tflrun.runtime.stages import Flow, Kind, Stage


@cache
def _announce_numpy(reason: str) -> None:
    logging.getLogger("tflrun").warning("tflrun: running on NumPy, slowly: %s", reason)


def choose_device(wanted: str | Device | None, strict: bool = False) -> Device | None:
    """The device for a user's choice, or None for NumPy. With `strict`, NumPy stands in for no unusable device."""
    if isinstance(wanted, Device):
        return wanted
    if wanted is not None and not isinstance(wanted, str):
        raise InputError(f"device must be 'auto', 'gpu', 'cpu', 'numpy' or part of a device's name, not {wanted!r}")
    name = (wanted or os.environ.get("TFLRUN_DEVICE", "")).strip() or "auto"
    if name.lower() == "numpy":
        return None
    driver.refuse_after_fork()
    try:
        return driver.find(name)
    except DeviceError as error:
        if name.lower() != "auto" or (strict and driver.devices()):
            raise
        _announce_numpy(str(error))
        return None


class State:
    """The variables of a model. One that is missing from `values` has its starting value."""

    def __init__(self, backend: Backend, entries: list[Graph]) -> None:
        self.backend, self._entries = backend, entries
        self.values: dict[Key, Resident | np.ndarray] = {}
        self._initialised: set[int] = set()

    def reset(self, graph: Graph | None = None) -> None:
        """Start the variable tensors anew, those of one graph or all. Resource variables stay, as in LiteRT."""
        start = ("tensor",) if graph is None else variable_key(graph, 0)[:2]
        for key in [key for key in self.values if key[: len(start)] == start]:
            del self.values[key]

    def initialise(self, graph: Graph) -> None:
        if graph.index not in self._initialised:
            session = Session(graph, self)
            session.allocate(fold=False)
            session.invoke()
            self._initialised.add(graph.index)

    @cached_property
    def changing(self) -> set[Key]:
        """What some invocation can change."""
        keys: set[Key] = set()
        for graph in self._entries:
            try:
                check_support(graph)
                keys |= link(graph).writes.keys()
            except Error:
                continue  # it will never run
        return keys


class _Stream:
    """Invocations of one plan, each on the state that the last one left. `keys` go with the plan's kept outputs."""

    def __init__(self, executor: Executor, values: dict[Key, Any], keys: list[Key], read: Iterable[Key]) -> None:
        self._executor, self._values, self._keys = executor, values, keys
        self._left = {key: values.get(key) for key in (*keys, *read)}

    def invoke(self) -> bool:
        """False, with nothing done, if the state has been changed from elsewhere."""
        if any(map(is_not, map(self._values.get, self._left), self._left.values())):
            return False
        lease = self._executor.advance(self._values[self._keys[0]].lease)
        results = dict(zip(self._keys, self._executor.kept.results(lease)))
        self._values.update(results)
        self._left.update(results)
        return True


class Session:
    """After a resize, all but the resized input stays as it was until the next allocation, as in LiteRT."""

    def __init__(self, graph: Graph, state: State) -> None:
        self.graph, self.state, self.backend = graph, state, state.backend
        self.shapes: dict[int, Shape] = {index: graph.operands[index].shape for index in graph.inputs}
        self.allocated = False  # for these shapes
        self.first: Stage | None = None
        self.inputs: dict[int, Slot] = {}
        self.outputs: dict[int, Tensor] = {}  # empty while their shapes are unknown
        self._flow: Flow | None = None
        self._direct: Runner | None = None  # set if running it is all that an invocation takes
        self._stream: _Stream | None = None

    @property
    def device(self) -> Device | None:
        return self.backend.device

    @cached_property
    def linked(self) -> Linked:
        check_support(self.graph)
        return link(self.graph)

    @property
    def ran(self) -> list[Stage]:
        """The stages of the last invocation, or the first if there has been none."""
        return [] if self.first is None or self._flow is None else self._flow.ran or [self.first]

    @property
    def stages(self) -> list[Stage]:
        """The same, with those of each loop's last turn."""
        return [inner for stage in self.ran for inner in stage.with_loops()]

    def resize(self, index: int, shape: Shape) -> None:
        if shape != self.shapes.get(index, self.graph.operands[index].shape):
            self.shapes[index] = shape
            self.allocated = False
            self.inputs.pop(index, None)
            self.state.reset(self.graph)

    def release(self) -> None:
        self.allocated, self.inputs, self.outputs = False, {}, {}
        self.first = self._direct = self._stream = self._flow = None

    def prepare(self, fold: bool = True) -> tuple[Flow, dict[int, Kind]]:
        """The flow and its inputs. With `fold`, resource variables that no invocation can change become constants."""
        flow = self._flow = self._flow or self._new_flow(fold)
        given = [index for index in flow.graph.inputs if index in flow.crossing]
        kinds = {index: (self.shapes[index], self.graph.operands[index].dtype) for index in given}
        return flow, kinds | {index: (x.shape[1:], x.dtype) for index, x in self.states(flow).items()}

    def allocate(self, fold: bool = True) -> None:
        if self.allocated:
            return
        flow, kinds = self.prepare(fold)
        given = [index for index in kinds if index in flow.crossing]
        try:
            first = holder = flow.first(kinds)
        except OperatorError as error:
            raise type(error)(f"{error}{self._batch_advice()}") from None
        if first.rest is not None:
            held = replace(first.graph, operators=(), inputs=tuple(given), outputs=())
            holder = Stage(held, held, self.backend.runner(held, on_device=False), ())
        inputs = {index: holder.slot(index, self.backend) for index in given}
        for index, old in self.inputs.items():
            if old.runner is not holder.runner:
                holder.runner.put(inputs[index].position, old.held())
        pairs = zip(self.graph.outputs, flow.graph.outputs) if first.rest is None else ()
        self.inputs, self.outputs = inputs, {index: self._unrun(first, inner) for index, inner in pairs}
        self._stream = None
        self._direct = None if first.rest or self.linked.starts else first.runner
        self.first, flow.ran, self.allocated = first, [], True

    def _batch_advice(self) -> str:
        for index, shape in self.shapes.items():
            if (1, *shape[1:]) == self.graph.operands[index].shape and shape[:1] > (1,):
                return f". To run samples side by side, use Interpreter(..., batch_size={shape[0]}) instead of a resize"
        return ""

    def _unrun(self, stage: Stage, index: int) -> Tensor:
        x = stage.graph.operands[index]
        if index in stage.front.inputs + stage.front.outputs and index not in stage.kept:
            return stage.slot(index, self.backend)
        return self.backend.batched(np.broadcast_to(np.zeros((), x.dtype), x.shape) if not x.is_constant else x.data)

    def _new_flow(self, fold: bool) -> Flow:
        linked, constants = self.linked, {}
        for graph in linked.once.values():
            self.state.initialise(graph)
        for key, index in linked.reads.items():
            if fold and is_resource(key) and key in self.state.values and key not in self.state.changing:
                data = on_host(self.state.values[key])[0, ...]
                constants[index] = replace(linked.graph.operands[index], shape=data.shape, dtype=data.dtype, data=data)
        inputs = tuple(index for index in linked.graph.inputs if index not in constants)
        graph = replace(linked.graph, operands={**linked.graph.operands, **constants}, inputs=inputs)
        crossing = {*linked.graph.inputs, *linked.graph.outputs} - {*linked.reads.values(), *linked.writes.values()}
        carried = {linked.reads[key]: index for key, index in linked.writes.items() if key in linked.reads}
        return Flow(graph, self.backend, crossing, carried)

    def states(self, flow: Flow) -> dict[int, Tensor]:
        """The value of each input of the flow that is a state."""
        return {index: self._state(key) for key, index in self.linked.reads.items() if index in flow.graph.inputs}

    def _state(self, key: Key) -> Resident | np.ndarray:
        if key not in self.state.values:
            own = key[:2] == variable_key(self.graph, 0)[:2]
            start = self.backend.batched(start_of(self.operand(key[2])) if own else self.linked.starts[key])
            limits.enforce("memory_bytes", start.nbytes, "a variable needs {} bytes")
            return start
        return self.state.values[key]

    def invoke(self) -> None:
        if self._direct is not None:
            return self._direct.run()
        if self._stream is not None and self._stream.invoke():
            return None
        assert self._flow is not None
        self._stream = None
        results = self._flow.run({**self.inputs, **self.states(self._flow)})
        self.outputs = dict(zip(self.graph.outputs, results))
        for key, value in zip(self.linked.writes, results[len(self.graph.outputs) :]):
            assert not isinstance(value, Slot)
            uploads = key in self.state.changing and not value.dtype.hasobject
            if self.device and uploads and isinstance(value, np.ndarray) and value.size:
                value = Resident.upload(self.device, value)
            self.state.values[key] = value
        writes, (stage, *_) = self.linked.writes, self._flow.ran
        kept = any(isinstance(output, Resident) for output in self.outputs.values())
        if writes and not kept and stage is self.first and self._flow.repeats([*writes.values()]):
            assert isinstance(stage.runner, Executor)
            self._stream = _Stream(stage.runner, self.state.values, [*writes], self.linked.reads)
        return None

    def operand(self, index: int) -> Operand:
        """The operand with the best shape that is known by now."""
        x = self.graph.operands[index]
        if index in self.shapes or x.is_variable or x.unsupported:
            return replace(x, shape=self.shapes.get(index, x.shape))
        if (output := self.outputs.get(index)) is not None:
            return replace(x, shape=output.shape[1:], dtype=output.dtype)
        tables = (stage.graph.operands for stage in reversed(self.ran))
        return next((table[index] for table in tables if index in table), x)

    def variable(self, index: int) -> np.ndarray:
        """The memory of a variable tensor on the host. What is written there is its value."""
        key = variable_key(self.graph, index)
        self.state.values[key] = array = np.array(on_host(self._state(key)))
        return array
