"""Names and small tables of the flatbuffer schema, with what LiteRT's has beyond the `tflite` package's."""

import re
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np

from tflrun.errors import require
from tflrun.loader.flatbuffer import INT8, INT32, UINT8, Table


@cache
def _generated(name: str) -> Any:
    """A class of the `tflite` package. Importing the package would load all of its 190 modules."""
    package: Any = find_spec("tflite")
    spec: Any = PathFinder.find_spec(f"tflite.{name}", package.submodule_search_locations)
    spec.loader.exec_module(module := module_from_spec(spec))
    return getattr(module, name)


def _names(enum: str) -> dict[int, str]:
    return {value: name for name, value in vars(_generated(enum)).items() if not name.startswith("_")}


OPERATORS = _names("BuiltinOperator") | {209: "STABLEHLO_CASE"}
BUILTINS = set(OPERATORS.values()) - {"CUSTOM"}  # a custom operator of such a name must not pass for the builtin one
TYPES = _names("TensorType") | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
BLOCKWISE, MULTI_AXIS = 2, 3  # kinds of quantisation details
_OPTIONS = _names("BuiltinOptions")
_OPTIONS_2 = _names("BuiltinOptions2")
_CASE_OPTIONS = 23
_QUANT_SPEC = 5  # a field of FullyConnectedOptions
_ENUM_OPTIONS = {
    "padding": _names("Padding"),
    "fused_activation_function": _names("ActivationFunctionType"),
    "output_type": TYPES,
    "out_type": TYPES,
}
_INDEX_TYPES = {1: np.int32, 2: np.uint16, 3: np.uint8}


# The numbers of each table's fields.
class Model:
    VERSION, OPERATOR_CODES, GRAPHS, _, BUFFERS, _, METADATA, SIGNATURES = range(8)


class Graph:
    TENSORS, INPUTS, OUTPUTS, OPERATORS, NAME = range(5)


class Tensor:
    SHAPE, TYPE, BUFFER, NAME, QUANTIZATION, IS_VARIABLE, SPARSITY, SHAPE_SIGNATURE, _, _, EXTERNAL_BUFFER = range(11)


class Quantization:
    SCALES, ZERO_POINTS, DETAILS_TYPE, DETAILS, AXIS = range(2, 7)


class Blockwise:
    SCALES, ZERO_POINTS, BLOCK_SIZE, BLOCK_SHAPE = range(4)


class Sparsity:
    TRAVERSAL_ORDER, BLOCK_MAP, LEVELS = range(3)


class Level:
    FORMAT, DENSE_SIZE, SEGMENTS_TYPE, SEGMENTS, INDICES_TYPE, INDICES = range(6)


class Buffer:
    DATA, OFFSET, SIZE = range(3)


class OperatorCode:
    DEPRECATED_BUILTIN, CUSTOM, VERSION, BUILTIN = range(4)


class Operator:
    CODE, INPUTS, OUTPUTS, OPTIONS_TYPE, OPTIONS, CUSTOM_OPTIONS, _, _, INTERMEDIATES = range(9)
    LARGE_OPTIONS_OFFSET, LARGE_OPTIONS_SIZE, OPTIONS_2_TYPE, OPTIONS_2 = range(9, 13)


class Signature:
    INPUTS, OUTPUTS, KEY, _, GRAPH = range(5)


class Named:
    """A signature's tensor, or a buffer of metadata."""

    NAME, INDEX = range(2)


def text(raw: bytes) -> str:
    return raw.decode(errors="replace")


@cache
def _accessors(kind: str) -> dict[str, str]:
    """The fields of an options table, from their snake_case names to their accessors."""
    methods = vars(_generated(kind))
    helpers = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|AsNumpy|IsNone)")
    fields = [name for name in methods if not helpers.fullmatch(name)]
    return {
        re.sub(r"(?<!^)([A-Z])", r"_\1", name).lower(): name + "AsNumpy" if name + "AsNumpy" in methods else name
        for name in fields
        if not (name.endswith("Length") and name.removesuffix("Length") in fields)
    }


def options(op: Table) -> dict[str, Any]:
    kind, union = _OPTIONS.get(op.number(Operator.OPTIONS_TYPE, UINT8)), op.table(Operator.OPTIONS)
    if union is None:
        number, union = op.number(Operator.OPTIONS_2_TYPE, UINT8), op.table(Operator.OPTIONS_2)
        if union is not None and number == _CASE_OPTIONS:
            return {"branch_subgraph_indices": union.ints(0)}
        kind = _OPTIONS_2.get(number)
    if union is None or kind is None or kind == "NONE":
        return {}
    table = _generated(kind)()
    table.Init(union.content, union.position)
    found = {}
    for name, accessor in _accessors(kind).items():
        value = getattr(table, accessor)()
        if accessor.endswith("AsNumpy"):
            value = tuple(value.tolist()) if isinstance(value, np.ndarray) else ()  # an absent vector gives 0
        elif name in _ENUM_OPTIONS and isinstance(value, int):
            require(value in _ENUM_OPTIONS[name], f"an operator has the unknown {name} {value}")
            value = _ENUM_OPTIONS[name][value]
        found[name] = value
    if kind == "FullyConnectedOptions" and union.length(_QUANT_SPEC):
        found["quant_spec"] = True
    return found


def operator_name(code: Table) -> str:
    """Either field of the builtin's number may be the only one that is set."""
    number = max(code.number(OperatorCode.BUILTIN, INT32), code.number(OperatorCode.DEPRECATED_BUILTIN, INT8))
    if OPERATORS.get(number) == "CUSTOM":
        name = code.text(OperatorCode.CUSTOM) or "CUSTOM"
        return f"custom {name}" if name in BUILTINS else name
    return OPERATORS.get(number, f"builtin operator {number}")


def sparsity(table: Table) -> dict[str, Any]:
    """A tensor's sparsity in the form of LiteRT's `sparsity_parameters`."""

    def indices(kind: int, vector: Table | None) -> np.ndarray:
        require(kind in _INDEX_TYPES and vector is not None, "a sparse tensor lacks its indices")
        assert vector is not None
        return vector.array(0, _INDEX_TYPES[kind]).astype(np.int32)

    def level(entry: Table) -> dict[str, Any]:
        if entry.number(Level.FORMAT, INT8) == 0:
            return {"format": 0, "dense_size": entry.number(Level.DENSE_SIZE, INT32)}
        return {
            "format": 1,
            "array_segments": indices(entry.number(Level.SEGMENTS_TYPE, UINT8), entry.table(Level.SEGMENTS)),
            "array_indices": indices(entry.number(Level.INDICES_TYPE, UINT8), entry.table(Level.INDICES)),
        }

    order = table.array(Sparsity.TRAVERSAL_ORDER, np.int32).copy()
    require(table.length(Sparsity.LEVELS) == len(order) <= 64, "a sparse tensor's levels do not match its order")
    found: dict[str, Any] = {"traversal_order": order}
    if table.has(Sparsity.BLOCK_MAP):
        found["block_map"] = table.array(Sparsity.BLOCK_MAP, np.int32).copy()
    return found | {"dim_metadata": [*map(level, table.tables(Sparsity.LEVELS))]}
