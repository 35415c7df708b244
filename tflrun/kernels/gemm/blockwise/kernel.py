"""A blockwise product of unsigned bytes on a CPU with VNNI. As in `OuterProducts`, vectors run across the rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.gemm.blockwise.product import BlockwiseProduct
from tflrun.kernels.gemm.outer import MOST_VECTORS, block_scalars
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target

_LANES = 16
_MR = block_scalars(_LANES)


def _pitch(depth: int) -> int:
    """Of packed rows, in words. The extra vector keeps them out of each other's sets in the cache."""
    return depth // 4 + _LANES


def _fitting_vectors(depth: int, target: Target) -> int:
    return target.caps.local_bytes * 5 // 8 // (4 * _LANES * _pitch(depth))


@dataclass(frozen=True, eq=False)
class BlockwiseProducts(Kernel):
    """A tile is `vectors` vectors of rows by `span` panels of outputs. `block` vectors share a weight's load."""

    main: BlockwiseProduct
    block: int
    vectors: int
    span: int

    @staticmethod
    def can_run(rows: int, depth: int, block_size: int, target: Target) -> bool:
        whole = depth % (4 * _LANES) == 0 and block_size % 4 == 0
        return target.caps.vnni and whole and 2 * rows >= _LANES and _fitting_vectors(depth, target) > 0

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, BlockwiseProduct) or not target.caps.vnni:
            return
        needed, panels = (ceil_div(n, _LANES) for n in main.shape)
        fitting = _fitting_vectors(main.depth, target)
        block = min(MOST_VECTORS, needed, fitting)
        for vectors in sorted({min(n * block, needed, fitting // block * block) for n in (1, 2, 3)}):
            bands = ceil_div(needed, vectors) * target.batch
            for span in sorted({ceil_div(panels, ceil_div(n * target.slots, bands)) for n in (1, 2, 3)}):
                yield cls(value, output, main, block, vectors, span)

    @property
    def _tiles(self) -> int:
        return ceil_div(self.main.shape[0], self.vectors * _LANES) * ceil_div(self.main.columns, _LANES * self.span)

    def cost(self, target: Target) -> float:
        (x, weights, scales), depth, width = self.main.inputs, self.main.depth, common_width(self.main.columns)
        vectors = ceil_div(self.main.shape[0], _LANES) / ceil_div(self.main.shape[0], self.vectors * _LANES)
        packing = depth * (cost.cpu_cycles(x, _LANES) + 2.5)
        storing = _LANES / width * cost.cpu_cycles(self.epilogue(target), width) + 5
        reading = depth / _LANES * (2 + cost.cpu_cycles(weights, _LANES))
        cycles = vectors * packing + self.span * _LANES * (
            vectors * (0.15 * depth + scales.columns + storing) + reading
        )
        return cost.cpu_time(target, self._tiles + -self._tiles * target.batch % target.slots // target.batch, cycles)

    def body(self, target: Target) -> Body:
        (x, weights, scales), (rows, outputs), depth = self.main.inputs, self.main.shape, self.main.depth
        defines = {"LANES": _LANES, "MR": _MR, "NV": self.block, "REST": ceil_div(rows, _LANES) % self.block}
        defines |= {"VECTORS": self.vectors, "SPAN": self.span, "PITCH": _pitch(depth), "BLOCKS": scales.columns}
        defines |= {
            "ROWS": rows,
            "OUTPUTS": outputs,
            "DEPTH": depth,
            "SV": (scale_width := common_width(scales.columns)),
        }
        loads = {"x": Load(x, _LANES, depth), "weights": Load(weights, _LANES, depth)}
        loads["scales"] = Load(scales, scale_width, scales.columns)
        code = Code(source("gemm/blockwise/tile"), defines, loads, helpers=source("gemm/blockwise/block"))
        local_bytes = 4 * (_pitch(depth) * (self.vectors * _LANES + _MR) + _MR * scales.columns)
        return Body(code, self._tiles, common_width(outputs), outputs, local_bytes)
