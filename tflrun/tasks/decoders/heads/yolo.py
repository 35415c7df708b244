"""YOLO's heads. Each has a row or a column for every anchor, with E further numbers for keypoints or a mask.

| Family | Shape | For an anchor |
|---|---|---|
| YOLOv8, 11 and their kin | [1, 4 + classes + E, cells] | centre, size, class scores |
| YOLOv5, v7 | [1, 3 * cells, 5 + classes + E] | centre, size, objectness, class scores |
| YOLOX | [1, cells, 5 + classes] | the same, as an offset from its cell and a logarithm unless it decodes them |
| End to end (v10, 26), or with NMS | [1, 300, 6 + E] | corners, score, class |

Exports also transpose these, and give pixels or normalise them. The tail tells which of the two from the values.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tflrun.core.extension import Extension
from tflrun.core.ir import Operand
from tflrun.metadata.labels import fitting
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.model import Model
from tflrun.tasks.decoders.heads.base import NORMALISED, Candidates, Head, cells, columns, corners, floats
from tflrun.tasks.decoders.heads.coco import COCO
from tflrun.tasks.media.pictures import Letterbox
from tflrun.tasks.media.pixels import Conventions

_ULTRALYTICS = Conventions("Ultralytics", 0, 255, Letterbox.CENTRED)
_YOLOX = Conventions("YOLOX", 0, 1, Letterbox.TOP_LEFT, bgr=True)
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))  # the strides of a model's feature maps
_MOST = 300
_BODY = 17 * 3  # the numbers for COCO's keypoints


@dataclass(frozen=True, kw_only=True)
class Yolo(Head):
    transposed: bool  # whether the anchors run along the last axis
    first_class: int  # where the class scores start: 4, or 5 behind an objectness. 6 if the boxes are final.
    extras: int = 0
    strides: tuple[int, ...] = ()  # of the feature maps, if the boxes may still be relative to their cells

    def candidates(self, g: Extension, outputs: Mapping[int, Operand]) -> Candidates:
        shape = self.output.shape
        table = g("RESHAPE", g("SLICE", outputs[self.output.index], [0, 0, 0], [1, -1, -1]), shape[1:])

        def part(start: int, count: int) -> Operand:
            """Each use gets a view of its own, which fuses into its reader."""
            if self.transposed:
                return g("TRANSPOSE", g("SLICE", table, [start, 0], [count, -1]), [1, 0])
            return columns(g, table, start, count)

        def in_pixels(start: int) -> Operand:
            return g.compare("GREATER", g("REDUCE_MAX", part(start, 2), [0, 1]), floats(g, NORMALISED))

        def choose(condition: Operand, *values: Operand) -> Operand:
            return g("SELECT_V2", condition, *values, dtype=np.float32)

        extras = part(shape[1 if self.transposed else 2] - self.extras, self.extras) if self.extras else None
        if self.iou is None:
            boxes = g("MUL", part(0, 4), choose(in_pixels(2), floats(g, [1] * 4), floats(g, self.size * 2)))
            scores, classes = (g("RESHAPE", part(i, 1), [-1]) for i in (4, 5))
            return Candidates(boxes, scores, g("CAST", g("ROUND", classes), dtype=np.int32), extras)
        if self.strides:
            grids = [cells(self.size, stride) for stride in self.strides]
            strides, decoded = floats(g, np.repeat(self.strides, [*map(len, grids)])[:, None]), in_pixels(0)
            centres = choose(decoded, part(0, 2), g("MUL", g("ADD", part(0, 2), floats(g, np.vstack(grids))), strides))
            sizes = choose(decoded, part(2, 2), g("MUL", g("EXP", part(2, 2)), strides))
        else:
            scale = choose(in_pixels(0), floats(g, [1, 1]), floats(g, self.size))
            centres, sizes = (g("MUL", part(start, 2), scale) for start in (0, 2))
        scores = g("REDUCE_MAX", part(self.first_class, self.classes), [1])
        scores = g("MUL", scores, g("RESHAPE", part(4, 1), [-1])) if self.first_class == 5 else scores
        classes = g("ARG_MAX", part(self.first_class, self.classes), 1, dtype=np.int32)
        return Candidates(corners(g, centres, sizes), scores, classes, extras)


def recognise(model: Model, size: tuple[int, int], task: str, labels: Sequence[str] | None) -> Yolo | None:
    """`task` and `labels` are the user's. They settle what the model's metadata and shapes leave open."""
    export, tables = model._export, [spec for spec in model.outputs if len(spec.shape) == 3 and all(spec.shape)]
    maps = [spec for spec in model.outputs if len(spec.shape) == 4 and mask_axis(spec, size)]
    if len(tables) != 1 or len(maps) > 1 or len(model.outputs) > 1 + len(maps):
        return None
    if export and export.task not in (None, "detect", "segment", "pose", "obb"):
        return None
    output, prototypes = tables[0], next(iter(maps), None)
    names = export.names if export else labels or model.labels_of(output) or ()
    keypoints = export.keypoints if export else None
    extras = prototypes.shape[mask_axis(prototypes, size)] if prototypes else math.prod(keypoints or [0])
    dividing = (strides for strides in _PYRAMIDS if math.gcd(*size) % strides[-1] == 0)
    pyramids = {sum(math.prod(size) // stride**2 for stride in strides): strides for strides in dividing}
    lengths = output.shape[1:]
    gridded = [n for n in lengths if n in pyramids or (n % 3 == 0 and n // 3 in pyramids)]
    facts: dict[str, Any] = dict(conventions=_ULTRALYTICS, size=size, output=output, threshold=0.25)
    facts |= dict(prototypes=prototypes, keypoint_names=export.keypoint_names if export else {})
    if export and (export.task == "obb" or export.head == "RTDETRDecoder"):
        kind = "rotated boxes" if export.task == "obb" else "RT-DETR's head"
        facts |= dict(anchors=0, classes=0, iou=None, most=0, transposed=False, first_class=0)
        return Yolo(**facts, obstacle=f"tflrun does not decode {kind}")

    if _is_final(model, lengths, extras, bool(gridded), task):
        facts |= dict(anchors=lengths[0], most=lengths[0], transposed=False, iou=None, first_class=6)
        return _completed(Yolo(**facts, classes=len(names), extras=lengths[1] - 6), keypoints)
    fitted = [n for n, other in (lengths, lengths[::-1]) if export and other - extras - len(names) in (4, 5)]
    if not (fitted or gridded):
        return None
    anchors = max(fitted or gridded)
    width, transposed = sum(lengths) - anchors, lengths[0] != anchors
    if not (extras or export) and (task == "pose" or (width == 5 + _BODY and len(names) == 1)):
        extras = width - 4 - (len(names) or 1)
    rest = width - extras
    first = next((n for n in (4, 5) if rest > n and fitting(names, rest - n)), None)
    if anchors not in pyramids and gridded and first != 4:  # three anchors for each cell
        first, facts["iou"] = 5, 0.45
    elif not (export or extras or rest == 4 + len(COCO) or _subtracts(model, output)) and (
        rest == 5 + len(COCO) or not transposed
    ):
        first = 5
        facts |= dict(conventions=_YOLOX, threshold=0.3, iou=0.45, by_class=False, strides=pyramids.get(anchors, ()))
    first = first or (5 if rest == 5 + len(COCO) else 4)
    if rest <= first or extras < 0:
        return None
    facts = dict(anchors=anchors, most=min(_MOST, anchors), iou=0.45 if first == 5 else 0.7) | facts
    head = Yolo(**facts, transposed=transposed, first_class=first, classes=rest - first, extras=extras)
    if not names and task == "auto" and transposed and not extras and width == 5 + _BODY:
        question = f"'{output.name}' holds a person's keypoints or {head.classes} classes"
        return replace(head, obstacle=f"{question}: --task pose or --task detect says which")
    return _completed(head, keypoints)


def mask_axis(spec: TensorSpec, size: tuple[int, int]) -> int:
    """The axis of the prototypes in a map that has the input's proportions; 0 if it has not."""
    for axis, (rows, across) in ((3, spec.shape[1:3]), (1, spec.shape[2:])):
        if 1 < rows <= size[1] and rows * size[0] == across * size[1] and spec.shape[axis]:
            return axis
    return 0


def _is_final(model: Model, lengths: Sequence[int], extras: int, gridded: bool, task: str) -> bool:
    """Whether the rows are corners, a score and a class."""
    (rows, width), export = lengths, model._export
    if export and export.suppressed:
        return width == 6 + extras
    if export:  # YOLOv10's first exports do not say so
        return width == 6 + extras and not gridded and len(export.names) + extras not in (width - 5, rows - 4)
    posed = not extras and width > 6 and (task == "pose" or width == 6 + _BODY)
    return (posed or width == 6 + extras) and not gridded and (rows == _MOST or task != "auto")


def _completed(head: Yolo, keypoints: tuple[int, int] | None) -> Yolo:
    """With the meaning of its further numbers, and COCO's names if it has as many classes."""
    if head.classes == len(COCO):
        head = replace(head, names=COCO)
    if head.prototypes:
        return replace(head, task="segment")
    if not head.extras:
        return head
    numbers = 3 if head.extras % 3 == 0 else 2
    if not keypoints and head.extras % numbers:
        return replace(
            head, obstacle=f"{head.extras} numbers are left for keypoints: --labels says how many are classes"
        )
    names = ["person"] if head.extras == _BODY and head.classes <= 1 else ()
    return replace(head, task="pose", names=names, keypoints=keypoints or (head.extras // numbers, numbers))


def _subtracts(model: Model, output: TensorSpec) -> bool:
    """Whether a SUB follows the last convolutions. A head that regresses distances to a box's sides needs one."""
    producers, pending = model.graph.producers(), [output.index]
    while pending:
        if (op := producers.pop(pending.pop(), None)) and op.name == "SUB":
            return True
        pending += [x.index for x in op.inputs] if op and op.name != "CONV_2D" else []
    return False
