"""Attention on a CPU device: one work-item for each tile, with explicit vectors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Strided, Value, View, source
from tflrun.kernels.gemm.outer import MOST_VECTORS, block_scalars
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target

_BLOCK = 64  # keys whose scores are held at a time


def _packing_width(x: Value, lanes: int) -> int:
    return 1 if x.columns % lanes else lanes


def _block_load(x: Value, lanes: int) -> tuple[Load, bool]:
    """How keys or values are read along memory, and whether that is from their transpose."""
    transposed = isinstance(x, View) and x.strides[1] == 1 and x.strides[2] != 1
    x = x.transpose((0, 2, 1)) if transposed else x
    return Load(x, min(common_width(x.columns), lanes), x.columns), transposed


@dataclass(frozen=True, eq=False)
class VectorAttention(Kernel):
    """A tile is `vectors` vectors of the queries that share a kv head."""

    main: Attention
    vectors: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Attention) and target.caps.cpu:
            lanes = target.caps.vector_width
            for kernel in (cls(value, output, main, vectors) for vectors in range(1, MOST_VECTORS + 1)):
                if kernel._local_bytes(lanes) + 64 <= target.caps.local_bytes:
                    yield kernel

    def _tiles(self, lanes: int) -> int:
        main = self.main
        return main.kv_heads * ceil_div(main.heads // main.kv_heads * main.queries, self.vectors * lanes)

    def _padded_size(self, lanes: int) -> int:
        return ceil_div(self.main.columns, lanes) * lanes

    def _local_bytes(self, lanes: int) -> int:
        columns = self.main.head_size + self._padded_size(lanes)
        return 4 * (lanes * self.vectors * (columns + _BLOCK) + _BLOCK * columns)

    @property
    def _mask_of_keys(self) -> bool:
        """Whether all queries of a tile have the same mask, as with padding."""
        mask, grouped = self.main.mask, self.main.heads > self.main.kv_heads
        return isinstance(mask, Strided) and not any(mask.strides[1 - grouped : 2])

    def cost(self, target: Target) -> float:
        main, lanes = self.main, target.caps.vector_width
        (q, k, v), mask, width = main.inputs[:3], main.mask, min(common_width(main.columns), lanes)
        loads = [(x.columns, _block_load(x, lanes)[0]) for x in (k, v)]
        reads = sum(size * (0.2 + cost.cpu_cycles(load.value, load.width) / load.width) for size, load in loads)
        masking = 0 if mask is None or self._mask_of_keys else cost.cpu_cycles(mask, lanes) + 5
        per_key = reads + self.vectors * (0.6 * (main.head_size + main.columns) + 15 + masking)
        storing = main.columns * lanes / width * cost.cpu_cycles(self.epilogue(target), width)
        cycles = main.keys * per_key + self.vectors * (main.head_size * (cost.cpu_cycles(q, lanes) + 5) + storing)
        return cost.cpu_time(target, self._tiles(lanes), cycles)

    def body(self, target: Target) -> Body:
        main, lanes = self.main, target.caps.vector_width
        q, k, v = main.inputs[:3]
        (k_load, k_transposed), (v_load, v_transposed) = _block_load(k, lanes), _block_load(v, lanes)
        loads = {"q": Load(q, _packing_width(q, lanes), q.columns), "k": k_load, "v": v_load}
        if main.mask is not None:
            loads["mask"] = Load(main.mask, 1 if self._mask_of_keys else _packing_width(main.mask, lanes), main.keys)
        defines = main.defines() | {
            "LANES": lanes,
            "MR": block_scalars(lanes),
            "NV": self.vectors,
            "BLOCK": _BLOCK,
            "PADDED_SIZE": self._padded_size(lanes),
            "QUERY_WIDTH": loads["q"].width,
            "K_WIDTH": k_load.width,
            "V_WIDTH": v_load.width,
            "K_TRANSPOSED": k_transposed,
            "V_TRANSPOSED": v_transposed,
            "MASK_WIDTH": loads["mask"].width if "mask" in loads else 1,
            "MASK_OF_KEYS": self._mask_of_keys,
        }
        scalars = {"scale": np.float32(main.scale)}
        code = Code(source("attention/vector"), defines, loads, {}, scalars, source("attention/vector_block"))
        width = min(common_width(main.columns), lanes)
        return Body(code, self._tiles(lanes), width, main.columns, self._local_bytes(lanes))
