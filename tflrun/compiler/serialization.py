"""An executable as JSON and raw constants. Reading one makes nothing but the plain classes that are listed here."""

import json
from dataclasses import fields
from typing import Any

import numpy as np

from tflrun.compiler import arena
from tflrun.compiler.executable import Executable
from tflrun.compiler.launches import Launch
from tflrun.compiler.layout import Layout
from tflrun.compiler.lower import Interface
from tflrun.core.ir import dtype_named
from tflrun.kernels.base import KernelSpec
from tflrun.kernels.codegen.entry import Place
from tflrun.kernels.expr import Storage, View
from tflrun.kernels.target import Capabilities, Target

_CLASSES: tuple[Any, ...] = (
    View,
    Storage,
    Place,
    KernelSpec,
    arena.Block,
    Launch,
    Layout,
    Interface,
    Capabilities,
    Target,
)
_ATOMS = {int, float, bool, type(None)}
_ALIGNMENT = 16


class NotPlainError(Exception):
    """A plan holds an object of a class that cannot be stored."""


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _field_names(kind: Any) -> list[str]:
    return [*kind._fields] if issubclass(kind, tuple) else [field.name for field in fields(kind)]


class _Writer:
    """Each row of `table` is a kind and its arguments. An argument is a number, or [n] for what row n has made."""

    def __init__(self, file: np.ndarray) -> None:
        self.table: list[list[Any]] = []
        self.constants: list[memoryview] = []
        self._file, self._size = file, 0
        self._rows: dict[object, int] = {}
        self._kept: list[object] = []  # so that no `id` is used twice
        self._fields = {kind: _field_names(kind) for kind in _CLASSES}

    def add(self, item: Any) -> Any:
        if type(item) in _ATOMS:
            return item
        if isinstance(item, np.generic):
            return item.item()
        is_shape = type(item) is tuple and all(type(x) is int for x in item)
        key = (item,) if is_shape or type(item) is str else id(item)
        if key not in self._rows:
            self.table.append(["tuple", *item] if is_shape else self._row(item))
            self._rows[key] = len(self.table) - 1
            self._kept.append(item)
        return [self._rows[key]]

    def _row(self, item: Any) -> list[Any]:
        if kind := next((kind for kind in _CLASSES if isinstance(item, kind)), None):
            return [kind.__name__, *(self.add(getattr(item, name)) for name in self._fields[kind])]
        if type(item) in (tuple, list, frozenset):
            return [type(item).__name__, *map(self.add, item)]
        if isinstance(item, dict):
            return ["dict", *(self.add(x) for pair in item.items() for x in pair)]
        if isinstance(item, range):
            return ["range", item.start, item.stop, item.step]
        if isinstance(item, str):
            return ["str", item]
        if isinstance(item, np.dtype):
            return ["dtype", item.name]
        if isinstance(item, np.ndarray):
            return self._array(item)
        raise NotPlainError(type(item).__name__)

    def _array(self, array: np.ndarray) -> list[Any]:
        """A view of the model's file stays one."""
        form = self.add(array.shape), self.add(array.dtype)
        if np.may_share_memory(array, self._file):
            return ["in file", *form, address(array) - address(self._file), self.add(array.strides)]
        start, self._size = self._size, arena.align(self._size + array.nbytes, _ALIGNMENT)
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.constants += [raw.data, memoryview(bytes(self._size - start - array.nbytes))]
        return ["computed", *form, start]


def encode(plan: Executable, file: np.ndarray) -> tuple[bytes, list[memoryview]]:
    """The JSON, and in pieces the constants that are not views of `file`, the bytes of the model."""
    writer = _Writer(file)
    writer.add([getattr(plan, name) for name in _field_names(Executable)])
    return json.dumps(writer.table, separators=(",", ":")).encode(), writer.constants


def decode(text: bytes, constants: memoryview, file: np.ndarray) -> list[Any]:
    """The fields of an `Executable`."""
    makers: dict[str, Any] = {kind.__name__: kind for kind in _CLASSES} | {
        "tuple": lambda *items: items,
        "list": lambda *items: [*items],
        "frozenset": lambda *items: frozenset(items),
        "dict": lambda *items: dict(zip(items[::2], items[1::2])),
        "range": range,
        "str": str,
        "dtype": dtype_named,
        "in file": lambda shape, dtype, offset, strides: np.ndarray(shape, dtype, file, offset, strides),
        "computed": lambda shape, dtype, offset: np.ndarray(shape, dtype, constants, offset),
    }
    made: list[Any] = []
    for kind, *arguments in json.loads(text):
        made.append(makers[kind](*[made[x[0]] if type(x) is list else x for x in arguments]))
    return made[-1]
