"""Where a plan finds and leaves the tensors that stay on the device."""

import weakref
from collections.abc import Mapping

import numpy as np

from tflrun.compiler.plan import RESULTS, Plan
from tflrun.opencl.device import Buffer, Device, Queue
from tflrun.opencl.dispatch import Launches
from tflrun.opencl.tensor import Lease, Pool, Resident, place

Given = Mapping[int, Resident | np.ndarray]  # by position among a plan's inputs


class Keeper:
    """Results go to a buffer from a pool. Carried inputs are read from an earlier one, the others from the arena."""

    def __init__(self, plan: Plan, device: Device, queue: Queue, arena: Buffer) -> None:
        self._queue, self._arena, program = queue, arena, plan.program
        self._offsets = [plan.places[x.storage].offset for x in program.inputs]
        self._carried = [position for position, x in enumerate(program.inputs) if x.storage in program.carried]
        self._in_arena: dict[int, weakref.ref[Resident]] = {}
        self.layouts = [
            (plan.places[x.storage].offset, x.storage.nbytes, (plan.target.batch, *x.shape), x.dtype)
            for x in program.outputs
            if x.storage in program.kept
        ]
        self.pool = Pool(device, queue, max(plan.sizes[RESULTS:], default=0))
        self.bound: list[Buffer] = []  # the last run's RESULTS and EARLIER
        if self.layouts:
            lease = self.pool.lend()
            self.bound = [lease.buffer, (self.pool.lend() if self._carried else lease).buffer]

    def results(self, lease: Lease) -> list[Resident]:
        return [Resident(lease, *layout) for layout in self.layouts]

    def fill_arena(self, given: Given) -> None:
        """Copy those inputs that the arena does not hold yet."""
        given = {position: x for position, x in given.items() if position not in self._carried}
        held, self._in_arena = self._in_arena, {}
        new = (i for i, tensor in given.items() if i not in held or held[i]() is not tensor)
        place(self._queue, self._arena, [(self._offsets[i], given[i]) for i in new])
        self._in_arena = {i: weakref.ref(tensor) for i, tensor in given.items() if isinstance(tensor, Resident)}

    def earlier(self, given: Given) -> Lease | None:
        """A buffer with the carried inputs: the one that they are in, if a run of this plan left them so."""
        tensors = [(self._offsets[position], given[position]) for position in self._carried]
        leases = {x.lease if isinstance(x, Resident) and x.offset == offset else None for offset, x in tensors}
        if len(leases) <= 1 and all(lease and lease.queue is self._queue for lease in leases):
            return next(iter(leases), None)
        lease = self.pool.lend()
        place(self._queue, lease.buffer, tensors)
        return lease

    def line_up(self, launches: Launches, earlier: Lease | None, times: int) -> Lease:
        """Enqueue all runs but the last, each on the results before. Bind the last, and give its results' buffer."""
        leases = [self.pool.lend() for _ in range(min(times, 2))]
        source = earlier or leases[0]
        for turn in range(times):
            if turn:
                for launch in launches.calls:
                    launch()
            self.bound = [leases[turn % 2].buffer, source.buffer]
            launches.rebind(*self.bound)
            source = leases[turn % 2]
        return source
