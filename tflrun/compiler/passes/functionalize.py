"""Functionalisation: states become further inputs and outputs of a graph, so that it has no side effects."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tflrun.compiler.passes.lists import update_rows
from tflrun.core.ir import Graph, Operand, Operator
from tflrun.errors import require
from tflrun.ops import REGISTRY
from tflrun.ops.control import BRANCHES, CALL, TRIM
from tflrun.ops.reference import blaming
from tflrun.ops.strings import TABLES, UNFILLED

Key = tuple[Any, ...]  # names a state throughout a model: its kind, and then what tells it from others
_NOTHING = np.zeros(0, "V1")  # the value of a resource variable before its first assignment
_HANDLE = np.zeros((), np.int32)  # which variable a handle names is known here, so its value does not matter
_UNASSIGNED = Operand(0, "variable", _NOTHING.dtype, _NOTHING.shape)


def variable_key(graph: Graph, index: int) -> Key:
    return "tensor", graph.index, index


def is_resource(key: Key) -> bool:
    return key[0] == "resource"


def start_of(variable: Operand) -> np.ndarray:
    """A variable's initial value: 0, or for int8 its zero point, as in LiteRT."""
    value = np.array(variable.zero_point if variable.dtype == np.int8 else 0).astype(variable.dtype)
    return np.broadcast_to(value, variable.shape)


@dataclass
class Functionalized:
    """`reads` has the further inputs of `graph`, and `writes` its further outputs, by the states that they carry."""

    graph: Graph
    reads: dict[Key, int]
    writes: dict[Key, int]
    handles: list[Key | None]  # for each output of the file, the variable that it is a handle of
    starts: dict[Key, np.ndarray] = field(default_factory=dict)
    once: dict[int, Graph] = field(default_factory=dict)  # graphs to run before the first invocation

    def widened(self, keys: Sequence[Key], written: Sequence[Key]) -> Graph:
        """The graph with an input for each of `keys` and an output for each of `written`, used or not."""
        graph, operands, reads = self.graph, dict(self.graph.operands), dict(self.reads)
        for key in keys:
            if key not in reads:
                reads[key] = len(operands)
                operands[len(operands)] = replace(_UNASSIGNED, index=len(operands))
        inputs = *graph.inputs[: len(graph.inputs) - len(self.reads)], *(reads[key] for key in keys)
        outputs = *graph.outputs[: len(self.handles)], *(self.writes.get(key, reads[key]) for key in written)
        return replace(graph, operands=operands, inputs=inputs, outputs=outputs)


def with_variables(graph: Graph) -> Graph:
    """An input that an operator overwrites with its new state is a variable, even if the file does not say so."""
    known = (op for op in graph.operators if op.name in REGISTRY)
    states = {x.index for op in known for x in map(op.optional, REGISTRY[op.name].updating(op)) if x}
    marked = {i: replace(graph.operands[i], is_variable=True) for i in states & set(graph.inputs)}
    operators = (
        replace(op, operands=tuple(x and marked.get(x.index, x) for x in op.operands)) for op in graph.operators
    )
    return replace(graph, operands={**graph.operands, **marked}, operators=tuple(operators)) if marked else graph


def functionalize(graph: Graph) -> Functionalized:
    """The graph without side effects. An input that is a variable becomes a state like the others."""
    inputs = tuple(index for index in graph.inputs if not graph.operands[index].is_variable)
    return _Functionalizer(replace(graph, inputs=inputs), {}, {}).run()


class _Functionalizer:
    def __init__(self, graph: Graph, handles: Mapping[int, Key], done: dict[Hashable, Functionalized]) -> None:
        self.graph, self.handles, self.done = graph, dict(handles), done
        self.operands = {
            index: replace(x, unsupported=None) if x.unsupported else x for index, x in graph.operands.items()
        }
        self.operators: list[Operator] = []
        self.current: dict[Key, Operand] = {}
        self.result = Functionalized(graph, {}, {}, [])

    def run(self) -> Functionalized:
        graph, result = self.graph, self.result
        for op in graph.operators:
            with blaming(op):
                self.visit(op)
        outputs = [self.read(graph.operands[index]).index for index in graph.outputs]
        result.handles = [self.handles.get(index) for index in graph.outputs]
        result.graph = replace(
            graph,
            operands=self.operands,
            operators=tuple(self.operators),
            inputs=(*graph.inputs, *result.reads.values()),
            outputs=(*outputs, *result.writes.values()),
        )
        return result

    def fresh(self, like: Operand) -> Operand:
        index = len(self.operands)
        self.operands[index] = replace(like, index=index, stored=None, packed=None, is_variable=False)
        return self.operands[index]

    def state(self, key: Key, start: np.ndarray = _NOTHING, like: Operand = _UNASSIGNED) -> Operand:
        start = self.result.starts.setdefault(key, start)
        if key not in self.current:
            self.current[key] = self.fresh(replace(like, shape=start.shape, dtype=start.dtype))
            self.result.reads[key] = self.current[key].index
        return self.current[key]

    def update(self, key: Key, like: Operand) -> Operand:
        self.result.starts.setdefault(key, _NOTHING)
        self.current[key] = self.fresh(like)
        self.result.writes[key] = self.current[key].index
        return self.current[key]

    def read(self, x: Operand) -> Operand:
        if x.is_variable and x.index not in self.graph.inputs:
            return replace(self.state(variable_key(self.graph, x.index), start_of(x), x), quantization=x.quantization)
        return self.operands[x.index]

    def write(self, x: Operand) -> Operand:
        if x.is_variable:
            self.read(x)
            return self.update(variable_key(self.graph, x.index), x)
        return self.operands[x.index]

    def named(self, handle: Operand) -> Key:
        if handle.is_constant and handle.dtype == np.int32 and handle.size == 1:
            return self.handles.get(handle.index, ("resource", handle.value.item()))
        require(handle.index in self.handles, f"tensor '{handle.name}' is no handle of a variable")
        return self.handles[handle.index]

    def name(self, handle: Operand, key: Key) -> None:
        self.handles[handle.index] = key
        self.operands[handle.index] = Operand(handle.index, handle.name, _HANDLE.dtype, (), stored=_HANDLE)

    def emit(self, op: Operator, operands: Sequence[Operand | None], outputs: Sequence[Operand]) -> None:
        self.operators.append(replace(op, operands=tuple(operands), outputs=tuple(outputs)))

    def visit(self, op: Operator) -> None:
        counts = {"VAR_HANDLE": 1, "READ_VARIABLE": 1, "ASSIGN_VARIABLE": 0, "CALL_ONCE": 0}
        counts |= {"HASHTABLE": 1, "HASHTABLE_IMPORT": 0}
        require(len(op.outputs) == counts.get(op.name, len(op.outputs)), f"it has {len(op.outputs)} outputs")
        if op.name == "VAR_HANDLE":
            self.name(op.output, ("resource", op.options.get("container") or b"", op.options.get("shared_name") or b""))
        elif op.name == "HASHTABLE":
            self.name(op.output, ("resource", "table", op.options.get("table_id", 0)))
        elif op.name in TABLES:
            self.table(op)
        elif op.name == "READ_VARIABLE":
            self.emit(op, [self.state(self.named(op.inputs[0]))], [self.write(op.output)])
        elif op.name == "ASSIGN_VARIABLE":
            value = self.read(op.inputs[1])
            self.emit(op, [value], [self.update(self.named(op.inputs[0]), value)])
        elif op.name == "CALL_ONCE":
            require(len(op.graphs) == 1 and not op.graphs[0].inputs, "it needs one graph without inputs")
            self.result.once[op.graphs[0].index] = op.graphs[0]
        elif op.name in (CALL, *BRANCHES):
            self.call(op)
        elif op.name == "WHILE":
            self.loop(op)
        else:
            self.ordinary(op)

    def table(self, op: Operator) -> None:
        """The hash table takes the place of its handle, and an import gives the table's next value."""
        key = self.named(op.inputs[0])
        require(key[1] == "table", f"tensor '{op.inputs[0].name}' is no handle of a hash table")
        operands = [self.state(key, UNFILLED), *map(self.read, op.inputs[1:])]
        self.emit(op, operands, [*map(self.write, op.outputs)] or [self.update(key, operands[0])])

    def ordinary(self, op: Operator) -> None:
        definition = REGISTRY[op.name]
        operands = [x and self.read(x) for x in op.operands]
        outputs = [self.write(x) for x in op.outputs]
        for state in filter(None, map(op.optional, definition.updating(op))):
            require(not state.is_constant, f"its state '{state.name}' must be a variable")
            outputs.append(self.write(state) if state.is_variable else self.fresh(state))
        if definition.own_state is not None:
            key = "operator", self.graph.index, op.index
            operands.append(self.state(key, definition.own_state))
            outputs.append(self.update(key, self.current[key]))
        trims = []
        if definition.counted:
            require(max(definition.counted) < len(outputs), f"it has {len(outputs)} outputs")
            count = self.fresh(Operand(0, "count", np.dtype(np.int32), ()))
            for position in definition.counted:
                result, outputs[position] = outputs[position], self.fresh(outputs[position])
                trims.append(Operator(op.index, TRIM, (outputs[position], count), (result,), home=op.home))
            outputs.append(count)
        self.emit(op, operands, outputs)
        self.operators += trims

    def callees(self, op: Operator, arguments: Sequence[Operand]) -> tuple[list[Functionalized], list[Key], list[Key]]:
        """The operator's graphs, the states that they use, and those that they change."""
        require(op.graphs and None not in op.operands, "it lacks a graph or an input")
        callees = []
        for graph in op.graphs:
            require(len(graph.inputs) == len(arguments), f"graph {graph.index} takes {len(graph.inputs)} inputs")
            handles = {i: self.handles[x.index] for i, x in zip(graph.inputs, arguments) if x.index in self.handles}
            if (memo := (graph.index, *handles.items())) not in self.done:
                self.done[memo] = _Functionalizer(graph, handles, self.done).run()
            callees.append(self.done[memo])
            self.result.starts |= {k: v for k, v in callees[-1].starts.items() if k not in self.result.starts}
            self.result.once |= callees[-1].once
        keys = list(dict.fromkeys(key for callee in callees for key in (*callee.reads, *callee.writes)))
        return callees, keys, [key for key in keys if any(key in callee.writes for callee in callees)]

    def results(self, op: Operator, callees: Sequence[Functionalized]) -> list[Operand]:
        """The operator's outputs. Those that are handles become constants, and something else takes their place."""
        for callee in callees:
            require(len(callee.handles) == len(op.outputs), f"graph {callee.graph.index} has other outputs")
            require(callee.handles == callees[0].handles, "its branches give different variables")
        for x, key in zip(op.outputs, callees[0].handles):
            if key:
                self.name(x, key)
        return [self.fresh(self.operands[x.index]) if x.index in self.handles else self.write(x) for x in op.outputs]

    def call(self, op: Operator) -> None:
        callees, keys, written = self.callees(op, op.inputs[op.name in BRANCHES :])
        require(op.name != "IF" or len(callees) == 2, "it needs two branches")
        operands = [*map(self.read, op.inputs), *map(self.state, keys)]
        outputs = [*self.results(op, callees), *(self.update(key, self.current[key]) for key in written)]
        self.emit(replace(op, graphs=tuple(callee.widened(keys, written) for callee in callees)), operands, outputs)

    def loop(self, op: Operator) -> None:
        """The rewritten WHILE takes the first predicate and then its tensors, and gives the loop-carried ones.

        Its one graph is an iteration: from all the tensors to the next predicate and the loop-carried tensors.
        """
        require(len(op.graphs) == 2 and len(op.inputs) == len(op.outputs), "its inputs, outputs or graphs do not match")
        (test, body), keys, written = self.callees(op, op.inputs)
        require(len(test.handles) == 1 and not test.writes, "its condition must give one value and change no variable")
        require(body.handles == [self.handles.get(x.index) for x in op.inputs], "its body gives other variables")
        operands = [*map(self.read, op.inputs), *map(self.state, keys)]
        results, whole = self.results(op, [body]), body.widened(keys, keys)
        positions = [i for i in range(len(op.inputs)) if whole.inputs[i] != whole.outputs[i]]
        for i in sorted(set(range(len(op.inputs))) - set(positions)):
            self.emit(replace(op, graphs=()), [operands[i]], [results[i]])
        outputs = [*(results[i] for i in positions), *(self.update(key, self.current[key]) for key in written)]
        positions += [len(op.inputs) + keys.index(key) for key in written]

        predicate = self.fresh(Operand(0, "condition", np.dtype(np.bool_), ()))
        before, after = [*map(self.fresh, operands)], dict(zip(positions, map(self.fresh, outputs)))
        advance = update_rows(replace(whole, outputs=tuple(whole.outputs[i] for i in positions)))
        condition = Operator(op.index, CALL, (), (predicate,), graphs=(test.widened(keys, ()),), home=op.home)
        calls = (
            replace(condition, operands=tuple(before), outputs=tuple(after.values()), graphs=(advance,)),
            replace(condition, operands=tuple(after.get(i, x) for i, x in enumerate(before))),
        )
        table = {x.index: x for x in (*before, *after.values(), predicate)}
        iteration = Graph(
            "iteration",
            table,
            calls,
            tuple(x.index for x in before),
            tuple(x.index for x in (predicate, *after.values())),
        )
        self.emit(condition, operands, [predicate])
        self.emit(
            replace(op, graphs=(iteration,), options={"loop_carried": positions}), [predicate, *operands], outputs
        )
