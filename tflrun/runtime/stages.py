"""Running a linked graph whose shapes or branches may depend on data: in stages, with the host deciding in between."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tflrun.compiler.passes.cut import cut
from tflrun.compiler.passes.prune import prune
from tflrun.compiler.passes.specialize import Specialized, specialize, unused_indices
from tflrun.core import limits
from tflrun.core.ir import STRING, Graph, Operand, Operator, Shape
from tflrun.errors import require
from tflrun.opencl.executor import Executor
from tflrun.opencl.tensor import Resident
from tflrun.ops import reference
from tflrun.ops.control import CONTROL, TRIM
from tflrun.ops.reference import blaming
from tflrun.runtime.backend import Backend, HostRunner, Runner, Slot, Tensor, agreed, on_host
from tflrun.runtime.while_loop import SHAPE_ELEMENTS, Count, allow_turn, goes_on, repeat

KEPT_PLANS = 16
_KEPT_IN_LOOPS = 128  # the turns of a loop may each have shapes of their own
_KEPT_IN_PARTS = 2  # each of a flow's kept ways has parts of its own
DECISIONS = 16  # after this many stages, what is left is cut into parts with this many decisions each
Kind = tuple[Shape, np.dtype]
_Key = tuple[Hashable, ...]  # for a stage and each one before it: the kinds of its inputs and the values that it knows


@dataclass(eq=False)
class Stage:
    """What can run before the host has to look: `front`, on `runner`.

    Then the host reads the `pending` tensors and drives the `blocking` operators, and `rest` is specialised in turn:
    as a whole, or in its `parts` if it has any.
    """

    graph: Graph  # everything whose shape is known by now
    front: Graph
    runner: Runner
    kept: Collection[int]  # the inputs and outputs of `front` that do not cross to the host
    carried: Mapping[int, int] = field(default_factory=dict)  # those of the flow that pass through `front` alone
    pending: tuple[int, ...] = ()
    blocking: tuple[Operator, ...] = ()
    rest: Graph | None = None
    loops: dict[Operator, "Loop"] = field(default_factory=dict)
    parts: Sequence["Flow"] = ()

    @property
    def device_bytes(self) -> int:
        own = self.runner.device_bytes if isinstance(self.runner, Executor) else 0
        return own + sum(flow.device_bytes for flow in (*(loop.flow for loop in self.loops.values()), *self.parts))

    def with_loops(self) -> Iterator["Stage"]:
        yield self
        for loop in self.loops.values():
            for stage in loop.flow.ran:
                yield from stage.with_loops()

    def slot(self, index: int, backend: Backend) -> Slot:
        x, is_input = self.front.operands[index], index in self.front.inputs
        position = (self.front.inputs if is_input else self.front.outputs).index(index)
        return Slot(self.runner, position, is_input, (1, *x.shape), x.dtype, backend.outer(x.shape))


class Flow:
    """A graph and its stages for recent shapes and decisions. The host sets and gets the tensors in `crossing`.

    `carried` has for some inputs the output that they usually are in the next run, which then needs no copy.
    The parts of one graph share `indices`, so that the tensors which they inline stay apart.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        crossing: Collection[int] = (),
        carried: Mapping[int, int] = {},
        capacity: int = KEPT_PLANS,
        indices: Iterator[int] | None = None,
    ) -> None:
        self.graph, self.backend, self.crossing, self.capacity = graph, backend, frozenset(crossing), capacity
        self.carried, self._indices = carried, indices
        self.ran: list[Stage] = []  # in the last run
        self._stages: OrderedDict[_Key, Stage] = OrderedDict()
        self._depth = 1

    @property
    def device_bytes(self) -> int:
        return sum(stage.device_bytes for stage in self._stages.values())

    def first(self, kinds: Mapping[int, Kind]) -> Stage:
        """If it is the only stage, its runner holds all the crossing inputs."""
        return self._stage((), self.graph, kinds, {})[1]

    def run(self, inputs: Mapping[int, Tensor]) -> list[Tensor]:
        tensors = dict(inputs)
        self._run(tensors, {})
        return [tensors[index] for index in self.graph.outputs]

    def _run(self, tensors: dict[int, Tensor], constants: dict[int, np.ndarray]) -> None:
        """Add the results to `tensors`, and those outputs that were folded to `constants` as well."""
        known, ran = {index: constants[index] for index in self.graph.inputs if index in constants}, []
        key: _Key = ()
        graph: Graph | None = self.graph
        while graph is not None:
            kinds = {index: (tensors[index].shape[1:], tensors[index].dtype) for index in graph.inputs}
            key, stage = self._stage(key, graph, kinds, known)
            ran.append(stage)
            self._depth = max(self._depth, len(ran) + 1)
            self._launch(stage, tensors)
            for op in stage.blocking:
                with blaming(op):
                    tensors |= {x.index: y for x, y in zip(op.outputs, self._drive(stage, op, tensors))}
            known = {index: agreed(tensors[index], stage.graph.operands[index].name) for index in stage.pending}
            graph = None if stage.parts else stage.rest
        for part in stage.parts:
            part._run(tensors, constants)
            ran += part.ran
        for index in self.graph.outputs:
            if index not in tensors:
                constants[index] = stage.graph.operands[index].value
                tensors[index] = self.backend.batched(constants[index])
        self.ran = ran

    def _stage(
        self, parent: _Key, graph: Graph, kinds: Mapping[int, Kind], known: Mapping[int, np.ndarray]
    ) -> tuple[_Key, Stage]:
        key = *parent, (*kinds.values(), *((index, x.tobytes()) for index, x in known.items()))
        if key not in self._stages:
            shapes, dtypes = {i: kind[0] for i, kind in kinds.items()}, {i: kind[1] for i, kind in kinds.items()}
            found = specialize(graph, shapes, known, dtypes, self._indices)
            strings = not parent and any(
                dtypes[i] == STRING for i in self.crossing & dtypes.keys()
            )  # no device can hold them
            whole = not (found.pending or found.blocking or strings)
            stage = self._last(graph, found.graph) if whole else self._split(graph, found)
            if stage.rest is not None and len(key) >= DECISIONS:
                stage.parts = self._parts(stage.rest)
            self._stages[key] = stage
            self._evict()
        self._stages.move_to_end(key)
        return key, self._stages[key]

    def _parts(self, rest: Graph) -> list["Flow"]:
        """Without parts, a chain of decisions would cost their square to plan. A rest with few needs none."""
        parts = cut(rest, DECISIONS)
        if len(parts) == 1:
            return []
        given, indices = self.crossing.intersection(self.graph.inputs), self._indices or unused_indices(rest)
        return [Flow(part, self.backend, given, {}, _KEPT_IN_PARTS, indices) for part in parts]

    def _evict(self) -> None:
        """Drop the least recent stages. Each has its own weights, so a few large ones could fill a device."""
        room = self.backend.device.caps.max_allocation if self.backend.device else 0
        used = self.device_bytes
        while len(self._stages) > self._depth * (self.capacity if used <= room else 1):
            used -= self._stages.popitem(last=False)[1].device_bytes

    def _last(self, declared: Graph, graph: Graph) -> Stage:
        produced = graph.producers()
        front = _part(graph, [index for index in graph.outputs if index in produced])
        if declared is self.graph:
            front = replace(front, inputs=tuple(i for i in graph.inputs if i in self.crossing or i in front.inputs))
        kept = set(front.inputs + front.outputs) - self.crossing
        idle = not front.operators and declared is not self.graph
        carried = self.carried_by(front)
        return Stage(graph, front, self.backend.runner(front, kept, not idle, carried), kept, carried)

    def carried_by(self, front: Graph) -> dict[int, int]:
        pairs = ((i, self.carried[i]) for i in front.inputs if i in self.carried)
        return {before: after for before, after in pairs if after in front.outputs and _alike(front, before, after)}

    def _split(self, declared: Graph, found: Specialized) -> Stage:
        graph, produced = found.graph, found.graph.producers()
        wanted = [*found.pending, *(x.index for op in found.blocking for x in op.inputs)]
        front = _part(graph, [index for index in wanted if index in produced])
        small = all(x.size <= SHAPE_ELEMENTS for op in front.operators for x in op.inputs + op.outputs)
        on_device = bool(front.operators) and (bool(found.blocking) or not small)
        # What the host works out serves only its decisions: the device computes again whatever is data as well.
        done = set(
            front.operators
            if on_device
            else (op for op in front.operators if any(x.index in wanted for x in op.outputs))
        )
        table = {x.index: x for op in (*found.blocking, *found.waiting) for x in op.inputs + op.outputs}
        rest = replace(graph, operands={**declared.operands, **table, **graph.operands})
        rest = prune(replace(rest, operators=(*(op for op in graph.operators if op not in done), *found.waiting)))
        written = rest.producers()
        read = [*(x.index for op in rest.operators for x in op.inputs), *rest.outputs]
        given = {*graph.inputs, *produced, *(x.index for op in found.blocking for x in op.outputs)}
        live = [i for i in dict.fromkeys(read) if i in given and i not in written]
        live = [i for i in live if i not in graph.operands or not graph.operands[i].is_constant]
        front = _part(graph, [index for index in (*wanted, *live) if index in produced])
        kept = set(front.inputs) - self.crossing | set(front.outputs)
        pending = tuple(index for index in found.pending if index in live)
        carried = self.carried_by(front)
        runner = self.backend.runner(front, kept, on_device, carried)
        return Stage(graph, front, runner, kept, carried, pending, found.blocking, replace(rest, inputs=tuple(live)))

    def _launch(self, stage: Stage, tensors: dict[int, Tensor]) -> None:
        given: dict[int, Resident | np.ndarray] = {}
        for position, index in enumerate(stage.front.inputs):
            tensor = tensors[index]
            if index in stage.kept:
                given[position] = tensor if isinstance(tensor, Resident) else on_host(tensor)
            elif not isinstance(tensor, Slot) or tensor.runner is not stage.runner:
                stage.runner.put(position, tensor.held() if isinstance(tensor, Slot) else on_host(tensor))
        if stage.front.operators:
            results = iter(list[Tensor](stage.runner.exchange(given)))
            tensors |= {
                i: next(results) if i in stage.kept else stage.slot(i, self.backend) for i in stage.front.outputs
            }

    def _drive(self, stage: Stage, op: Operator, known: Mapping[int, Tensor]) -> Sequence[Tensor]:
        def fixed(x: Operand) -> Resident | np.ndarray:
            tensor = known[x.index] if not x.is_constant else self.backend.batched(x.data)
            return tensor.get().copy() if isinstance(tensor, Slot) else tensor

        tensors = [None if x is None else fixed(x) for x in op.operands]
        present = [x for x in tensors if x is not None]
        if op.name == TRIM:
            x, rows = present[0], int(agreed(present[1], op.output.name))
            return [x.head(rows) if isinstance(x, Resident) else x[:, :rows]]
        if op.graphs:
            if op not in stage.loops:
                stage.loops[op] = Loop(op, self.backend)
            return stage.loops[op].run(*present)
        arrays = [None if x is None else on_host(x) for x in tensors]
        samples = [
            reference.on_host(op, [None if x is None else x[sample, ...] for x in arrays])
            for sample in range(self.backend.settings.batch)
        ]
        require(
            all(len({x.shape for x in results}) == 1 for results in zip(*samples)), "its shapes vary over the batch"
        )
        return [np.stack(results) for results in zip(*samples)]

    def repeats(self, kept: Sequence[int]) -> bool:
        """Whether the last run was one stage that left just these tensors on the device, and can run on them again."""
        stage = self.ran[0]
        if stage.rest is not None or not isinstance(stage.runner, Executor):
            return False
        left = [index for index in stage.front.outputs if index in stage.kept]
        return left == [*kept] and all(_alike(stage.graph, *pair) for pair in self.carried.items())


class Loop:
    """A WHILE that the host drives. `flow` is a turn, whose outputs are the next decision and the moving tensors."""

    def __init__(self, op: Operator, backend: Backend) -> None:
        self._op, self._turn = op, (turn := op.graphs[0])
        self._moving = [turn.inputs[position] for position in op.options["moving"]]
        constants = {index: x for index, x in zip(turn.inputs, op.inputs[1:]) if x.is_constant}
        fixed = {index: replace(x, index=index) for index, x in constants.items() if index not in self._moving}
        inputs = tuple(index for index in turn.inputs if index not in fixed)
        graph = replace(turn, operands={**turn.operands, **fixed}, inputs=inputs)
        self.flow = Flow(graph, backend, turn.outputs[:1], dict(zip(self._moving, turn.outputs[1:])), _KEPT_IN_LOOPS)
        self._start = {index: x.value for index, x in constants.items()}

    def run(self, decision: Tensor, *start: Tensor) -> list[Tensor]:
        tensors, turns, most = dict(zip(self._turn.inputs, start)), 0, limits.limit("loop_iterations")
        while goes_on(decision):
            allow_turn(self._op, turns, most)
            decision, *moved = self.flow.run(tensors)
            turns += 1
            if moved and isinstance(decision, Slot) and self.flow.repeats(self._turn.outputs[1:]):
                assert isinstance(moved[0], Resident)
                count = self._count if turns == 1 else None  # after turns with other plans, it would be wrong
                return [*repeat(self._op, decision, moved[0].lease, turns, most, count)]
            tensors.update(zip(self._moving, moved))
        return [tensors[index] for index in self._moving]

    @cached_property
    def _count(self) -> Count | None:
        return Count.of(self.flow.ran[0].front, self.flow.ran[0].carried, self._start)


def _alike(graph: Graph, one: int, other: int) -> bool:
    a, b = graph.operands[one], graph.operands[other]
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def host_operators(stages: Sequence[Stage]) -> list[str]:
    """The names of the operators whose results the host computes."""
    on_host = [op for stage in stages if isinstance(stage.runner, HostRunner) for op in stage.front.operators]
    driven = [op for stage in stages for op in stage.blocking if op.name != TRIM]
    return list(dict.fromkeys(op.name for op in on_host + driven if op.name not in CONTROL))


def _part(graph: Graph, outputs: Sequence[int]) -> Graph:
    """The operators and inputs that these outputs need."""
    part = prune(replace(graph, outputs=tuple(dict.fromkeys(outputs))))
    read: dict[int, Operand] = {x.index: x for op in part.operators for x in op.inputs if not x.is_constant}
    return replace(part, inputs=tuple(index for index in graph.inputs if index in read))
