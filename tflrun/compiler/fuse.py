"""Kernel fusion. Every intermediate rounding stays, so fused integers equal unfused ones."""

from collections import defaultdict
from dataclasses import replace

from tflrun.compiler.lower import Lowered, Step
from tflrun.core.ir import Operator
from tflrun.kernels import select
from tflrun.kernels.expr import Storage, Value, View, epilogue_inputs
from tflrun.kernels.strides import Axes, chain, inverse
from tflrun.kernels.target import Target

_MAX_NODES = 56  # keeps a kernel's arguments within 1,024 bytes; embedded devices may allow fewer


def fuse(lowered: Lowered, target: Target) -> Lowered:
    fixed = lowered.boundary
    return replace(lowered, steps=_drop_copies(_inline(_needed(lowered), fixed, target), fixed))


def sources(step: Step) -> list[Storage]:
    """The storages that a step reads, other than constants."""
    return list(dict.fromkeys(view.storage for view in step.value.views if view.storage.data is None))


def _needed(lowered: Lowered) -> list[Step]:
    wanted, remaining = {view.storage for view in lowered.outputs.values()}, []
    for step in reversed(lowered.steps):
        if step.output.storage in wanted:
            wanted.update(sources(step))
            remaining.append(step)
    return remaining[::-1]


def _reading(value: Value, storage: Storage, content: Value) -> Value:
    """`value` with `content` in place of what `storage` held."""

    def swap(node: Value) -> Value | None:
        if isinstance(node, View) and node.storage is storage:
            return (
                content.reshape(node.shape) if node.whole else content.restride(node.shape, node.strides, node.offset)
            )
        return None

    return value.substitute(swap)


def _permutation(view: View) -> Axes | None:
    """Where each element of the storage is in a view that has them all, each once."""
    return inverse(view.axes) if view.size == view.source_size else None


def _merged(step: Step, producer: Step, target: Target) -> tuple[Value, View]:
    """The value and the output of one step that does the work of both.

    An anchor gives its elements in its own order. If elementwise work reads them in another, that work is done in the
    anchor's order, and the store does the transposing.
    """
    storage, places = producer.output.storage, _permutation(producer.output)
    assert places is not None
    merged = _reading(step.value, storage, producer.value if producer.output.whole else producer.value.through(places))
    leaves = epilogue_inputs(step.value)
    views = [leaf for leaf in leaves if isinstance(leaf, View)]
    own = [view for view in views if view.storage is storage]
    if _feasible(merged, target) or len(views) < len(leaves) or len({(view.axes, view.offset) for view in own}) != 1:
        return merged, step.output
    order = chain(producer.output.axes, _permutation(own[0]))
    moved = {view: axes for view in (*views, step.output) if (axes := chain(order, view.axes)) is not None}
    if len(moved) <= len(views):
        return merged, step.output
    shape = producer.value.shape
    done: dict[Value, Value] = {x: producer.value if x in own else x.with_axes(moved[x]).reshape(shape) for x in views}

    def reordered(node: Value) -> Value:
        if node not in done:
            done[node] = replace(node, shape=shape, inputs=tuple(map(reordered, node.inputs)))
        return done[node]

    return reordered(step.value), step.output.with_axes(moved[step.output])


def _operators(*steps: Step) -> tuple[Operator, ...]:
    return tuple(sorted({op for step in steps for op in step.operators}, key=lambda op: op.index))


def _inline(steps: list[Step], fixed: set[Storage], target: Target) -> list[Step]:
    """The one rule: a step moves into the only step that reads it if one kernel for both is estimated to be faster.

    That puts activations, residual adds and requantisation into a convolution's store, a depthwise convolution
    into the load of the next one, and a producer into its slice of a concatenation.
    """
    readers: dict[Storage, set[int]] = defaultdict(set)
    for index, step in enumerate(steps):
        for storage in sources(step):
            readers[storage].add(index)
    movable: dict[Storage, int] = {}
    remaining: dict[int, Step] = {}

    def time(value: Value, output: View) -> float:
        return select.candidates(value, output, target)[0].cost(target)

    for index, step in enumerate(steps):
        if step.overwrites:  # what reads the old value must not move past this step
            movable = {s: i for s, i in movable.items() if step.output.storage not in sources(remaining[i])}
        cost, tried = time(step.value, step.output), set[Storage]()
        while not step.plain and (
            options := [s for s in sources(step) if s in movable and readers[s] == {index} and s not in tried]
        ):
            storage = max(options, key=movable.__getitem__)
            tried.add(storage)
            producer = remaining[movable[storage]]
            merged, output = _merged(step, producer, target)
            if _feasible(merged, target) and (merged_cost := time(merged, output)) < cost + producer.estimate:
                for source in sources(producer):
                    readers[source] = readers[source] - {movable[storage]} | {index}
                del remaining[movable.pop(storage)]
                step = replace(step, value=merged, output=output, operators=_operators(step, producer))
                cost = merged_cost
        remaining[index] = replace(step, estimate=cost)
        if _permutation(step.output) is not None and step.output.storage not in fixed and not step.plain:
            movable[step.output.storage] = index
    return list(remaining.values())


def _feasible(value: Value, target: Target) -> bool:
    """Whether one kernel can compute `value`. An anchor, or a node with an error flag, must feed the epilogue."""
    nodes = list(value.nodes())
    anchors = {node for node in nodes if node.is_anchor}
    below = (inner for top in epilogue_inputs(value) for child in top.inputs for inner in child.nodes())
    most = _MAX_NODES * min(target.caps.argument_bytes, 1024) // 1024
    return (
        len(nodes) <= most
        and len(anchors) <= 1
        and not any(inner.is_anchor or inner.sets_error_flag for inner in below)
    )


def _drop_copies(steps: list[Step], fixed: set[Storage]) -> list[Step]:
    """Where a whole storage is copied somewhere, its writers write there at once and its readers follow."""
    current = dict(enumerate(steps))
    users: dict[Storage, set[int]] = defaultdict(set)
    for index, step in current.items():
        for storage in (*sources(step), step.output.storage):
            users[storage].add(index)
    for index in range(len(steps)):
        copy = current[index]
        old = copy.value
        if copy.plain or copy.overwrites or not isinstance(old, View) or not old.whole:
            continue
        if old.storage in fixed or old.storage.data is not None:
            continue
        others = {i: current[i] for i in users[old.storage] if i != index and i in current}
        moved = {i: _reading(step.output, old.storage, copy.output) for i, step in others.items()}
        outputs = {i: output for i, output in moved.items() if isinstance(output, View)}
        if len(outputs) == len(others):
            for i, step in others.items():
                current[i] = replace(step, value=_reading(step.value, old.storage, copy.output), output=outputs[i])
            users[copy.output.storage] |= others.keys()
            del current[index]
    return list(current.values())
