"""NON_MAX_SUPPRESSION_V4 and V5. Equal scores go to the earlier box.

A pick is tested against itself like any other box, so one without area is picked again and again, as in LiteRT.
"""

from typing import Any

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Position, Value, apply, constant
from tflrun.kernels.index.gather import counting, take
from tflrun.kernels.index.soft_nms import Decayed
from tflrun.kernels.index.sort import key_index, keys, search, sort
from tflrun.ops.registry import FLOAT, Lowering, define, same_types, single

_BAD_SIGMA = "soft_nms_sigma must not be negative"


def _outputs(op: Operator, indices: Any, scores: Any, count: Any) -> list[Any]:
    return [indices, scores, count] if len(op.inputs) == 6 else [indices, count]


def _infer(op: Operator) -> list[Shape]:
    boxes, scores, most, *thresholds = op.inputs
    same_types([boxes, scores, *thresholds])
    fits = scores.rank == 1 and boxes.shape == (scores.size, 4)
    require(fits, f"the boxes {list(boxes.shape)} do not fit the scores {list(scores.shape)}")
    require(all(x.size == 1 for x in thresholds), "the thresholds and sigma must be single numbers")
    wanted = single(most, "number of boxes")
    require(wanted >= 0, f"the number of boxes {wanted} must not be negative")
    return _outputs(op, (wanted,), (wanted,), ())


def _overlaps(boxes: np.ndarray, pick: np.ndarray) -> np.ndarray:
    areas, area = ((x[..., 2:] - x[..., :2]).prod(axis=-1) for x in (boxes, pick))
    sides = np.minimum(boxes[:, 2:], pick[2:]) - np.maximum(boxes[:, :2], pick[:2])
    common = np.maximum(sides, 0).prod(axis=1)
    return np.where((areas <= 0) | (area <= 0), 0, common / (areas + area - common))


def _reference(
    op: Operator, boxes: np.ndarray, scores: np.ndarray, _: np.ndarray, *thresholds: np.ndarray
) -> list[Any]:
    limit, least, sigma, *_rest = (np.float32(x.item()) for x in (*thresholds, np.zeros(())))
    require(not sigma < 0, _BAD_SIGMA)
    boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    left = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > least)]
    ranks, scores = scores[left], scores[left]  # a score below 0 rises when it decays, but keeps its rank
    indices, finals = np.zeros(op.output.size, np.int32), np.zeros(op.output.size, np.float32)
    count, most = 0, min(len(left), len(indices))
    while count < most and len(left):
        best = ranks.argmax()
        indices[count], finals[count], ranks[best] = left[best], scores[best], scores[best]
        shares = _overlaps(boxes[left], boxes[left[best]])
        if sigma > 0:
            scores = scores * np.exp(np.float32(-0.5) / sigma * shares * shares)
        kept = ~(shares >= limit) & (scores > least)
        left, ranks, scores, count = left[kept], np.minimum(ranks, scores)[kept], scores[kept], count + 1
    return _outputs(op, indices, finals, count)


def _lower(op: Operator, ctx: Lowering, boxes: Value, scores: Value, _: Value, *thresholds: Value) -> list[Value]:
    limit, least, sigma, *_rest = (x.reshape(()) for x in (*thresholds, constant(0, np.float32)))
    wanted = op.output.size
    if not wanted or not scores.size:
        zeros = [constant(0, dtype).broadcast((wanted,)) for dtype in (np.int32, np.float32)]
        return _outputs(op, zeros[0], zeros[1], constant(0, np.int32))
    listed = "x3 < 0 ? fail(flag) : x0 == 0 ? x1 : x0 == 1 ? x2 : x3"
    limits = ctx.store(apply(listed, np.float32, counting(3), limit, least, sigma, flag=ctx.error_flag(_BAD_SIGMA)))
    ordered = sort(keys(apply("x0 > x1 ? x0 : NAN", np.float32, scores, least), 0), ctx.store)
    pairs = boxes.reshape((scores.size, 2, 2))
    ends = pairs.slice(1, 0, 1), pairs.slice(1, 1, 1), Position.along(pairs.shape, 1)
    corners = ctx.store(apply("x2 ? MAX(x0, x1) : MIN(x0, x1)", np.float32, *ends))
    sorted_boxes = ctx.store(take(corners.reshape(boxes.shape), key_index(ordered)))
    picks = ctx.store(Decayed.of(ordered, sorted_boxes, limits, wanted))
    finals = apply("x0 >> 32 ? ranked_float(x0 >> 32) : 0", np.float32, picks)
    return _outputs(op, key_index(picks), finals, search(picks, ">", constant([2**32 - 1], np.uint64)))


for _name, _count in (("NON_MAX_SUPPRESSION_V4", 5), ("NON_MAX_SUPPRESSION_V5", 6)):
    define(
        _name,
        FLOAT,
        _infer,
        _reference,
        _lower,
        inputs=(_count, _count),
        host_inputs=(2,),
        result_type=lambda op: _outputs(op, *map(np.dtype, (np.int32, np.float32, np.int32))),
        remark="Of boxes with equal scores the earlier wins; LiteRT's choice is arbitrary.",
    )
