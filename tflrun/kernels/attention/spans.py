"""The keys that a mask leaves to each query, so that attention reads only the filled part of a cache."""

import numpy as np

from tflrun.kernels.expr import Position, Value, apply
from tflrun.kernels.reduce.fold import Fold

LEAST_KEYS = 256  # fewer are not worth a step that looks at the mask
_HIDDEN = np.float32(-1e30)  # beside a key whose mask is above this, one with such a mask has the weight 0


def spans(mask: Value) -> Value:
    """For each row of the mask, two floats in an int64: the keys from the first that counts on, and those to the last.

    A row that hides all its keys needs them all. The keys outside a span weigh 0, so only a NaN or an infinity in
    them is lost if they are not read.
    """
    keys = np.float32(mask.columns)
    positions = Position.along(mask.shape, len(mask.shape) - 1)
    each = apply(
        "x0 <= hidden ? 0 : as_long((float2)(keys - x1, x1 + 1))", np.int64, mask, positions, keys=keys, hidden=_HIDDEN
    )
    rows = each.reshape((mask.size // mask.columns, mask.columns, 1))
    widest = Fold.of(rows, "as_long(fmax(as_float2(a), as_float2(b)))", 0)
    return apply("x0 ? x0 : as_long((float2)(keys, keys))", np.int64, widest, keys=keys)
