"""A model's inputs and outputs: their names, types, shapes and quantisation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tflrun.core.ir import STRING, Shape, is_bfloat16, type_name
from tflrun.errors import InputError


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. `name` is the signature's for it, or else the tensor's."""

    name: str
    tensor_name: str
    index: int
    dtype: np.dtype
    shape: Shape
    shape_signature: Shape  # -1 for an axis that the model leaves open
    scale: float = 0.0
    zero_point: int = 0
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return f"'{self.name}' is {type_name(self.dtype)}{list(self.shape_signature)}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def real(self, stored: np.ndarray) -> np.ndarray:
        return (stored.astype(np.float32) - self.zero_point) * np.float32(self.scale) if self.scale else stored

    def stored(self, real: np.ndarray) -> np.ndarray:
        if self.dtype.kind == "f":
            return real.astype(self.dtype)
        bounds = np.iinfo(self.dtype)
        return np.clip(np.rint(real / (self.scale or 1)) + self.zero_point, bounds.min, bounds.max).astype(self.dtype)

    def fitted(self, array: np.ndarray, what: str, many: bool = False) -> np.ndarray:
        """A leading axis of 1 may be missing, and the type may be another if only floats are rounded by that.

        With `many`, the first of several axes may have any length.
        """
        signature, held = self.shape_signature, array

        def check(condition: object, remark: str = "") -> None:
            if not condition:
                raise InputError(f"{what} holds {held.dtype.name}{list(held.shape)}, but the input {self}{remark}")

        if array.ndim == len(signature) - 1 and signature[0] in (1, -1):
            array = array[None]
        check(array.ndim == len(signature))
        first = many and array.ndim > 1
        check(all(wanted in (-1, length) for wanted, length in zip(signature[first:], array.shape[first:])))
        if array.dtype == self.dtype or (self.dtype == STRING and array.dtype.kind in "SU"):
            return array
        if is_bfloat16(self.dtype):
            return replace(self, dtype=np.dtype(np.float32)).fitted(array, what, many).astype(self.dtype)
        alike = any(array.dtype.kind in kinds and self.dtype.kind in kinds for kinds in ("biu", "f", "c"))
        whole = array.dtype.kind in "biu"
        check(alike or (whole and self.dtype.kind == "f"), "; an array is neither normalised nor quantised")
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(self.dtype)
            same = np.isinf(converted) == np.isinf(array)
            if whole:  # back in their own type too, since a comparison with a float rounds large integers
                same &= (converted == array) & (converted.astype(array.dtype) == array)
        check(same.all(), ", which cannot hold those values")
        return converted


def find(inputs: Sequence[TensorSpec], name: str) -> int:
    """The position of the input that the signature, the graph or the metadata calls `name`."""
    for names in zip(*((spec.name, spec.tensor_name, spec.metadata.get("name")) for spec in inputs)):
        if names.count(name) == 1:
            return names.index(name)
    raise InputError(f"the model has no input {name!r}; it has {[spec.name for spec in inputs]}")
