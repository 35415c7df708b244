"""How the throughput kernels read the factors of a product: by asynchronous copies, or else through registers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflrun.kernels import strides
from tflrun.kernels.codegen.emitter import c_type, word_type
from tflrun.kernels.elementwise.narrow import Narrowed, Widened
from tflrun.kernels.expr import Code, Load, Map, Value, View, source
from tflrun.kernels.gemm.convolution import Convolution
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


def factors(conv: Convolution) -> list[Value]:
    """The patches and the weights in the type that the inner product takes."""
    return [conv.inputs[0], conv.signed_weights] if conv.integer else in_half(conv.inputs[:2], conv.overflow)


def item_size(conv: Convolution, target: Target) -> int:
    """Of a factor. With half precision, fusion asks for an estimate before the factors have become float16."""
    return 2 if target.half and not conv.integer else factors(conv)[0].dtype.itemsize


def samples(conv: Convolution, target: Target) -> int:
    """How many samples become rows of one product."""
    return target.batch if conv.constant and conv.rows * target.batch < 2**30 else 1


def code(conv: Convolution, target: Target, piece_bytes: int, padded_bytes: int, only_patches: bool = False) -> Code:
    """The loads, constants and helpers of matrices.cl and piece.cl, for a reduction of `padded_bytes`.

    With `only_patches`, the kernel wants those in registers, and reads the weights in its own way.
    """
    (x, weights), size = factors(conv), item_size(conv, target)
    assert x.dtype.itemsize == size
    defines: dict[str, int | str | np.dtype] = {
        "X": x.dtype,
        "SAMPLES": samples(conv, target),
        "PIXELS": x.size // x.columns,
        "PIECE_BYTES": piece_bytes,
        "PADDED_DEPTH": padded_bytes // size,
        "OFFSET_WEIGHTS": conv.signed_weight_zero != 0,
        "X_FILLS": conv.input_zero != 0,
        "W_FILLS": False,
        **conv.defines(),
    }
    loads, helpers = {}, source("gemm/operand/matrices")
    both = ("x", "X", x, conv.channels), ("weights", "W", weights, conv.depth)
    for name, letter, factor, run in both[: 1 if only_patches else 2]:
        load, is_async = piece_load(factor, run, target)
        if only_patches or not is_async:
            load, own = _through_registers(factor, run, piece_bytes)
            defines |= {f"{letter}_{key}": item for key, item in own.items()}
            helpers += source("gemm/operand/piece").replace("@", letter)
        loads[name], defines[f"{letter}_ASYNC"] = load, is_async and not only_patches
    scalars = {
        "padding": np.uint32(conv.input_zero % 256 * 0x01010101),
        "weight_zero": np.int32(conv.signed_weight_zero),
    }
    return Code("", defines, loads, {"overflow": conv.overflow} if conv.overflow else {}, scalars, helpers)


def _through_registers(factor: Value, run: int, piece_bytes: int) -> tuple[Load, dict[str, int | str]]:
    """A factor that is rounded to float16 is loaded as float32 first: the overflow check would stall later loads."""
    elements, narrows = piece_bytes // factor.dtype.itemsize, isinstance(factor, Narrowed)
    read, width = factor.inputs[0] if narrows else factor, min(strides.common_width(run), elements)
    size = read.dtype.itemsize
    lane = np.dtype(f"u{min(size * width, 4)}") if size < 4 else read.dtype
    piece = c_type(lane, elements * size // lane.itemsize)
    return Load(read, width, read.columns), {
        "WIDTH": width,
        "GATHERED": elements > 2 * width,
        "WORDS": word_type(read.dtype, width),
        "LANE": c_type(lane),
        "PIECE": piece,
        "JOINED(v)": f"({piece})({', '.join(f'v[{i}]' for i in range(elements // width))})",
        "STORED(piece)": f"as_uint{piece_bytes // 4}({f'narrow{elements}(piece, overflow)' if narrows else 'piece'})",
    }
