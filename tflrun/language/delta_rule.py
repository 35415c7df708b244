"""LiteRT-LM's custom operator `gated_delta_update`, the linear attention of Qwen 3.5, as builtin operators.

For each token, a head's state S decays by exp(g), and then gains the outer product of k and u = beta (v - k S). The
token's result is q S. The u of all tokens are found at once from a triangular system, so a prefill needs no loop.
"""

from functools import partial

import numpy as np

from tflrun.core.extension import Extension
from tflrun.core.ir import Operand, Operator


def is_delta_rule(op: Operator) -> bool:
    """In the form that the exporter writes: float32, with the axes batch, head and token first."""
    if op.name != "gated_delta_update" or len(op.inputs) != 6:
        return False
    operands = op.inputs + op.outputs
    static = all(x.dtype == np.float32 and x.size and -1 not in (x.shape_signature or ()) for x in operands)
    return static and [x.rank for x in operands] == [4, 4, 4, 3, 3, 4, 4, 4]


def expand(g: Extension, op: Operator) -> None:
    queries, keys, values, betas, gates, state = op.inputs
    (batch, heads, length, _), key_heads = values.shape, keys.shape[1]
    product, times = partial(g, "BATCH_MATMUL"), partial(g, "MUL")
    if heads != key_heads:
        queries, keys = (g("GATHER", x, np.arange(heads) * key_heads // heads, axis=1) for x in (queries, keys))
    betas, gates = (g("RESHAPE", x, [batch, heads, length, 1]) for x in (betas, gates))
    from_start = g("EXP", g("CUMSUM", gates, 2) if length > 1 else gates)
    updates = times(g("SUB", values, times(product(keys, state), from_start)), betas)
    if length == 1:
        state = g("ADD", times(state, from_start), times(g("RESHAPE", keys, [batch, heads, -1, 1]), updates))
        result = product(queries, state)
    else:
        # The decay from the column's token to the row's. Differences of the sums from the start would cancel.
        decays = g("EXP", g("CUMSUM", times(gates, g.constant(np.tri(length, k=-1), np.float32)), 2))
        decays = times(decays, g.constant(np.tri(length), np.float32))
        overlaps = times(times(product(keys, keys, adj_y=True), decays), betas)
        updates = product(_inverse(g, overlaps, length), updates)
        shares = times(product(queries, keys, adj_y=True), decays)
        result = g("ADD", times(product(queries, state), from_start), product(shares, updates))
        to_end, whole = (g("SLICE", x, [0, 0, length - 1, 0], [-1] * 4) for x in (decays, from_start))
        gains = product(times(g("TRANSPOSE", keys, [0, 1, 3, 2]), to_end), updates)
        state = g("ADD", times(state, whole), gains)
    g.feed(op.outputs[0], result)
    g.feed(op.outputs[1], state)


def _inverse(g: Extension, x: Operand, length: int) -> Operand:
    """Of the identity plus what `x` has below its diagonal. Each round doubles the size of the inverted blocks."""
    rows, columns = np.indices((length, length))
    inverse = g.constant(np.eye(length), np.float32)
    for level in range((length - 1).bit_length()):
        corners = g("MUL", x, g.constant(((rows ^ columns) >> level == 1) & (rows > columns), np.float32))
        inverse = g(
            "SUB", inverse, g("BATCH_MATMUL", inverse, g("BATCH_MATMUL", corners, inverse)) if level else corners
        )
    return inverse
