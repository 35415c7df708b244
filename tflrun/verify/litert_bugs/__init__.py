"""Where LiteRT's results are wrong or undefined, so that tflrun is compared with its own formula instead."""

import numpy as np

from tflrun.core.ir import Operator
from tflrun.ops.detection.postprocess import POST_PROCESS
from tflrun.verify.litert_bugs import others, sums, weights
from tflrun.verify.litert_bugs.base import Arrays, Finder, KnownBug

_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
FINDERS: dict[str, Finder] = {
    **dict.fromkeys(sums.TERMS, sums.long_sum),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), weights.layer),
    "TRANSPOSE_CONV": weights.transposed_convolution,
    "BATCH_MATMUL": weights.batch_matmul,
    "EMBEDDING_LOOKUP": weights.embedding,
    "SVDF": weights.svdf,
    **dict.fromkeys(("RNN", "LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN", "UNIDIRECTIONAL_SEQUENCE_LSTM"), weights.recurrent),
    **dict.fromkeys(("BIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_LSTM"), weights.bidirectional),
    **dict.fromkeys(_COMPARISONS, others.coarse_comparison),
    "STABLEHLO_SHIFT_LEFT": others.shift_out_of_range,
    "POW": others.overflowing_power,
    "REDUCE_PROD": others.empty_product,
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), others.rows_with_nan),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"), others.unseeded),
    "LOCAL_RESPONSE_NORMALIZATION": others.short_window,
    "RESIZE_BILINEAR": others.resize_overrun,
    "RFFT2D": others.one_column,
    "MaxPoolingWithArgmax2D": others.pooling_indices,
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), others.tied_boxes),
    POST_PROCESS: others.detections,
}


@np.errstate(all="ignore")
def find(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    """The bug that affects some of these results of LiteRT's, with a mask of the same shape for each."""
    bug = FINDERS[op.name](op, inputs, results) if op.name in FINDERS and any(y.size for y in results) else None
    if bug is None:
        return None
    masks = [np.broadcast_to(mask, y.shape) for mask, y in zip(bug.masks or [True] * len(results), results)]
    return bug._replace(masks=masks) if any(mask.any() for mask in masks) else None
