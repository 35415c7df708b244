"""The pipelined matrix product: it joins a loader, an inner product and an epilogue, each a file of this folder."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import undefining
from tflrun.kernels.expr import Code, Load, Produced, Storage, Value, View, epilogue_inputs, source
from tflrun.kernels.gemm import operand
from tflrun.kernels.gemm.blockwise.product import BlockwiseProduct, fills_tiles
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.gemm.operand import PIECE_BYTES, piece_load
from tflrun.kernels.gemm.pipelined.tiling import MMA, PORTABLE, WGMMA, Problem, Tiling, ranked
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Capabilities, Target

_CACHED_BYTES = 8 << 20  # of weights that stay in the L2 cache while the rows stream past
_WGMMA_TYPES = {  # by the patches' type: the reduction's length, the types, and the operands after the predicate
    "float16": (16, "f32.f16.f16", ", 1, 1, 0, 0"),
    "float32": (8, "f32.tf32.tf32", ", 1, 1"),
    "int8": (32, "s32.s8.s8", ""),
    "uint8": (32, "s32.u8.s8", ""),
}


def _factors_of(main: Convolution | BlockwiseProduct) -> Convolution:
    """The convolution whose operands the loaders read."""
    return main if isinstance(main, Convolution) else main.unscaled


def _capabilities(target: Target) -> Capabilities:
    """Unless the plan is for throughput, even a long step is part of a persistent kernel, and cannot be exclusive."""
    return target.caps if target.throughput else replace(target.caps, large_local_bytes=0, groups_per_unit=2)


def _problem(value: Value, main: Convolution | BlockwiseProduct, target: Target) -> Problem:
    conv, block = _factors_of(main), 0 if isinstance(main, Convolution) else main.block
    caps, (x, weights), size = target.caps, operand.factors(conv), operand.item_size(conv, target)
    on_tensor_cores = caps.ptx and caps.mma and (size < 4 or target.fast or caps.splits_floats)
    inner = PORTABLE if not on_tensor_cores else WGMMA if caps.wgmma and not block else MMA
    works, blocking = [], bool(block)
    for factor, run, taps in ((x, conv.channels, not conv.window.pointwise), (weights, conv.depth, False)):
        is_async = piece_load(factor, run, target)[1] and run * size % PIECE_BYTES == 0
        vectors = max(PIECE_BYTES // size // min(common_width(run), PIECE_BYTES // size), 1)
        work = factor.work(PIECE_BYTES // size // vectors) + 12 * taps
        works.append(4 + 6 * taps if is_async else 4 + vectors * work)
        blocking |= not is_async
    epilogue = value.substitute(lambda node: Produced(main.shape, main.dtype, ()) if node is main else None)
    width, samples = min(common_width(conv.outputs), 4), operand.samples(conv, target)
    streamed = (x for node in epilogue_inputs(epilogue) for x in node.views if x.source_size >= conv.size)
    return Problem(
        conv.rows * samples,
        conv.outputs,
        conv.groups * target.batch // samples,
        conv.depth * size,
        size,
        inner,
        3 if on_tensor_cores and size == 4 and not target.fast else 1,
        on_tensor_cores and size == 4,
        works[0],
        works[1],
        blocking,
        (epilogue.work(width) + 14) / width,
        (value.dtype.itemsize + sum(x.dtype.itemsize for x in streamed)) * 4 / width,
        samples == target.batch,
        block,
    )


def _wgmma_defines(dtype: np.dtype, columns: int) -> dict[str, int | str]:
    (depth, types, rest), count = _WGMMA_TYPES[dtype.name], columns // 2
    constraint = '"+f"' if dtype.kind == "f" else '"+r"'
    registers, bound = (
        ", ".join(f"%{i}" for i in range(count)),
        ", ".join(f"{constraint}(d[{i}])" for i in range(count)),
    )
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{types} "
    )
    text += f"{{{registers}}}, %{count}, %{count + 1}, p{rest}; }}"
    return {
        "WGMMA(d, a, b, accumulate)": f'__asm__ volatile("{text}" : {bound} : "l"(a), "l"(b), "r"(accumulate))',
        "PIN(x)": f'__asm__ volatile("" : {constraint}(x) : : "memory")',
    }


@dataclass(frozen=True, eq=False)
class PipelinedConv(Kernel):
    main: Convolution | BlockwiseProduct
    inner: str
    tiling: Tiling
    estimate: float = field(repr=False)

    has_large_tiles = True

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, BlockwiseProduct):
            suits = fills_tiles(main.shape[0], main.block, target)
        elif isinstance(main, Convolution):
            suits = target.throughput and target.caps.group_size == 256 and (not main.integer or main.on_signed_weights)
        else:
            return
        if not suits:
            return
        problem = _problem(value, main, target)
        for time, tiling in ranked(problem, _capabilities(target), count):
            yield cls(value, output, main, problem.inner, tiling, time)

    def cost(self, target: Target) -> float:
        return self.estimate

    def epilogue(self, target: Target) -> Value:
        if isinstance(self.main, BlockwiseProduct):
            return super().epilogue(target)
        return self.around(self.main.biased(self.main.offset_bias()))

    def body(self, target: Target) -> Body:
        conv, t, problem = _factors_of(self.main), self.tiling, _problem(self.value, self.main, target)
        samples, pipeline = operand.samples(conv, target), t.pipeline(problem, _capabilities(target))
        factors = operand.code(conv, target, PIECE_BYTES, t.chunks(problem) * t.split_k * t.pieces * PIECE_BYTES)
        width = min(common_width(conv.outputs), 4 if self.value.dtype.itemsize > 2 else 8)
        rounds, down = ceil_div(int(pipeline.pass_rows) * t.bn // width, 256), ceil_div(problem.rows, t.bm)
        most = 4 if t.exclusive or t.tm * t.tn <= 8 or width <= 4 else 2  # more operands would spill registers
        defines: dict[str, int | str | np.dtype] = {
            "OVERFLOW": "overflow" if conv.overflow else "0",
            "BM": t.bm,
            "BN": t.bn,
            "TILES_DOWN": down,
            "TILES_ACROSS": ceil_div(conv.outputs, t.bn),
            "BAND": min(down, 16) if conv.outputs * problem.depth_bytes > _CACHED_BYTES else 1,
            "CHUNKS": t.chunks(problem),
            "USES_WGMMA": self.inner == WGMMA,
            "USES_MMA": self.inner == MMA,
            "BLOCK": problem.block,
            "TF32": problem.rounds,
            "SPLIT_FACTORS": problem.terms > 1,
            "CONSTANT_WEIGHTS": conv.constant,
            "PROLOGUE_LOOP": "UNROLL" if not problem.blocking and conv.window.pointwise else "ROLLED",
            "REDUCE_LOOP": "UNROLL" if t.split_k * t.tm * t.tn <= 24 else '_Pragma("unroll 2")',
            "OUT_PITCH": t.out_pitch,
            "BATCH": ceil_div(rounds, ceil_div(rounds, most)),
            **{name.upper(): int(size) for name, size in (t._asdict() | pipeline._asdict()).items()},
            **(_wgmma_defines(operand.factors(conv)[0].dtype, t.tn * 8) if self.inner == WGMMA else {}),
            **factors.defines,
        }
        tiles = t.tiles(problem) * samples // target.batch
        loader = source("gemm/pipelined/loader")
        helpers = factors.helpers + source("gemm/pipelined/layout")
        helpers += loader.replace("@", "X") + loader.replace("@", "W")
        helpers += source("gemm/pipelined/" + ("blockwise" if problem.block else self.inner))
        scales = {"scales": Load(self.main.inputs[2], 1, conv.depth // problem.block)} if problem.block else {}
        text = source("gemm/pipelined/mainloop") + source("gemm/pipelined/epilogue")
        pointers = {**factors.pointers, **(self._workspace(tiles, samples) if t.split_k > 1 else {})}
        loads = {**factors.loads, **scales}
        code = Code(text + undefining(helpers + text), defines, loads, pointers, factors.scalars, helpers)
        return Body(
            code,
            tiles,
            width,
            conv.columns,
            int(pipeline.local_bytes),
            samples > 1,
            bool(t.exclusive),
            self.inner == WGMMA,
        )

    def _workspace(self, tiles: int, samples: int) -> dict[str, View]:
        """For split-K: the sums of each part, and a counter for each block. Each sample brings a share of the room."""
        t, counters = self.tiling, np.zeros(tiles // self.tiling.split_k, np.uint32)
        return {
            "workspace": View.empty((ceil_div(tiles, samples), t.bm * t.bn), self.main.dtype),
            "arrivals": View.of(Storage(counters.nbytes, counters, is_counter=True), counters.shape, np.uint32),
        }
