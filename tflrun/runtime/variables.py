"""The state that a model keeps from one invocation to the next."""

from functools import cached_property

from tflrun.compiler.passes.functionalize import Key, functionalize, variable_key
from tflrun.compiler.passes.support import check_support
from tflrun.core.ir import Graph
from tflrun.errors import Error
from tflrun.opencl.tensor import Tensor


class Variables:
    """Variable tensors and resource variables, which the `entries` share. One that `values` lacks is at its start."""

    def __init__(self, entries: list[Graph]) -> None:
        self._entries = entries
        self.values: dict[Key, Tensor] = {}
        self.initialised: set[int] = set()  # the graphs that a CALL_ONCE has run

    def reset(self, graph: Graph | None = None) -> None:
        """Start the variable tensors anew, those of one graph or all. Resource variables stay, as in LiteRT."""
        start = ("tensor",) if graph is None else variable_key(graph, 0)[:2]
        for key in [key for key in self.values if key[: len(start)] == start]:
            del self.values[key]

    @cached_property
    def changing(self) -> set[Key]:
        """What some invocation can change."""
        keys: set[Key] = set()
        for graph in self._entries:
            try:
                check_support(graph)
                keys |= functionalize(graph).writes.keys()
            except Error:
                continue  # it will never run
        return keys
