"""From a text file to a string input."""

import codecs

import numpy as np

from tflrun.core.ir import STRING
from tflrun.errors import InputError
from tflrun.metadata.tensor_spec import TensorSpec


def strings(spec: TensorSpec, content: bytes, what: str) -> np.ndarray:
    """An input of one string takes the whole file, and any other a string from each line."""
    if spec.dtype != STRING:
        raise InputError(f"{what} is text, but the input {spec}")
    content, signature = content.removeprefix(codecs.BOM_UTF8), spec.shape_signature
    if all(length == 1 for length in signature):
        return np.array(content, STRING).reshape(signature)
    lines = np.array(content.splitlines(), STRING)
    last_open = max((axis for axis, length in enumerate(signature) if length == -1), default=None)
    try:
        return lines.reshape([-1 if axis == last_open else abs(length) for axis, length in enumerate(signature)])
    except ValueError:
        raise InputError(f"{what} has {len(lines)} lines, but the input {spec}") from None
