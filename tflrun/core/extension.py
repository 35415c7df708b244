"""Adding operators to a graph, before or behind its own."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tflrun.core.ir import Graph, Operand, Operator, Shape


class Extension:
    """Operators that are added to a graph. A new tensor has a type, and gets its shape when the graph is planned."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.operands, self.operators = graph, dict(graph.operands), list[Operator]()
        self._numbered = len(graph.operators)

    def tensor(self, dtype: DTypeLike, shape: Shape = (), stored: np.ndarray | None = None) -> Operand:
        index = len(self.operands)
        self.operands[index] = Operand(index, f"added_{index}", np.dtype(dtype), shape, stored=stored)
        return self.operands[index]

    def constant(self, value: Any, dtype: DTypeLike = np.int32) -> Operand:
        return self.tensor(dtype, np.shape(value), np.asarray(value, dtype))

    def add(self, name: str, inputs: list[Any], outputs: list[Operand], *graphs: Graph, **options: Any) -> None:
        """An input that is no operand becomes an int32 constant."""
        operands = tuple(x if isinstance(x, Operand) else self.constant(x) for x in inputs)
        op = Operator(self._numbered, name, operands, tuple(outputs), options, graphs=graphs, home=self.graph.index)
        self.operators.append(op)
        self._numbered += 1

    def __call__(self, name: str, *inputs: Any, dtype: DTypeLike | None = None, **options: Any) -> Operand:
        """The one result of an operator, which by default has the type of its first input."""
        self.add(name, [*inputs], [result := self.tensor(dtype or inputs[0].dtype)], **options)
        return result

    def compare(self, name: str, *inputs: Any) -> Operand:
        return self(name, *inputs, dtype=np.bool_)

    def feed(self, given: Operand, value: Operand) -> None:
        """Make `value` what was an input of the graph."""
        self.add("RESHAPE", [value, given.shape], [self.operands[given.index]])
