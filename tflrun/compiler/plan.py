"""From fused steps to a plan: their kernels, their order, where each storage lives and who waits for whom."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from tflrun.compiler import arena
from tflrun.compiler.fuse import fuse, sources
from tflrun.compiler.host_io import stage
from tflrun.compiler.lower import Program, Step, lower
from tflrun.compiler.options import Settings
from tflrun.compiler.passes import optimize
from tflrun.core.ir import Graph
from tflrun.errors import DeviceError, UnsupportedError
from tflrun.kernels import select
from tflrun.kernels.base import Kernel, Launch
from tflrun.kernels.codegen.entry import Place, Places
from tflrun.kernels.expr import Storage
from tflrun.kernels.target import Target

# A plan with outputs that stay on the device writes them to RESULTS, and finds its carried inputs in an EARLIER one.
CONSTANTS, ARENA, INPUTS, OUTPUTS, RESULTS, EARLIER = range(6)
ALIGNMENT = 128  # of the widest vector
_BUFFER_NAMES = ("constants", "intermediate tensors", "inputs", "outputs", "tensors that stay on the device")
_ARENA_SLACK = 1.15  # how far the arena may exceed its least size so that branches can run side by side
_BODIES_ALONE = 36  # so many different bodies still build within a few seconds in one program
_BODIES_PER_PROGRAM = 25
_SHARED_BYTES = 8 << 20  # more than this goes to and from a GPU by its copy engine
_SHORT_STEP_US = 12  # a GPU launches longer steps separately: that hides the cost of launching, and more groups fit


@dataclass(frozen=True)
class Plan:
    """All that a device needs to run a graph. `kernels`, `launches` and `waits` go with `program.steps`."""

    target: Target
    program: Program
    kernels: list[Kernel]
    launches: list[Launch]
    waits: list[list[int]]
    places: dict[Storage, Place]
    sizes: tuple[int, ...]  # of the buffers
    peak_bytes: int  # of the largest set of tensors alive at once, inputs and outputs included
    one_launch: bool  # whether a launch runs many steps
    shared: bool  # whether the kernels reach the inputs and outputs in host memory

    @cached_property
    def parts(self) -> list[range]:
        """The steps of each program. A GPU's compiler takes long over a large one, and several build side by side."""
        bodies = len({launch.source for launch in self.launches})
        alone = self.target.caps.cpu or bodies <= _BODIES_ALONE
        room = bodies if alone else bodies // -(-bodies // _BODIES_PER_PROGRAM) + 3  # some recur in several parts
        starts, held = list[int](), set[str]()
        for index, launch in enumerate(self.launches):
            if not starts or (launch.source not in held and len(held) == room):
                starts.append(index)
                held.clear()
            held.add(launch.source)
        return [range(start, stop) for start, stop in pairwise([*starts, len(self.launches)])]

    @property
    def launch_count(self) -> int:
        return len(self.parts if self.one_launch else self.launches)

    @property
    def activation_bytes(self) -> int:
        return sum(self.sizes) - self.sizes[CONSTANTS]


def constant_image(places: Places, size: int) -> np.ndarray:
    """The contents of the buffer that holds the constants."""
    image = np.zeros(size, np.uint8)
    for storage, (_, offset) in places.items():
        if storage.data is not None:
            image[offset : offset + storage.nbytes] = storage.data.reshape(-1).view(np.uint8)
    return image


def plan_graph(
    graph: Graph, target: Target, settings: Settings, kept: Collection[int] = (), carried: Mapping[int, int] = {}
) -> Plan:
    program = fuse(lower(optimize(graph, settings.simple), settings.simple, kept, carried), target)
    count, caps = len(program.steps), target.caps
    short = caps.cpu or sum(step.estimate for step in program.steps) < _SHORT_STEP_US * count
    one_launch = caps.one_launch and short and count > 1 and not settings.all_simple
    crossing = sum(storage.nbytes for storage in program.crossing(program.inputs + program.outputs))
    shared = caps.host_memory and (caps.cpu or (one_launch and target.batch == 1 and crossing <= _SHARED_BYTES))
    if shared and not caps.cpu:
        program = stage(program)
    kernels = [(select.plain if step.plain else select.best)(step.value, step.output, target) for step in program.steps]
    return schedule(program, kernels, target, one_launch, shared)


def schedule(program: Program, kernels: Sequence[Kernel], target: Target, one_launch: bool, shared: bool) -> Plan:
    times = [kernel.cost(target) for kernel in kernels]
    starts = _earliest_starts(program.steps, times) if one_launch else np.cumsum([0, *times[:-1]]).tolist()
    order = sorted(range(len(kernels)), key=starts.__getitem__)
    steps, kernels = [program.steps[i] for i in order], [kernels[i] for i in order]
    launches = [_configured(kernel, step, target) for kernel, step in zip(kernels, steps)]

    def size(storage: Storage) -> int:
        copies = 1 if storage.shared or storage.data is not None else target.batch
        return arena.align(storage.nbytes * copies, ALIGNMENT)

    pointed = dict.fromkeys(view.storage for launch in launches for view in launch.pointers)
    listed = {
        CONSTANTS: [storage for storage in pointed if storage.data is not None],
        ARENA: [s for view in program.inputs if (s := view.storage) in program.kept and s not in program.carried],
        INPUTS: program.crossing(program.inputs),
        OUTPUTS: program.crossing(program.outputs) + list(program.faults),
        RESULTS: [view.storage for view in program.outputs if view.storage in program.kept],
    }
    places, sizes = {}, [0] * len(listed)
    for buffer, storages in listed.items():
        for storage in storages:
            places[storage] = Place(buffer, sizes[buffer])
            sizes[buffer] += size(storage)
    places |= {before: Place(EARLIER, places[after].offset) for before, after in program.carried.items()}
    sizes[RESULTS:] = [sizes[RESULTS], sizes[RESULTS] * bool(program.carried)] if listed[RESULTS] else []

    users: dict[Storage, list[int]] = defaultdict(list)
    for index, (step, launch) in enumerate(zip(steps, launches)):
        own = (view.storage for view in launch.pointers)  # a kernel may also have room to work in
        for storage in dict.fromkeys((step.output.storage, *sources(step), *own)):
            if storage not in places:
                users[storage].append(index)
    blocks = [arena.Block(size(storage), indices[0], indices[-1]) for storage, indices in users.items()]
    # A block that is freed only when its readers are expected to be done keeps no parallel branch waiting.
    begins = [starts[i] for i in order]
    done = [bisect_left(begins, starts[i] + times[i] * 0.999) - 1 for i in order]
    lasting = [
        block._replace(last=max(block.last, *(done[i] for i in indices)))
        for block, indices in zip(blocks, users.values())
    ]
    offsets, peak = arena.plan(lasting), arena.peak(blocks)
    if arena.extent(blocks, offsets) > _ARENA_SLACK * peak:
        offsets = arena.plan(blocks)
    peak += sum(sizes) - sizes[CONSTANTS]
    places |= {storage: Place(ARENA, sizes[ARENA] + offset) for storage, offset in zip(users, offsets)}
    sizes[ARENA] += arena.extent(blocks, offsets)

    for name, needed in zip(_BUFFER_NAMES, sizes):
        if needed > target.caps.max_allocation:
            raise DeviceError(
                f"the {name} need {needed} bytes, but the device allocates at most {target.caps.max_allocation}: "
                "use a smaller batch or input, or another device"
            )
    waits = _waits(steps, list(users.values()), blocks, offsets) if one_launch else [[] for _ in steps]
    ordered = replace(program, steps=steps)
    return Plan(target, ordered, list(kernels), launches, waits, places, tuple(sizes), peak, one_launch, shared)


def _configured(kernel: Kernel, step: Step, target: Target) -> Launch:
    launch = kernel.validate(target) or kernel.configure(target)
    if reason := launch if isinstance(launch, str) else launch.excess(target):
        raise UnsupportedError(f"{', '.join(map(str, step.operators)) or 'an output'}: {reason}")
    assert isinstance(launch, Launch)
    return launch


def _writers(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the earlier ones that write what it reads."""
    written: dict[Storage, list[int]] = defaultdict(list)
    found = []
    for index, step in enumerate(steps):
        found.append([writer for storage in sources(step) for writer in written[storage]])
        written[step.output.storage].append(index)
    return found


def _earliest_starts(steps: Sequence[Step], times: Sequence[float]) -> list[float]:
    starts: list[float] = []
    for writers in _writers(steps):
        starts.append(max((starts[i] + times[i] for i in writers), default=0))
    return starts


def _waits(
    steps: Sequence[Step], users: Sequence[list[int]], blocks: Sequence[arena.Block], offsets: Sequence[int]
) -> list[list[int]]:
    """A step waits for the writers of what it reads, and for the users of whatever its output's memory held before."""
    needs = [set(writers) for writers in _writers(steps)]
    edges = sorted({edge for block, offset in zip(blocks, offsets) for edge in (offset, offset + block.size)})
    tenants = np.full(len(edges), -1)  # the latest block between each two edges, which has waited for those before it
    for i in sorted(range(len(blocks)), key=lambda i: blocks[i].first):
        span = slice(bisect_left(edges, offsets[i]), bisect_left(edges, offsets[i] + blocks[i].size))
        earlier = {user for tenant in set(tenants[span].tolist()) - {-1} for user in users[tenant]}
        tenants[span] = i
        for user in users[i]:
            needs[user] |= earlier
    return list(_without_implied(needs))


def _without_implied(needs: Sequence[set[int]]) -> Iterable[list[int]]:
    ancestors: list[int] = []  # as bit sets
    for index, needed in enumerate(needs):
        covered, direct = 0, []
        for other in sorted(needed, reverse=True):
            if not covered >> other & 1:
                direct.append(other)
                covered |= ancestors[other]
        ancestors.append(covered | 1 << index)
        yield direct
