"""A PAD of height and width in front of a convolution becomes that convolution's own padding."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tflrun.core.ir import Graph, Operand, Operator
from tflrun.ops.linear.conv import conv_window
from tflrun.ops.shape.movement import paddings_of
from tflrun.ops.windows import margins_of

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


def reading(conv: Operator, source: Operand, margins: np.ndarray) -> Operator:
    """`conv` on the elements of `source` with explicit padding. It keeps its own idea of their quantisation."""
    x = replace(source, quantization=conv.inputs[0].quantization)
    return replace(conv, operands=(x, *conv.operands[1:]), options={**conv.options, "padding": margins.tolist()})


def merge_padding(graph: Graph, untouched: Collection[str]) -> Graph:
    producers = graph.producers()

    def merged(op: Operator) -> Operator:
        pad = producers.get(op.inputs[0].index)
        if op.name not in CONVOLUTIONS or pad is None or pad.name != "PAD" or {op.name, pad.name} & {*untouched}:
            return op
        paddings = np.array(paddings_of(pad))
        if paddings[[0, 3]].any() or len(pad.inputs) > 2 or not pad.inputs[0].size or not op.output.size:
            return op
        return reading(op, pad.inputs[0], paddings[1:3] + margins_of(conv_window(op)))

    return replace(graph, operators=tuple(map(merged, graph.operators)))
