"""Kernel fusion. Every intermediate rounding stays, so fused integers equal unfused ones."""

from collections import defaultdict
from dataclasses import replace

from tflrun.compiler.copies import drop_copies, drop_transposes, split_over_parts
from tflrun.compiler.expansions import fuse_expansions
from tflrun.compiler.lower import Lowered, Step, sources
from tflrun.compiler.merging import (
    estimate,
    feasible,
    merged_into,
    operators_of,
    permutation,
)
from tflrun.kernels.expr import Storage
from tflrun.kernels.target import Target


def fuse(lowered: Lowered, target: Target) -> Lowered:
    fixed = lowered.boundary
    steps = drop_transposes(_inline(_needed(lowered), fixed, target), fixed, target)
    steps = split_over_parts(drop_copies(steps, fixed), fixed, target)
    return replace(lowered, steps=fuse_expansions(steps, fixed, target))


def _needed(lowered: Lowered) -> list[Step]:
    wanted, remaining = {view.storage for view in lowered.outputs.values()}, []
    for step in reversed(lowered.steps):
        if step.output.storage in wanted:
            wanted.update(sources(step))
            remaining.append(step)
    return remaining[::-1]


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

    for index, step in enumerate(steps):
        if step.overwrites:  # what reads the old value must not move past this step
            movable = {s: i for s, i in movable.items() if step.output.storage not in sources(remaining[i])}
        cost, tried = estimate(step.value, step.output, target), set[Storage]()
        while not step.plain and (
            options := [s for s in sources(step) if s in movable and readers[s] == {index} and s not in tried]
        ):
            storage = max(options, key=movable.__getitem__)
            tried.add(storage)
            producer = remaining[movable[storage]]
            merged, output = merged_into(step, producer, target)
            if (
                feasible(merged, target)
                and (merged_cost := estimate(merged, output, target)) < cost + producer.estimate
            ):
                for source in sources(producer):
                    readers[source] = readers[source] - {movable[storage]} | {index}
                del remaining[movable.pop(storage)]
                step = replace(step, value=merged, output=output, operators=operators_of(step, producer))
                cost = merged_cost
        remaining[index] = replace(step, estimate=cost)
        if permutation(step.output) is not None and step.output.storage not in fixed and not step.plain:
            movable[step.output.storage] = index
    return list(remaining.values())
