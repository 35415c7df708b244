"""The operators: for each, its shapes, its NumPy reference and its lowering to values."""

from tflrun.ops import (  # noqa: F401
    activations,
    arithmetic,
    conv,
    convert,
    detection,
    functions,
    indexing,
    logic,
    matmul,
    movement,
    normalize,
    pool,
    rearrange,
    reduce,
    spatial,
    transposed,
)
from tflrun.ops.registry import REGISTRY, Definition, Lowering

__all__ = ["REGISTRY", "Definition", "Lowering"]
