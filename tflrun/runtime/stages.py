"""Running a functional graph whose shapes or branches may depend on data: in stages, with the host deciding between."""

import time
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np

from tflrun.compiler.passes.prune import prune
from tflrun.compiler.passes.specialize import Specialized, specialize
from tflrun.core import limits
from tflrun.core.ir import Graph, Operand, Operator, Shape
from tflrun.errors import require
from tflrun.opencl.tensor import Tensor
from tflrun.ops import reference
from tflrun.ops.control import CONTROL, TRIM
from tflrun.ops.reference import blaming
from tflrun.runtime.backend import Backend, Executor
from tflrun.runtime.tiers import Usage, Variety
from tflrun.runtime.while_loop import Loop, uniform

CACHED_PLANS = 16
_MOST_LAUNCHES = 400  # of generic kernels for one run: each takes time to plan and to bind
_SHAPE_ELEMENTS = 64  # the host may work out shapes and predicates whose tensors are no larger
Kind = tuple[Shape, np.dtype]  # of one sample
_Key = tuple[Hashable, ...]  # for a stage and each one before it: the kinds of its inputs and the values that it knows


@dataclass(eq=False)
class Stage:
    """What can run before the host has to look at a result: `runnable`, on `executor`.

    Then the host reads the `pending` tensors and drives the `blocking` operators, and `rest` is specialised next.
    """

    graph: Graph  # everything whose shape is known by now
    runnable: Graph
    executor: Executor
    resident: Collection[int]  # the inputs and outputs of `runnable` that stay on the device
    carried: Mapping[int, int]  # those pairs of the whole graph that pass through `runnable` alone
    pending: tuple[int, ...] = ()
    blocking: tuple[Operator, ...] = ()
    rest: Graph | None = None
    loops: dict[Operator, Loop] = field(default_factory=dict)
    constants: dict[int, Tensor] = field(default_factory=dict)  # that the blocking operators read
    generic: Usage | None = None  # if it runs on shape-generic kernels, with no loop unrolled

    @property
    def device_bytes(self) -> int:
        return self.executor.device_bytes + sum(loop.body.device_bytes for loop in self.loops.values())

    def with_loops(self) -> Iterator["Stage"]:
        yield self
        for loop in self.loops.values():
            for stage in loop.body.ran:
                yield from stage.with_loops()


class StagedGraph:
    """A graph and its stages for recent shapes and predicates. The host sets and gets the tensors in `host_io`.

    `carried` has for some inputs the output that they usually are in the next run, which then needs no copy.
    If the graph is an iteration of a loop, it `loops`, and a stage that can repeat as it is gets a `LoopExecutor`.
    A loop of a generic stage is `generic` too, until that stage is replaced.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        host_io: Collection[int] = (),
        carried: Mapping[int, int] = {},
        capacity: int = CACHED_PLANS,
        loops: bool = False,
        generic: bool = False,
    ) -> None:
        self.graph, self.backend, self.host_io = graph, backend, frozenset(host_io)
        self.carried, self.capacity, self._loops = carried, capacity, loops
        self.ran: list[Stage] = []  # in the last run
        self._stages: OrderedDict[_Key, Stage] = OrderedDict()
        self._depth, self._generic, self._variety = 1, generic, Variety()

    @property
    def device_bytes(self) -> int:
        return sum(stage.device_bytes for stage in self._stages.values())

    def first(self, kinds: Mapping[int, Kind]) -> Stage:
        return self._stage((tuple([kinds[index] for index in self.graph.inputs]),), self.graph, {})

    def run(self, inputs: Mapping[int, Tensor]) -> list[Tensor]:
        """The graph's outputs, in their order."""
        tensors, graph, ran = dict(inputs), self.graph, list[Stage]()
        key: _Key = ()
        known: dict[int, np.ndarray] = {}
        while True:
            key += (tuple([(tensors[index].shape[1:], tensors[index].dtype) for index in graph.inputs]),)
            ran.append(stage := self._stage(key, graph, known, ran[-1] if ran else None))
            start = time.perf_counter()
            if stage.runnable.operators:
                tensors.update(stage.executor.run(tensors))
            for op in stage.blocking:
                with blaming(op):
                    tensors |= {x.index: y for x, y in zip(op.outputs, self._drive(stage, op, tensors))}
            if stage.generic and not self._generic:
                stage.generic.add(time.perf_counter() - start)
            if stage.rest is None:
                break
            self._depth = max(self._depth, len(ran) + 1)
            known = {index: uniform(tensors[index], stage.graph.operands[index].name) for index in stage.pending}
            key, graph = (*key, bool(stage.generic), *(x.tobytes() for x in known.values())), stage.rest
        self.ran, folded = ran, stage.graph.operands
        return [tensors.get(index) or self.backend.batched(folded[index].value) for index in self.graph.outputs]

    def _stage(self, key: _Key, graph: Graph, known: Mapping[int, np.ndarray], before: Stage | None = None) -> Stage:
        """The key ends with the kinds of the graph's inputs."""
        if (old := self._stages.get(key)) and not (old.generic and old.generic.is_hot):
            self._stages.move_to_end(key)
            return old
        kinds = dict(zip(graph.inputs, cast(Sequence[Kind], key[-1])))
        shapes, dtypes = {i: kind[0] for i, kind in kinds.items()}, {i: kind[1] for i, kind in kinds.items()}
        generic = not old and self._starts_generic(graph, shapes, known, before)
        found = specialize(graph, shapes, known, dtypes, unrolls=not generic)
        stage = (
            self._split(graph, found, generic)
            if found.pending or found.blocking
            else self._last(found.graph, self._loops and len(key) == 1, generic)
        )
        stage.generic = Usage() if generic else None
        self._stages[key] = stage
        self._stages.move_to_end(key)
        self._evict()
        return stage

    def _starts_generic(
        self, graph: Graph, shapes: Mapping[int, Shape], known: Mapping[int, np.ndarray], before: Stage | None
    ) -> bool:
        """A command that runs once counts a resized input as one of many, since the next command may have another.

        Where the driver's compiler is slow, it also gives a plain, short graph the few generic kernels.
        """
        if self.backend.device is None or self.backend.options.simple:
            return False
        if self._generic or (before and before.generic):
            return True
        if self.backend.runs_once and not limits.is_changed("specialized_shapes"):
            resized = any(shapes[i] != graph.operands[i].shape for i in self.host_io & shapes.keys())
            plain = len(graph.operators) <= _MOST_LAUNCHES and not any(op.graphs for op in graph.operators)
            if resized or (plain and self.backend.device.builders and not self.backend.options.fast):
                return True
        return not self._variety.admits(graph.inputs, (*shapes.values(), *(x.tobytes() for x in known.values())))

    def _executor(
        self, graph: Graph, resident: Collection[int], carried: Mapping[int, int], on_device: bool, generic: bool
    ) -> Executor:
        found = self.backend.generic_executor(graph, resident, carried) if generic and on_device else None
        return found or self.backend.executor(graph, resident, carried, on_device)

    def _evict(self) -> None:
        """Drop the least recent stages. Each has an arena of its own, so a few large ones could fill a device."""
        room = self.backend.device.caps.max_allocation if self.backend.device else 0
        used = self.device_bytes
        while len(self._stages) > self._depth * (self.capacity if used <= room else 1):
            used -= self._stages.popitem(last=False)[1].device_bytes

    def whole(self, graph: Graph) -> tuple[Graph, set[int], dict[int, int]]:
        """What has to run of a fully specialised graph, with its resident and its carried tensors."""
        runnable = _subgraph(graph, graph.outputs)
        return runnable, {*runnable.inputs, *runnable.outputs} - self.host_io, self._carried_by(runnable)

    def _last(self, graph: Graph, loops: bool, generic: bool) -> Stage:
        runnable, resident, carried = self.whole(graph)
        if loops and not generic and self.backend.device and self._can_repeat(graph, runnable):
            return Stage(graph, runnable, self.backend.loop_executor(runnable, carried), resident, carried)
        executor = self._executor(runnable, resident, carried, bool(runnable.operators), generic)
        return Stage(graph, runnable, executor, resident, carried)

    def _can_repeat(self, graph: Graph, runnable: Graph) -> bool:
        """Whether an iteration computes one bool as its predicate, and each carried tensor in its old shape."""
        predicate = graph.operands[graph.outputs[0]]
        computed = runnable.outputs == graph.outputs and (predicate.size, predicate.dtype) == (1, np.bool_)
        return computed and self._carried_by(graph) == self.carried

    def _carried_by(self, graph: Graph) -> dict[int, int]:
        def kind(index: int) -> Kind:
            return graph.operands[index].shape, graph.operands[index].dtype

        pairs = ((i, self.carried[i]) for i in graph.inputs if i in self.carried)
        return {before: after for before, after in pairs if after in graph.outputs and kind(before) == kind(after)}

    def _split(self, declared: Graph, found: Specialized, generic: bool) -> Stage:
        graph, produced = found.graph, found.graph.producers()
        wanted = [*found.pending, *(x.index for op in found.blocking for x in op.inputs)]
        needed = _subgraph(graph, wanted).operators
        small = all(x.size <= _SHAPE_ELEMENTS for op in needed for x in op.inputs + op.outputs)
        on_device = bool(needed) and (bool(found.blocking) or not small)
        # What the host works out serves only shapes and predicates: the device computes again whatever is data as well.
        done = set(needed if on_device else (op for op in needed if any(x.index in wanted for x in op.outputs)))
        table = {x.index: x for op in (*found.blocking, *found.waiting) for x in op.inputs + op.outputs}
        rest = replace(graph, operands={**declared.operands, **table, **graph.operands})
        rest = prune(replace(rest, operators=(*(op for op in graph.operators if op not in done), *found.waiting)))
        written = rest.producers()
        read = [*(x.index for op in rest.operators for x in op.inputs), *rest.outputs]
        given = {*graph.inputs, *produced, *(x.index for op in found.blocking for x in op.outputs)}
        live = [i for i in dict.fromkeys(read) if i in given and i not in written]
        live = [i for i in live if i not in graph.operands or not graph.operands[i].is_constant]
        runnable = _subgraph(graph, [*wanted, *live])
        resident, carried = set(runnable.inputs) - self.host_io | set(runnable.outputs), self._carried_by(runnable)
        pending = tuple(index for index in found.pending if index in live)
        executor = self._executor(runnable, resident, carried, on_device, generic)
        rest = replace(rest, inputs=tuple(live))
        return Stage(graph, runnable, executor, resident, carried, pending, found.blocking, rest)

    def _drive(self, stage: Stage, op: Operator, tensors: Mapping[int, Tensor]) -> Sequence[Tensor]:
        def snapshot(x: Operand) -> Tensor:
            """A result may be this very tensor, and must not change when the host sets an input again."""
            if x.is_constant:
                if x.index not in stage.constants:
                    stage.constants[x.index] = self.backend.batched(x.value)
                return stage.constants[x.index]
            tensor = tensors[x.index]
            return Tensor.of(tensor.read().copy()) if x.index in self.host_io and tensor.host is not None else tensor

        given = [None if x is None else snapshot(x) for x in op.operands]
        present = [x for x in given if x is not None]
        if op.name == TRIM:
            return [present[0].head(int(uniform(present[1], op.output.name)))]
        if op.graphs:
            if op not in stage.loops:
                stage.loops[op] = Loop(op, partial(StagedGraph, backend=self.backend, generic=bool(stage.generic)))
            return stage.loops[op].run(*present)
        arrays = [None if x is None else x.read() for x in given]
        samples = [
            reference.on_host(op, [None if x is None else x[sample, ...] for x in arrays])
            for sample in range(self.backend.options.batch)
        ]
        require(
            all(len({x.shape for x in results}) == 1 for results in zip(*samples)), "its shapes vary over the batch"
        )
        return [Tensor.of(np.stack(results)) for results in zip(*samples)]


def host_operators(stages: Sequence[Stage]) -> list[str]:
    """The names of the operators whose results the host computes."""
    on_host = [op for stage in stages if stage.executor.plan is None for op in stage.runnable.operators]
    driven = [op for stage in stages for op in stage.blocking if op.name != TRIM]
    return list(dict.fromkeys(op.name for op in on_host + driven if op.name not in CONTROL))


def _subgraph(graph: Graph, wanted: Sequence[int]) -> Graph:
    """The operators and inputs that it takes to compute those of the wanted tensors that some operator produces."""
    produced = graph.producers()
    pruned = prune(replace(graph, outputs=tuple(index for index in dict.fromkeys(wanted) if index in produced)))
    read = {x.index for op in pruned.operators for x in op.inputs if not x.is_constant}
    return replace(pruned, inputs=tuple(index for index in graph.inputs if index in read))
