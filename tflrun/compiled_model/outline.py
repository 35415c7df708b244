"""What binding buffers needs to know of a graph. It is cached, since specialising a language model takes a second."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tflrun.compiler.passes.prune import prune
from tflrun.compiler.passes.specialize import Specialized, specialize
from tflrun.core.ir import Graph, Operand, dtype_named
from tflrun.runtime.session import Session


@dataclass(frozen=True)
class Result:
    """An output of the file's graph, in the specialised one."""

    index: int
    shape: Sequence[int]
    dtype: str
    needs: int | None  # if an operator computes it: a bit for each of the graph's inputs that it depends on


class Outline:
    """For a graph with its inputs' present shapes. `results` is empty if their shapes depend on data."""

    def __init__(self, session: Session) -> None:
        self._session, plans = session, session.backend.plans
        self.key = plans.key(session.graph, session.shapes) if session.device else None
        facts = plans.recall(self.key) or self._work_out()
        self.is_static, self.is_stateless, self._inputs, results = facts
        self.results = {index: Result(*result) for index, *result in results}

    def output(self, index: int) -> Operand:
        """With its shape, or the file's if that depends on data."""
        if (result := self.results.get(index)) is None:
            return self._session.operand(index)
        return replace(self._session.graph.operands[index], shape=tuple(result.shape), dtype=dtype_named(result.dtype))

    def needed_inputs(self, outputs: Sequence[int]) -> list[int]:
        needs = [self.results[index].needs or 0 for index in outputs]
        return [index for bit, index in enumerate(self._inputs) if any(mask >> bit & 1 for mask in needs)]

    def graph(self, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
        """The part of the specialised graph between these of its tensors."""
        return prune(replace(self._specialized.graph, inputs=tuple(inputs), outputs=tuple(outputs)))

    @cached_property
    def _specialized(self) -> Specialized:
        staged, kinds = self._session.prepare()
        return specialize(staged.graph, {i: x[0] for i, x in kinds.items()}, {}, {i: x[1] for i, x in kinds.items()})

    def _work_out(self) -> list[Any]:
        session, found = self._session, self._specialized
        graph, is_static, functional = found.graph, not found.pending and not found.blocking, session.functional
        inputs, needs = [*dict.fromkeys(graph.inputs)], _needs(graph)
        pairs = zip(session.graph.outputs, map(graph.operands.__getitem__, graph.outputs)) if is_static else ()
        results = [(index, x.index, [*map(int, x.shape)], x.dtype.name, needs.get(x.index)) for index, x in pairs]
        facts = [is_static, not functional.reads and not functional.writes, inputs, results]
        if not (functional.reads or functional.once):  # else it depends on variables, or has to initialise them
            session.backend.plans.remember(self.key, facts)
        return facts


def _needs(graph: Graph) -> Mapping[int, int]:
    given, needs = {index: 1 << bit for bit, index in enumerate(dict.fromkeys(graph.inputs))}, dict[int, int]()
    for op in graph.operators:
        mask = 0
        for x in op.inputs:
            mask |= given.get(x.index) or needs.get(x.index, 0)
        needs |= {x.index: mask for x in op.outputs}
    return needs
