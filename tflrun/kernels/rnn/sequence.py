"""What a recurrence computes, and the kernel in which a work-group follows one sequence through time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, constant, data_of, source
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target
from tflrun.kernels.window.pad import pad

_HELD_CHUNKS = 16  # of 16 bytes: the weights that a work-item of a GPU may keep in registers
_MATRICES = ("recurrent", "projection")
_OPTIONAL = (*_MATRICES, "peepholes", "norms")


class Sizes(NamedTuple):
    """An RNN has one gate. Those of an LSTM are output, forget, candidate and, unless it is coupled, input."""

    sequences: int
    steps: int
    gates: int
    cells: int
    outputs: int


class Cell(NamedTuple):
    """The arithmetic of a step: `float.cl` or `fixed.cl` lists the parts, numbers and options that it needs."""

    parts: Mapping[str, Value]
    numbers: Mapping[str, ArrayLike]  # one, or one for each gate
    options: Mapping[str, int | str]


@dataclass(frozen=True, eq=False)
class Recurrence(Value):
    """A vector of the outputs of all steps, followed by an LSTM's last cell states. It is float32 or int16.

    `names` has a name for each input. Besides those that the cell asks for, they are:
    - shares [rows, gates * cells]: what the layer's input adds to each gate, in the same order of rows as the outputs
    - first_hidden [sequences, outputs] and, for an LSTM, first_cell [sequences, cells]
    - recurrent [gates * cells, outputs], or diagonal [gates, cells]
    - optionally peepholes [sequences, gates * cells]; norms and biases [gates, cells]; projection [outputs, cells]
      and projection_bias [outputs]

    A matrix of bytes must be constant.
    """

    names: tuple[str, ...]
    sizes: Sizes
    numbers: Mapping[str, ArrayLike]
    options: Mapping[str, int | str]
    time_major: bool
    backward: bool

    is_anchor = True

    @classmethod
    def of(cls, sizes: Sizes, cell: Cell, time_major: bool, backward: bool) -> Self:
        size = sizes.sequences * (sizes.steps * sizes.outputs + sizes.cells * (sizes.gates > 1))
        dtype, inputs = cell.parts["shares"].dtype, tuple(cell.parts.values())
        return cls((size,), dtype, inputs, tuple(cell.parts), sizes, cell.numbers, cell.options, time_major, backward)

    @property
    def parts(self) -> dict[str, Value]:
        return dict(zip(self.names, self.inputs))

    @property
    def matrices(self) -> dict[str, Value]:
        return {name: part for name, part in self.parts.items() if name in _MATRICES}


def _lanes(target: Target) -> int:
    return target.caps.vector_width if target.caps.cpu else 1


def _chunks(matrix: Value) -> int:
    return ceil_div(matrix.columns * matrix.dtype.itemsize, 16)


def _packed(matrix: Value, target: Target) -> Load:
    """A weight matrix as [panel of rows, depth, lane] for a CPU, and [chunk of the depth, row, 4 words] for a GPU."""
    lanes, chunk, chunks = _lanes(target), 16 // matrix.dtype.itemsize, _chunks(matrix)
    border = ((0, -matrix.shape[0] % lanes), (0, -matrix.columns % chunk))
    shape = (ceil_div(matrix.shape[0], lanes), lanes, chunks, chunk)
    order = (0, 2, 3, 1) if target.caps.cpu else (2, 0, 1, 3)
    if (data := data_of(matrix)) is None:
        packed = pad(matrix, border).reshape(shape).transpose(order)
    else:
        data = np.ascontiguousarray(np.pad(data, border).reshape(shape).transpose(order))
        packed = constant(data if target.caps.cpu else data.view(np.uint32))
    return Load(packed, lanes, lanes) if target.caps.cpu else Load(packed, 4, 4 * matrix.shape[0])


def _row_sums(matrix: Value, target: Target) -> Load:
    data, lanes = data_of(matrix), _lanes(target)
    assert data is not None
    sums = constant(np.pad(data.sum(axis=1), (0, -len(data) % lanes)), np.int32)
    return Load(sums, lanes, sums.size)


@dataclass(frozen=True, eq=False)
class Sequential(Kernel):
    main: Recurrence

    computes = Recurrence

    def cost(self, target: Target) -> float:
        sizes, group = self.main.sizes, target.caps.group_size
        inputs = sum(part.work(1) for name, part in self.main.parts.items() if name not in _MATRICES)
        work = ceil_div(sizes.cells, group) * sizes.gates * (40 + inputs + self.epilogue(target).work(1))
        work += sum(matrix.size * matrix.work(4) for matrix in self.main.matrices.values()) / (16 * group)
        if target.caps.cpu:
            return cost.cpu_time(target, sizes.sequences, sizes.steps * work)
        return float(cost.gpu_time(target, sizes.sequences, 3 * sizes.steps * work, cost.TRIP_CYCLES))

    def _layout(self, target: Target) -> dict[str, int]:
        """Where each array of a sequence starts, in units of 16 bytes. Group reductions use the space before them."""
        sizes, lanes = self.main.sizes, _lanes(target)
        lengths = {
            "GATES": 4 * lanes * ceil_div(sizes.gates * sizes.cells, lanes),
            "HIDDEN": 4 * lanes * ceil_div(sizes.outputs, lanes),
            "CELL": 4 * sizes.cells * (sizes.gates > 1),
            "OPERAND": 16 * max(map(_chunks, self.main.matrices.values()), default=0),
            "MOMENTS": 16 * sizes.gates,
            "END": 0,
        }
        starts = np.cumsum([ceil_div(n, 16) for n in (8 * target.caps.group_size, *lengths.values())])
        return {f"AT_{name}": int(start) for name, start in zip(lengths, starts)}

    def _held(self, target: Target) -> bool:
        matrix = self.main.parts.get("recurrent")
        if target.caps.cpu or matrix is None or data_of(matrix) is None:
            return False
        return ceil_div(matrix.shape[0], target.caps.group_size) * _chunks(matrix) <= _HELD_CHUNKS

    def body(self, target: Target) -> Body:
        main, layout = self.main, self._layout(target)
        fixed = main.dtype.kind == "i"
        number = np.dtype(np.int32 if fixed else np.float32)
        loads = {
            name: _packed(part, target) if name in _MATRICES else Load(part, 1, part.columns)
            for name, part in main.parts.items()
        }
        of_bytes = {name: matrix for name, matrix in main.matrices.items() if matrix.dtype == np.int8}
        loads |= {f"{name}_sums": _row_sums(matrix, target) for name, matrix in of_bytes.items()}

        defines: dict[str, int | str | np.dtype] = {name.upper(): n for name, n in main.sizes._asdict().items()}
        defines |= {f"WITH_{name.upper()}": name in main.names for name in _OPTIONAL}
        defines |= {"TIME_MAJOR": main.time_major, "BACKWARD": main.backward, "HELD": self._held(target)}
        defines |= {"N": number, "BYTES": bool(of_bytes), "LANES": _lanes(target), **layout, **main.options}
        scalars: dict[str, np.generic] = {}
        for name, values in main.numbers.items():
            first = len(scalars)
            defines |= {f"{name}(g)": f"numbers[{first} + (g)]"} if np.ndim(values) else {name: f"numbers[{first}]"}
            scalars |= {f"n{first + i}": number.type(x) for i, x in enumerate(np.ravel(values))}
        defines["NUMBERS"] = ", ".join(scalars)

        spilled = 16 * layout["AT_END"] + 128 > target.caps.local_bytes  # the entry point needs a little too
        defines |= {"SPILLED": spilled, "ROOM": "global" if spilled else "local"}
        pointers = {"spill": View.empty((main.sizes.sequences, 4 * layout["AT_END"]), np.uint32)} if spilled else {}

        helpers = source("rnn/product") + source("rnn/fixed" if fixed else "rnn/float")
        code = Code(source("rnn/sequence"), defines, loads, pointers=pointers, scalars=scalars, helpers=helpers)
        return Body(code, main.sizes.sequences, 1, main.size, 16 * layout["AT_GATES" if spilled else "AT_END"])
