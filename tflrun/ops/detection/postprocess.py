"""TFLite_Detection_PostProcess: decode boxes against anchors, then suppress those that overlap better ones.

Equal scores go to the lower class, then to the lower anchor.
"""

from dataclasses import dataclass

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Position, Value, apply, constant
from tflrun.kernels.index.gather import Gather
from tflrun.kernels.index.nms import Suppressed
from tflrun.kernels.index.sort import key_index, keys, sort
from tflrun.kernels.window.pad import pad
from tflrun.ops.elementwise.convert import dequantized
from tflrun.ops.reduce.axes import reduce_axis
from tflrun.ops.registry import Lowering, define, flexible_options

POST_PROCESS = "TFLite_Detection_PostProcess"
_DTYPES = ("float32", "uint8")
_BAD_BOX = "an anchor has a negative height or width"


@dataclass(frozen=True)
class _Options:
    detections: int
    categories: int  # classes that the fast mode reports for each box
    per_class: int
    classes: int
    regular: bool
    min_score: np.float32
    max_overlap: np.float32
    scales: np.ndarray  # of y, x, height and width

    @property
    def slots(self) -> int:
        return self.detections * self.categories


def options_of(op: Operator) -> _Options:
    with flexible_options(op) as given:
        detections = int(given["max_detections"])
        return _Options(
            detections,
            int(given["max_classes_per_detection"]),
            min(int(given.get("detections_per_class", 100)), detections),
            int(given["num_classes"]),
            bool(given.get("use_regular_nms", False)),
            np.float32(given.get("nms_score_threshold", 0)),
            np.float32(given["nms_iou_threshold"]),
            np.array([given[f"{name}_scale"] for name in "yxhw"], np.float32),
        )


def class_count(op: Operator | None) -> int | None:
    """How many classes an operator tells apart, if it is this one."""
    return options_of(op).classes if op and op.name == POST_PROCESS else None


def _infer(op: Operator) -> list[Shape]:
    options, (boxes, scores, anchors) = options_of(op), op.inputs
    count = anchors.shape[:1]
    fits = boxes.rank == scores.rank == 3 and boxes.shape[:2] == scores.shape[:2] == (1, *count) and anchors.size
    require(
        fits and boxes.shape[2] >= 4 and anchors.shape[1:] == (4,),
        f"boxes {list(boxes.shape)}, scores {list(scores.shape)} and anchors {list(anchors.shape)} do not fit together",
    )
    require(
        scores.shape[2] - options.classes in (0, 1),
        f"the scores {list(scores.shape)} do not fit {options.classes} classes",
    )
    counts = options.detections, options.categories, options.classes, options.per_class if options.regular else 1
    require(min(counts) >= 1, "the counts of detections and classes must be at least 1")
    require(0 < options.max_overlap <= 1, f"nms_iou_threshold is {options.max_overlap}, which is not in (0, 1]")
    return [(1, options.slots, 4), (1, options.slots), (1, options.slots), (1,)]


def _survivors(corners: np.ndarray, scores: np.ndarray, wanted: int, options: _Options) -> list[int]:
    order = np.argsort(-scores, kind="stable")
    order, kept = order[scores[order] >= options.min_score], list[int]()
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    while len(order) and len(kept) < wanted:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(corners[best, 2:], corners[order, 2:]) - np.maximum(corners[best, :2], corners[order, :2])
        common = np.maximum(sides, 0).prod(axis=1)
        order = order[~(common / (areas[best] + areas[order] - common) > options.max_overlap)]
    return kept


def _reference(op: Operator, *arrays: np.ndarray) -> list[np.ndarray]:
    options = options_of(op)
    boxes, scores, anchors = (operand.dequantize(x) for operand, x in zip(op.inputs, arrays))
    scores, offsets = scores[0, :, -options.classes :], boxes[0, :, :4].astype(np.float64) / options.scales
    centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
    halves = (0.5 * np.exp(offsets[:, 2:]) * anchors[:, 2:]).astype(np.float32)
    corners = np.hstack([centres - halves, centres + halves])
    require(not (corners[:, :2] > corners[:, 2:]).any(), _BAD_BOX)
    if options.regular:
        found = [
            (box, c)
            for c in range(options.classes)
            for box in _survivors(corners, scores[:, c], options.per_class, options)
        ]
        found = sorted(found, key=lambda pair: -scores[pair])[: options.detections]
        count, slots = len(found), dict(enumerate(found))
    else:
        kept = _survivors(corners, np.fmax.reduce(scores, axis=1), options.detections, options)
        ranked = np.argsort(-scores[kept], axis=1, kind="stable")[:, : options.categories]
        count, slots = (
            len(kept),
            {i * options.categories + j: (kept[i], int(c)) for (i, j), c in np.ndenumerate(ranked)},
        )
    results = [np.zeros(operand.shape, np.float32) for operand in op.outputs[:3]]
    for slot, (box, category) in slots.items():
        results[0][0, slot], results[1][0, slot], results[2][0, slot] = corners[box], category, scores[box, category]
    return [*results, np.array([count])]


def _decoded(ctx: Lowering, options: _Options, boxes: Value, anchors: Value) -> Value:
    """[anchors, 4] corners. The arithmetic is in doubles where the device has them."""
    count = anchors.shape[0]

    def halves(x: Value) -> list[Value]:
        """Its first and last two columns, each once for either corner."""
        return [x.slice(1, start, 2).reshape((x.shape[0], 1, 2)).broadcast((count, 2, 2)) for start in (0, 2)]

    (shift, stretch), (centre, size) = halves(boxes), halves(anchors)
    shift_scale, stretch_scale = halves(constant(options.scales[None]))
    middle = apply("(precise)x0 / x1 * x2 + x3", np.float32, shift, shift_scale, size, centre, cost=20)
    half = apply("exp((precise)x0 / x1) / 2 * x2", np.float32, stretch, stretch_scale, size, cost=50)
    expression = "x0 - x1 > x0 + x1 ? fail(flag) : x2 ? x0 + x1 : x0 - x1"
    corners = apply(
        expression, np.float32, middle, half, Position.along((count, 2, 2), 1), flag=ctx.error_flag(_BAD_BOX)
    )
    return ctx.store(corners.reshape((count, 4)))


def _lower(op: Operator, ctx: Lowering, *values: Value) -> list[Value]:
    options, count = options_of(op), op.inputs[2].shape[0]
    boxes, scores, anchors = values
    boxes = dequantized(op.inputs[0], boxes.reshape(boxes.shape[1:]))
    scores = scores.reshape(scores.shape[1:]).slice(1, scores.columns - options.classes, options.classes)
    scores = dequantized(op.inputs[1], scores)
    corners = _decoded(ctx, options, boxes, dequantized(op.inputs[2], anchors))

    def rows(table: Value, key: Value) -> Value:
        """The row of `table` at each key's index, or its first for a key without a score."""
        index = apply("x0 >> 32 ? (int)~(uint)x0 : 0", np.int32, key).reshape((key.size, 1))
        return Gather((key.size, table.columns), table.dtype, (table, index), None)

    if options.regular:
        sets, wanted = scores.transpose((1, 0)), options.per_class
    else:
        best = reduce_axis(ctx, scores.reshape((*scores.shape, 1)), "fmax(a, b)", -np.inf)
        sets, wanted = ctx.store(best).reshape((1, count)), options.detections
    lists = sort(keys(apply("x0 >= least ? x0 : NAN", np.float32, sets, least=options.min_score), 1), ctx.store)
    inputs = lists, rows(corners, lists)
    kept: Value = ctx.store(Suppressed((sets.shape[0], wanted), lists.dtype, inputs, float(options.max_overlap)))

    if options.regular:
        merged = pad(kept.reshape((kept.size, 1)), [(0, max(options.detections - kept.size, 0)), (0, 0)])
        by_place = apply("x0 >> 32 << 32 | ~(uint)x1", np.uint64, merged, Position.along(merged.shape, 0))
        ranked = (
            sort(by_place.reshape((1, merged.size)), ctx.store)
            .slice(1, 0, options.detections)
            .reshape((options.detections, 1))
        )
        kept = ctx.store(apply("x1 >> 32 ? x0 : 0", np.uint64, rows(merged, ranked), ranked))
        category: Value = apply(f"x0 / {wanted}", np.int32, key_index(ranked))
        spare = [(0, options.slots - options.detections), (0, 0)]
    else:
        kept, shown = kept.reshape((wanted, 1)), min(options.categories, options.classes)
        ranked = sort(keys(rows(scores, kept), 1), ctx.store).slice(1, 0, shown)
        category, spare = key_index(ranked), [(0, 0), (0, options.categories - shown)]

    def reported(value: Value, *axes: int) -> Value:
        present = kept.reshape(kept.shape + (1,) * len(axes))
        result = apply("x1 >> 32 ? x0 : 0", np.float32, value.broadcast(ranked.shape + axes), present)
        return pad(result, spare + [(0, 0)] * len(axes))

    found = apply("x0 >> 32 != 0", np.float32, kept).reshape((1, kept.size, 1))
    return [
        reported(rows(corners, kept).reshape((kept.size, 1, 4)), 4),
        reported(category),
        reported(apply("ranked_float(x0 >> 32)", np.float32, ranked)),
        reduce_axis(ctx, found, "a + b", 0),
    ]


def _refuses(op: Operator) -> str | None:
    return next((x.dtype.name for x in op.inputs if x.dtype.name not in _DTYPES), None)


define(
    POST_PROCESS,
    _DTYPES,
    _infer,
    _reference,
    _lower,
    inputs=(3, 3),
    result_type=lambda op: np.dtype(np.float32),
    refuses=_refuses,
    builtin=False,
)
