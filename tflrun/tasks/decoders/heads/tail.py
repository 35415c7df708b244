"""The operators that go behind a detector: decoding, thresholding and non-maximum suppression, all on the device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tflrun.core.extension import Extension
from tflrun.core.ir import Operand
from tflrun.model import Model
from tflrun.tasks.decoders.heads.base import Candidates, Head, columns, floats

_THINNEST = 0.25  # pixels. NON_MAX_SUPPRESSION would pick a box without area again and again.
_CLOSEST = 0.9999  # so would it any box, at a limit above the box's overlap with itself


class Kept(NamedTuple):
    """What the tail gives for one picture."""

    rows: np.ndarray  # the best first: corners in pixels of the input, score, class, extras
    best: float  # the best score, though it may be below the threshold
    ranges: np.ndarray  # for each of the model's outputs, its least and its largest value
    prototypes: np.ndarray | None  # as the model stores them

    @classmethod
    def of(cls, head: Head, arrays: Sequence[np.ndarray]) -> "Kept":
        """From the outputs of `extended`."""
        rows, figures = arrays[-2:]
        prototypes = arrays[-3] if head.prototypes else None
        return cls(rows[: int(figures[0])], float(figures[1]), figures[2:].reshape(-1, 2), prototypes)


def extended(model: Model, head: Head, keep_outputs: bool) -> Model:
    """With `keep_outputs`, the model's own outputs come before those of the tail."""
    g = Extension(model.graph)
    g.operators += model.graph.operators
    outputs = {spec.index: _real(g, g.operands[spec.index]) for spec in model.outputs}
    found = head.candidates(g, outputs)
    picks, count = _ranked(g, head, found) if head.iou is None else _suppressed(g, head, found)
    places = [found.corners, *filter(None, [found.extras])]
    boxes, *extras = _blended(g, head, found, picks, places) if head.blended else _rows(g, picks, places)
    labelled = _rows(g, g("RESHAPE", picks, [-1, 1]), [found.scores, g("CAST", found.classes, dtype=np.float32)])
    figures = [g("CAST", count, dtype=np.float32), g("REDUCE_MAX", found.scores, [0])]
    for spec in model.outputs:
        figures += [g(name, outputs[spec.index], np.arange(len(spec.shape))) for name in ("REDUCE_MIN", "REDUCE_MAX")]
    results = [g("RESHAPE", g.operands[x.index], x.shape) for x in [head.prototypes] if x]
    results += [g("CONCATENATION", boxes, *labelled, *extras, axis=1), g("PACK", *figures, values_count=len(figures))]
    indices = [spec.index for spec in model.outputs] * keep_outputs + [x.index for x in results]
    return model._with_graph(replace(g.graph, operands=g.operands, operators=(*g.operators,), outputs=(*indices,)))


def _real(g: Extension, x: Operand) -> Operand:
    return x if x.dtype == np.float32 else g("DEQUANTIZE" if x.scale else "CAST", x, dtype=np.float32)


def _rows(g: Extension, picks: Operand, tables: Sequence[Operand]) -> list[Operand]:
    return [g("GATHER", table, picks) for table in tables]


def _ranked(g: Extension, head: Head, found: Candidates) -> tuple[Operand, Operand]:
    """The anchors by their scores, and how many of them are above the threshold."""
    g.add("TOPK_V2", [found.scores, head.most], [g.tensor(np.float32), picks := g.tensor(np.int32)])
    above = g("CAST", g.compare("GREATER", found.scores, floats(g, head.threshold)), dtype=np.int32)
    return picks, g("SUM", above, [0])


def _suppressed(g: Extension, head: Head, found: Candidates) -> tuple[Operand, Operand]:
    """The anchors that greedy suppression keeps, and their count. Each class moves to its own part of the plane."""
    assert head.iou is not None
    starts, ends = (columns(g, found.corners, start, 2) for start in (0, 2))
    boxes = g("CONCATENATION", starts, g("MAXIMUM", ends, g("ADD", starts, floats(g, _THINNEST))), axis=1)
    if head.by_class and head.classes > 1:
        places = np.stack(np.divmod(np.arange(head.classes), math.isqrt(head.classes)) * 2, axis=1)
        boxes = g("ADD", boxes, g("GATHER", floats(g, places * 4 * max(head.size)), found.classes))
    sound = g.compare("GREATER", _areas(g, columns(g, boxes, 0, 2), columns(g, boxes, 2, 2)), floats(g, 0))  # not NaN
    scores = g("SELECT_V2", sound, found.scores, floats(g, -np.inf), dtype=np.float32)
    beyond = np.nextafter(np.float32(head.iou), np.float32(2))  # the operator suppresses at its limit, too
    limits = floats(g, np.clip(beyond, 1e-30, _CLOSEST)), floats(g, head.threshold)
    picks, count = g.tensor(np.int32), g.tensor(np.int32)
    g.add("NON_MAX_SUPPRESSION_V4", [boxes, scores, head.most, *limits], [picks, count])
    return picks, count


def _areas(g: Extension, starts: Operand, ends: Operand) -> Operand:
    return g("REDUCE_PROD", g("RELU", g("SUB", ends, starts)), [-1])


def _blended(g: Extension, head: Head, found: Candidates, picks: Operand, tables: Sequence[Operand]) -> list[Operand]:
    """For each pick, the weighted means of the rows of those candidates for which it is the first that they overlap."""
    starts, ends = (columns(g, found.corners, start, 2) for start in (0, 2))
    areas, column = _areas(g, starts, ends), g("RESHAPE", picks, [-1, 1])
    own_starts, own_ends, own_areas = _rows(g, column, [starts, ends, areas])
    common = _areas(g, g("MAXIMUM", own_starts, starts), g("MINIMUM", own_ends, ends))  # [picks, N]
    union = g("SUB", g("ADD", own_areas, areas), common)
    near = g.compare("GREATER", common, g("MUL", union, floats(g, head.iou)))
    near = g("LOGICAL_OR", near, g.compare("EQUAL", column, np.arange(head.anchors)))
    first = g.compare("EQUAL", g("ARG_MAX", near, 0, dtype=np.int32), np.arange(head.most)[:, None])
    counted = g(
        "LOGICAL_AND", g("LOGICAL_AND", near, first), g.compare("GREATER", found.scores, floats(g, head.threshold))
    )
    weights = g("SELECT_V2", counted, found.scores, floats(g, 0), dtype=np.float32)
    totals = g("SUM", weights, [1], keep_dims=True)
    return [g("DIV", g("BATCH_MATMUL", weights, table), totals) for table in tables]
