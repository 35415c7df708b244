"""MediaPipe's landmark models. Each takes one upright face, hand or person that fills its input.

Its outputs include the landmarks as (x, y, z) in pixels of the input, and then whether the subject is there at all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.tasks.decoders import skeletons
from tflrun.tasks.decoders.base import Decoding, Output, named

_THRESHOLD = 0.5
_SMALLEST = 96  # pixels across an input
_REACH = 4  # cells on each side of a landmark whose heat refines it, as in MediaPipe 0.10's `solutions.pose`


class Kind(NamedTuple):
    subject: str  # what the detector that belongs to it finds
    skeleton: skeletons.Skeleton
    numbers: int = 3  # for a landmark; a fourth is the logit of its visibility
    depth: float = 1  # turns z into the units of x


_KINDS = {  # by the size of the output
    1404: Kind("face", skeletons.FACE),
    1434: Kind("face", skeletons.FACE_WITH_IRISES),
    63: Kind("palm", skeletons.HAND, depth=2.5),
    195: Kind("person", skeletons.BLAZE_BODY, numbers=5),  # six auxiliary points follow the body's
}


def kind_of(picture: TensorSpec, outputs: Sequence[TensorSpec]) -> Kind | None:
    sizes = [int(np.prod(spec.shape)) for spec in outputs]
    square = sorted(picture.shape)[-2] == max(picture.shape) >= _SMALLEST
    return next((_KINDS[size] for size in sizes if size in _KINDS), None) if square and 1 in sizes else None


def decode(decoding: Decoding) -> bool:
    outputs, viewport = decoding.outputs, decoding.viewport
    if not decoding.picture or not (kind := kind_of(decoding.picture[0], [x.spec for x in outputs])):
        return False
    flag, *others = (x for x in outputs if x.spec.nbytes == x.spec.dtype.itemsize)
    presence = float(_sigmoid(flag.real.item()) if kind.subject == "face" else flag.real.item())
    if not presence >= decoding.threshold(flag, _THRESHOLD):
        advice = f"`tflrun DETECTOR PICTURE --landmarks MODEL` crops each {kind.subject} for it"
        decoding.answer.notes.append(f"The score is {presence:.2g}. The subject has to fill the picture: {advice}.")
        decoding.answer.result["poses"] = []
        return True
    tables = [x for x in outputs if _KINDS.get(x.stored.size) == kind]
    output = max(tables, key=lambda x: np.abs(x.real).max())  # a hand's other table is in metres
    table, side = output.real.reshape(-1, kind.numbers).astype(float), max(decoding.picture[0].shape)
    places = table[:, :2] / side
    if heat := next((x for x in outputs if x.stored.ndim == 4 and x.stored.shape[3] == len(table)), None):
        places = _refined(places, heat)
    names = decoding.labels_for(output, len(kind.skeleton.names)) if decoding.user_labels else kind.skeleton.names
    depths = table[:, 2] / side * kind.depth * (viewport.window[2] - viewport.window[0])
    scores = _sigmoid(table[:, 3]) if kind.numbers > 3 else np.full(len(table), presence)
    rows = np.column_stack([viewport.points(places), depths]).round(4)[: len(names)].tolist()
    keypoints = [
        named(names, i) | {"x": x, "y": y, "z": z, "score": score}
        for i, ((x, y, z), score) in enumerate(zip(rows, scores.tolist()))
    ]
    decoding.answer.result["poses"] = [{"label": _label(kind, others), "score": presence, "keypoints": keypoints}]
    return True


def _label(kind: Kind, flags: Sequence[Output]) -> str:
    """A hand's second flag is its handedness, in a picture that is not mirrored."""
    if kind.subject != "palm":
        return kind.subject
    return ("right hand" if flags[0].real.item() > 0.5 else "left hand") if flags else "hand"


def _sigmoid(x: np.ndarray | float) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(np.asarray(x, float) / 2)


def _refined(places: np.ndarray, heat: Output) -> np.ndarray:
    """Each normalised landmark moves to the centroid of its heat map around it, if that is confident there."""
    size, reach = np.array(heat.stored.shape[2:0:-1]), np.arange(-_REACH, _REACH + 1)
    centres = np.clip(np.nan_to_num(places * size, nan=-1), -1, size).astype(int)
    cells = centres[:, None] + np.stack(np.meshgrid(reach, reach), axis=2).reshape(-1, 2)  # [landmarks, cells, 2]
    inside, (x, y) = ((cells >= 0) & (cells < size)).all(axis=2), np.moveaxis(np.clip(cells, 0, size - 1), 2, 0)
    weights = _sigmoid(heat.spec.real(heat.stored[0, y, x, np.arange(len(places))[:, None]])) * inside
    moved = inside[:, inside.shape[1] // 2] & (weights.max(axis=1) >= 0.5)
    centroids = (weights[..., None] * cells).sum(axis=1) / np.maximum(weights.sum(axis=1), 0.5)[:, None] / size
    return np.where(moved[:, None], centroids, places)
