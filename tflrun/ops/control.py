"""Calls, branches, loops and variables.

`functionalize` and `passes.specialize` turn these into the operators of their graphs. What is left of one is an
identity, which hands one tensor on unchanged.
"""

from typing import Any

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.ops.registry import MANY, define, same_shape

CALL = "STABLEHLO_COMPOSITE"
BRANCHES = ("IF", "STABLEHLO_CASE")
CALLING = (CALL, *BRANCHES, "WHILE", "CALL_ONCE")
CONTROL = (*CALLING, "HASHTABLE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
TRIM = "the first rows"  # of (tensor, count); it needs no kernel, and no file can name it, since it is not defined


def _identity(name: str, inputs: tuple[int, int], remark: str, infer: Any = same_shape) -> None:
    define(
        name,
        (),
        infer,
        lambda op, x: x,
        lambda op, ctx, x: x,
        inputs=inputs,
        result_type=lambda op: op.inputs[0].dtype,
        remark=remark,
    )


def _infer_read(op: Operator) -> Shape:
    value = op.inputs[0]
    require(value.dtype != "V1", "the variable has not been assigned")
    require(value.dtype == op.output.dtype, f"the variable holds {value.dtype}, not {op.output.dtype}")
    return value.shape


_identity(CALL, (0, MANY), "It runs its decomposition.")
_identity("IF", (1, MANY), "The host picks the branch.")
_identity("STABLEHLO_CASE", (1, MANY), "The host picks the branch.")
_identity("WHILE", (0, MANY), "It is unrolled, or runs on the device; if its shapes change, the host drives it.")
_identity("CALL_ONCE", (0, 0), "It runs at allocation.")
_identity("HASHTABLE", (0, 0), "It folds away at load.")
_identity("VAR_HANDLE", (0, 0), "It folds away at load.")
_identity("READ_VARIABLE", (1, 1), "", _infer_read)
_identity("ASSIGN_VARIABLE", (2, 2), "")
_identity("DENSIFY", (1, 1), "It folds away at load.")


def chosen(op: Operator) -> int:
    """The branch that the first input picks."""
    pick, wanted = op.inputs[0], "bool" if op.name == "IF" else "int32"
    require(pick.size == 1 and pick.dtype == wanted, f"it needs one {wanted} to pick a branch, not {pick.describe()}")
    index = int(pick.value.item())
    if op.name == "IF":
        return 0 if index else 1
    return index if index in range(len(op.graphs)) else len(op.graphs) - 1
