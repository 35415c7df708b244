"""Outputs that have the memory of an input. A chain of slice updates writes only its slices; all else is copied."""

from collections import defaultdict
from dataclasses import replace

from tflrun.compiler.lower import Lowered, Step, sources
from tflrun.errors import UnsupportedError
from tflrun.kernels.expr import Displaced, Storage, Value, View


def in_place(lowered: Lowered) -> Lowered:
    """The same graph, in which each such output has its input's storage. It takes the steps as `lower` gives them."""
    aliased = {i: first for i in lowered.outputs if (first := lowered.external.get(i, i)) != i}
    if not aliased:
        return lowered
    steps, outputs = dict(enumerate(lowered.steps)), dict(lowered.outputs)
    writer = {step.output.storage: position for position, step in steps.items()}
    readers: dict[Storage, list[int]] = defaultdict(list)
    for position, step in steps.items():
        for storage in sources(step):
            readers[storage].append(position)
    order = {position: (position, 0) for position in steps}
    renamed: dict[Storage, Storage] = {}
    copies: list[Step] = []

    def versions(result: Value, home: Storage) -> list[Storage]:
        """From `home` to `result`, each an update of the one before, if none is needed once the next one is."""
        if not isinstance(result, View) or not result.whole:
            return []
        chain = [result.storage]
        while chain[0] is not home:
            if chain[0] not in lowered.updates or chain[0] in renamed:
                return []
            base, patch = lowered.updates[chain[0]]
            patch_storages = {view.storage for view in patch.views}
            if base.storage in patch_storages or max(readers[base.storage]) >= min(readers[chain[0]]):
                return []
            # Another input may be overwritten before a delayed update reads its patch from there.
            if max(readers[base.storage]) > writer[chain[0]] and patch_storages & mutable:
                return []
            chain.insert(0, base.storage)
        return chain

    mutable = {lowered.inputs[first].storage for first in aliased.values()} | lowered.updates.keys()
    for index, first in aliased.items():
        own, home = outputs[index], lowered.inputs[first].storage
        outputs[index] = View.of(home, own.shape, own.dtype)
        if not own.size:
            continue
        chain = versions(steps[writer[own.storage]].value, home)
        if not chain:  # the output is made apart, and copied when all else is done
            copies.append(Step(own, outputs[index], overwrites=True))
            continue
        del steps[writer[own.storage]]
        for storage in chain[1:]:
            base, patch = lowered.updates[storage]
            window = base.select([range(length) for length in patch.shape])
            assert isinstance(window, View)
            position = writer[storage]
            steps[position] = replace(steps[position], value=patch, output=window, overwrites=True)
            order[position] = max(readers[base.storage]), 1
            renamed[storage] = home

    def moved(view: View) -> View:
        return replace(view, storage=renamed[view.storage]) if view.storage in renamed else view

    def rewritten(step: Step) -> Step:
        value = step.value.substitute(lambda node: moved(node) if isinstance(node, View) else None)
        return replace(step, value=value, output=moved(step.output))

    ordered = [rewritten(steps[position]) for position in sorted(steps, key=order.__getitem__)]
    return replace(lowered, outputs=outputs, steps=ordered + copies)


def check_shared(lowered: Lowered) -> None:
    """Memory that a batch shares may only get slices at each sample's own position, before anything reads it."""
    read: set[Storage] = set()
    for step in lowered.steps:
        read.update(sources(step))
        if step.output.storage.is_shared and (step.output.storage in read or not isinstance(step.value, Displaced)):
            raise UnsupportedError("the samples of a batch cannot share a state that is rewritten whole, or read first")
