"""Which source pixels each pixel of a resized axis reads, and with what weights."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tflrun.core import fixed_point

ONE = 1024  # the fixed-point weight of a whole pixel
Taps = list[tuple[np.ndarray, np.ndarray]]  # each output's two source pixels, with their weights in units of 1 / 2048


class Blend(NamedTuple):
    """Each output is source[low] * (one - fraction) + source[high] * fraction."""

    low: np.ndarray
    high: np.ndarray
    fraction: np.ndarray


@dataclass(frozen=True)
class Sampling:
    source: int
    target: int
    align_corners: bool = False
    half_pixel_centers: bool = False

    @property
    def _spans(self) -> tuple[int, int]:
        corners = self.align_corners and self.target > 1
        return self.source - corners, self.target - corners

    def _positions(self) -> np.ndarray:
        source, target = self._spans
        centres = np.arange(self.target, dtype=np.float32) + np.float32(0.5 if self.half_pixel_centers else 0)
        return centres * (np.float32(source) / np.float32(target))

    def nearest(self) -> np.ndarray:
        position = self._positions()
        index = fixed_point.round_away(position) if self.align_corners else np.floor(position)
        return np.minimum(index.astype(np.int64), self.source - 1)

    def blend(self) -> Blend:
        """The rule for float32 and uint8, worked in float32."""
        position = self._positions() - np.float32(0.5 if self.half_pixel_centers else 0)
        low = np.maximum(np.floor(position), 0)
        return self._clamped(low, np.ceil(position), position - low)

    def _fixed_positions(self) -> np.ndarray:
        source, target = self._spans
        step = (ONE * source + target // 2) // target
        return np.arange(self.target, dtype=np.int64) * step + (step // 2 - ONE // 2 if self.half_pixel_centers else 0)

    def fixed_blend(self) -> Blend:
        """The rule for int8 and int16, in units of 1 / ONE."""
        position = self._fixed_positions()
        low = np.maximum(position // ONE, 0)
        return self._clamped(low, -(-position // ONE), position - ONE * low)

    def opencv_taps(self, across: bool) -> Taps:
        """Those of OpenCV's `resize` of bytes with INTER_LINEAR, which treats the edges of its two axes differently."""
        position = ((np.arange(self.target) + 0.5) * (1 / (self.target / self.source)) - 0.5).astype(np.float32)
        position = np.clip(position, 0, self.source - 1) if across else position
        low, high, fraction = self._clamped(np.floor(position), np.floor(position) + 1, position - np.floor(position))
        return [(i, np.rint(2048 * share).astype(np.int32)) for i, share in ((low, 1 - fraction), (high, fraction))]

    def warp_taps(self, start: float, end: float) -> Taps:
        """Those of OpenCV's warps over this span: from corners, to 1 / 32 of a pixel, with zeros beyond the source."""
        low, fraction = np.divmod(np.rint(32 * np.linspace(start, end, self.target, endpoint=False)).astype(int), 32)
        pairs = (low, 32 - fraction), (low + 1, fraction)
        return [
            (i.clip(0, self.source - 1), (64 * w * (i >= 0) * (i < self.source)).astype(np.int32)) for i, w in pairs
        ]

    def overruns(self) -> np.ndarray:
        """The outputs for which LiteRT's fixed-point rule reads beyond the input, and ours reads its edge."""
        return self._fixed_positions() // ONE >= self.source

    def _clamped(self, low: np.ndarray, high: np.ndarray, fraction: np.ndarray) -> Blend:
        low, high = (np.clip(index.astype(np.int64), 0, self.source - 1) for index in (low, high))
        return Blend(low, high, fraction)

    def coverage(self) -> tuple[np.ndarray, np.ndarray]:
        """For an area average: each output's first source pixel, and the share of it and of those that follow."""
        start = np.arange(self.target, dtype=np.int64) * self.source  # in units of 1 / target
        first, last = start // self.target, (start + self.source - 1) // self.target
        edges = (first[:, None] + np.arange((last - first).max() + 2)) * self.target
        return first, np.diff(np.clip(edges - start[:, None], 0, self.source)) / self.source
