"""The operators: for each, its shapes, its NumPy reference and its lowering to values."""

from tflrun.ops import activations, arithmetic, conv, convert, detection, movement, pool, reduce, spatial  # noqa: F401
from tflrun.ops.registry import REGISTRY, Definition, Lowering

__all__ = ["REGISTRY", "Definition", "Lowering"]
