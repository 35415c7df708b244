"""Strings and hash tables. Their operators run on the host, between the stages that the device runs.

`functionalize` replaces the handle of a hash table by a state: an array without axes that holds a `Table` or None.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tflrun.core.ir import STRING, Operand, Operator, Shape, type_name
from tflrun.errors import InputError, require
from tflrun.ops.registry import Definition, declared_type, define

TAKING_STRINGS = (  # their NumPy references do not mind what an element is
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SHAPE", "SLICE", "STRIDED_SLICE", "TILE", "FILL"),
    *("GATHER", "GATHER_ND", "HASHTABLE_LOOKUP", "EQUAL", "NOT_EQUAL"),
)
TABLES = ("HASHTABLE_IMPORT", "HASHTABLE_FIND", "HASHTABLE_SIZE")
UNFILLED = np.array(None, object)


def extended(plain: Definition) -> Definition:
    return replace(plain, dtypes=(*plain.dtypes, "string"))


def as_strings(array: np.ndarray) -> np.ndarray:
    """An array of bytes or text in the form of a string tensor. Text becomes UTF-8."""
    items = array.ravel().tolist()
    if others := {type(item).__name__ for item in items if not isinstance(item, bytes | str)}:
        raise InputError(f"a string must be bytes or str, not {min(others)}")
    try:
        return np.array([x.encode() if isinstance(x, str) else bytes(x) for x in items], STRING).reshape(array.shape)
    except UnicodeEncodeError as error:
        raise InputError(f"a string has no form in UTF-8: {error}") from None


@dataclass(frozen=True)
class Table:
    key_type: np.dtype
    entries: dict[Any, Any]


def _check_types(keys: Operand, values: Operand) -> None:
    names = type_name(keys.dtype), type_name(values.dtype)
    require(sorted(names) == ["int64", "string"], f"a table maps strings to int64 or back, not {' to '.join(names)}")


def _infer_import(op: Operator) -> Shape:
    _, keys, values = op.inputs
    _check_types(keys, values)
    require(keys.shape == values.shape, f"the keys {keys.describe()} do not fit the values {values.describe()}")
    return ()


def _import(op: Operator, table: np.ndarray, keys: np.ndarray, values: np.ndarray) -> Table:
    """As in LiteRT, only the first import counts, and the first of equal keys."""
    return table.item() or Table(keys.dtype, dict(zip(keys.ravel()[::-1].tolist(), values.ravel()[::-1].tolist())))


def _infer_find(op: Operator) -> Shape:
    _, keys, default = op.inputs
    _check_types(keys, op.output)
    require(default.size and default.dtype == op.output.dtype, f"the default {default.describe()} is no such value")
    return keys.shape


def _find(op: Operator, table: np.ndarray, keys: np.ndarray, default: np.ndarray) -> np.ndarray:
    filled, missing = table.item(), default.item(0)
    require(filled, "nothing has been imported into the hash table")
    require(filled.key_type == keys.dtype, f"the table's keys are {type_name(filled.key_type)}")
    return np.array([filled.entries.get(key, missing) for key in keys.ravel().tolist()], default.dtype)


def _size(op: Operator, table: np.ndarray) -> int:
    return len(table.item().entries) if table.item() else 0


_HOSTED: dict[str, Any] = {"on_device": False, "remark": "It runs on the host."}
define("HASHTABLE_IMPORT", (), _infer_import, _import, None, inputs=(3, 3), **_HOSTED)
define("HASHTABLE_FIND", (), _infer_find, _find, None, inputs=(3, 3), result_type=declared_type, **_HOSTED)
define("HASHTABLE_SIZE", (), lambda op: (1,), _size, None, result_type=lambda op: np.dtype(np.int64), **_HOSTED)
