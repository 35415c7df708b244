"""A picture as an input tensor: its layout, its normalisation and its quantisation."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from tflrun.core import fixed_point
from tflrun.core.limits import enforce
from tflrun.errors import InputError
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.tasks.media import pictures
from tflrun.tasks.media.pictures import Letterbox, Viewport

Numbers = float | Sequence[float] | None
_LEVELS = np.arange(256.0)[:, None]


class Layout(NamedTuple):
    """Which axes of a tensor hold a picture."""

    rows: int
    columns: int
    channels: int
    channels_first: bool = False


class Conventions(NamedTuple):
    """How the makers of a family of models prepare a picture for them."""

    family: str
    mean: float
    std: float
    letterbox: Letterbox
    bgr: bool = False


def layout(spec: TensorSpec) -> Layout | None:
    shape = spec.shape
    if spec.dtype.kind not in "fiu" or not all(shape):
        return None
    if len(shape) == 3 and shape[0] == 1 and min(shape[1:]) > 3:
        return Layout(1, 2, 1)
    if len(shape) == 4 or (len(shape) == 3 and sorted(shape)[1] > 3):
        rank = len(shape)
        if shape[-1] in (1, 3) and spec.shape_signature[-1] != -1:
            return Layout(rank - 3, rank - 2, shape[-1])
        if shape[-3] in (1, 3):
            return Layout(rank - 2, rank - 1, shape[-3], True)
    return None


class Pixels:
    """How a picture becomes one input. With `bgr`, the channels are reversed before `mean` and `std` apply."""

    def __init__(
        self, spec: TensorSpec, mean: Numbers, std: Numbers, bgr: bool = False, conventions: Conventions | None = None
    ) -> None:
        self.spec, self.layout, self._given = spec, layout(spec), {"mean": mean, "std": std}
        self.bgr, self.letterbox, self._conventions = bgr, conventions.letterbox if conventions else None, conventions

    def array(self, picture: Image.Image, fit: str) -> tuple[np.ndarray, Viewport, str]:
        spec, axes = self.spec, self.layout
        if axes is None:
            raise InputError(f"the input {spec}, which no picture fits; give a .npy file")
        shape = list(spec.shape)
        for axis, length, own in zip((axes.columns, axes.rows), spec.metadata.get("size", (0, 0)), picture.size):
            if spec.shape_signature[axis] == -1 and shape[axis] == 1:
                shape[axis] = length or own
        width, height = shape[axes.columns], shape[axes.rows]
        enforce("picture_pixels", math.prod(shape) // axes.channels, f"the input '{spec.name}' has {{}} pixels")
        values, viewport = pictures.fit(picture, (width, height), axes.channels, fit, self.letterbox)
        return self.converted(values, shape), viewport, self.describe(fit, f"{width}x{height}")

    def converted(self, values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """From bytes as [height, width, channels] to the input, which has this shape."""
        axes = self.layout
        assert axes is not None
        values = values[..., ::-1] if self.bgr else values
        if (table := self.conversion[0]) is not None:
            values = np.stack([table[:, c].take(values[..., c]) for c in range(axes.channels)], axis=-1)
        values = values.transpose(2, 0, 1) if axes.channels_first else values
        return values.reshape(shape) if values.size == math.prod(shape) else np.broadcast_to(values, shape)

    def describe(self, fit: str, size: str = "the input") -> str:
        assert self.layout is not None
        verb = {"stretch": "stretched", "crop": "cropped", "pad": "padded"}[fit]
        colours, usual = "grey" if self.layout.channels == 1 else "BGR" if self.bgr else "RGB", self._conventions
        words = f"{verb} to {size}, {colours}, {self.conversion[1]}"
        if usual and (options := ["--fit pad"] * (fit != "pad") + ["--bgr"] * (usual.bgr and colours == "RGB")):
            words += f"; {' '.join(options)} does as {usual.family} does"
        return words

    @cached_property
    def conversion(self) -> tuple[np.ndarray | None, str]:
        """What each of the 256 levels of each channel becomes (None if itself), and that in words."""
        assert self.layout is not None
        spec, channels = self.spec, self.layout.channels
        given = {key: value for key, value in self._given.items() if value is not None}
        stated = {key: spec.metadata[key] for key in self._given if spec.metadata.get(key)}
        usual = self._conventions
        numbers = {"mean": usual.mean if usual else 0, "std": usual.std if usual else 255} | stated | given
        mean, std = (np.ravel(np.asarray(numbers[key], float)) for key in ("mean", "std"))
        assumed = f"{f'usual for {usual.family}' if usual else 'assumed'}; --mean and --std change that"
        source = "as given" if given else "from the metadata" if stated else assumed
        how = f"mean {_listed(mean)}, std {_listed(std)}"
        if {len(mean), len(std)} - {1, channels} or not np.isfinite([*mean, *std]).all() or not std.all():
            raise InputError(
                f"{how} ({source}) do not suit '{spec.name}': each takes one finite number, "
                f"or one for each of the {channels} channels, and std cannot be 0"
            )
        real = np.broadcast_to((_LEVELS - mean) / std, (256, channels))
        table = spec.stored(real)
        levels = len(np.unique(table[:, 0]))
        lossy = levels < 0.6 * 256
        if (
            spec.dtype.kind != "f"
            and not (given or (usual and spec.scale))
            and (spec.dtype.itemsize == 1 or not spec.scale)
        ):
            raw = np.broadcast_to(_LEVELS - 128 * (spec.dtype == np.int8), table.shape)
            # A uint8 model often lists its float original's numbers, yet takes the pixels as they are.
            if not stated or not spec.scale or (spec.dtype == np.uint8 and (lossy or np.abs(table - raw).max() <= 1)):
                how = f"values {raw[0, 0]:g} to {raw[-1, 0]:g} (the pixels as they are)"
                return None if spec.dtype == np.uint8 else raw.astype(spec.dtype), how
        quantised = "" if spec.dtype.kind == "f" else f", quantised to {spec.dtype.name}"
        words = f"values {real.min():.3g} to {real.max():.3g}{quantised} ({how}, {source})"
        if lossy and quantised:
            low, high = spec.real(np.array(fixed_point.limits(spec.dtype)))
            words += f". Beware: only {levels} of 256 levels stay apart, since the input holds {low:.3g} to {high:.3g}"
        return table, words


def _listed(numbers: np.ndarray) -> str:
    return ",".join(f"{number:g}" for number in numbers)
