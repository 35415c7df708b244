"""An input-stationary product on tensor cores, for convolutions whose reduction is short enough for the registers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple, Self

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import undefining
from tflrun.kernels.expr import Produced, Value, View, source
from tflrun.kernels.gemm import operand
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Capabilities, Target

_LONGEST_BYTES = 384  # of a patch
_PATCH_WORK = 10  # instructions for an element of a patch; computing more on the way would spill registers
_FRAGMENT_REGISTERS = 96  # for patches, weights and accumulators together


class _Problem(NamedTuple):
    """Work is counted in instructions: for one piece of a factor, or for each width of the epilogue."""

    rows: int
    outputs: int
    repeats: int
    depth_bytes: int
    terms: int
    patch_work: float
    weight_work: float
    store_work: tuple[tuple[int, float], ...]

    @property
    def piece_bytes(self) -> int:
        return _piece_bytes(self.depth_bytes)

    @property
    def steps(self) -> int:
        return ceil_div(self.depth_bytes, 4 * self.piece_bytes)

    @property
    def words(self) -> int:
        """That a lane holds of one row."""
        return self.steps * self.piece_bytes // 4


def _piece_bytes(depth_bytes: int) -> int:
    return 16 if depth_bytes % 64 == 0 or depth_bytes % 64 > 32 else 8


def _problem(value: Value, conv: Convolution, target: Target) -> _Problem:
    size, samples = operand.item_size(conv, target), operand.samples(conv, target)
    per_piece, works = _piece_bytes(conv.depth * size) // size, []
    for factor, run, taps in zip(operand.factors(conv), (conv.channels, conv.depth), (not conv.window.pointwise, 0)):
        width = min(common_width(run), per_piece)
        works.append(per_piece // width * (factor.work(width) + 5 * taps))
    epilogue = value.substitute(lambda node: Produced(conv.shape, conv.dtype, ()) if node is conv else None)
    stores = tuple((width, epilogue.work(width) + width + 4) for width in (8, 4, 2) if conv.outputs % width == 0)
    terms = 3 if size == 4 and not target.fast else 1
    sizes = conv.rows * samples, conv.outputs, target.batch // samples, conv.depth * size
    return _Problem(*sizes, terms, works[0], works[1], stores)


@lru_cache(maxsize=4096)
def _ranked(p: _Problem, caps: Capabilities) -> list[tuple[float, int, int, int]]:
    """Microseconds, row fragments, width and parts of each variant that fits the registers, the fastest first."""
    found = []
    for tm, (width, store_work), parts in product((1, 2, 4), p.store_work, (1, 2, 3, 4, 6, 8)):
        chunks, tn = ceil_div(p.outputs, 4 * width * parts), width // 2
        if (2 * tm + tn) * p.words + 4 * tm * tn > _FRAGMENT_REGISTERS or (parts - 1) * chunks * 4 * width >= p.outputs:
            continue
        products = tm * tn * p.words / 2 * (10 if p.terms > 1 else 3)
        loading = 60 + 2 * tm * (12 + p.steps * p.patch_work)
        chunk = 15 + tn * p.steps * (p.weight_work + 4) + products + 2 * tm * store_work
        tiles = ceil_div(ceil_div(p.rows, 16 * tm) * parts, caps.group_size // 32) * p.repeats
        waiting = cost.TRIP_CYCLES + chunks * 150
        found.append((cost.issue_time(caps, tiles, loading + chunks * chunk, waiting), tm, width, parts))
    return sorted(found)


@dataclass(frozen=True, eq=False)
class StationaryConv(Kernel):
    """Each warp has `tm` fragments of 16 rows, and one of `parts` ranges of the output channels."""

    main: Convolution
    tm: int
    width: int
    parts: int
    estimate: float = field(repr=False)

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not (isinstance(main, Convolution) and target.throughput and target.caps.mma) or main.groups > 1:
            return
        size = operand.item_size(main, target)
        if main.depth * size > _LONGEST_BYTES or (main.integer and not main.on_signed_weights):
            return
        if main.inputs[0].work(1) > _PATCH_WORK:
            return
        if size < 4 or target.fast or target.caps.splits_floats:
            for time, tm, width, parts in _ranked(_problem(value, main, target), target.caps)[:count]:
                yield cls(value, output, main, tm, width, parts, time)

    def cost(self, target: Target) -> float:
        return self.estimate

    def epilogue(self, target: Target) -> Value:
        return self.around(self.main.biased(self.main.offset_bias()))

    def body(self, target: Target) -> Body:
        conv, p, tn = self.main, _problem(self.value, self.main, target), self.width // 2
        factors = operand.code(conv, target, p.piece_bytes, 4 * p.words * 4, asynchronous=False)
        defines: dict[str, int | str] = {
            "PIECE": f"uint{p.piece_bytes // 4}",
            "LAST_PAIR(piece)": "(piece).s23" if p.piece_bytes == 16 else "(piece)",
            "RESULTS(pairs)": f"(VEC(T))({', '.join(f'pairs[{j}]' for j in range(tn))})",
            "STEPS": p.steps,
            "TM": self.tm,
            "PARTS": self.parts,
            "CHUNKS": ceil_div(p.outputs, 4 * self.width * self.parts),
            "EARLY_WEIGHTS": conv.constant,
            "SPLIT_FACTORS": p.terms > 1,
            "TF32": operand.item_size(conv, target) == 4,
        }
        text = source("gemm/stationary")
        code = replace(factors, text=text + undefining(factors.helpers + text), defines={**factors.defines, **defines})
        tiles = ceil_div(ceil_div(p.rows, 16 * self.tm) * self.parts, target.caps.group_size // 32)
        return Body(code, tiles, self.width, conv.columns, whole_batch=p.rows > conv.rows)
