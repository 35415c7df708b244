"""The NumPy back end: runs a graph operator by operator, by the formulas in `ops`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from tflrun.core.ir import STRING, Graph, Operand, Operator
from tflrun.errors import HostMemoryError, Invalid, OperatorError
from tflrun.ops.registry import REGISTRY, definition_of


@contextmanager
def blaming(op: Operator) -> Iterator[None]:
    """Turn a complaint about parameters or data into an error that names the operator."""
    try:
        yield
    except Invalid as error:
        raise OperatorError(f"{op}: {error}") from None
    except HostMemoryError:
        raise
    except MemoryError as error:
        raise HostMemoryError(f"{op} ran out of host memory: {error}") from None


def evaluate(op: Operator, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    if not any(operand.size for operand in op.outputs):
        return [np.empty(operand.shape, operand.dtype) for operand in op.outputs]
    with blaming(op), np.errstate(all="ignore"):
        results = definition_of(op).reference(op, *arrays)
        pairs = zip(results if isinstance(results, list) else [results], op.outputs)
        return [_typed(result, operand.dtype).reshape(operand.shape) for result, operand in pairs]


def _typed(result: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """NumPy's own type for bytes would drop the zeros at the end of a string."""
    return np.asarray(result, STRING) if dtype == STRING else np.asarray(result).astype(dtype, copy=False)


def on_host(op: Operator, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """The results of an operator that runs between two stages. Those of a custom one may have any shape."""
    definition = REGISTRY[op.name]
    if definition.builtin:
        return evaluate(op, arrays)
    return definition.reference(op, *(x if x is None else x.copy() for x in arrays))


def run(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    values = dict(zip(graph.inputs, inputs))
    last_use = {operand.index: op for op in graph.operators for operand in op.inputs}

    def read(x: Operand) -> np.ndarray:
        return values[x.index] if x.index in values else graph.operands[x.index].value

    for op in graph.operators:
        results = evaluate(op, [None if x is None else read(x) for x in op.operands])
        values |= {operand.index: result for operand, result in zip(op.outputs, results)}
        for operand in op.inputs:
            if last_use[operand.index] is op and operand.index not in graph.outputs:
                values.pop(operand.index, None)
    return [read(graph.operands[index]) for index in graph.outputs]
