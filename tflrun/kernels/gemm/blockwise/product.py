"""What a blockwise product computes, and its plain code. Each block is summed in integers, and then scaled."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tflrun.kernels.expr import Code, Load, Value, constant, source
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.target import Target
from tflrun.kernels.window.geometry import Window


def fills_tiles(rows: int, block: int, target: Target) -> bool:
    """Whether `PipelinedConv` takes a product of these sizes. Its smallest tile has 32 rows, and a step 32 bytes."""
    return target.caps.group_size == 256 and block % 32 == 0 and rows * target.batch >= 32


@dataclass(frozen=True, eq=False)
class BlockwiseProduct(Value):
    """From bytes [rows, depth], int8 weights [outputs, depth] and float32 scales [outputs, blocks] to float32."""

    is_anchor = True

    @property
    def widest(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        return self.inputs[0].columns

    @property
    def block(self) -> int:
        return self.depth // self.inputs[2].columns

    @cached_property
    def unscaled(self) -> Convolution:
        """The product of the same bytes, without the scales."""
        inputs = *self.inputs[:2], constant(0, np.int32)
        return Convolution((self.shape[0], 1, 1, self.columns), np.dtype(np.int32), inputs, Window())

    def code(self, width: int, columns: int, target: Target) -> Code:
        loads = {name: Load(value, 1, value.columns) for name, value in zip(("x", "weights", "scales"), self.inputs)}
        return Code(source("gemm/blockwise/product"), {"DEPTH": self.depth, "BLOCK": self.block}, loads)

    def own_work(self, width: int) -> float:
        return self.unscaled.own_work(width)
