"""One graph that is called from outside: its input shapes, its input and output tensors, and its invocation."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np

from tflrun.compiler.passes.functionalize import Functionalized, Key, functionalize, is_resource, start_of, variable_key
from tflrun.compiler.passes.support import check_support
from tflrun.core import limits, progress
from tflrun.core.ir import Graph, Operand, Shape
from tflrun.errors import OperatorError
from tflrun.opencl.device import Device
from tflrun.opencl.tensor import Tensor
from tflrun.runtime.backend import Backend, Executor
from tflrun.runtime.stages import Kind, Stage, StagedGraph
from tflrun.runtime.variables import Variables


class _Stream:
    """Invocations of one plan, each on the state that the last one left."""

    def __init__(self, stage: Stage, tensors: dict[int, Tensor], reads: dict[int, Key], variables: Variables) -> None:
        self._run, self._tensors, self._reads, self._values = stage.executor.run, tensors, reads, variables.values
        self._before, self._after = [*stage.carried], [*stage.carried.values()]
        self._keys = [self._reads[index] for index in self._before]

    def invoke(self) -> bool:
        """False, with nothing done, if the state has been changed from elsewhere."""
        tensors, values = self._tensors, self._values
        for index, key in self._reads.items():
            if values.get(key) is not tensors[index]:
                return False
        states = [*map(self._run(tensors).__getitem__, self._after)]
        values.update(zip(self._keys, states))
        tensors.update(zip(self._before, states))
        return True


class Session:
    """After a resize, all but the resized input stays as it was until the next allocation, as in LiteRT."""

    def __init__(self, graph: Graph, backend: Backend, variables: Variables) -> None:
        self.graph, self.backend, self.variables = graph, backend, variables
        self.shapes: dict[int, Shape] = {index: graph.operands[index].shape for index in graph.inputs}
        self.allocated = False  # for these shapes
        self.first: Stage | None = None
        self.inputs: dict[int, Tensor] = {}
        self.outputs: dict[int, Tensor] = {}  # empty while their shapes are unknown
        self._staged: StagedGraph | None = None
        self._reads: dict[int, Key] = {}  # the staged graph's inputs that are variables
        self._direct: Executor | None = None  # if running it is all that an invocation takes
        self._stream: _Stream | None = None

    @property
    def device(self) -> Device | None:
        return self.backend.device

    @cached_property
    def functional(self) -> Functionalized:
        check_support(self.graph)
        return functionalize(self.graph)

    @property
    def ran(self) -> list[Stage]:
        """The stages of the last invocation, or the first if there has been none."""
        return [] if self.first is None or self._staged is None else self._staged.ran or [self.first]

    @property
    def stages(self) -> list[Stage]:
        """The same, with those of each loop's last iteration."""
        return [inner for stage in self.ran for inner in stage.with_loops()]

    def resize(self, index: int, shape: Shape) -> None:
        if shape != self.shapes.get(index, self.graph.operands[index].shape):
            self.shapes[index] = shape
            self.allocated = False
            self.inputs.pop(index, None)
            self.variables.reset(self.graph)

    def release(self) -> None:
        self.allocated, self.inputs, self.outputs = False, {}, {}
        self.first = self._staged = self._direct = self._stream = None

    def prepare(self, freeze: bool = True) -> tuple[StagedGraph, dict[int, Kind]]:
        """The graph and its inputs. `freeze` makes constants of resource variables that no invocation changes."""
        staged = self._staged = self._staged or self._stage_graph(freeze)
        given = [index for index in staged.graph.inputs if index in staged.host_io]
        kinds = {index: (self.shapes[index], self.graph.operands[index].dtype) for index in given}
        return staged, kinds | {index: (x.shape[1:], x.dtype) for index, x in self.states().items()}

    def allocate(self, freeze: bool = True) -> None:
        if self.allocated:
            return
        staged, kinds = self.prepare(freeze)
        try:
            first = staged.first(kinds)
        except OperatorError as error:
            raise type(error)(f"{error}{self._batch_advice()}") from None
        inputs = {
            i: first.executor.inputs.get(i) or self.backend.zeros(*kinds[i]) for i in kinds if i in staged.host_io
        }
        for index, old in self.inputs.items():
            if old is not inputs[index]:
                inputs[index].assign(old)
        known = {**inputs, **first.executor.outputs}
        pairs = zip(self.graph.outputs, staged.graph.outputs) if first.rest is None else ()
        self.outputs = {index: known.get(i) or self._before_invoke(first.graph.operands[i]) for index, i in pairs}
        for tensor in (*first.executor.inputs.values(), *first.executor.outputs.values()):
            shape = self.backend.outer(tensor.shape[1:])
            if shape and tensor.host is not None and not tensor.direct:
                tensor.view = tensor.host.reshape(shape)
        self._direct = self._stream = None
        self.inputs, self.first, staged.ran, self.allocated = inputs, first, [], True

    def _batch_advice(self) -> str:
        for index, shape in self.shapes.items():
            if (1, *shape[1:]) == self.graph.operands[index].shape and shape[:1] > (1,):
                return f". To run samples side by side, use Interpreter(..., batch_size={shape[0]}) instead of a resize"
        return ""

    def _before_invoke(self, output: Operand) -> Tensor:
        if output.is_constant:
            return self.backend.batched(output.value)
        return self.backend.zeros(output.shape, output.dtype)

    def _stage_graph(self, freeze: bool) -> StagedGraph:
        functional, variables, constants = self.functional, self.variables, {}
        for graph in functional.once.values():
            if graph.index not in variables.initialised:
                session = Session(graph, self.backend, variables)
                session.allocate(freeze=False)
                session.invoke()
                variables.initialised.add(graph.index)
        for key, index in functional.reads.items():
            if freeze and is_resource(key) and key in variables.values and key not in variables.changing:
                constants[index] = functional.graph.operands[index].holding(variables.values[key].read()[0, ...])
        self._reads = {index: key for key, index in functional.reads.items() if index not in constants}
        inputs = tuple(index for index in functional.graph.inputs if index not in constants)
        graph = replace(functional.graph, operands={**functional.graph.operands, **constants}, inputs=inputs)
        host_io = {*functional.graph.inputs, *functional.graph.outputs} - {
            *functional.reads.values(),
            *functional.writes.values(),
        }
        carried = {functional.reads[key]: index for key, index in functional.writes.items() if key in functional.reads}
        return StagedGraph(graph, self.backend, host_io, carried)

    def states(self) -> dict[int, Tensor]:
        """The value of each input of the staged graph that is a variable."""
        return {index: self.variables.values.get(key) or self._start(key) for index, key in self._reads.items()}

    def _start(self, key: Key) -> Tensor:
        own = key[:2] == variable_key(self.graph, 0)[:2]
        start = self.backend.batched(start_of(self.operand(key[2])) if own else self.functional.starts[key])
        limits.enforce("memory_bytes", start.read().nbytes, "a variable needs {} bytes")
        return start

    def invoke(self) -> None:
        """The new state takes effect only if the whole graph has run."""
        if self._direct:
            self._direct.run(self.inputs)
        elif not (self._stream and self._stream.invoke()):
            self._run_stages()

    def _run_stages(self) -> None:
        assert self._staged is not None
        self._stream = None
        if self.first and self.first.generic and self.first.generic.is_hot:
            self.allocated = False
            self.allocate()  # gives it kernels of its own
        with nullcontext() if self._staged.ran else progress.shown("Running"):  # PoCL compiles at the first launch
            results = self._staged.run(self.inputs | self.states() if self._reads else self.inputs)
        self.outputs = dict(zip(self.graph.outputs, results))
        if writes := self.functional.writes:
            device, changing = self.device, self.variables.changing
            states = zip(writes, results[len(self.graph.outputs) :])
            self.variables.values |= {key: x.resident(device) if device and key in changing else x for key, x in states}
        stage, outputs = self._staged.ran[0], self._staged.graph.outputs[: len(self.graph.outputs)]
        in_place = all(index in stage.executor.outputs for index in outputs)
        if stage is self.first and stage.rest is None and stage.executor.plan and in_place and not stage.generic:
            if not writes and not self._reads:
                self._direct = stage.executor
            elif len(stage.carried) == len(writes):
                self._stream = _Stream(stage, self.inputs | self.states(), self._reads, self.variables)

    def operand(self, index: int) -> Operand:
        """The operand with the best shape that is known by now."""
        x = self.graph.operands[index]
        if index in self.shapes or x.is_variable or x.unsupported:
            return replace(x, shape=self.shapes.get(index, x.shape))
        if (output := self.outputs.get(index)) is not None:
            return replace(x, shape=output.shape[1:], dtype=output.dtype)
        tables = (stage.graph.operands for stage in reversed(self.ran))
        return next((table[index] for table in tables if index in table), x)

    def variable(self, index: int) -> Tensor:
        """A variable tensor, with its memory on the host."""
        key = variable_key(self.graph, index)
        self.variables.values[key] = tensor = Tensor.of(
            np.array((self.variables.values.get(key) or self._start(key)).read())
        )
        return tensor
