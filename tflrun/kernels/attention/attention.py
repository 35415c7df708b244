"""Scaled dot-product attention as one value, whose scores are never stored."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Attention(Value):
    """softmax(q . k * scale + mask) @ v in float32, of shape [heads, queries, value_size].

    The inputs are q [heads, queries, size], k [kv_heads, keys, size], v [kv_heads, keys, value_size] and perhaps a
    mask [heads, queries, keys]. Head h reads kv head h // (heads // kv_heads). As in LiteRT, a row's maximum is at
    least -FLT_MAX: a row whose scores are all -inf gives NaN, and one whose scores are all -FLT_MAX the mean of v.

    The mask's `spans.spans` [heads, queries] may follow it. A kernel is free to ignore them.
    """

    scale: float = 1.0
    causal: bool = False  # query i sees the keys up to i + keys - queries; there are no fewer keys than queries
    overflow: View | None = None  # if set, a kernel may round the factors to float16, and sets this error flag

    @classmethod
    def of(
        cls, q: Value, k: Value, v: Value, mask: Value | None = None, scale: float = 1.0, causal: bool = False
    ) -> Self:
        masks = () if mask is None else (mask.broadcast((*q.shape[:2], k.shape[1])),)
        return cls((*q.shape[:2], v.columns), np.dtype(np.float32), (q, k, v, *masks), scale, causal)

    @property
    def is_anchor(self) -> bool:
        return True

    @property
    def heads(self) -> int:
        return self.shape[0]

    @property
    def queries(self) -> int:
        return self.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.inputs[1].shape[0]

    @property
    def keys(self) -> int:
        return self.inputs[1].shape[1]

    @property
    def head_size(self) -> int:
        return self.inputs[0].columns

    @property
    def mask(self) -> Value | None:
        return self.inputs[3] if len(self.inputs) > 3 else None

    @property
    def spans(self) -> Value | None:
        return self.inputs[4] if len(self.inputs) > 4 else None

    def defines(self) -> dict[str, int | str]:
        return {
            "HEADS": self.heads,
            "GROUP": self.heads // self.kv_heads,
            "QUERIES": self.queries,
            "KEYS": self.keys,
            "SIZE": self.head_size,
            "VALUE_SIZE": self.columns,
            "MASKED": self.mask is not None,
            "SPANNED": self.spans is not None,
            "CAUSAL": self.causal,
        }

    def loads(self, depth_width: int, value_width: int, mask_width: int = 1) -> dict[str, Load]:
        """The inputs by their names, each read in rows of its last axis."""
        widths = {"q": depth_width, "k": depth_width, "v": value_width, "mask": mask_width}
        return {name: Load(x, width, x.columns) for (name, width), x in zip(widths.items(), self.inputs)}

    def code(self, width: int, columns: int, target: Target) -> Code:
        scalars = {"scale": np.float32(self.scale)}
        return Code(source("attention/attention"), self.defines(), self.loads(1, width), scalars=scalars)

    def own_work(self, width: int) -> float:
        q, k, v, *masks = self.inputs[:4]
        score = self.head_size * (q.work(1) + k.work(1) + 2) + sum(mask.work(1) for mask in masks)
        return self.keys * (score + 50 + v.work(width) + 2 * width)
