"""Values that widen what memory holds narrow, so that weights take no more room on the device than in the file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tflrun.core.ir import Operand
from tflrun.core.packing import PACKED_BITS, pack, unpack
from tflrun.kernels.expr import Code, Load, Map, Reindex, Value, View, constant, relaid, source
from tflrun.kernels.strides import MAX_WIDTH
from tflrun.kernels.target import Target

_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Unpacked(Value):
    """Integers of `bits` bits as int8 or uint8. The input is the flat constant of their packed bytes."""

    bits: int

    any_columns = True

    @property
    def widest(self) -> int:
        return MAX_WIDTH

    @property
    def data(self) -> np.ndarray:
        raw = self.inputs[0].data
        assert raw is not None
        return unpack(raw, self.bits, self.dtype)[: self.size].reshape(self.shape)

    def reshape(self, shape: Sequence[int]) -> Value:
        return replace(self, shape=tuple(shape))

    def code(self, width: int, columns: int, target: Target) -> Code:
        raw, per_byte = self.inputs[0], 8 // self.bits
        count = max(width // per_byte, 1)
        if self.bits == 4 and width >= 8 and not target.caps.cpu:
            defines = {"ROW": columns, "SIGNED": self.dtype.kind == "i"}
            return Code(source("elementwise/nibbles"), defines, {"raw": Load(raw, count, raw.size)})
        spread = "bytes" if count == 1 else "bytes.s" + "".join(f"{lane // per_byte:x}" for lane in range(width))
        shifts = ", ".join(f"{8 - self.bits - lane % per_byte * self.bits}" for lane in range(width))
        skipped = f" >> MOD(first, {per_byte}) * {self.bits}" if width < per_byte else ""
        text = f"""const int first = row * {columns} + col;
const uchar{count if count > 1 else ""} bytes = raw(0, DIV(first, {per_byte})){skipped};
return AS(VEC(T), (VEC(uchar))((VEC(uchar))({spread}) << (VEC(uchar))({shifts}))) >> (T){8 - self.bits};"""
        return Code(text, loads={"raw": Load(raw, count, raw.size)})

    def own_work(self, width: int) -> float:
        return 3 + width


class Widened(Map):
    """float16 as float32."""

    @classmethod
    def of(cls, x: Value) -> Self:
        return cls(x.shape, _FLOAT32, (x,), "CAT(half_to_float, VN)(x0)", cost=1, on_vectors=True)


class Narrowed(Map):
    """float32 as float16. A finite number beyond its range sets `flag`."""

    @classmethod
    def of(cls, x: Value, flag: View) -> Self:
        expression = "CAT(narrow, VN)(x0, flag)"
        return cls(x.shape, np.dtype(np.float16), (x,), expression, pointers={"flag": flag}, on_vectors=True)


class Dequantized(Map):
    """Quantised integers as float32, by scales and zero points that broadcast against them."""

    @classmethod
    def of(cls, x: Value, scales: np.ndarray, zeros: np.ndarray) -> Self:
        factors = floats(constant(scales).broadcast(x.shape))
        if not zeros.any():
            return cls(x.shape, _FLOAT32, (x, factors), "CONVERT(VEC(float), x0) * x1", on_vectors=True)
        expression = "CONVERT(VEC(float), CONVERT(VEC(int), x0) - x2) * x1"
        return cls(x.shape, _FLOAT32, (x, factors, constant(zeros).broadcast(x.shape)), expression, on_vectors=True)


def floats(x: Value) -> Value:
    return Widened.of(x) if x.dtype == np.float16 else x


def is_narrow(x: Value) -> bool:
    """Whether `x` is a constant that is widened as it is read."""
    return isinstance(x, Unpacked | Widened | Dequantized) and x.is_constant


def narrow_constant(x: Operand) -> Value:
    """A constant operand, read from the bytes that the file holds."""
    if x.narrow:
        source, found = narrow_constant(x.narrow), x.narrow.quantization
        return (
            Dequantized.of(source, *found.along_axis(x.rank)) if found and source.dtype.kind != "f" else floats(source)
        )
    if x.packed and x.stored is not None:
        return Unpacked(x.shape, x.dtype, (constant(x.stored),), PACKED_BITS[x.packed])
    return constant(x.value)


def row_major(x: Value) -> Value:
    """A constant with its memory in the order in which it is read, and as narrow as before."""
    if isinstance(x, View):
        return x if x.dense or 0 in x.strides or x.data is None else relaid(x.data)
    if isinstance(x, Map):
        return replace(x, inputs=tuple(map(row_major, x.inputs)))
    if isinstance(x, Reindex) and isinstance(source := x.inputs[0], Map):
        inputs = tuple(child.restride(x.shape, x.strides, x.offset) for child in source.inputs)
        return row_major(replace(source, shape=x.shape, inputs=inputs))
    if isinstance(x, Reindex) and isinstance(source := x.inputs[0], Unpacked):
        picked = constant(source.data).restride(x.shape, x.strides, x.offset).data
        assert picked is not None
        return replace(source, shape=x.shape, inputs=(constant(pack(picked, source.bits)),))
    return x
