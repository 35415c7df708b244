"""Which steps must wait for which: for their data, and for memory that the arena uses again."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tflrun.compiler.layout import Layout
from tflrun.compiler.lower import Step, sources
from tflrun.kernels.expr import Storage


def _writers(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the earlier ones that write what it reads, or that use what it overwrites."""
    used: dict[Storage, list[int]] = defaultdict(list)
    written: dict[Storage, list[int]] = defaultdict(list)
    found = []
    for index, step in enumerate(steps):
        found.append([writer for storage in sources(step) for writer in written[storage]])
        found[-1] += used[step.output.storage] if step.overwrites else []
        written[step.output.storage].append(index)
        for storage in (*sources(step), step.output.storage):
            used[storage].append(index)
    return found


def earliest_starts(steps: Sequence[Step], times: Sequence[float]) -> list[float]:
    starts: list[float] = []
    for writers in _writers(steps):
        starts.append(max((starts[i] + times[i] for i in writers), default=0))
    return starts


def waits(steps: Sequence[Step], layout: Layout) -> list[list[int]]:
    """A step waits for the writers of what it reads, and for the users of whatever its output's memory held before."""
    users, blocks, offsets = layout.users, layout.blocks, layout.offsets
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
