"""SPACE_TO_BATCH_ND, convolution, BATCH_TO_SPACE_ND becomes one dilated convolution.

With equal blocks and a stride of 1, neighbours within a phase are one block apart in the input. So the dilation
grows by the block, and the padding is the paddings, plus the convolution's own times the block, minus the crops.
A 1-D convolution is a 2-D one between two operators that add and drop an axis of length 1.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tflrun.compiler.passes.padding import CONVOLUTIONS, reading
from tflrun.core.ir import Graph, Operand, Operator, Shape
from tflrun.ops.linear.conv import conv_window
from tflrun.ops.linear.operands import is_hybrid
from tflrun.ops.spatial.parameters import block_and_margins
from tflrun.ops.windows import margins_of

_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")


def dilate(graph: Graph, untouched: Collection[str]) -> Graph:
    consumers = graph.consumers()
    replacements: dict[Operator, list[Operator]] = {}
    for op in graph.operators:
        if op.name != "SPACE_TO_BATCH_ND":
            continue
        chain = [op]
        while len(chain) < (3 if op.output.rank == 4 else 5):
            index = chain[-1].output.index
            if index in graph.outputs or len(consumers[index]) != 1 or consumers[index][0].inputs[0].index != index:
                break
            chain += consumers[index]
        else:
            if not any(link.name in untouched for link in chain) and (merged := _merged(chain)):
                replacements |= {link: [] for link in chain} | {chain[-1]: merged}
    return replace(graph, operators=tuple(new for op in graph.operators for new in replacements.get(op, [op])))


def _lifted(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis:])


def _merged(chain: list[Operator]) -> list[Operator] | None:
    first, conv, last = chain[0], chain[len(chain) // 2], chain[-1]
    source, result = first.inputs[0], last.output
    if conv.name not in CONVOLUTIONS or last.name != "BATCH_TO_SPACE_ND" or not (source.size and result.size):
        return None
    if is_hybrid(conv):  # it quantises each phase to its own range
        return None
    (block, paddings), (last_block, crops), window = (
        block_and_margins(first),
        block_and_margins(last),
        conv_window(conv),
    )
    if block != last_block or window.stride != (1, 1):
        return None
    margins = np.subtract(paddings, crops)

    def convolved(x: Operand, y: Operand, block: np.ndarray, margins: np.ndarray) -> Operator:
        down, across = (block * window.dilation).tolist()
        options = {**conv.options, "dilation_h_factor": down, "dilation_w_factor": across}
        output = replace(y, quantization=conv.output.quantization)
        return reading(
            replace(conv, outputs=(output,), options=options), x, margins + block[:, None] * margins_of(window)
        )

    if len(chain) == 3:
        return [convolved(source, result, np.array(block), margins)]
    for axis in (1, 2):
        inner = _lifted(first.output.shape, axis), _lifted(last.inputs[0].shape, axis)
        if {chain[1].name, chain[3].name} <= {*_RESHAPES} and inner == (conv.inputs[0].shape, conv.output.shape):
            x = replace(conv.inputs[0], shape=_lifted(source.shape, axis))
            y = replace(conv.output, shape=_lifted(result.shape, axis))
            return [
                replace(chain[1], name="RESHAPE", operands=(source,), outputs=(x,)),
                convolved(x, y, np.insert(block, axis - 1, 1), np.insert(margins, axis - 1, 0, axis=0)),
                replace(chain[3], name="RESHAPE", operands=(y,), outputs=(result,)),
            ]
    return None
