"""Two BATCH_MATMUL around a SOFTMAX become ATTENTION, with the scales and masks between and the layouts before them."""

import math
from collections.abc import Collection
from contextlib import suppress
from itertools import dropwhile
from typing import NamedTuple

import numpy as np

from tflrun.compiler.patterns.matching import Matcher, Mismatch, Read, broadcasting, expect, fused, known, number
from tflrun.core.ir import Graph, Operand, Operator, Shape
from tflrun.kernels.strides import Axes, chain, collapse, dense, merged, row_major
from tflrun.ops import reference
from tflrun.ops.fused.attention import ATTENTION, LOWEST, MASK, causal_pattern

_MASKING = ("ADD", "SUB", "SELECT_V2")
_HIDDEN = -1e4  # a score this low gets the weight 0 beside any that is above -9,890
_ABSORBING = -1e30  # adding a score to this leaves it as it is
_LARGEST_HEAD = 256  # the kernels keep a query's sums in registers
_FEW_QUERIES, _MANY_KEYS = 16, 256  # there, two products keep more of a device busy than a walk along the keys


class _Mask(NamedTuple):
    read: Read
    number: float  # the factor of a mask that is added, or the score of a key that a selection hides
    scale: float  # of the scores, from the mask to the softmax
    keeps: bool | None = None  # for a selection, the condition that keeps a score


class _Scores(NamedTuple):
    product: Read
    scale: float
    masks: tuple[_Mask, ...]
    floor: float  # LiteRT's ADD and MUL turn -inf into the lowest float


def fuse_attention(graph: Graph, untouched: Collection[str], gpu: bool = False) -> Graph:
    m, shared = Matcher(graph, untouched), dict[object, Operand]()
    for last in m.named("BATCH_MATMUL"):
        for side in (0, 1):
            with suppress(Mismatch):
                m.put(last, *_attention(m, last, side, shared, gpu))
                break
    return m.rewritten()


def _parts(axes: Axes, shape: Shape) -> list[Axes]:
    """Those of the axes that make up each of `shape`."""
    return [known(chain([axis], axes)) for axis in zip(shape, row_major(shape))]


def _size(axes: Axes) -> int:
    return math.prod(length for length, _ in axes)


def _moves(axes: Axes) -> bool:
    return any(stride for _, stride in axes)


def _factor(op: Operator, side: int) -> tuple[Axes, tuple[int, int], tuple[int, int]]:
    """The axes of an input of BATCH_MATMUL: along the output's matrices, along its own side, and along the sum."""
    x = op.inputs[side]
    expect(x.dtype == np.float32 and x.size)
    matrices = broadcasting(x.shape[:-2], op.output.shape[:-2])
    own, depth = (x.shape[-2], x.shape[-1]), (x.shape[-1], 1)
    if bool(op.options.get(("adj_x", "adj_y")[side])) != bool(side):
        own, depth = depth, own
    return tuple((n, step * own[0] * depth[0]) for n, step in matrices), own, depth


def _scores(m: Matcher, read: Read, scale: float, clamped: bool = False, depth: int = 3) -> _Scores:
    inner, factor = m.unscaled(read)
    scale, clamped = scale * factor, clamped or inner.operand is not m.source(read).operand
    expect(scale > 0)
    if m.producer(inner, "BATCH_MATMUL"):
        return _Scores(inner, scale, (), LOWEST)
    expect(depth)
    if choice := m.arguments(inner, "SELECT_V2"):
        condition, kept, fill = choice
        if inverted := number(kept.operand) is not None:
            kept, fill = fill, kept
        value = (number(fill.operand) or 0) * float(np.float32(scale))
        expect(value <= _HIDDEN)
        found = _scores(m, kept, scale, clamped, depth - 1)
        floor = -math.inf if value == -math.inf and not clamped else found.floor
        return found._replace(masks=(*found.masks, _Mask(condition, value, scale, not inverted)), floor=floor)
    sums, differences = m.arguments(inner, "ADD"), m.arguments(inner, "SUB")
    for scores, mask in (*zip(sums, sums[::-1]), *zip(differences[:1], differences[1:])):
        with suppress(Mismatch):
            found = _scores(m, scores, scale, True, depth - 1)
            return found._replace(masks=(*found.masks, _Mask(mask, scale if sums else -scale, scale)))
    raise Mismatch


def _terms(masks: tuple[_Mask, ...]) -> tuple[tuple[float, bool | None], ...]:
    """As MASK takes them. A selection replaces a score, which an added number does only if it absorbs the score.

    Lowering the selections' fill that far shows in a row that hides all its keys, unless they all hold this one fill.
    A scaling between two masks shows there too, since LiteRT stops at the lowest float after each operator.
    """
    hiding = [*dropwhile(_is_bias, masks)]
    expect(len({mask.scale for mask in hiding}) <= 1)
    fills = {mask.number for mask in masks if mask.keeps is not None}
    if max(fills, default=_ABSORBING) > _ABSORBING:
        expect(len(fills) == 1 and all(mask.keeps is not None for mask in hiding))
    return tuple((mask.number if mask.keeps is None else min(mask.number, _ABSORBING), mask.keeps) for mask in masks)


def _is_bias(mask: _Mask) -> bool:
    """Whether it is added, and known to hide no key."""
    data = mask.read.operand.data
    return mask.keeps is None and data is not None and float(np.abs(data).max()) * abs(mask.number) < -_HIDDEN / 2


def _projection(m: Matcher, product: Read, shape: Shape, axis: int) -> tuple[Read, float]:
    """The queries for `axis` 1 and the keys for 2, as [heads, that axis, size], and the factor taken out of them."""
    op = m.producers[product.operand.index]
    keys_last = _parts(product.axes, shape)[2] == dense(op.output.shape[-1])
    side = int(keys_last == (axis == 2))
    (matrices, own, depth), other = _factor(op, side), (op.output.shape[-1 - side], 0)
    elements = merged([*matrices, other, own] if side else [*matrices, own, other])
    parts = _parts(known(chain(product.axes, elements)), shape)
    expect(not _moves(parts[3 - axis]))
    return m.unscaled(Read(op.inputs[side], merged([*parts[0], *parts[axis], depth])))


def _repeats(read: Read, shape: Shape) -> int:
    """How many neighbouring heads are one and the same."""
    heads = _parts(read.axes, shape)[0]
    return heads[-1][0] if heads and heads[-1][1] == 0 else 1


def _attention(m: Matcher, last: Operator, side: int, shared: dict[object, Operand], gpu: bool) -> list[Operator]:
    """`side` is the input of `last` that has the softmax."""
    expect(m.usable(last))
    (matrices, own, depth), (value_matrices, features, along_keys) = _factor(last, side), _factor(last, 1 - side)
    shape = heads, queries, keys = _size(matrices), own[0], depth[0]
    weights = m.source(Read(last.inputs[side], merged([*matrices, own, depth])))
    softmax = m.producer(weights, "SOFTMAX")
    expect(softmax and softmax.output.shape[-1] == keys > 1 and _parts(weights.axes, shape)[2] == dense(keys))
    assert softmax is not None
    scores = _scores(m, Read(softmax.inputs[0], weights.axes), softmax.options.get("beta", 0.0))
    (q, q_scale), (k, k_scale) = (_projection(m, scores.product, shape, axis) for axis in (1, 2))
    v = m.source(Read(last.inputs[1 - side], merged([*value_matrices, along_keys, features])))
    if (unscaled := m.unscaled(v))[1] == 1:  # one converter broadcasts by multiplying with ones
        v = unscaled[0]
    size, value_size = _size(q.axes) // (heads * queries), features[0]
    splits_keys = gpu and size % 4 == value_size % 4 == 0  # as `DecodingAttention` does
    expect(max(size, value_size) <= _LARGEST_HEAD and (queries >= _FEW_QUERIES or keys < _MANY_KEYS or splits_keys))

    # Heads that share their keys come as repeated keys, or as one head with the queries of all.
    group = math.gcd(_repeats(k, (heads, keys, size)), _repeats(v, (heads, keys, value_size)))
    k, v = (x.after([(heads // group, group * keys * n), (keys * n, 1)]) for x, n in ((k, size), (v, value_size)))
    shapes = [(heads // group, keys, size), (heads // group, keys, value_size)]
    rows = [_parts(q.axes, (heads, queries, size))[1], *(_parts(mask.read.axes, shape)[1] for mask in scores.masks)]
    joined = max((axes[0][0] for axes in rows if len(axes) == 2), default=1)
    shape = heads * joined, queries // joined, keys

    first = m.producers[scores.product.operand.index]
    inputs = [q.operand, k.operand, v.operand, *(mask.read.operand for mask in scores.masks)]
    replaced = m.covered(last, inputs, [first])
    mask, causal, before = _mask(m, scores, shape, replaced, shared)
    result = dense(last.output.size)
    if side:
        result = collapse((heads, value_size, queries), (queries * value_size, 1, value_size))
    options = {"scale": scores.scale * q_scale * k_scale, "causal": causal, "result": result}
    options["shapes"] = [(*shape[:2], size), *shapes, *([mask.shape] if mask else [])]
    reads = [q, k, v, *([Read.whole(mask)] if mask else [])]
    return [*before, fused(ATTENTION, replaced, reads, last.output, options)]


def _mask(
    m: Matcher, scores: _Scores, shape: Shape, replaced: tuple[Operator, ...], shared: dict[object, Operand]
) -> tuple[Operand | None, bool, list[Operator]]:
    """The sum of the masks unless it is not needed, whether it is causal, and the operator for it if that is new."""
    if not scores.masks:
        return None, False, []
    parts = [_parts(mask.read.axes, shape) for mask in scores.masks]
    varies = [any(_moves(axes[i]) for axes in parts) for i in range(3)]
    compact = tuple(length if kept else 1 for length, kept in zip(shape, varies))
    reads = [
        Read(mask.read.operand, merged([axis for part, kept in zip(axes, varies) if kept for axis in part]))
        for mask, axes in zip(scores.masks, parts)
    ]
    options = {"terms": _terms(scores.masks), "floor": scores.floor}
    key, before = (*(read.key for read in reads), *options.values(), compact), []
    if key not in shared:
        shared[key] = m.new_operand("mask", compact)
        masking = [op for op in replaced if op.name in _MASKING]
        before = [fused(MASK, masking, reads, shared[key], options)]
        if all(read.operand.is_constant for read in reads):
            (data,) = reference.evaluate(before.pop(), [read.operand.value for read in reads])
            shared[key] = m.operands[shared[key].index] = shared[key].holding(data)
    if (known_mask := shared[key].data) is not None:
        if not known_mask.any():
            return None, False, []
        seen = causal_pattern(*shape[1:])
        if shape[1] <= shape[2] and np.where(seen, known_mask == 0, known_mask <= _HIDDEN).all():
            return None, True, []
    return shared[key], False, before
