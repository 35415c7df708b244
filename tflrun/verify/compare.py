"""When two tensors count as equal."""

from dataclasses import dataclass

import numpy as np

# A float may differ by this share of its scale, which `scales` defines. Integers may not differ.
OPERATOR_TOLERANCE = 1e-5  # sums run in another order
FUSED_TOLERANCE = 1e-4  # a kernel holds several operators
MODEL_TOLERANCE = 1e-3  # those roundings add up over the layers
FAST_TOLERANCE = 5e-3  # for an operator with precision="fast": tf32 keeps 11 bits of each factor
FLOAT16_TOLERANCE = 4e-3  # for a float16 result of XNNPACK, which can be a few steps of 2**-10 off
DRIFT_TOLERANCE = 1e-2  # some models amplify rounding
FLOOR = 1e-7  # for outputs that are all but zero
_OUTLIER = 100  # times the median magnitude


@dataclass(frozen=True)
class Comparison:
    """`count` elements differ by more than their limits. The furthest off for its limit is at `position`.

    That one differs by `worst`, and may by `limit`.
    """

    size: int
    count: int
    limit: float
    worst: float
    position: tuple[int, ...] = ()
    ours: float = 0
    expected: float = 0
    mismatch: str | None = None  # set if the shapes or types differ
    # Only for the outputs of a `check`. The figures are those of `relative_error`.
    against_formula: bool = False  # whether tflrun's own formulas gave some of the expected values
    litert_difference: float | None = None  # between tflrun and LiteRT
    litert_spread: float | None = None  # between LiteRT's own kernel sets, if that was measured

    @property
    def passed(self) -> bool:
        return self.count == 0 and self.mismatch is None

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        if self.passed:
            text = f"within {self.worst:.2g} (limit {self.limit:.2g})" if self.worst else "equal"
        else:
            worst = f"{self.ours:.9g} against {self.expected:.9g} at {list(self.position)}"
            text = f"{self.count} of {self.size} values differ; the worst is {worst}"
        if self.against_formula:
            text = f"{_percent(self.litert_difference)} from LiteRT; against tflrun's own formula: {text}"
        elif self.litert_spread is not None:
            text += f"; {_percent(self.litert_difference)} from LiteRT"
        if self.litert_spread is not None:
            text += f"; LiteRT's own kernel sets differ by {_percent(self.litert_spread)}"
        return text


def _percent(share: float | None) -> str:
    return f"{share * 100:.2g}%" if share is not None and share < 0.995 else "100% or more"


def scales(expected: np.ndarray) -> np.ndarray:
    """For each element its own magnitude, or the largest magnitude that is no outlier if that is more.

    A sum that cancels has the rounding error of its terms, for which the tensor's ordinary values stand in. Magnitudes
    that agree to three digits count once towards the median, so a mask stays an outlier however much it covers.
    """
    magnitudes = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
    distinct = np.unique(np.maximum(magnitudes, FLOOR).view(np.int64) >> 42) << 42  # keeps 10 bits of the fraction
    median = distinct.view(np.float64)[(len(distinct) - 1) // 2].item()
    return np.maximum(magnitudes, magnitudes.max(initial=0, where=magnitudes <= _OUTLIER * median))


def compare(ours: np.ndarray, expected: np.ndarray, tolerance: float, integers_too: bool = False) -> Comparison:
    """NaN matches only NaN, and an infinity only itself. Integers get the tolerance only with `integers_too`."""
    if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
        mismatch = f"it is {ours.dtype}{list(ours.shape)} instead of {expected.dtype}{list(expected.shape)}"
        return Comparison(expected.size, expected.size, 0, np.inf, mismatch=mismatch)
    if not expected.size:
        return Comparison(0, 0, 0, 0)
    if expected.dtype.hasobject:
        return _compare_strings(ours, expected)
    ours, expected = _real(ours), _real(expected)
    severity = distance = _distances(ours, expected)
    limits = np.zeros(expected.shape)
    if expected.dtype.kind == "f" or (integers_too and expected.dtype.kind in "iub"):
        limits = np.maximum(tolerance * scales(expected), FLOOR)
        with np.errstate(over="ignore"):
            severity = distance / limits
    position = tuple(int(i) for i in np.unravel_index(np.argmax(severity), expected.shape))
    return Comparison(
        expected.size,
        int(np.count_nonzero(distance > limits)),
        float(limits[position]),
        float(distance[position]),
        position,
        ours.item(position),
        expected.item(position),
    )


def _compare_strings(ours: np.ndarray, expected: np.ndarray) -> Comparison:
    if not len(places := np.argwhere(ours != expected)):
        return Comparison(expected.size, 0, 0, 0)
    first = tuple(places[0].tolist())
    example = f"the first is {ours[first]!r} against {expected[first]!r} at {list(first)}"
    mismatch = f"{len(places)} of {expected.size} strings differ; {example}"
    return Comparison(expected.size, len(places), 0, np.inf, first, mismatch=mismatch)


def relative_error(ours: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference as a share of its element's scale, which without outliers is the largest value."""
    comparison = compare(ours, expected, 1, integers_too=True)
    return comparison.worst and comparison.worst / max(comparison.limit, FLOOR)


def _real(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "V":  # bfloat16
        return x.astype(np.float32)
    return np.stack([x.real, x.imag], axis=-1) if x.dtype.kind == "c" else x


def _distances(ours: np.ndarray, expected: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        distance = np.abs(ours.astype(np.float64) - expected)
    if expected.dtype.kind != "f":
        return np.maximum(distance, ours != expected)  # doubles cannot tell all int64 apart
    same = (ours == expected) | (np.isnan(ours) & np.isnan(expected))
    return np.where(same, 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
