"""Where data is placed so that no step has to move it: concatenations and transposes."""

from collections import defaultdict
from dataclasses import replace

from tflrun.compiler.lower import Step, sources
from tflrun.compiler.merging import (
    estimate,
    feasible,
    operators_of,
    permutation,
    reading,
    with_leaves,
)
from tflrun.kernels.expr import Storage, Value, View, epilogue_inputs
from tflrun.kernels.strides import chain, collapse
from tflrun.kernels.target import Target


def _users(steps: list[Step]) -> dict[Storage, set[int]]:
    users: dict[Storage, set[int]] = defaultdict(set)
    for index, step in enumerate(steps):
        for storage in (*sources(step), step.output.storage):
            users[storage].add(index)
    return users


def _is_copy(step: Step) -> bool:
    return isinstance(step.value, View) and not step.plain and not step.overwrites


def _joined(a: Value, b: Value, axis: int) -> View | None:
    """One view of both, if `b` follows `a` along this axis."""
    if not (isinstance(a, View) and isinstance(b, View)) or a.storage is not b.storage or len(a.shape) != len(b.shape):
        return None
    length, step = a.shape[axis], (b.offset - a.offset) // a.shape[axis]
    shape = (*a.shape[:axis], length + b.shape[axis], *a.shape[axis + 1 :])
    both = replace(a, shape=shape, strides=(*a.strides[:axis], step, *a.strides[axis + 1 :]))
    halves = (a, 0), (b, length)
    fits = all(
        x.shape == (part := (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
        and (x.axes, x.offset) == (collapse(part, both.strides), a.offset + start * step)
        for x, start in halves
    )
    return both if fits and step > 0 else None


def _as_one(a: Step, b: Step) -> Step | None:
    """One copy for two of neighbouring slices to neighbouring slices."""
    if _is_copy(b) and all(step.value.shape == step.output.shape for step in (a, b)):
        for axis in reversed(range(len(a.output.shape))):
            for first, second in ((a, b), (b, a)):
                value, output = _joined(first.value, second.value, axis), _joined(first.output, second.output, axis)
                if value and output:
                    return Step(value, output, operators_of(a, b), estimate=max(a.estimate, b.estimate))
    return None


def drop_copies(steps: list[Step], fixed: set[Storage]) -> list[Step]:
    """Where a whole storage is copied somewhere, its writers write there at once and its readers follow.

    Copies of neighbouring slices count as one. So the halves of a split tensor return to their place for nothing, and
    the concatenations of a dense block are each a part of the next.
    """
    current, users = dict(enumerate(steps)), _users(steps)
    for index in range(len(steps)):
        copy = current[index]
        if not _is_copy(copy):
            continue
        old = copy.value
        assert isinstance(old, View)
        if old.storage in fixed or old.storage.data is not None:
            continue
        if not old.whole:
            later = sorted(i for i in users[old.storage] & users[copy.output.storage] if i > index)
            if pair := next(((i, both) for i in later if (both := _as_one(copy, current[i]))), None):
                current[pair[0]] = pair[1]
                del current[index]
            continue
        others = {i: current[i] for i in users[old.storage] if i != index and i in current}
        moved = {i: reading(step.output, old.storage, copy.output) for i, step in others.items()}
        outputs = {i: output for i, output in moved.items() if isinstance(output, View)}
        if len(outputs) == len(others):
            for i, step in others.items():
                current[i] = replace(step, value=reading(step.value, old.storage, copy.output), output=outputs[i])
            users[copy.output.storage] |= others.keys()
            del current[index]
    return list(current.values())


def _contiguous(view: View) -> bool:
    return not view.axes or view.axes[-1][1] == 1


def drop_transposes(steps: list[Step], fixed: set[Storage], target: Target) -> list[Step]:
    """A tensor that is written transposed, and that all its readers transpose back, keeps its writer's order."""
    steps, users = list(steps), _users(steps)
    for index in range(len(steps)):
        output = steps[index].output
        places, readers = permutation(output), users[output.storage] - {index}
        if places is None or _contiguous(output) or output.storage in fixed or steps[index].overwrites:
            continue
        views = {view for i in readers for view in steps[i].value.views if view.storage is output.storage}
        found = {view: chain(view.axes, places) for view in views if permutation(view) is not None}
        moved: dict[Value, Value] = {
            view: new.reshape(view.shape)
            for view, axes in found.items()
            if axes and _contiguous(new := view.with_axes(axes))
        }
        if len(moved) == len(views) and all(steps[i].output.storage is not output.storage for i in readers):
            steps[index] = replace(steps[index], output=View.of(output.storage, output.shape, output.dtype))
            for i in readers:
                value = steps[i].value.substitute(moved.get)
                steps[i] = replace(steps[i], value=value, estimate=estimate(value, steps[i].output, target))
    return steps


def _piece(step: Step, writer: Step, target: Target) -> Step | None:
    """The work of `writer`, and that of the elementwise `step` on the elements that it writes."""
    place = writer.output
    picked = {x: x.restride(place.shape, place.strides, place.offset) for x in (*step.value.views, step.output)}
    leaves = {x: writer.value if x.storage is place.storage else picked[x] for x in step.value.views}
    value, output = with_leaves(step.value, leaves, writer.value.shape), picked[step.output]
    if writer.plain or not isinstance(output, View) or not feasible(value, target):
        return None
    return Step(value, output, operators_of(step, writer), estimate=estimate(value, output, target))


def split_over_parts(steps: list[Step], fixed: set[Storage], target: Target) -> list[Step]:
    """An elementwise step that alone reads a concatenation moves into the epilogues of the steps that write it."""
    if any(step.overwrites for step in steps):  # moving a writer could take it past a change of its input
        return steps
    current, users = {index: [step] for index, step in enumerate(steps)}, _users(steps)
    for index, step in enumerate(steps):
        if step.plain or not all(isinstance(leaf, View) for leaf in epilogue_inputs(step.value)):
            continue
        for storage in (s for s in sources(step) if s not in fixed and max(users[s]) == index):
            before = sorted(users[storage] - {index})
            writers = [writer for i in before for writer in current[i]]
            alone = all(w.output.storage is storage and storage not in sources(w) for w in writers)
            whole = all(x.whole for x in step.value.views if x.storage is storage)
            if len(writers) < 2 or not alone or not whole or step.output.storage is storage:
                continue
            pieces = [piece for writer in writers if (piece := _piece(step, writer, target))]
            saved = sum(old.estimate for old in (step, *writers)) - sum(piece.estimate for piece in pieces)
            if len(pieces) == len(writers) and saved > 0:
                current |= {i: [] for i in before} | {index: pieces}
                for source in {source for piece in pieces for source in sources(piece)}:
                    users[source].add(index)
                break
    return [step for group in current.values() for step in group]
