"""Resizing [batch, height, width, channels]: the values. `bilinear.py` and `staged.py` have the tuned kernels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tflrun.core.ir import Shape
from tflrun.errors import require
from tflrun.kernels.expr import Code, Load, Value, View, constant, source
from tflrun.kernels.spatial.remap import Remap
from tflrun.kernels.spatial.sampling import ONE, Blend, Sampling
from tflrun.kernels.target import Target

Samplings = tuple[Sampling, Sampling]


def check_bilinear_flags(align_corners: bool, half_pixel_centers: bool) -> None:
    require(not (align_corners and half_pixel_centers), "align_corners and half_pixel_centers are both set")


def checked_size(size: object) -> list[int]:
    wanted = np.asarray(size).tolist()
    require(np.shape(wanted) == (2,), f"the size {wanted} must be a height and a width")
    require(min(wanted) >= 1, f"the size {wanted} must be at least 1 by 1")
    return wanted


def samplings(shape: Shape, size: object, align_corners: bool, half_pixel_centers: bool, bilinear: bool) -> Samplings:
    """The vertical and horizontal sampling for a resize, after checking its parameters."""
    require(len(shape) == 4, f"the input {list(shape)} must have 4 axes")
    if bilinear:
        check_bilinear_flags(align_corners, half_pixel_centers)
    wanted = checked_size(size)
    require(min(shape[1:3]) >= 1, f"the input {list(shape)} has no pixels to resize")
    down, across = (Sampling(n, new, align_corners, half_pixel_centers) for n, new in zip(shape[1:3], wanted))
    return down, across


def resized_shape(shape: Shape, axes: Samplings) -> Shape:
    return (shape[0], axes[0].target, axes[1].target, shape[3])


def nearest(x: Value, axes: Samplings) -> Value:
    batch, height, width, channels = x.shape
    starts = (np.arange(batch)[:, None] * height + axes[0].nearest()) * width * channels
    return Remap.of(x, resized_shape(x.shape, axes), starts, axes[1].nearest() * channels)


@dataclass(frozen=True, eq=False)
class Bilinear(Value):
    axes: Samplings

    row_work = 38

    @cached_property
    def blends(self) -> tuple[Blend, Blend]:
        """In fixed point for signed integers, and for uint8 if the float rule is exact and so gives the same."""
        if self.dtype.kind == "i":
            return self.axes[0].fixed_blend(), self.axes[1].fixed_blend()
        down, across = self.axes[0].blend(), self.axes[1].blend()
        if self.dtype == np.uint8 and not any((blend.fraction * 128 % 1).any() for blend in (down, across)):
            down, across = (b._replace(fraction=(b.fraction * ONE).astype(np.int32)) for b in (down, across))
        return down, across

    @property
    def fixed_point(self) -> bool:
        return self.blends[0].fraction.dtype.kind == "i"

    @cached_property
    def tables(self) -> tuple[View, View]:
        """For each axis, rows of (low, high, weight of low, weight of high). Float weights are stored as their bits."""
        one, kind = (ONE, np.int32) if self.fixed_point else (1, np.float32)
        down, across = (
            constant(np.stack([low, high, *(w.astype(kind).view(np.int32) for w in (one - f, f))], axis=1), np.int32)
            for low, high, f in self.blends
        )
        return down, across

    def defines(self) -> dict[str, int | str]:
        """The constants that the macros of `resize.cl` use."""
        rule = "FLOAT" if self.dtype.kind == "f" else "SIGNED" if self.dtype.kind == "i" else "UNSIGNED"
        weight = "int" if self.fixed_point else "float"
        return {
            "IN_Y": self.axes[0].source,
            "IN_X": self.axes[1].source,
            "OUT_Y": self.axes[0].target,
            "OUT_X": self.axes[1].target,
            "CHANNELS": self.columns,
            "WEIGHT": weight,
            "WIDE": "long" if self.dtype == np.int16 else weight,
            "RULE": f"FIXED_{rule}" if self.fixed_point else f"REAL_{rule}",
        }

    def code(self, width: int, columns: int, target: Target) -> Code:
        text = """const int4 down = vertical(MOD(DIV(row, OUT_X), OUT_Y), 0), across = horizontal(MOD(row, OUT_X), 0);
const int top = (DIV(row, OUT_Y * OUT_X) * IN_Y + down.x) * IN_X, bottom = top + (down.y - down.x) * IN_X;
return BLEND(VN, x(top + across.x, col), x(top + across.y, col), x(bottom + across.x, col), x(bottom + across.y, col),
             AS(WEIGHT, down.z), AS(WEIGHT, down.w), AS(WEIGHT, across.z), AS(WEIGHT, across.w));"""
        loads = {"x": Load(self.inputs[0], width, columns)}
        loads |= {"vertical": Load(self.tables[0], 4, 4), "horizontal": Load(self.tables[1], 4, 4)}
        return Code(text, self.defines(), loads)

    def own_work(self, width: int) -> float:
        return 30 + 4 * self.inputs[0].work(width) + 11 * width


def bilinear(x: Value, axes: Samplings) -> Value:
    shape = resized_shape(x.shape, axes)
    value = Bilinear(shape, x.dtype, (x,), axes)
    if value.fixed_point and all(axis.source in (1, axis.target) for axis in axes):
        return x.broadcast(shape)
    return value


@dataclass(frozen=True, eq=False)
class Area(Value):
    """The float32 average of the source pixels that each pixel covers, rounded if its type is an integer."""

    axes: Samplings

    @cached_property
    def tables(self) -> dict[str, View]:
        tables: dict[str, View] = {}
        for name, (first, shares) in zip("yx", (axis.coverage() for axis in self.axes)):
            tables |= {f"first_{name}": constant(first, np.int32), f"shares_{name}": constant(shares, np.float32)}
        return tables

    def defines(self) -> dict[str, int | str]:
        defines: dict[str, int | str] = {"CHANNELS": self.columns, "ROUNDED": self.dtype.kind != "f"}
        for name, axis in zip("yx", self.axes):
            sizes = {"IN": axis.source, "OUT": axis.target, "REACH": self.tables[f"shares_{name}"].columns}
            defines |= {f"{key}_{name.upper()}": size for key, size in sizes.items()}
        return defines

    def code(self, width: int, columns: int, target: Target) -> Code:
        return Code(source("spatial/area"), self.defines(), {"x": Load(self.inputs[0], width, columns)}, self.tables)

    def own_work(self, width: int) -> float:
        covered = (self.axes[0].source / self.axes[0].target + 1) * (self.axes[1].source / self.axes[1].target + 1)
        return 30 + covered * (self.inputs[0].work(width) + 2 * width + 4)
