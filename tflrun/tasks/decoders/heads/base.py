"""What a family of detectors has to say about its outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tflrun.core.extension import Extension
from tflrun.core.ir import Operand
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.tasks.media.pixels import Conventions


class Candidates(NamedTuple):
    """A row for each anchor, in float32."""

    corners: Operand  # [N, 4]: left, top, right and bottom, in pixels of the input
    scores: Operand  # [N]
    classes: Operand  # [N], in int32
    extras: Operand | None  # [N, E]: keypoints, or the coefficients of a mask


@dataclass(frozen=True, kw_only=True)
class Head:
    conventions: Conventions
    size: tuple[int, int]  # the input's width and height
    output: TensorSpec  # the one with the scores
    anchors: int
    classes: int
    threshold: float  # this and the next three are the makers' defaults
    iou: float | None  # None if the boxes are final
    most: int  # boxes for one picture
    by_class: bool = True  # whether a box suppresses only those of its own class
    blended: bool = False  # whether a box that is kept becomes the mean of those that it suppresses, weighted by score
    task: str = "detect"  # the fullest answer that it gives
    names: Sequence[str] = ()  # of the classes, if neither the model nor the user has any
    keypoints: tuple[int, int] | None = None  # how many, and whether each has 2 numbers or a score too
    keypoint_names: Mapping[int, Sequence[str]] = field(default_factory=dict)  # by class
    prototypes: TensorSpec | None = None  # of the masks
    obstacle: str | None = None  # why it cannot be decoded, with the option that would settle that

    def candidates(self, g: Extension, outputs: Mapping[int, Operand]) -> Candidates:
        """`outputs` are the model's as float32, by their tensors' indices."""
        raise NotImplementedError


def floats(g: Extension, value: object) -> Operand:
    return g.constant(value, np.float32)


def columns(g: Extension, x: Operand, start: int, count: int) -> Operand:
    return g("SLICE", x, [0, start], [-1, count])


def corners(g: Extension, centres: Operand, sizes: Operand) -> Operand:
    halves = g("MUL", sizes, floats(g, 0.5))
    return g("CONCATENATION", g("SUB", centres, halves), g("ADD", centres, halves), axis=1)


def cells(size: tuple[int, int], stride: int) -> np.ndarray:
    """[N, 2]: the column and the row of each cell of a feature map, row by row."""
    rows, across = np.indices((-(-size[1] // stride), -(-size[0] // stride)))
    return np.stack([across.ravel(), rows.ravel()], axis=1)
