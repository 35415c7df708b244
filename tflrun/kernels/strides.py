"""Arithmetic on shapes and strides, counted in elements."""

import math
from collections.abc import Sequence

Axes = tuple[tuple[int, int], ...]  # (length, stride), outermost first
MAX_WIDTH = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def common_width(*counts: int) -> int:
    """The widest OpenCL vector whose length divides all of `counts`."""
    return math.gcd(MAX_WIDTH, *counts)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def collapse(shape: Sequence[int], strides: Sequence[int]) -> Axes:
    """The fewest axes that visit the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides):
        if length == 0:
            return ((0, 1),)
        if length == 1:
            continue
        if axes and axes[-1][1] == length * stride:
            length *= axes.pop()[0]
        axes.append((length, stride))
    return tuple(axes)


def compose(
    axes: Axes, shape: Sequence[int], strides: Sequence[int], offset: int
) -> tuple[tuple[int, ...], int] | None:
    """Strides and offset in memory for a strided reading of a view with `axes`; None if no strides can express it.

    They can if no step of the new reading ever carries from one of the old axes into the next.
    """
    if len(axes) <= 1 or 0 in shape:
        step = axes[0][1] if axes else 1
        return tuple(stride * step for stride in strides), offset * step
    units = row_major([length for length, _ in axes])

    def digits(position: int) -> list[int]:
        return [position // unit % length for unit, (length, _) in zip(units, axes)]

    start = digits(offset)
    lowest, highest, result = list(start), list(start), []
    for length, stride in zip(shape, strides):
        moves = [d if stride > 0 else -d for d in digits(abs(stride))] if length > 1 else [0] * len(axes)
        for axis, move in enumerate(moves):
            (highest if move > 0 else lowest)[axis] += move * (length - 1)
        result.append(sum(move * step for move, (_, step) in zip(moves, axes)))
    if min(lowest) < 0 or any(top >= length for top, (length, _) in zip(highest, axes)):
        return None
    return tuple(result), sum(digit * step for digit, (_, step) in zip(start, axes))


def dense(size: int) -> Axes:
    return collapse((size,), (1,))


def merged(axes: Sequence[tuple[int, int]]) -> Axes:
    return collapse([length for length, _ in axes], [stride for _, stride in axes])


def chain(outer: Sequence[tuple[int, int]] | None, inner: Axes | None) -> Axes | None:
    """The axes that read memory as `outer` reads a view with the axes `inner`; None if there are none.

    `outer` may only permute and repeat elements. Unlike in `compose`, its axes are split where that is needed.
    """
    if outer is None or inner is None:
        return None
    units, result = row_major([length for length, _ in inner]), list[tuple[int, int]]()
    for length, stride in reversed(outer):
        while stride and length > 1:
            unit, (span, step) = next(pair for pair in zip(units, inner) if pair[0] <= stride)
            room, rest = divmod(unit * span, stride)
            taken = min(length, room)
            if rest or stride % unit or length % taken or room % taken:
                return None
            result.append((taken, stride // unit * step))
            length, stride = length // taken, stride * taken
        result.append((length, 0))
    return merged(result[::-1])


def inverse(axes: Axes | None) -> Axes | None:
    """The permutation that undoes `axes`; None unless they visit each of as many elements once."""
    if axes is None:
        return None
    lengths = [length for length, _ in axes]
    order = sorted(range(len(axes)), key=lambda axis: -axes[axis][1])
    if merged([axes[axis] for axis in order]) != dense(math.prod(lengths)):
        return None
    return merged([(lengths[axis], row_major(lengths)[axis]) for axis in order])


def address(axes: Axes, columns: int) -> str:
    """A C expression for the offset of the element at `row` and `col`, in rows of `columns` elements."""
    outer, inner, left = list(axes), list[tuple[int, int]](), columns
    while left > 1:
        length, stride = outer.pop()
        if length % left and left % length:
            return f"({_sum(f'(row * {columns} + col)', axes)})"
        taken = min(length, left)
        inner.insert(0, (taken, stride))
        if taken < length:
            outer.append((length // taken, stride * taken))
        left //= taken
    return f"({_sum('row', outer)} + {_sum('col', inner)})"


def _sum(position: str, axes: Sequence[tuple[int, int]]) -> str:
    terms = []
    for axis, ((length, stride), unit) in enumerate(zip(axes, row_major([length for length, _ in axes]))):
        index = position if unit == 1 else f"DIV({position}, {unit})"
        if stride:
            terms.append(f"{index if axis == 0 else f'MOD({index}, {length})'} * {stride}")
    return " + ".join(terms) or "0"
