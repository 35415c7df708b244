"""What the decoders share: a model's outputs, their labels and thresholds, and the answer to fill in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tflrun.core.ir import Operator
from tflrun.errors import InputError
from tflrun.metadata.calibration import Calibration
from tflrun.metadata.labels import fitting
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.tasks.media.pictures import Viewport
from tflrun.tasks.media.pixels import Layout

LISTED = 16  # an output this small is shown whole


@dataclass
class Answer:
    result: dict[str, Any]  # for JSON
    mask: np.ndarray | None = None  # classes over the model's input
    notes: list[str] = field(default_factory=list)
    unclipped: Any = ()  # a head's boxes, which may reach beyond the picture


@dataclass
class Output:
    spec: TensorSpec
    producer: Operator | None
    labels: Sequence[str] | None
    calibration: Calibration | str | None  # a text says why it is unusable
    stored: np.ndarray
    summary: dict[str, Any]  # its entry in the answer's `outputs`

    @property
    def real(self) -> np.ndarray:
        return self.spec.real(self.stored)


@dataclass
class Decoding:
    """One sample's outputs on their way to an answer."""

    outputs: list[Output]  # those that hold real numbers
    single: bool  # whether the model has just one output
    head: str | None  # the operator that computes a single output's values
    picture: tuple[TensorSpec, Layout] | None  # the first input that takes one
    viewport: Viewport
    forced: bool  # whether the user named the task
    user_labels: bool
    user_threshold: float | None
    answer: Answer
    sigmoid: bool = False  # whether the user says that the scores are logits
    last_remark: str | None = None

    def remark(self, text: str) -> None:
        """Add a note that is about the model, and so holds for every sample."""
        self.last_remark = text
        self.answer.notes.append(text)

    def threshold(self, output: Output, default: float | None) -> Any:
        """The user's, else the metadata's, else the default. The answer records it."""
        least = output.spec.metadata.get("threshold", default) if self.user_threshold is None else self.user_threshold
        if least is not None:
            self.answer.result["threshold"] = least
        return least

    def labels_for(self, output: Output, count: int, hint: bool = True) -> Sequence[str]:
        """The labels of an output that has `count` classes."""
        labels = fitting(output.labels, count) if output.labels else ()
        if labels is None and output.labels:
            short = hint and len(output.labels) == count - 1
            self._mismatch(output, f"has {count} classes" + '; is "background" missing from the first line?' * short)
        return labels or ()

    def labels_covering(self, output: Output, classes: Sequence[int]) -> Sequence[str]:
        """The labels of an output whose number of classes is unknown, but which holds these."""
        if output.labels and classes and max(classes) >= len(output.labels):
            self._mismatch(output, f"holds class {max(classes)}")
            return ()
        return output.labels or ()

    def calibrated(self, output: Output, classes: np.ndarray, count: int | None = None) -> np.ndarray | None:
        """The output's scores, which belong to `classes`. None without a usable calibration for `count` classes."""
        if isinstance(calibration := output.calibration, Calibration):
            if count is None or count - 1 <= calibration.lines <= count:  # an empty last line leaves no trace
                return calibration(output.real.ravel(), classes)
            calibration = f"it has {calibration.lines} lines for {count} classes"
        if calibration:
            self.remark(f"The model's score calibration goes unused: {calibration}.")
        return None

    def _mismatch(self, output: Output, finding: str) -> None:
        reason = f"there are {len(output.labels or ())} labels, but '{output.spec.name}' {finding}"
        if self.user_labels:
            raise InputError(reason)
        self.remark(f"The model's labels go unused: {reason}")


def named(labels: Sequence[str], index: int) -> dict[str, Any]:
    """How every item of an answer starts."""
    return {"index": index, "label": labels[index] if 0 <= index < len(labels) else ""}


def are_probabilities(spec: TensorSpec, values: np.ndarray) -> bool:
    """Whether they add up to 1 along the last axis, give or take their quantisation."""
    slack = min(0.01 + values.shape[-1] * spec.scale / 2, 0.3)
    return values.dtype.kind == "f" and bool(values.min() >= 0 and np.abs(values.sum(axis=-1) - 1).max() <= slack)
