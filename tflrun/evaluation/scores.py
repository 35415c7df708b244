"""The output of a classifier that holds its scores, and the ranking of classes in an answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tflrun.errors import InputError
from tflrun.metadata.labels import fitting, is_placeholder
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.model import Model
from tflrun.predictor.runner import Traits
from tflrun.tasks.answers import Reader, last_operator


@dataclass(frozen=True)
class Scores:
    position: int  # among the outputs
    spec: TensorSpec
    count: int  # of classes
    labels: Sequence[str] | None
    cutoff: float | None = None  # for a lone score of the second of two classes

    @classmethod
    def find(cls, model: Model, labels: Sequence[str] | None, subfolders: int) -> Self | None:
        """None if the model is no classifier. `labels` are the user's, and have to fit."""
        shapes, reader = Traits.of(model).shapes, Reader(model)
        zeros = [np.full(shape, spec.zero_point, spec.dtype) for spec, shape in zip(model.outputs, shapes)]
        if reader.has_tail or (task := reader(zeros).result["task"]) not in ("classify", "raw"):
            return None
        found = []
        for position, (spec, shape) in enumerate(zip(model.outputs, shapes)):
            size, names, real = math.prod(shape), labels or model.labels_of(spec), spec.scale or spec.dtype.kind == "f"
            if size == 1 and real and len(shapes) == 1:
                cutoff = 0.5 if last_operator(model, spec) == "LOGISTIC" else 0.0
                found.append(cls(position, spec, 2, fit_labels(names, 2), cutoff))
            elif size == max(shape, default=0) > 1 and spec.dtype.kind in "fiu":
                found.append(cls(position, spec, size, fit_labels(names, size)))
            elif len(shape) == 2 and real and (own := fit_labels(names, shape[1])):  # rows, such as frames of sound
                found.append(cls(position, spec, shape[1], own))
        if labels and found and not any(scores.labels for scores in found):
            raise InputError(f"there are {len(labels)} labels, but '{found[0].spec.name}' has {found[0].count} classes")
        if task == "raw" and not subfolders:  # nothing says that a vector is scores, and not an embedding
            found = [x for x in found if x.labels or last_operator(model, x.spec) in ("SOFTMAX", "LOGISTIC")]
        return max(
            found,
            key=lambda x: (bool(x.labels), x.count == subfolders, last_operator(model, x.spec) == "SOFTMAX"),
            default=None,
        )

    @property
    def choices(self) -> dict[str, Any]:
        """The keywords with which a `Predictor` answers as `ranking` needs. Labels settle which output it ranks."""
        if self.cutoff is not None:
            return {"task": "raw"}
        return {"task": "classify", "labels": [*map(str, range(self.count))], "threshold": -math.inf}

    def ranking(self, result: Mapping[str, Any]) -> list[int]:
        """The best five classes or fewer; none if the scores are NaN."""
        output = result["outputs"][self.position]
        if self.cutoff is None:
            return [item["index"] for item in output["top"]]
        score = self.spec.real(np.array(output["values"])).item()
        return [] if math.isnan(score) else [1, 0] if score > self.cutoff else [0, 1]


def fit_labels(labels: Sequence[str] | None, count: int) -> Sequence[str] | None:
    """ImageNet's models come with and without a background class, and so do its lists."""
    if labels and (len(labels), count) == (1000, 1001):
        return ["background", *labels]
    if labels and len(labels) == count + 1 and is_placeholder(labels[0]):
        return labels[1:]
    return fitting(labels, count) if labels else None
