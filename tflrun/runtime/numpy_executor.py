"""Runs a specialised graph on the host, by the operators' NumPy references."""

from collections.abc import Mapping

import numpy as np

from tflrun.core.ir import Graph
from tflrun.opencl.tensor import Tensor
from tflrun.ops import reference


class NumPyExecutor:
    """It holds no tensors of its own."""

    inputs: Mapping[int, Tensor] = {}
    outputs: Mapping[int, Tensor] = {}
    plan = None
    device_bytes = 0

    def __init__(self, graph: Graph, batch: int, carried: Mapping[int, int]) -> None:
        self._graph, self._batch, self._carried = graph, batch, carried

    def run(self, tensors: Mapping[int, Tensor], iterations: int = 1) -> Mapping[int, Tensor]:
        arrays = {index: tensors[index].read() for index in self._graph.inputs}
        for _ in range(iterations):
            samples = [reference.run(self._graph, [x[i, ...] for x in arrays.values()]) for i in range(self._batch)]
            results = dict(zip(self._graph.outputs, map(np.stack, zip(*samples))))
            arrays |= {before: results[after] for before, after in self._carried.items()}
        return {index: Tensor.of(result) for index, result in results.items()}
