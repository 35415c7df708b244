"""Where each tensor of a plan lives. Constants are no part of this: the model's weight store places them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tflrun.compiler import arena
from tflrun.compiler.lower import Lowered, sources
from tflrun.errors import DeviceError
from tflrun.kernels.base import KernelSpec
from tflrun.kernels.codegen.entry import Place
from tflrun.kernels.expr import Storage
from tflrun.kernels.target import Target

# The numbers of a plan's buffers. Resident outputs go to RESULTS, and the next run finds them in CARRIED.
# EXTERNAL is the caller's, who gives the offsets in it. The buffers with constants have the numbers from CONSTANTS on.
ARENA, INPUTS, OUTPUTS, RESULTS, CARRIED, EXTERNAL, CONSTANTS = range(7)
ALIGNMENT = 128  # of the widest vector
_CONTENTS = ("intermediate tensors", "inputs", "outputs", "tensors that stay on the device")
_ARENA_SLACK = 1.15  # how far the arena may exceed its least size so that branches can run side by side


class Layout(NamedTuple):
    """`users`, `blocks` and `offsets` have an entry for each intermediate tensor in the arena."""

    places: dict[Storage, Place]
    sizes: tuple[int, ...]  # of the buffers before CONSTANTS
    peak_bytes: int  # of the largest set of tensors alive at once, inputs and outputs included
    users: list[list[int]]  # the steps that write or read it
    blocks: list[arena.Block]
    offsets: list[int]


def lay_out(
    lowered: Lowered, specs: Sequence[KernelSpec], starts: Sequence[float], times: Sequence[float], target: Target
) -> Layout:
    """The memory of a plan. `specs`, and the estimated `starts` and `times`, have an entry for each step."""

    def size(storage: Storage) -> int:
        return arena.align(storage.nbytes * (1 if storage.is_error_flag else target.batch), ALIGNMENT)

    inputs, outputs = lowered.inputs, lowered.outputs
    listed = {
        ARENA: [x.storage for i, x in inputs.items() if i in lowered.resident and i not in lowered.carried],
        INPUTS: [x.storage for x in lowered.host_io(inputs).values()],
        OUTPUTS: [*(x.storage for x in lowered.host_io(outputs).values()), *lowered.error_flags],
        RESULTS: [x.storage for i, x in outputs.items() if i in lowered.resident],
    }
    places, sizes = {}, [0] * CONSTANTS
    for buffer, storages in listed.items():
        for storage in storages:
            places[storage] = Place(buffer, sizes[buffer])
            sizes[buffer] += size(storage)
    for before, after in lowered.carried.items():
        places[inputs[before].storage] = Place(CARRIED, places[outputs[after].storage].offset)
        sizes[CARRIED] = sizes[RESULTS]
    places |= {x.storage: Place(EXTERNAL, 0) for i, x in (inputs | outputs).items() if i in lowered.external}

    users: dict[Storage, list[int]] = defaultdict(list)
    for index, (step, spec) in enumerate(zip(lowered.steps, specs)):
        own = (view.storage for view in spec.pointers)  # a kernel may also have a workspace
        for storage in dict.fromkeys((step.output.storage, *sources(step), *own)):
            if storage not in places and storage.data is None:
                users[storage].append(index)
    blocks = [arena.Block(size(storage), indices[0], indices[-1]) for storage, indices in users.items()]
    # A block that is freed only when its readers are expected to be done keeps no parallel branch waiting.
    done = [bisect_left(starts, start + time * 0.999) - 1 for start, time in zip(starts, times)]
    lasting = [
        block._replace(last=max(block.last, *(done[i] for i in indices)))
        for block, indices in zip(blocks, users.values())
    ]
    offsets, peak = arena.plan(lasting), arena.peak(blocks)
    if arena.extent(blocks, offsets) > _ARENA_SLACK * peak:
        offsets = arena.plan(blocks)
    peak += sum(sizes)
    places |= {storage: Place(ARENA, sizes[ARENA] + offset) for storage, offset in zip(users, offsets)}
    sizes[ARENA] += arena.extent(blocks, offsets)

    for contents, needed in zip(_CONTENTS, sizes):
        if needed > target.caps.max_allocation:
            raise DeviceError(
                f"the {contents} need {needed} bytes, but the device allocates at most {target.caps.max_allocation}: "
                "use a smaller batch or input, or another device"
            )
    return Layout(places, tuple(sizes), peak, list(users.values()), blocks, offsets)
