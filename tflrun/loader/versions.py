"""The newest versions of the schema and the operators that tflrun was compared with: those of LiteRT 2.4.1."""

import logging
from collections.abc import Iterable
from functools import cache

SCHEMA = 3
_BY_VERSION = {  # the others have only version 1
    2: "COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG LOG_SOFTMAX RANGE "
    "REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE SQUEEZE SUM WHERE",
    3: "ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN FLOOR_DIV GELU GREATER "
    "GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU RELU6 RNN RSQRT "
    "SPARSE_TO_DENSE SPLIT_V TANH TILE TOPK_V2 UNIDIRECTIONAL_SEQUENCE_RNN",
    4: "BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT "
    "SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM",
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}
_NEWEST = {name: version for version, names in _BY_VERSION.items() for name in names.split()}


def newest(name: str) -> int:
    return _NEWEST.get(name, 1)


def warn_of_newer(schema: int, builtins: Iterable[tuple[str, int]], file_bytes: int) -> None:
    """A new version may have an option that the loader does not read, so the model runs, but with a warning."""
    found = [("the schema", schema, SCHEMA), *((name, version, newest(name)) for name, version in sorted({*builtins}))]
    if newer := [f"{name} has version {version} (known: {known})" for name, version, known in found if version > known]:
        _warn_once(", ".join(newer), file_bytes)


@cache
def _warn_once(newer: str, file_bytes: int) -> None:
    """The size tells models apart, since a command may load one many times."""
    logging.getLogger("tflrun").warning(
        "tflrun: the model is newer than tflrun, so run `tflrun check` before you trust its results: %s",
        newer,
    )
