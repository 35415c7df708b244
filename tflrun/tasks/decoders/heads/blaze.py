"""MediaPipe's detectors of faces, palms and people: [1, N, 4 + 2 * keypoints] and a logit for each of N anchors.

An anchor is only a point, the middle of a cell. The box's centre and the keypoints are pixels from there.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tflrun.core.extension import Extension
from tflrun.core.ir import Operand
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.model import Model
from tflrun.tasks.decoders.heads.base import Candidates, Head, cells, columns, corners, floats
from tflrun.tasks.media.pictures import Letterbox
from tflrun.tasks.media.pixels import Conventions

_PYRAMIDS = ({8: 2, 16: 6}, {8: 2, 16: 2, 32: 6}, {16: 2, 32: 6}, {4: 1})  # for each stride, the anchors in a cell
_KINDS = {  # by the numbers for an anchor. Left and right are the subject's.
    16: ("face", ("right eye", "left eye", "nose tip", "mouth", "right ear", "left ear")),
    18: ("palm", ("wrist", "index mcp", "middle mcp", "ring mcp", "pinky mcp", "thumb cmc", "thumb mcp")),
    12: ("person", ("hip centre", "body extent", "shoulder centre", "upper body extent")),
}


@dataclass(frozen=True, kw_only=True)
class Blaze(Head):
    regressors: TensorSpec
    points: np.ndarray  # [N, 2]: the anchors, in pixels

    def candidates(self, g: Extension, outputs: Mapping[int, Operand]) -> Candidates:
        count = self.regressors.shape[2] - 4
        table = g("RESHAPE", outputs[self.regressors.index], self.regressors.shape[1:])
        return Candidates(
            corners(g, g("ADD", columns(g, table, 0, 2), floats(g, self.points)), columns(g, table, 2, 2)),
            g("LOGISTIC", g("RESHAPE", outputs[self.output.index], [-1])),
            g.constant(np.zeros(self.anchors)),
            g("ADD", columns(g, table, 4, count), floats(g, np.tile(self.points, count // 2))),
        )


def recognise(model: Model, size: tuple[int, int]) -> Blaze | None:
    if len(model.outputs) != 2 or any(len(spec.shape) != 3 or spec.shape[0] != 1 for spec in model.outputs):
        return None
    scores, regressors = sorted(model.outputs, key=lambda spec: spec.shape[2])
    _, anchors, width = regressors.shape
    if scores.shape != (1, anchors, 1) or width not in _KINDS:
        return None
    layouts = (
        np.vstack([(cells(size, stride).repeat(count, axis=0) + 0.5) * stride for stride, count in pyramid.items()])
        for pyramid in _PYRAMIDS
    )
    if (points := next((points for points in layouts if len(points) == anchors), None)) is None:
        return None
    name, keypoint_names = _KINDS[width]
    mean, std = (0, 255) if (name, size) == ("palm", (192, 192)) else (127.5, 127.5)
    return Blaze(
        conventions=Conventions("MediaPipe", mean, std, Letterbox.WARPED),
        size=size,
        output=scores,
        anchors=anchors,
        classes=1,
        threshold=0.6 if anchors == len(cells(size, 4)) else 0.5,  # the full-range face detector's is higher
        iou=0.3,
        most=min(100, anchors),
        by_class=False,
        blended=True,
        names=[name],
        keypoints=(len(keypoint_names), 2),
        keypoint_names={0: keypoint_names},
        regressors=regressors,
        points=points,
    )
