"""How the factors of a matrix product get into local memory: by asynchronous copies, or else through registers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflrun.kernels import strides
from tflrun.kernels.elementwise.narrow import Narrowed, Widened
from tflrun.kernels.expr import Code, Load, Map, Value, View
from tflrun.kernels.gemm.stacked import Stacked
from tflrun.kernels.target import Target

PIECE_BYTES = 16


@dataclass(frozen=True, eq=False)
class Address(Value):
    """Where each element of its input, a view, lies in global memory."""

    any_columns = True

    def code(self, width: int, columns: int, target: Target) -> Code:
        (view,) = self.inputs
        assert isinstance(view, View)
        return Code(f"return (ulong)(memory + {strides.address(view.axes, columns)});", pointers={"memory": view})

    def own_work(self, width: int) -> float:
        return self.inputs[0].work(1)


def as_halves(x: Value) -> Value | None:
    """The float16 value that a float32 one merely widens, if there is one."""
    if isinstance(x, Widened):
        return x.inputs[0].reshape(x.shape)
    if _is_reshape(x):
        return (inner := as_halves(x.inputs[0])) and inner.reshape(x.shape)
    if isinstance(x, Stacked) and len(parts := tuple(filter(None, map(as_halves, x.inputs)))) == len(x.inputs):
        return replace(x, dtype=np.dtype(np.float16), inputs=parts)
    return None


def in_half(factors: Sequence[Value], overflow: View | None) -> list[Value]:
    """The factors as float16 if all are that already or may be rounded to it, and else as they are."""
    halves = [as_halves(x) or (overflow and Narrowed.of(x, overflow)) for x in factors]
    return [*filter(None, halves)] if all(halves) else [*factors]


def addresses(x: Value) -> Value | None:
    """Where its pieces lie, if memory holds them whole and aligned."""
    if _is_reshape(x):
        return (inner := addresses(x.inputs[0])) and inner.reshape(x.shape)
    if isinstance(x, View) and not x.repeats and x.widest * x.dtype.itemsize >= PIECE_BYTES:
        return Address(x.shape, np.dtype(np.uint64), (x,))
    if isinstance(x, Stacked) and len(parts := tuple(filter(None, map(addresses, x.inputs)))) == len(x.inputs):
        return replace(x, dtype=np.dtype(np.uint64), inputs=parts)
    return None


def _is_reshape(x: Value) -> bool:
    return isinstance(x, Map) and x.expression == "x0" and x.dtype == x.inputs[0].dtype


def piece_load(x: Value, run: int, target: Target) -> tuple[Load, bool]:
    """How to read pieces of rows that are contiguous for `run` elements, and whether that gives their addresses."""
    per_piece = PIECE_BYTES // x.dtype.itemsize
    if target.caps.ptx and target.caps.mma and run % per_piece == 0 and (found := addresses(x)):
        return Load(found, 1, x.columns), True
    return Load(x, min(strides.common_width(run), per_piece), x.columns), False
