"""When two tensors count as equal."""

from dataclasses import dataclass

import numpy as np

# Floats may differ by this share of the expected tensor's largest value. Integers may not differ.
OPERATOR_TOLERANCE = 1e-5  # sums run in another order
MODEL_TOLERANCE = 1e-3  # those roundings add up over the layers
DRIFT_TOLERANCE = 1e-2  # some models amplify them, between LiteRT's own kernel sets too
FLOOR = 1e-7  # for outputs that are all but zero


@dataclass(frozen=True)
class Comparison:
    """`worst` is the largest difference, at `position`; `count` elements differ by more than `limit`."""

    size: int
    count: int
    limit: float
    worst: float
    position: tuple[int, ...] = ()
    ours: float = 0
    expected: float = 0
    mismatch: str | None = None  # set if the shapes or types differ

    @property
    def passed(self) -> bool:
        return self.count == 0 and self.mismatch is None

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        if self.passed:
            return f"within {self.worst:.2g} (limit {self.limit:.2g})" if self.worst else "equal"
        worst = f"{self.ours:.9g} against {self.expected:.9g} at {list(self.position)}"
        return f"{self.count} of {self.size} values differ; the worst is {worst}"


def compare(ours: np.ndarray, expected: np.ndarray, tolerance: float, integers_too: bool = False) -> Comparison:
    """NaN matches only NaN, and an infinity only itself. Integers get the tolerance only with `integers_too`."""
    if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
        mismatch = f"it is {ours.dtype}{list(ours.shape)} instead of {expected.dtype}{list(expected.shape)}"
        return Comparison(expected.size, expected.size, 0, np.inf, mismatch=mismatch)
    if not expected.size:
        return Comparison(0, 0, 0, 0)
    if expected.dtype.kind == "V":  # bfloat16
        ours, expected = ours.astype(np.float32), expected.astype(np.float32)
    if expected.dtype.hasobject:
        return _compare_strings(ours, expected)
    if expected.dtype.kind == "c":
        ours, expected = (np.stack([x.real, x.imag], axis=-1) for x in (ours, expected))
    with np.errstate(invalid="ignore"):
        distance, limit = np.abs(ours.astype(np.float64) - expected), 0.0
    if expected.dtype.kind == "f":
        same = (ours == expected) | (np.isnan(ours) & np.isnan(expected))
        distance = np.where(same, 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
    else:
        distance = np.maximum(distance, ours != expected)  # doubles cannot tell all int64 apart
    if expected.dtype.kind == "f" or integers_too:
        finite = expected[np.isfinite(expected)].astype(np.float64)
        limit = max(tolerance * float(np.abs(finite).max(initial=0)), FLOOR)
    position = tuple(int(i) for i in np.unravel_index(np.argmax(distance), expected.shape))
    count = int(np.count_nonzero(distance > limit))
    return Comparison(
        expected.size,
        count,
        limit,
        float(distance[position]),
        position,
        ours[position].item(),
        expected[position].item(),
    )


def _compare_strings(ours: np.ndarray, expected: np.ndarray) -> Comparison:
    if not len(places := np.argwhere(ours != expected)):
        return Comparison(expected.size, 0, 0, 0)
    first = tuple(places[0].tolist())
    example = f"the first is {ours[first]!r} against {expected[first]!r} at {list(first)}"
    mismatch = f"{len(places)} of {expected.size} strings differ; {example}"
    return Comparison(expected.size, len(places), 0, np.inf, first, mismatch=mismatch)
