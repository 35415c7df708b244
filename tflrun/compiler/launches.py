"""Grouping a plan's steps into launches, and their kernels into OpenCL programs."""

from collections.abc import Mapping, Sequence
from itertools import count, groupby, pairwise
from typing import NamedTuple

from tflrun.kernels.base import KernelSpec
from tflrun.kernels.cost import LONG_STEP_US
from tflrun.kernels.target import Target

SHORT_STEP_US = 12  # with longer steps on average, plain launches hide their own cost, and more work-groups fit
_FEWEST_STEPS = 3  # between long ones that are worth a persistent kernel
_BODIES_ALONE = 36  # so many different bodies still build within a few seconds in one program
_BODIES_PER_PROGRAM = 25
FEWEST_BODIES = 3  # that take longer to build than an empty program
_INLINED_WEIGHT = 2  # a body that is inlined into a persistent kernel takes that much longer to build


class Launch(NamedTuple):
    """Consecutive steps in a persistent kernel, or one step in a kernel of its own."""

    steps: range
    persistent: bool


def group(specs: Sequence[KernelSpec], times: Sequence[float], target: Target, persistent: bool) -> list[Launch]:
    """If `persistent`, runs of short steps share a launch. `times` are the steps' estimates."""
    launches = []
    longest = LONG_STEP_US if target.caps.groups_per_unit == 1 else SHORT_STEP_US
    for is_long, run in groupby(range(len(specs)), lambda i: target.throughput and times[i] > longest):
        steps = [*run]
        worthwhile = len(steps) == len(specs) or len(steps) >= _FEWEST_STEPS
        if persistent and worthwhile and not is_long:
            pieces = programs([specs[i] for i in steps], target)
            launches += [Launch(range(steps[0] + piece.start, steps[0] + piece.stop), True) for piece in pieces]
        else:
            launches += [Launch(range(i, i + 1), False) for i in steps]
    return launches


def programs(specs: Sequence[KernelSpec], target: Target) -> list[range]:
    """The kernels of each OpenCL program. A GPU's compiler is slow on a large one, and several build side by side."""
    weights = {spec.source: _INLINED_WEIGHT if spec.inlined else 1 for spec in specs}
    bodies = sum(weights.values())
    if target.builders > 1:
        tries = (_partition(specs, weights, room) for room in count(max(bodies // target.builders, FEWEST_BODIES)))
        return next(pieces for pieces in tries if len(pieces) <= target.builders)
    alone = target.caps.cpu or bodies <= _BODIES_ALONE
    room = bodies if alone else bodies // -(-bodies // _BODIES_PER_PROGRAM) + 3  # some recur in several programs
    return _partition(specs, weights, room)


def _partition(specs: Sequence[KernelSpec], weights: Mapping[str, int], room: int) -> list[range]:
    starts, held = list[int](), set[str]()
    for index, spec in enumerate(specs):
        if not starts or (spec.source not in held and sum(map(weights.__getitem__, held)) >= room):
            starts.append(index)
            held.clear()
        held.add(spec.source)
    return [range(start, stop) for start, stop in pairwise([*starts, len(specs)])]
