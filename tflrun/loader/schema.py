"""Names and small tables of the flatbuffer schema, with what LiteRT's has beyond the `tflite` package's."""

import re
from functools import cache
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from tflrun.errors import require


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


OPERATORS = _names(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
BUILTINS = set(OPERATORS.values()) - {"CUSTOM"}  # a custom operator of such a name must not pass for the builtin one
TYPES = _names(tflite.TensorType) | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
BLOCKWISE, MULTI_AXIS = 2, 3  # kinds of quantisation details
_OPTIONS = _names(tflite.BuiltinOptions)
_OPTIONS_2 = _names(tflite.BuiltinOptions2)
_CASE_OPTIONS = 23
_QUANT_SPEC, EXTERNAL_BUFFER = 5, 10  # fields of FullyConnectedOptions and of Tensor
_ENUM_OPTIONS = {
    "padding": _names(tflite.Padding),
    "fused_activation_function": _names(tflite.ActivationFunctionType),
    "output_type": TYPES,
    "out_type": TYPES,
}
_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def ints(vector: Any) -> tuple[int, ...]:
    """A vector of integers. The accessors give 0 for one that is absent."""
    return tuple(vector.tolist()) if isinstance(vector, np.ndarray) else ()


def int_field(table: Any, position: int) -> int:
    return table.GetSlot(4 + 2 * position, 0, Int32Flags)


def int_vector(table: Any, position: int) -> tuple[int, ...]:
    offset = table.Offset(4 + 2 * position)
    return ints(table.GetVectorAsNumpy(Int32Flags, offset)) if offset else ()


@cache
def _accessors(kind: str) -> dict[str, str]:
    """The fields of an options table, from their snake_case names to their accessors."""
    methods = vars(getattr(tflite, kind))
    helpers = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|AsNumpy|IsNone)")
    fields = [name for name in methods if not helpers.fullmatch(name)]
    return {
        re.sub(r"(?<!^)([A-Z])", r"_\1", name).lower(): name + "AsNumpy" if name + "AsNumpy" in methods else name
        for name in fields
        if not (name.endswith("Length") and name.removesuffix("Length") in fields)
    }


def options(op: Any) -> dict[str, Any]:
    kind, union = _OPTIONS.get(op.BuiltinOptionsType()), op.BuiltinOptions()
    if union is None:
        kind, union = _OPTIONS_2.get(op.BuiltinOptions2Type()), op.BuiltinOptions2()
        if union is not None and op.BuiltinOptions2Type() == _CASE_OPTIONS:
            return {"branch_subgraph_indices": int_vector(union, 0)}
    if union is None or kind is None or kind == "NONE":
        return {}
    table = getattr(tflite, kind)()
    table.Init(union.Bytes, union.Pos)
    found = {}
    for name, accessor in _accessors(kind).items():
        value = getattr(table, accessor)()
        if accessor.endswith("AsNumpy"):
            value = ints(value)
        elif name in _ENUM_OPTIONS and isinstance(value, int):
            require(value in _ENUM_OPTIONS[name], f"an operator has the unknown {name} {value}")
            value = _ENUM_OPTIONS[name][value]
        found[name] = value
    if kind == "FullyConnectedOptions" and (offset := union.Offset(4 + 2 * _QUANT_SPEC)) and union.VectorLen(offset):
        found["quant_spec"] = True
    return found


def operator_name(code: Any) -> str:
    # Either field may be the only one set, and the accessor `BuiltinCode` hides the newer one below 127.
    number = max(int_field(code._tab, 3), code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        name = text(code.CustomCode()) or "CUSTOM"
        return f"custom {name}" if name in BUILTINS else name
    return OPERATORS.get(number, f"builtin operator {number}")


def sparsity(table: Any) -> dict[str, Any]:
    """A tensor's sparsity in the form of LiteRT's `sparsity_parameters`."""

    def indices(kind: int, union: Any) -> np.ndarray:
        require(kind in _INDEX_VECTORS and union is not None, "a sparse tensor lacks its indices")
        vector = _INDEX_VECTORS[kind]()
        vector.Init(union.Bytes, union.Pos)
        return (vector.ValuesAsNumpy() if vector.ValuesLength() else np.empty(0)).astype(np.int32)

    def level(entry: Any) -> dict[str, Any]:
        if entry.Format() == tflite.DimensionType.DENSE:
            return {"format": 0, "dense_size": entry.DenseSize()}
        return {
            "format": 1,
            "array_segments": indices(entry.ArraySegmentsType(), entry.ArraySegments()),
            "array_indices": indices(entry.ArrayIndicesType(), entry.ArrayIndices()),
        }

    order = np.array(ints(table.TraversalOrderAsNumpy()), np.int32)
    require(table.DimMetadataLength() == len(order) <= 64, "a sparse tensor's levels do not match its order")
    found: dict[str, Any] = {"traversal_order": order}
    if not table.BlockMapIsNone():
        found["block_map"] = np.array(ints(table.BlockMapAsNumpy()), np.int32)
    return found | {"dim_metadata": [level(table.DimMetadata(i)) for i in range(len(order))]}
