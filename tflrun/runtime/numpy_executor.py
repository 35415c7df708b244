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

    def __init__(self, graph: Graph, batch: int) -> None:
        self._graph, self._batch = graph, batch

    def run(self, tensors: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        arrays = [tensors[index].read() for index in self._graph.inputs]
        samples = [reference.run(self._graph, [x[i, ...] for x in arrays]) for i in range(self._batch)]
        return {index: Tensor.of(np.stack(results)) for index, results in zip(self._graph.outputs, zip(*samples))}
