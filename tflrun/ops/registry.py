"""What tflrun knows about an operator, and the table of all that it knows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from flatbuffers import flexbuffers

from tflrun.core.ir import STRING, Operand, Operator, Shape, type_name
from tflrun.errors import Invalid, require
from tflrun.kernels.expr import Displaced, Value, View
from tflrun.kernels.target import Target

FLOAT = ("float32",)
BYTES = ("uint8", "int8")
INDICES = ("int32", "int64")
MOVABLE = ("float32", "float16", "uint8", "int8", "int16", "int32", "int64", "bool")
NUMBERS = (*FLOAT, *BYTES, "int16", *INDICES)
MANY = 1 << 30
Positions = tuple[int, ...]


class Lowering(Protocol):
    """What an operator's `lower` may ask for, beyond building values."""

    plain: bool  # whether the simplest form is wanted
    target: Target

    def store(self, value: Value) -> View:
        """Compute `value` into memory. Fusion may undo that."""

    def store_once(self, x: Value, purpose: object, make: Callable[[], Value]) -> View:
        """Store what `make` derives from `x`, unless an earlier operator has done so for the same purpose."""

    def concatenate(self, parts: Sequence[Value], axis: int) -> View: ...

    def update(self, result: Value, base: Value, patch: Displaced) -> View:
        """Store `result`, which is `base` with `patch` written into it. A plan may instead write that in place."""

    def error_flag(self, reason: str) -> View:
        """An error flag that a kernel can set with `fail`, for `invoke` to raise with `reason`."""


@dataclass(frozen=True)
class Definition:
    """An operator with several outputs gives lists where the others give one shape, array or value.

    `infer` raises `Invalid` for bad parameters, and so does `reference` for bad data.

    An operator with `state` or `counted` has further outputs after those of the file: the new value of each state
    that is present, or an int32 scalar with the count.
    """

    name: str
    dtypes: Sequence[str]  # of the input at `main`; empty if any will do
    infer: Callable[[Operator], Shape | list[Shape]]
    reference: Callable[..., Any]  # (op, *arrays), with None for an input that is left out
    lower: Callable[..., Value | Sequence[Value]] | None  # (op, lowering, *values); None if always constant-folded
    inputs: tuple[int, int] = (1, 1)  # how many are required, and how many are allowed
    main: int = 0
    host_inputs: Positions | Callable[[Operator], Positions] = ()  # the inputs whose values decide shapes
    weights: Positions = ()  # the inputs that `lower` can read packed or not yet dequantised, if they are constant
    result_type: Callable[[Operator], np.dtype | list[np.dtype]] | None = None  # by default the main input's
    refuses: Callable[[Operator], str | None] = lambda op: None  # names a variant that is not supported
    precheck: Callable[[Operator], None] = lambda op: None  # what can be refused before any shape is known
    builtin: bool = True
    from_user: bool = False  # by `register_operator`
    shape_only: bool = False  # the result follows from the inputs' shapes
    state: Positions | Callable[[Operator], Positions] = ()  # the variable inputs that it updates
    counted: tuple[int, ...] = ()  # outputs with room for the most rows, of which only the first `count` are the result
    own_state: np.ndarray | None = None  # the start of a state that the file lacks: a last input and a last output
    on_device: bool = True  # if not, `reference` runs on the host, and its results have whatever shapes it gives them
    constant_foldable: bool = True  # whether `reference` may stand in for it if its inputs are constant
    remark: str = ""  # for the table of operators

    def on_host(self, op: Operator) -> bool:
        """Strings and hash tables never reach the device."""
        return not self.on_device or any(x.dtype == STRING for x in (*op.inputs, *op.outputs))

    def deciding(self, op: Operator) -> Positions:
        return self.host_inputs(op) if callable(self.host_inputs) else self.host_inputs

    def updating(self, op: Operator) -> Positions:
        return self.state(op) if callable(self.state) else self.state


REGISTRY: dict[str, Definition] = {}
FUSED: dict[str, Definition] = {}  # the operators that passes make, and that no file can name


def definition_of(op: Operator) -> Definition:
    return FUSED[op.name] if op.replaces and op.name in FUSED else REGISTRY[op.name]


def define_fused(name: str, reference: Any, lower: Any, **details: Any) -> None:
    FUSED[name] = Definition(name, FLOAT, lambda op: [y.shape for y in op.outputs], reference, lower, **details)


def define(name: str, dtypes: Sequence[str], infer: Any, reference: Any, lower: Any, **details: Any) -> None:
    REGISTRY[name] = Definition(name, dtypes, infer, reference, lower, **details)


def declared_type(op: Operator) -> np.dtype:
    return op.output.dtype


def index_type(op: Operator, option: str) -> np.dtype:
    """The output type that an option names, or else the declared one."""
    name = op.options.get(option, op.output.dtype.name).lower()
    require(name in INDICES, f"the output type must be int32 or int64, not {name}")
    return np.dtype(name)


def declared_types(op: Operator) -> list[np.dtype]:
    return [operand.dtype for operand in op.outputs]


def same_shape(op: Operator) -> Shape:
    return op.inputs[0].shape


def same_types(operands: Sequence[Operand]) -> None:
    names = [type_name(operand.dtype) for operand in operands]
    require(len(set(names)) == 1, f"the inputs must have one type, not {', '.join(names)}")


def integers(operand: Operand, what: str) -> Any:
    """The value of a host input, as a Python integer or nested lists of them."""
    require(operand.dtype.kind in "iu", f"the {what} must be integers, not {operand.dtype.name}")
    return operand.value.tolist()


@contextmanager
def flexible_options(op: Operator) -> Iterator[dict[str, Any]]:
    """The options of a custom operator that keeps them as a FlexBuffers map. An error in the block blames them."""
    try:
        yield flexbuffers.Loads(op.custom_options)
    except KeyError as error:
        raise Invalid(f"the option {error} is missing") from None
    except Exception as error:  # the decoder raises whatever damaged bytes run into
        raise Invalid("its options cannot be read") from error


def single(operand: Operand, what: str) -> int:
    require(operand.size == 1, f"the {what} must be one number, not {operand.describe()}")
    return int(np.ravel(integers(operand, what))[0])


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"the axis {axis} is out of range for {rank} dimensions")
    return axis % rank
