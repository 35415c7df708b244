"""Known LiteRT bugs in layers with weights, most of them with packed weights or dynamic-range quantisation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tflrun.core.ir import Operator
from tflrun.ops.linear.hybrid import channel_first
from tflrun.ops.linear.operands import block_size, is_hybrid, scales_of
from tflrun.ops.linear.transpose_conv import convolution_order
from tflrun.ops.recurrent.operators import arranged, layers_of
from tflrun.verify.litert_bugs.base import Arrays, KnownBug
from tflrun.verify.litert_bugs.sums import float16_products


def layer(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    """`inputs` start with the activations and the weights."""
    x, weights = inputs[:2]
    in_sse = op.name == "FULLY_CONNECTED" or (op.name == "CONV_2D" and len(weights) % 4)
    if is_hybrid(op) and in_sse and not channel_first(op) and (weights.view(np.int8) == -128).any():
        return KnownBug("LiteRT's x86-64 kernel gives the wrong sign to products of the weight -128")
    if (bug := _misread_weights(op) or float16_products(op, inputs, results)) or not is_hybrid(op):
        return bug
    if op.name == "BATCH_MATMUL":
        rows = ~np.isfinite(x).all(axis=-2 if op.options.get("adj_x") else -1)
        return _no_range(op, [np.broadcast_to(rows, results[0].shape[:-1])], results)
    samples = results[0].size // len(weights) if op.name == "FULLY_CONNECTED" else len(x)
    return _no_range(op, [~np.isfinite(x).reshape(samples, -1).all(axis=1)], results)


def _misread_weights(op: Operator) -> KnownBug | None:
    weights, depthwise = op.inputs[1], op.name == "DEPTHWISE_CONV_2D"
    unpacks = op.inputs[0].dtype == np.int8 if depthwise else (op.name, weights.packed) != ("CONV_2D", "int2")
    if weights.packed and not unpacks and (depthwise or is_hybrid(op)):
        return KnownBug("LiteRT reads these packed weights as bytes, beyond their end")
    if is_hybrid(op) and depthwise and len(scales_of(weights)) < weights.shape[-1]:
        return KnownBug("LiteRT reads a scale for each channel, beyond the only one")
    if is_hybrid(op) and weights.sparsity and op.name == "FULLY_CONNECTED":
        levels = weights.sparsity["dim_metadata"]
        if math.prod(level.get("dense_size", 0) for level in levels[2:]) != 16 or levels[-1].get("dense_size") != 16:
            return KnownBug("LiteRT takes all sparse weights of a dynamic-range layer for blocks of 1 by 16")
    return None


def _no_range(op: Operator, affected: Sequence[Any], results: Arrays) -> KnownBug | None:
    """For a layer that quantises float activations of which some are not finite.

    `affected` says for each result which of its equal runs of elements follow from such a sample.
    """
    if {x.dtype.kind for x in op.inputs} == {"f"}:
        return None
    masks = [samples.repeat(y.size // samples.size).reshape(y.shape) for samples, y in zip(affected, results)]
    return KnownBug("how LiteRT quantises activations with a NaN or an infinity depends on where that is", masks)


def transposed_convolution(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    return layer(convolution_order(op), [inputs[2], inputs[1]], results)


def batch_matmul(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    """LiteRT steps through the scales of the input and the sums of the weights as if each batch axis were the last."""
    a, b = (operand.shape[:-2] for operand in op.inputs)
    if a and b[-1:] == (1,) and not op.options.get("adj_x"):
        a = a[:-1]
    offsets = op.options.get("asymmetric_quantize_inputs")
    if is_hybrid(op) and any(sum(n > 1 for n in shape) > 1 for shape in ((a, b) if offsets else (a,))):
        return KnownBug("with several batch axes, LiteRT takes other rows' scales")
    return layer(op, inputs, results)


def embedding(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    table = op.inputs[1]
    if table.packed and (block_size(table) or table.size // table.shape[0]) % (4 if table.packed == "int2" else 2):
        return KnownBug("LiteRT misreads packed rows that start inside a byte")
    return None


def svdf(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    return _no_range(op, [~np.isfinite(inputs[0]).all(axis=1)] * len(results), results)


def recurrent(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    """A NaN affects its whole sequence, since the state carries it into the first steps of the next invocation."""
    if op.options.get("kernel_type") or not op.inputs[0].size:
        return None
    given, affected = dict(zip(op.operands, inputs)), []
    for direction in layers_of(op):
        rows = [direction.by_time(given[x]) for x in (direction.x, direction.aux) if x]
        rows += [given[state].reshape(1, direction.sizes.sequences, -1) for state in direction.states]
        sequences = np.any([~np.isfinite(x).all(axis=(0, 2)) for x in rows], axis=0)
        output = np.empty(direction.shape, bool)
        direction.by_time(output)[...] = sequences[:, None]
        affected.append([output, *[sequences] * len(direction.states)])
    return _no_range(op, arranged(op, affected, lambda parts: np.concatenate(parts, axis=-1)), results)


def bidirectional(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    forward, reason = layers_of(op)[0], "LiteRT steps through a tensor by the row length of another"
    (sequences, steps, gates, _, _), quantized = forward.sizes, forward.gates[0].weights.dtype.kind != "f"
    if gates > 1:
        wrong = op.options.get("merge_outputs") and not forward.time_major and sequences > 1
    elif quantized and forward.time_major:
        wrong, reason = steps > 1, "LiteRT goes through the sequence once for each of its steps"
    elif quantized and op.optional(9) and not forward.aux:
        wrong, reason = True, "LiteRT ignores the second input"
    else:
        wrong = (quantized or forward.time_major) and forward.aux and forward.aux.shape != forward.x.shape
    return KnownBug(reason) if wrong else recurrent(op, inputs, results)
