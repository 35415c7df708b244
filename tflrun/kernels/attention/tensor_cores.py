"""Attention on NVIDIA's tensor cores, in float16, tf32, or float32 with split factors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import undefining
from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.gemm.operand import PIECE_BYTES, in_half, piece_load
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target

_LARGEST_HEAD = 256
_FEWEST_QUERIES = 8  # a warp computes 16 at once


@dataclass(frozen=True, eq=False)
class TensorCoreAttention(Kernel):
    """`query_warps` of the eight warps take different queries, and each warp `warp_keys` keys at a time."""

    main: Attention
    query_warps: int
    warp_keys: int
    exclusive: bool

    has_large_tiles = True

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        caps = target.caps
        if not isinstance(main, Attention) or not (caps.ptx and caps.mma and caps.large_local_bytes):
            return
        sizes = main.head_size, main.columns
        if any(size % 8 or size > _LARGEST_HEAD for size in sizes) or main.queries < _FEWEST_QUERIES:
            return
        options = (cls(value, output, main, *rest) for rest in product((8, 4, 2, 1), (64, 32, 16), (False, True)))
        fitting = (k for k in options if k._fits(target) and cost.may_run(caps, k.exclusive, k.cost(target)))
        yield from sorted(fitting, key=lambda kernel: kernel.cost(target))[:count]

    def _factors(self) -> list[Value]:
        return in_half(self.main.inputs[:3], self.main.overflow)

    def _item_size(self, target: Target) -> int:
        """With half precision, fusion asks for an estimate before the factors have become float16."""
        return 2 if target.half else self._factors()[0].dtype.itemsize

    @property
    def _block(self) -> int:
        return self.warp_keys * 8 // self.query_warps

    def _pieces(self, target: Target) -> tuple[int, int]:
        """In a row of keys and in one of values, which are filled up to multiples of 16 elements."""
        keys, values = (ceil_div(n, 16) * self._item_size(target) for n in (self.main.head_size, self.main.columns))
        return keys, values

    def _local_bytes(self, target: Target) -> int:
        (keys, values), stages = self._pieces(target), 1 + (self.main.keys > self._block)
        pieces = 16 * self.query_warps * (keys + 1) + stages * self._block * (keys + values + 2)
        return max(PIECE_BYTES * pieces, 128 * 4 * (ceil_div(self.main.columns, 16) * 16 + 8))

    def _fits(self, target: Target) -> bool:
        room = target.caps.large_local_bytes if self.exclusive else target.caps.large_local_bytes // 2 - 1024
        registers = self.main.columns // 2 + self.warp_keys // 2 * (1 if self._item_size(target) == 2 else 2)
        return self._local_bytes(target) + 64 <= room and registers <= (176 if self.exclusive else 72)

    def _tiles(self) -> int:
        return self.main.heads * ceil_div(self.main.queries, 16 * self.query_warps)

    def cost(self, target: Target) -> float:
        main, size = self.main, self._item_size(target)
        terms, width = 3 if size == 4 and not target.fast else 1, main.head_size + main.columns
        blocks = ceil_div(main.keys, self._block) * (0.6 if main.causal or main.spans else 1)
        active = main.queries / ceil_div(main.queries, 16 * self.query_warps) / (16 * self.query_warps)
        scores = 128 * self.warp_keys * max(active, 0.5)
        work = sum(4 if piece_load(x, x.columns, target)[1] else x.work(8) + 20 for x in self._factors()[1:])
        loading = min(self._block, main.keys) * width * size * max(1 / 45, work / 3200)
        busy = scores * (terms * width * size / 2000 + 0.09 + 0.08 * (main.mask is not None)) + 8 * main.columns
        alone = 2500 + blocks * (max(1.3 * busy, loading) + 250)
        turns = ceil_div(self._tiles() * target.batch, target.caps.compute_units)
        waves = ceil_div(turns, 1 if self.exclusive else 2)
        cycles = max(waves * alone, turns * (600 + blocks * max(busy, loading)) + 1500)
        return waves * cost.STEP_US + cycles / cost.GPU_CYCLES_PER_US

    def body(self, target: Target) -> Body:
        main, factors, (key_pieces, value_pieces) = self.main, self._factors(), self._pieces(target)
        half = factors[0].dtype == np.float16
        defines: dict[str, int | str] = {
            "HALF": half,
            "SPLIT_FACTORS": not (half or target.fast),
            "SCALES_FIRST": main.mask is not None or not main.scale > 0,
            "QUERY_WARPS": self.query_warps,
            "WARP_KEYS": self.warp_keys,
            "VALUE_FRAGMENTS": ceil_div(main.columns, 16) * 2,
            **main.defines(),
        }
        loads, helpers = {}, source("attention/tensor_cores_product")
        shapes = (16 * self.query_warps, key_pieces), (self._block, key_pieces), (self._block, value_pieces)
        for name, x, (rows, pieces) in zip("qkv", factors, shapes):
            loads[name], is_async = piece_load(x, x.columns, target)
            sizes = {"ROWS": rows, "PIECES": pieces, "LIMIT": x.shape[1], "SIZE": x.columns, "ASYNC": is_async}
            defines |= {f"{name}_{key}": size for key, size in sizes.items()}
            helpers += source("attention/tensor_cores_load").replace("@", name)
        if main.mask:
            loads["mask"] = Load(main.mask, 2 - main.keys % 2, main.keys)
        if main.spans:
            loads["span"] = Load(main.spans, 1, main.queries)
        text = source("attention/tensor_cores")
        code = Code(text + undefining(text), defines, loads, scalars={"scale": np.float32(main.scale)}, helpers=helpers)
        return Body(code, self._tiles(), 8, main.columns, self._local_bytes(target), exclusive=self.exclusive)
