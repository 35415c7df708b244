"""Marks as `bit_exact` each depthwise convolution whose result reaches a hybrid layer.

The hybrid layer's quantisation can turn a difference in the last bit into a whole step.
"""

from collections.abc import Collection
from dataclasses import replace

from tflrun.core.ir import Graph
from tflrun.ops.linear.operands import is_hybrid

_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")


def mark_bit_exact(graph: Graph, untouched: Collection[str]) -> Graph:
    quantised, operators = set[int](), []
    for op in reversed(graph.operators):
        reaches = any(x.index in quantised for x in op.outputs)
        if reaches or (op.name in _LAYERS and is_hybrid(op)):
            quantised.update(x.index for x in op.inputs)
        operators.append(replace(op, bit_exact=True) if reaches and op.name == "DEPTHWISE_CONV_2D" else op)
    return replace(graph, operators=tuple(reversed(operators)))
