"""Attention over a KV cache on a GPU: it skips what the mask hides, and for a few queries it splits the keys."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from tflrun.compiler.lower import Lowered, Step, sources
from tflrun.compiler.merging import main_of, reading, swapped
from tflrun.kernels.attention import spans
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.attention.decoding import Appended, MergedSplits, SplitAttention
from tflrun.kernels.elementwise.halves import Halves
from tflrun.kernels.expr import Map, Strided, Value, View, apply
from tflrun.kernels.strides import row_major
from tflrun.kernels.target import Target

_MOST_INLINED = 32  # nodes of a query or a new key that attention computes for itself; a rotary embedding has 15 to 30
_ARGUMENT_BYTES = 1024  # that it takes for that


def over_caches(lowered: Lowered, target: Target) -> Lowered:
    if target.caps.cpu:
        return lowered
    rewriter = _Rewriter(lowered, target)
    for step in lowered.steps:
        rewriter.add(step)
    return replace(lowered, steps=rewriter.steps)


class _Rewriter:
    def __init__(self, lowered: Lowered, target: Target) -> None:
        self._lowered, self._target, self.steps = lowered, target, list[Step]()
        self._whole = {step.output.storage: step for step in lowered.steps if step.output.whole and not step.plain}
        self._readers = Counter(storage for step in lowered.steps for storage in sources(step))
        self._external = {view.storage for index, view in lowered.inputs.items() if index in lowered.external}
        self._shared: dict[Hashable, View] = {}

    def add(self, step: Step) -> None:
        found = None if step.plain else main_of(step, Attention)
        if not found:
            self.steps.append(step)
            return
        attention, splits = found, SplitAttention.of(found, self._target)
        if (splits or self._target.caps.large_local_bytes) and found.keys >= max(spans.LEAST_KEYS, 2 * found.queries):
            attention = self._with_spans(step, found)
        if not (split := SplitAttention.of(attention, self._target)):
            self.steps.append(replace(step, value=swapped(step.value, found, attention)))
            return
        q, k, v = attention.inputs[:3]
        if (
            self._target.caps.argument_bytes >= _ARGUMENT_BYTES
            and self._key_axis(k) is not None
            and self._key_axis(v) is not None
        ):
            keys, values = self._appended(step, k), self._appended(step, v)
            split = split.appending(
                self._inlined(q), keys, values, early={keys.cache.storage, values.cache.storage} <= self._external
            )
        parts = View.empty(split.shape, split.dtype)
        merged = swapped(step.value, found, MergedSplits(found.shape, found.dtype, (parts,)))
        self.steps += [replace(step, value=split, output=parts), replace(step, value=merged)]

    def _once(self, key: Hashable, user: Step, make: Callable[[], Value]) -> View:
        """The result of a step that all layers with this key share."""
        if key not in self._shared:
            value = make()
            self._shared[key] = View.empty(value.shape, value.dtype)
            self.steps.append(Step(value, self._shared[key], user.operators))
        return self._shared[key]

    def _with_spans(self, step: Step, attention: Attention) -> Attention:
        mask = attention.mask
        if not isinstance(mask, View) or not mask.strides[2]:
            return attention
        rows = [length if stride else 1 for length, stride in zip(mask.shape[:2], mask.strides)]
        distinct = mask.select([*map(range, rows), range(attention.keys)])
        stored = self._once(mask.key, step, lambda: spans.spans(distinct))
        return replace(attention, inputs=(*attention.inputs, stored.reshape(rows).broadcast(mask.shape[:2])))

    def _key_axis(self, x: Value) -> int | None:
        """If `x` is a cache that has just got one more key or value, for this attention alone: its axis of keys."""
        if not isinstance(x, View) or x.storage not in self._lowered.updates or self._target.batch > 1:
            return None
        base, patch = self._lowered.updates[x.storage]
        shorter = [axis for axis, lengths in enumerate(zip(base.shape, patch.shape)) if lengths[0] != lengths[1]]
        if len(shorter) != 1 or x.offset or x.size != base.size or self._readers[x.storage] > 2 or 0 in x.strides[1:]:
            return None
        (axis,) = shorter
        along = base.shape[axis], row_major(base.shape)[axis], patch.shape[axis]
        return axis if along == (x.shape[1], x.strides[1], 1) else None

    def _appended(self, step: Step, x: Value) -> Appended:
        assert isinstance(x, View)
        (base, patch), (heads, _, size) = self._lowered.updates[x.storage], x.shape
        update, offsets = patch.inputs
        new = update.broadcast(base.shape).restride((heads, 1, size), x.strides)
        offset, stride = offsets.restride((1,), (0,)), np.int32(x.strides[1])
        key = *(view.key for view in offsets.views), x.shape[1], stride
        position = self._once(key, step, lambda: apply("x0 / stride", np.int32, offset, stride=stride))
        return Appended(replace(x, storage=base.storage), self._inlined(new), position)

    def _inlined(self, value: Value) -> Value:
        """With the work of copies, and of elementwise steps that serve nothing else, such as a rotary embedding."""
        for storage in dict.fromkeys(view.storage for view in value.views):
            if not (producer := self._whole.get(storage)):
                continue
            nodes = [*producer.value.nodes()]
            copies = all(isinstance(x, View) or (isinstance(x, Map) and x.expression == "x0") for x in nodes)
            if copies or (self._readers[storage] == 1 and all(map(_is_cheap, nodes))):
                longer = reading(value, storage, self._inlined(producer.value))
                value = longer if sum(1 for _ in longer.nodes()) <= _MOST_INLINED else value
        return value


def _is_cheap(node: Value) -> bool:
    return isinstance(node, Map | Strided | Halves) and not node.sets_error_flag
