"""Running kernels that the rules would not pick, in an arena that holds junk."""

from itertools import accumulate

import numpy as np
import pytest

from support import (
    ours,
)
from tflrun.compiler import arena
from tflrun.compiler.layout import ALIGNMENT, ARENA
from tflrun.kernels import select
from tflrun.opencl import driver
from tflrun.opencl.executor import DeviceExecutor

GUARD = 1024


def force(monkeypatch, rank):
    def pick(value, output, target):
        kernels = select.candidates(value, output, target, 60)
        return kernels[rank % len(kernels)]

    monkeypatch.setattr(select, "best", pick)


def run_poisoned(case, device, **options):
    """With junk in the arena of every stage, and a guard of junk behind each tensor in it that must stay as it is."""
    align, junk, executors, create = arena.align, 0xFF, [], DeviceExecutor.__init__

    def poisoned(executor, *arguments, **options):
        create(executor, *arguments, **options)
        driver.copy(executor.queue, executor.arena.buffer, np.full(executor.arena.buffer.size, junk, np.uint8))
        executors.append(executor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arena, "plan", lambda blocks: [*accumulate((b.size + GUARD for b in blocks), initial=GUARD)][:-1])
        patch.setattr(arena, "extent", lambda blocks, offsets: sum(b.size + GUARD for b in blocks) + GUARD)
        patch.setattr(DeviceExecutor, "__init__", poisoned)
        results = ours(case.content, case.feed, device, **options)
    for executor in executors:
        memory, lowered = np.empty(executor.arena.buffer.size, np.uint8), executor.plan.lowered
        driver.copy(executor.queue, memory, executor.arena.buffer)
        for storage, (buffer, offset) in executor.plan.layout.places.items():
            if buffer == ARENA:
                size = align(storage.nbytes, ALIGNMENT) if storage in lowered.boundary else storage.nbytes
                memory[offset : offset + size] = junk
        assert (memory == junk).all(), "a guard was overwritten"
    return results
