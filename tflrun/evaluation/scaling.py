"""How two twins' inputs are scaled, so that both see the same picture whatever their types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.model import Model
from tflrun.tasks.answers import conventions_of
from tflrun.tasks.media.pixels import layout

Scaling = Mapping[str, Any]  # `mean` and `std`, as far as they are known

USUAL: Sequence[Scaling] = (
    {"mean": 0, "std": 255},  # the default
    {"mean": 127.5, "std": 127.5},
    {"mean": 0, "std": 1},
    {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)},
)


def as_options(scaling: Scaling) -> str:
    return " ".join(f"--{key} {','.join(f'{x:g}' for x in np.ravel(value))}" for key, value in scaling.items())


def picture_input(model: Model) -> TensorSpec | None:
    return next((spec for spec in model.inputs if layout(spec)), None)


def beside(model: Model, twin: Model, given: Scaling) -> tuple[Scaling, str | None]:
    """The scaling for `model`, from what the user gave for both and from its twin; and why, if it is not the user's."""
    own, other = picture_input(model), picture_input(twin)
    if own is None or other is None:
        return given, None
    if given:
        if _holds(other, given) and not _holds(own, given):
            return {}, f"its input cannot hold the values of {as_options(given)}, so it keeps its own scaling"
        return given, None
    if _stated(own) or conventions_of(model):
        return {}, None
    if (stated := _stated(other)) and _holds(own, stated):
        return stated, f"it takes {as_options(stated)} from its twin's metadata"
    if own.dtype.itemsize > 1 and other.dtype.itemsize == 1 and other.scale:
        found = {"mean": other.zero_point - np.iinfo(other.dtype).min, "std": 1 / other.scale}
        if _holds(own, found) and not np.allclose([*found.values()], [*USUAL[0].values()]):
            return found, f"it takes {as_options(found)} from the range of its twin's quantised input"
    return {}, None


def _stated(spec: TensorSpec) -> Scaling:
    return {key: spec.metadata[key] for key in ("mean", "std") if spec.metadata.get(key)}


def _holds(spec: TensorSpec, scaling: Scaling) -> bool:
    """Whether most of a picture's 256 levels stay apart. Numbers that suit no input are left for `Feeder` to refuse."""
    mean, std = (np.ravel({**USUAL[0], **scaling}[key])[:1] for key in ("mean", "std"))
    if not (mean.size and std.size and std.all() and np.isfinite(mean + std).all()):
        return True
    return len(np.unique(spec.stored((np.arange(256) - mean) / std))) >= 0.6 * 256


@dataclass(frozen=True)
class QuantisingSpec(TensorSpec):
    """An input that also takes an array of real values if it is quantised, so that twins can share .npy files."""

    def fitted(self, array: np.ndarray, what: str, many: bool = False) -> np.ndarray:
        quantise = self.scale and self.dtype.kind in "iu" and array.dtype.kind == "f" and not np.isnan(array).any()
        return super().fitted(self.stored(array) if quantise else array, what, many)
