"""Space to batch and batch to space: their rules, and the values that carry them out.

Tensors are [batch, *spatial, channels], or with `planar` [batch, channels, *spatial].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflrun.core.ir import Shape
from tflrun.errors import require
from tflrun.kernels.expr import Code, Load, Value, constant, source
from tflrun.kernels.spatial.remap import Remap
from tflrun.kernels.strides import row_major
from tflrun.kernels.target import Target

Margins = Sequence[Sequence[int]]  # paddings or crops: (before, after) for each spatial axis


def check_ranges(block: Sequence[int], margins: Margins, name: str) -> None:
    require(np.min(block, initial=1) >= 1, f"the block shape {block} must be at least 1 on every axis")
    require(np.min(margins, initial=0) >= 0, f"the {name} {margins} must not be negative")


def _spatial(shape: Shape, block: Sequence[int], margins: Margins, name: str, planar: bool) -> Shape:
    require(len(shape) >= 3, f"the input {list(shape)} needs a batch, a spatial and a channel axis")
    spatial = shape[2:] if planar else shape[1:-1]
    count = len(spatial)
    require(
        np.shape(block) == (count,), f"the block shape {block} must have {count} entries for the input {list(shape)}"
    )
    require(np.shape(margins) == (count, 2), f"the {name} {margins} must have the shape [{count}, 2]")
    check_ranges(block, margins, name)
    return spatial


def _arrange(batch: int, spatial: Sequence[int], like: Shape, planar: bool) -> Shape:
    return (batch, like[1], *spatial) if planar else (batch, *spatial, like[-1])


def space_to_batch_shape(shape: Shape, block: Sequence[int], paddings: Margins, planar: bool = False) -> Shape:
    padded = [n + sum(pair) for n, pair in zip(_spatial(shape, block, paddings, "paddings", planar), paddings)]
    require(
        not any(n % b for n, b in zip(padded, block)),
        f"the block shape {block} does not divide the size {padded} of the input with paddings {paddings}",
    )
    return _arrange(shape[0] * math.prod(block), [n // b for n, b in zip(padded, block)], shape, planar)


def batch_to_space_shape(shape: Shape, block: Sequence[int], crops: Margins, planar: bool = False) -> Shape:
    full = [n * b for n, b in zip(_spatial(shape, block, crops, "crops", planar), block)]
    require(shape[0] % math.prod(block) == 0, f"the block shape {block} does not divide the batch of {shape[0]}")
    require(all(sum(pair) <= n for n, pair in zip(full, crops)), f"the crops {crops} go beyond the size {full}")
    return _arrange(shape[0] // math.prod(block), [n - sum(pair) for n, pair in zip(full, crops)], shape, planar)


def _pixels(shape: Shape, planar: bool) -> Shape:
    """Either layout as [batch, planes, *spatial, channels]."""
    return (*shape, 1) if planar else (shape[0], 1, *shape[1:])


def space_to_batch(x: Value, block: Sequence[int], paddings: Margins, fill: np.generic, planar: bool = False) -> Value:
    shape = space_to_batch_shape(x.shape, block, paddings, planar)
    if 0 in shape or x.size == 0:
        return constant(fill).broadcast(shape)
    old, new = _pixels(x.shape, planar), _pixels(shape, planar)
    steps = row_major(old)
    batch, plane, *outer = np.indices(new[:-2], sparse=True)
    phases = np.unravel_index(batch // old[0], block)
    start, inside = batch % old[0] * steps[0] + plane * steps[1], np.array(True)
    for axis, index in enumerate(outer):
        position = index * block[axis] + phases[axis] - paddings[axis][0]
        start, inside = start + position * steps[2 + axis], inside & (position >= 0) & (position < old[2 + axis])
    offsets = np.arange(new[-2]) * block[-1] * old[-1]
    shift = (phases[-1] - paddings[-1][0]) * old[-1]
    return Remap.of(x, new, np.where(inside, start, -1), offsets, shift, old[-2] * old[-1], fill).reshape(shape)


def batch_to_space(x: Value, block: Sequence[int], crops: Margins, planar: bool = False) -> Value:
    shape = batch_to_space_shape(x.shape, block, crops, planar)
    old, new = _pixels(x.shape, planar), _pixels(shape, planar)
    steps = row_major(old)

    def offset(axis: int, index: np.ndarray) -> np.ndarray:
        position, phase = np.divmod(index + crops[axis][0], block[axis])
        return position * steps[2 + axis] + phase * row_major(block)[axis] * new[0] * steps[0]

    batch, plane, *outer = np.indices(new[:-2], sparse=True)
    start = batch * steps[0] + plane * steps[1] + sum(offset(axis, index) for axis, index in enumerate(outer))
    return Remap.of(x, new, start, offset(len(outer), np.arange(new[-2]))).reshape(shape)


@dataclass(frozen=True, eq=False)
class DynamicShuffle(Value):
    """Either operator with its block shape and margins in tensors. What has no source in the input gets `fill`."""

    old: Shape
    to_batch: bool
    fill: np.generic

    @classmethod
    def of(cls, inputs: Sequence[Value], shape: Shape, to_batch: bool, fill: np.generic, planar: bool) -> Value:
        x = inputs[0]
        if x.size == 0:
            return constant(fill).broadcast(shape)
        return cls(_pixels(shape, planar), x.dtype, tuple(inputs), _pixels(x.shape, planar), to_batch, fill).reshape(
            shape
        )

    def code(self, width: int, columns: int, target: Target) -> Code:
        x, block, margins = self.inputs
        defines: dict[str, int | str] = {"AXES": block.size, "TO_BATCH": self.to_batch, "PLANES": self.old[1]}
        for name, shape in {"OLD": self.old, "NEW": self.shape}.items():
            defines |= {f"{name}_BATCH": shape[0], f"{name}_SIZES": ", ".join(map(str, shape[2:-1]))}
        loads = {"x": Load(x, width, columns), "block": Load(block, 1, block.size), "margins": Load(margins, 1, 2)}
        return Code(source("spatial/space_batch"), defines, loads, scalars={"fill": self.fill})

    def own_work(self, width: int) -> float:
        return 60 * self.inputs[1].size + self.inputs[0].work(width)
