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

import numpy as np

from tflrun.core.extension import Extension
from tflrun.core.ir import Operand, Operator
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.model import Model
from tflrun.tasks.decoders.heads.base import Candidates, Head, cells, columns, corners, floats
from tflrun.tasks.decoders.heads.coco import COCO
from tflrun.tasks.media.pictures import Letterbox
from tflrun.tasks.media.pixels import Conventions

_ULTRALYTICS = Conventions("Ultralytics", 0, 255, Letterbox.CENTRED)
_YOLOX = Conventions("YOLOX", 0, 1, Letterbox.TOP_LEFT, bgr=True)
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))  # the strides of a model's feature maps
_MOST = 300
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL")
_NORMALISED = 8  # no normalised coordinate or offset from a cell is larger, and some coordinate in pixels is
_ROTATED = "tflrun does not decode rotated boxes"
_BODY = 17 * 3  # the numbers for COCO's keypoints


@dataclass(frozen=True, kw_only=True)
class Yolo(Head):
    transposed: bool = False  # whether the anchors run along the last axis
    first_class: int = 6  # where the class scores start: 4, or 5 behind an objectness. 6 if the boxes are final.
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
            return g.compare("GREATER", g("REDUCE_MAX", part(start, 2), [0, 1]), floats(g, _NORMALISED))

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
    keypoints, (rows, width) = export.keypoints if export else None, output.shape[1:]
    extras = prototypes.shape[mask_axis(prototypes, size)] if prototypes else math.prod(keypoints or [0])
    # As a head with final boxes. The other kinds change what differs.
    head = Yolo(
        conventions=_ULTRALYTICS,
        size=size,
        output=output,
        anchors=rows,
        classes=len(names) if export else 0,
        threshold=0.25,
        iou=None,
        most=rows,
        keypoints=keypoints,
        keypoint_names=export.keypoint_names if export else {},
        prototypes=prototypes,
        extras=width - 6,
    )
    if export and (export.task == "obb" or export.head == "RTDETRDecoder"):
        return replace(head, obstacle=_ROTATED if export.task == "obb" else "tflrun does not decode RT-DETR's head")
    counts = _pyramids(size).keys()
    gridded = [n for n in (rows, width) if n in counts or n / 3 in counts]
    fitted = [n for n, other in ((rows, width), (width, rows)) if export and other - extras - len(names) in (4, 5)]
    if export:  # the first exports of YOLOv10 and 26 do not say that they are end to end
        final = width == 6 + extras and (export.suppressed or not fitted or (rows == _MOST and not gridded))
    else:
        posed = not extras and width > 6 and (task == "pose" or width == 6 + _BODY)
        final = (posed or width == 6 + extras) and not gridded and (rows == _MOST or task != "auto")
    if final:
        return _completed(head)
    if not (fitted or gridded):
        return None
    anchors = max(set(fitted) & set(gridded) or fitted or gridded)
    head = replace(head, anchors=anchors, most=min(_MOST, anchors), transposed=anchors != rows, extras=extras)
    head = _with_scores(head, model, rows + width - anchors, names, task)
    return _completed(head) if head.classes > 0 and head.extras >= 0 else None


def _with_scores(head: Yolo, model: Model, width: int, names: Sequence[str], task: str) -> Yolo:
    """Which of an anchor's `width` numbers are its objectness and its class scores, and so which family it is."""
    operators, pyramids, rest = _last_operators(model, head.output), _pyramids(head.size), width - head.extras
    kinds = {op.name for op in operators}
    if head.anchors / 3 in pyramids or (model._export and rest == 5 + len(names)):
        return replace(head, first_class=5, classes=rest - 5, iou=0.45)
    head = replace(head, first_class=4, classes=rest - 4, iou=0.7)
    if model._export or head.prototypes:
        return head
    if "COS" in kinds:
        return replace(head, obstacle=_ROTATED)
    # YOLOv8 regresses the distances to a box's sides, and needs a SUB to decode them. YOLOX has none.
    if "SUB" not in kinds and task != "pose" and (width == 85 or not (head.transposed or width in (84, 5 + _BODY))):
        head = replace(head, conventions=_YOLOX, threshold=0.3, iou=0.45, by_class=False)
        return replace(head, first_class=5, classes=width - 5, strides=pyramids[head.anchors])
    sigmoids = [op.output.size // head.anchors for op in operators if _is_sigmoid(op, head.anchors)]
    classes = sigmoids[0] if sigmoids and sigmoids[0] <= width - 4 and len(names) != width - 4 else 0
    if classes == width - 5 and not head.transposed:  # an objectness that is always 1, as in YOLOv6
        return replace(head, first_class=5, classes=classes, iou=0.45)
    if not classes and (task == "pose" or (width == 5 + _BODY and len(names) == 1)):
        classes = len(names) or 1
    if not classes and width == 5 + _BODY and task == "auto" and not names:
        question = f"'{head.output.name}' holds a person's keypoints or {head.classes} classes"
        return replace(head, obstacle=f"{question}: --task pose or --task detect says which")
    return replace(head, classes=classes, extras=width - 4 - classes) if classes else head


def _is_sigmoid(op: Operator, anchors: int) -> bool:
    return op.name == "LOGISTIC" and op.output.rank == 3 and anchors in op.output.shape


def _pyramids(size: tuple[int, int]) -> dict[int, tuple[int, ...]]:
    """The strides that could tile an input, by their numbers of cells."""
    dividing = (strides for strides in _PYRAMIDS if math.gcd(*size) % strides[-1] == 0)
    return {sum(math.prod(size) // stride**2 for stride in strides): strides for strides in dividing}


def mask_axis(spec: TensorSpec, size: tuple[int, int]) -> int:
    """The axis of the prototypes in a map that has the input's proportions; 0 if it has not."""
    for axis, (rows, across) in ((3, spec.shape[1:3]), (1, spec.shape[2:])):
        if 1 < rows <= size[1] and rows * size[0] == across * size[1] and spec.shape[axis]:
            return axis
    return 0


def _completed(head: Yolo) -> Yolo:
    """With the meaning of its further numbers, and the names that its classes usually have."""
    head = replace(head, names=COCO if head.classes == len(COCO) else ())
    if head.prototypes:
        return replace(head, task="segment")
    if not head.extras or head.obstacle:
        return head
    numbers = 3 if head.extras % 3 == 0 else 2
    if not head.keypoints and head.extras % numbers:
        return replace(head, obstacle=f"{head.extras} numbers are left for keypoints; --labels counts the classes")
    names = ["person"] if head.extras == _BODY and head.classes <= 1 else ()
    return replace(head, task="pose", names=names, keypoints=head.keypoints or (head.extras // numbers, numbers))


def _last_operators(model: Model, output: TensorSpec) -> list[Operator]:
    """Those between the last layers with weights and the output, depth first: the box's before those of the scores."""
    producers, pending, found = model.graph.producers(), [output.index], []
    while pending:
        if (op := producers.pop(pending.pop(), None)) and op.name not in _LAYERS:
            found.append(op)
            pending += [x.index for x in reversed(op.inputs)]
    return found
