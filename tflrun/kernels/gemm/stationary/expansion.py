"""The expansion of an inverted-residual block and its depthwise convolution, in one kernel through local memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Self

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.gemm.stationary.warp import Warp, reduction
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target
from tflrun.kernels.window.depthwise import Depthwise
from tflrun.kernels.window.depthwise_strips import strip_code, strip_lengths, strip_work

RUN = 8  # channels of a lane
_CHUNK = 4 * RUN
_PARTIAL_SECTORS = 1.3  # the slowdown if tiles share sectors of the L2 cache


@dataclass(frozen=True, eq=False)
class ExpandedDepthwise(Value):
    """`depthwise` of what `activation` makes of the sums of `expansion`, whose patches are the one input.

    Of the two convolutions, only the constants and the geometry count.
    """

    expansion: Convolution
    activation: Value  # over `Produced` and constants
    depthwise: Depthwise

    is_anchor = True

    @property
    def product(self) -> Convolution:
        return replace(self.expansion, inputs=(self.inputs[0], *self.expansion.inputs[1:]))

    @property
    def pitch(self) -> int:
        """Pixels in a line of the expanded tensor with its border."""
        window = self.depthwise.window
        return window.before[1] + window.input[1] + max(window.after[1], 0)

    def lines(self, band: int) -> int:
        return (band - 1) * self.depthwise.window.stride[0] + 3

    def own_work(self, width: int) -> float:
        return self.product.work(width)


@dataclass(frozen=True, eq=False)
class ExpandAndFilter(Kernel):
    """A tile has `band` output lines and `span` channels, which its warps expand in `parts`."""

    main: ExpandedDepthwise
    band: int
    span: int
    strip: int
    tm: int
    parts: int
    estimate: float = field(repr=False, default=0)

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, ExpandedDepthwise) or not (k := reduction(main.product, target)):
            return
        caps, (height, width), channels = target.caps, main.shape[1:3], main.columns
        room = max(caps.local_bytes, caps.large_local_bytes // 2 - 2048) - 256
        spans = [*range(_CHUNK, min(channels, 8 * _CHUNK + 1), _CHUNK), channels]
        inner_work, store_work = main.activation.work(RUN) / 2 + 6, value.work(4) - main.work(4)
        found = []
        for strip in strip_lengths(main.depthwise):
            item_work = strip_work(main.depthwise, strip, 1, store_work / 2 + 4, target)
            for strips, span, tm, parts in product((1, 2, 4), spans, (1, 2), (1, 2, 4, 8)):
                kernel = cls(value, output, main, strips * strip, span, strip, tm, parts)
                fits = kernel._warp.fits(k) and kernel._local_bytes <= room and ceil_div(span, _CHUNK) % parts == 0
                if fits and kernel.band < height + strip:
                    warps = caps.group_size // 32
                    filtering = ceil_div(strips * width * span // 4, 32)
                    phases = (kernel._jobs, kernel._warp.work(k, inner_work)), (filtering, item_work)
                    # A warp that is left without a job frees the issue slots, but the barrier waits for the others.
                    work = 50 + sum((jobs / warps + ceil_div(jobs, warps)) / 2 * each for jobs, each in phases)
                    waiting = cost.TRIP_CYCLES * (ceil_div(kernel._jobs, warps) + 1)
                    time = cost.issue_time(caps, kernel._tiles * target.batch, work, waiting)
                    found.append(
                        replace(
                            kernel, estimate=time * (_PARTIAL_SECTORS if channels % _CHUNK and span < channels else 1)
                        )
                    )
        yield from sorted(found, key=lambda kernel: kernel.estimate)[:count]

    @property
    def _warp(self) -> Warp:
        return Warp(self.tm, RUN, ceil_div(self.span, _CHUNK * self.parts))

    @property
    def _jobs(self) -> int:
        """Of the warps of a tile."""
        height, width = self.main.depthwise.window.input
        return ceil_div(min(self.main.lines(self.band), height) * width, 16 * self.tm) * self.parts

    @property
    def _tiles(self) -> int:
        images, height, _, channels = self.main.shape
        return images * ceil_div(height, self.band) * ceil_div(channels, self.span)

    @property
    def _local_bytes(self) -> int:
        return self.main.lines(self.band) * self.main.pitch * self.span

    def cost(self, target: Target) -> float:
        return self.estimate

    def body(self, target: Target) -> Body:
        main, window = self.main, self.main.depthwise.window
        defines = {
            "BAND": self.band,
            "SPAN": self.span,
            "PARTS": self.parts,
            "PASSES": ceil_div(self._jobs, target.caps.group_size // 32),
            "PITCH": main.pitch,
            "ABOVE": window.before[0],
            "LEFT": window.before[1],
            "COLUMN_STRIDE": window.stride[1],
        }
        around = Code(source("gemm/stationary/expansion"), defines, inner=Load(main.activation, RUN, main.columns))
        chunks = ceil_div(main.columns, self.span) * ceil_div(self.span, _CHUNK)
        code = self._warp.code(
            main.product, replace(target, batch=1), strip_code(main.depthwise, self.strip, around), chunks, whole=False
        )
        return Body(code, self._tiles, 4, main.columns, self._local_bytes)
