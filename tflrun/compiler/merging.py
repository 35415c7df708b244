"""Making one step of two: what it computes, whether one kernel can do that, and how long it takes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from tflrun.compiler.lower import Step
from tflrun.core.ir import Operator, Shape
from tflrun.kernels import select
from tflrun.kernels.expr import Storage, Value, View, epilogue_inputs
from tflrun.kernels.strides import Axes, chain, inverse
from tflrun.kernels.target import Target

_MAX_NODES = 56  # keeps a kernel's arguments within 1,024 bytes; embedded devices may allow fewer
_V = TypeVar("_V", bound=Value)


def reading(value: Value, storage: Storage, content: Value) -> Value:
    """`value` with `content` in place of what `storage` held."""

    def swap(node: Value) -> Value | None:
        if isinstance(node, View) and node.storage is storage:
            return (
                content.reshape(node.shape) if node.whole else content.restride(node.shape, node.strides, node.offset)
            )
        return None

    return value.substitute(swap)


def main_of(step: Step, kind: type[_V]) -> _V | None:
    """The value of that kind that feeds the step's epilogue."""
    return next((node for node in epilogue_inputs(step.value) if isinstance(node, kind)), None)


def swapped(value: Value, old: Value, new: Value) -> Value:
    return value.substitute(lambda node: new if node is old else None)


def permutation(view: View) -> Axes | None:
    """Where each element of the storage is in a view that has them all, each once."""
    return inverse(view.axes) if view.size == view.source_size else None


def operators_of(*steps: Step) -> tuple[Operator, ...]:
    return tuple(sorted({op for step in steps for op in step.operators}, key=lambda op: op.index))


def feasible(value: Value, target: Target) -> bool:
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


def merged_into(step: Step, producer: Step, target: Target) -> tuple[Value, View]:
    """The value and the output of one step that does the work of both.

    An anchor gives its elements in its own order. If elementwise work reads them in another, that work is done in the
    anchor's order, and the store does the transposing.
    """
    storage, places = producer.output.storage, permutation(producer.output)
    assert places is not None
    merged = reading(step.value, storage, producer.value if producer.output.whole else producer.value.through(places))
    leaves = epilogue_inputs(step.value)
    views = [leaf for leaf in leaves if isinstance(leaf, View)]
    own = [view for view in views if view.storage is storage]
    if feasible(merged, target) or len(views) < len(leaves) or len({(view.axes, view.offset) for view in own}) != 1:
        return merged, step.output
    order = chain(producer.output.axes, permutation(own[0]))
    moved = {view: axes for view in (*views, step.output) if (axes := chain(order, view.axes)) is not None}
    if len(moved) <= len(views):
        return merged, step.output
    leaves_now = {x: producer.value if x in own else x.with_axes(moved[x]) for x in views}
    return with_leaves(step.value, leaves_now, producer.value.shape), step.output.with_axes(moved[step.output])


def with_leaves(value: Value, leaves: Mapping[View, Value], shape: Shape) -> Value:
    """A tree of maps over views, with other values in the place of these and with another shape throughout."""
    done: dict[Value, Value] = {view: new.reshape(shape) for view, new in leaves.items()}

    def rebuilt(node: Value) -> Value:
        if node not in done:
            done[node] = replace(node, shape=shape, inputs=tuple(map(rebuilt, node.inputs)))
        return done[node]

    return rebuilt(value)


def estimate(value: Value, output: View, target: Target) -> float:
    return select.estimate(value, output, target)
