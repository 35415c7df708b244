"""Operators that users bring: a NumPy function, OpenCL source, or both."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from tflrun.core.ir import Operator, Shape
from tflrun.errors import InputError, Invalid, require
from tflrun.kernels.elementwise.custom import Custom
from tflrun.kernels.expr import Value
from tflrun.ops.registry import MANY, REGISTRY, Lowering, declared_types, define

_TAKEN = re.compile(r"i|row|col|y_shape|x\d+(_size|_shape)?|input\d+")


def _options(op: Operator, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The file's values for the options in `defaults`, in the types that those have."""
    try:
        stored = flexbuffers.Loads(op.custom_options) if defaults and op.custom_options else {}
        return {name: type(default)(stored.get(name, default)) for name, default in defaults.items()}
    except Exception:  # damaged bytes raise whatever the parser runs into
        raise Invalid(f"its options are no FlexBuffers map with values for {list(defaults)}") from None


def register_operator(
    name: str,
    *,
    numpy: Callable[..., Any] | None = None,
    opencl: str | None = None,
    shape: Callable[..., Sequence[int]] | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Define the custom operator `name` for all models that are allocated from now on.

    Args:
        numpy: takes the input arrays, and `options` as keywords, and returns an array or a list of them.
            Without `opencl` it runs on the host, and is reported so.
        opencl: the body of a function that returns the element of the one output at the row-major position `i`.
        shape: takes the shapes of the inputs, and `options` as keywords, and gives that of the output of `opencl`.
            By default it is the first input's.
        options: the names of the options to read from the file, with their default values.
    """
    defaults = dict(options or {})
    if name in REGISTRY and REGISTRY[name].builtin:
        raise InputError(f"{name} is a builtin operator")
    if numpy is None and opencl is None:
        raise InputError("an operator needs a NumPy function or OpenCL source")
    if opencl and not all(key.isidentifier() and isinstance(x, int | float) for key, x in defaults.items()):
        raise InputError("the options of an OpenCL operator must be numbers, with names that C allows")
    if opencl and (taken := [key for key in defaults if _TAKEN.fullmatch(key)]):
        raise InputError(f"an option cannot be called {taken[0]!r}: that name means something else in the source")

    def infer(op: Operator) -> Shape:
        require(len(op.outputs) == 1 and (op.inputs or shape), "it must have one output, and an input or a shape")
        found = (
            tuple(map(int, shape(*(x.shape for x in op.inputs), **_options(op, defaults))))
            if shape
            else op.inputs[0].shape
        )
        require(min(found, default=0) >= 0, f"its shape is {list(found)}")
        return found

    def reference(op: Operator, *arrays: np.ndarray | None) -> list[np.ndarray]:
        require(numpy, "it has only OpenCL source, so it cannot run on NumPy")
        assert numpy is not None
        results = numpy(*arrays, **_options(op, defaults))
        require(results is not None, "its function returned nothing")
        results = results if isinstance(results, list | tuple) else [results]
        require(
            len(results) == len(op.outputs), f"its function gave {len(results)} results for {len(op.outputs)} outputs"
        )
        return [np.array(result, x.dtype) for result, x in zip(results, op.outputs)]

    def lower(op: Operator, ctx: Lowering, *values: Value | None) -> Value:
        assert opencl is not None
        numbers = _options(op, defaults).items()
        require(all(isinstance(x, float) or abs(x) < 2**31 for _, x in numbers), "an option does not fit an int")
        scalars = {key: np.float32(x) if isinstance(x, float) else np.int32(x) for key, x in numbers}
        return Custom(op.output.shape, op.output.dtype, tuple(x for x in values if x is not None), opencl, scalars)

    details = {"inputs": (0, MANY), "result_type": declared_types, "builtin": False, "from_user": True}
    details |= {"on_device": opencl is not None, "constant_foldable": numpy is not None}
    define(name, (), infer, reference, lower, **details)
