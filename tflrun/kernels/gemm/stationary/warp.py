"""The part of an input-stationary product that one warp computes: its shape, its cost and its code."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tflrun.kernels.codegen.emitter import undefining
from tflrun.kernels.expr import Code, Load, Value, View, constant, source
from tflrun.kernels.gemm import operand
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target

_LONGEST_BYTES = 384  # of a patch
_PATCH_WORK = 10  # instructions for an element of a patch; computing more on the way would spill registers
_FRAGMENT_REGISTERS = 96  # for patches, weights and accumulators together


class Reduction(NamedTuple):
    depth_bytes: int
    terms: int  # products of the tensor cores for one of the factors
    patch_work: float  # instructions that load one piece

    @property
    def piece_bytes(self) -> int:
        return 16 if self.depth_bytes % 64 == 0 or self.depth_bytes % 64 > 32 else 8

    @property
    def steps(self) -> int:
        return ceil_div(self.depth_bytes, 4 * self.piece_bytes)

    @property
    def words(self) -> int:
        """That a lane holds of one row."""
        return self.steps * self.piece_bytes // 4


def reduction(conv: Convolution, target: Target) -> Reduction | None:
    """None unless the registers can hold the patches, and the weights can be packed."""
    if not target.caps.mma or conv.groups > 1 or (conv.integer and not conv.on_signed_weights):
        return None
    size, (x, weights) = operand.item_size(conv, target), operand.factors(conv)
    terms = 3 if size == 4 and not target.fast else 1
    if conv.depth * size > _LONGEST_BYTES or conv.inputs[0].work(1) > _PATCH_WORK:
        return None
    if not (isinstance(weights, View) and weights.is_constant) or (terms > 1 and not target.caps.splits_floats):
        return None
    found = Reduction(conv.depth * size, terms, 0)
    width = min(common_width(conv.channels), per_piece := found.piece_bytes // size)
    return found._replace(patch_work=per_piece // width * (x.work(width) + 5 * (not conv.window.pointwise)))


class Warp(NamedTuple):
    """It has `tm` fragments of 16 rows and `chunks` of output channels, in each of which a lane has a `run`."""

    tm: int
    run: int
    chunks: int

    def fits(self, k: Reduction) -> bool:
        return (2 * self.tm + self.run // 2) * k.words + 2 * self.tm * self.run <= _FRAGMENT_REGISTERS

    def work(self, k: Reduction, store_work: float) -> float:
        """A lane's instructions, if those of the epilogue are `store_work` for a run."""
        products = self.tm * self.run * k.words / 4 * (10 if k.terms > 1 else 3)
        chunk = 15 + self.run * k.steps + products + 2 * self.tm * store_work
        return 60 + 2 * self.tm * (12 + k.steps * k.patch_work) + self.chunks * chunk

    def code(self, conv: Convolution, target: Target, around: Code, all_chunks: int, whole: bool) -> Code:
        """`around` with warp.cl in its place. It is `whole` if no row or channel of any warp lies beyond the tensor."""
        k = reduction(conv, target)
        assert k is not None
        patches = operand.code(conv, target, k.piece_bytes, 16 * k.words, only_patches=True)
        defines: dict[str, int | str] = {
            "PIECE": f"uint{k.piece_bytes // 4}",
            "LAST_PAIR(piece)": "(piece).s23" if k.piece_bytes == 16 else "(piece)",
            "RESULTS(pairs)": f"(CAT(T, RUN))({', '.join(f'pairs[{j}]' for j in range(self.run // 2))})",
            "STEPS": k.steps,
            "TM": self.tm,
            "RUN": self.run,
            "CHUNKS": self.chunks,
            "WHOLE_FRAGMENTS": whole,
            "SPLIT_FACTORS": k.terms > 1,
            "TF32": operand.item_size(conv, target) == 4,
        }
        fragments = self._packed(operand.factors(conv)[1], k, all_chunks)
        text = around.text.replace("@WARP@", source("gemm/stationary/warp"))
        return replace(
            around,
            text=text + undefining(patches.helpers + text),
            defines={**patches.defines, **defines, **around.defines},
            loads={
                **patches.loads,
                **around.loads,
                "fragments": Load(fragments, k.piece_bytes // 4, fragments.columns),
            },
            pointers=patches.pointers,
            scalars={**patches.scalars, **around.scalars, "opaque_zero": np.uint32(0)},
            helpers=patches.helpers,
        )

    def _packed(self, weights: Value, k: Reduction, chunks: int) -> View:
        """Words, a row for each chunk, fragment and step. Column c of fragment j is channel 2j + c % 2 of a run."""
        rows = np.ascontiguousarray(weights.data).view(np.uint8)
        padded = np.pad(rows, ((0, chunks * 4 * self.run - len(rows)), (0, 16 * k.words - k.depth_bytes)))
        parts = padded.view(np.uint32).reshape(chunks, 4, self.run // 2, 2, k.steps, k.piece_bytes)
        return constant(parts.transpose(0, 2, 4, 1, 3, 5).reshape(-1, 8 * k.piece_bytes))
