"""Attention for a few queries on a GPU: several work-groups share each query's keys, and their results are merged."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import undefining
from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target

MOST_QUERIES = 15
_MOST_SPLITS = 16
_STAGED_BYTES = 3 * 1024  # the query, a new key and its value
_KEYS_EACH = 4  # neighbouring keys that a work-item takes in one round
_STATISTICS = 4  # columns behind a split's sums: its highest score, the sum of its weights, and padding


class Appended(NamedTuple):
    """Keys or values, as a cache and one that is new at a position."""

    cache: View
    new: Value
    position: Value


@dataclass(frozen=True, eq=False)
class SplitAttention(Value):
    """[heads * queries, splits, value_size + 4]: an `Attention` of the same inputs, over each of some sets of keys.

    If it `appends`, four more inputs follow: a key and a value [kv_heads, 1, size], and the position of each. They take
    the place of what k and v hold there, so that the step need not wait until they are in the cache.
    """

    scale: float
    causal: bool
    appends: bool = False
    early: bool = False  # whether no earlier step writes k or v

    @classmethod
    def of(cls, attention: Attention, target: Target) -> Self | None:
        """None unless there are few queries, with sizes that the kernel takes."""
        rows, sizes, caps = attention.heads * attention.queries, (attention.head_size, attention.columns), target.caps
        if caps.cpu or attention.queries > MOST_QUERIES:
            return None
        if caps.group_size < 32 or any(size % 4 or size > min(256, 2 * caps.group_size) for size in sizes):
            return None
        if _local_bytes(target) + 64 > caps.local_bytes:
            return None
        rounds = ceil_div(attention.keys, _KEYS_EACH * caps.group_size // _lanes(attention))
        splits = max(min(rounds, caps.compute_units // (rows * target.batch), _MOST_SPLITS), 1)
        shape = (rows, splits, attention.columns + _STATISTICS)
        return cls(shape, attention.dtype, attention.inputs, attention.scale, attention.causal)

    @property
    def is_anchor(self) -> bool:
        return True

    @property
    def whole(self) -> Attention:
        shape = (*self.inputs[0].shape[:2], self.columns - _STATISTICS)
        return Attention(shape, self.dtype, self.inputs[: -4 if self.appends else None], self.scale, self.causal)

    def appending(self, q: Value, k: Appended, v: Appended, early: bool) -> Self:
        inputs = q, k.cache, v.cache, *self.inputs[3:], k.new, v.new, k.position, v.position
        return replace(self, inputs=inputs, appends=True, early=early)

    def own_work(self, width: int) -> float:
        return self.whole.own_work(width)


@dataclass(frozen=True, eq=False)
class MergedSplits(Value):
    """The result of an `Attention`, from its `SplitAttention`."""

    @property
    def splits(self) -> int:
        return self.inputs[0].shape[1]

    @property
    def widest(self) -> int:
        return 4

    def code(self, width: int, columns: int, target: Target) -> Code:
        parts = self.inputs[0]
        loads = {"sums": Load(parts, width, parts.columns), "statistics": Load(parts, 2, parts.columns)}
        return Code(source("attention/merged_splits"), {"SPLITS": self.splits, "VALUE_SIZE": columns}, loads)

    def own_work(self, width: int) -> float:
        return self.splits * (2 * self.inputs[0].work(width) + 12 + width) + 10


def _lanes(attention: Attention) -> int:
    """The work-items that share a key, each with two vectors of four."""
    return max(1 << (ceil_div(max(attention.head_size, attention.columns), 8) - 1).bit_length(), 8)


def _merging_bytes(target: Target) -> int:
    return (8 + 32 + 1) * target.caps.group_size


def _local_bytes(target: Target) -> int:
    return _merging_bytes(target) + _STAGED_BYTES


@dataclass(frozen=True, eq=False)
class DecodingAttention(Kernel):
    """A tile is one split of one query."""

    main: SplitAttention

    computes = SplitAttention

    def cost(self, target: Target) -> float:
        """With half of the keys masked."""
        attention, (rows, splits, _), group = self.main.whole, self.main.shape, target.caps.group_size
        q, k, v, *masks = attention.inputs[:4]
        rounds = ceil_div(attention.keys * _lanes(attention), 2 * _KEYS_EACH * group * splits)
        each = 8 * (k.work(4) + v.work(4)) + sum(mask.work(4) for mask in masks) + 250
        busy = 2 * (max(x.work(4) for x in (q, *self.main.inputs[len(attention.inputs) :])) + rounds * each)
        return float(cost.gpu_time(target, rows * splits, busy, (2 + rounds) * cost.TRIP_CYCLES))

    def body(self, target: Target) -> Body:
        attention, (rows, splits, columns) = self.main.whole, self.main.shape
        k, v = attention.inputs[1:3]
        width = 4 if attention.keys % 4 == 0 else 1  # of what is read along the keys
        loads = attention.loads(4, 4, width)
        transposed = isinstance(v, View) and v.strides[1] == 1 and attention.keys > 1
        if transposed:
            loads["v"] = Load(v.transpose((0, 2, 1)), width, attention.keys)
        defines = {"SPLITS": splits, "LANES": _lanes(attention), "ALONG_KEYS": width, "TRANSPOSED": transposed}
        caches = {name: x for name, x in (("k", k), ("v", v)) if isinstance(x, View) and 1 in x.strides[1:]}
        for name, cache in caches.items():
            defines |= {f"{name.upper()}_{axis}": step for axis, step in zip(("HEAD", "KEY", "ITEM"), cache.strides)}
        defines |= {"PREFETCHES": len(caches) == 2, "APPENDS": self.main.appends, "EARLY": self.main.early}
        defines["STAGED_AT"] = _merging_bytes(target) // 16
        if attention.spans:
            loads["span"] = Load(attention.spans, 1, rows)
        names = {"new_key": 4, "new_value": 4, "key_position": 1, "value_position": 1}
        loads |= {
            name: Load(x, n, x.columns)
            for (name, n), x in zip(names.items(), self.main.inputs[len(attention.inputs) :])
        }
        pointers = {f"{name}_memory": cache for name, cache in caches.items()}
        scalars = {"scale": np.float32(attention.scale)}
        text = source("attention/decoding")
        code = Code(text + undefining(text), attention.defines() | defines, loads, pointers, scalars)
        return Body(code, rows * splits, 4, columns, _local_bytes(target))
