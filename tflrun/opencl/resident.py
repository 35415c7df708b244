"""Where a plan finds and leaves its device-resident tensors: states, and those between stages."""

import weakref
from collections.abc import Mapping

from tflrun.compiler.executable import Executable
from tflrun.compiler.layout import CARRIED, RESULTS
from tflrun.opencl.dispatch import Dispatch
from tflrun.opencl.driver import Buffer
from tflrun.opencl.tensor import Block, Pool, Tensor, copy_into


class ResidentTensors:
    """Results go to a block from a pool. Carried inputs are read from an earlier one, the others from the arena."""

    def __init__(self, plan: Executable, arena: Block) -> None:
        lowered, places, self._arena = plan.lowered, plan.layout.places, arena
        offsets = {i: places[x.storage].offset for i, x in lowered.inputs.items() if i in lowered.resident}
        self._carried = {index: offset for index, offset in offsets.items() if index in lowered.carried}
        self._others = {index: offset for index, offset in offsets.items() if index not in lowered.carried}
        self._in_arena: dict[int, weakref.ref[Tensor]] = {}
        self._results = [
            (index, (plan.target.batch, *x.shape), x.dtype, places[x.storage].offset, x.storage.nbytes)
            for index, x in lowered.outputs.items()
            if index in lowered.resident
        ]
        self.pool = Pool(arena.device, arena.queue, plan.layout.sizes[RESULTS])
        self.buffers: dict[int, Buffer] = {}  # those of the last run
        if self._results:
            block = self.pool.lend()
            self.buffers = {RESULTS: block.buffer, CARRIED: (self.pool.lend() if self._carried else block).buffer}

    def enqueue(self, dispatch: Dispatch, tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Enqueue a run, and give its resident outputs."""
        if self._others:
            self._fill_arena(tensors)
        if not self._results:
            dispatch.enqueue()
            return {}
        source, block = self._carried_block(tensors), self.pool.lend()
        self.buffers = {RESULTS: block.buffer, CARRIED: (source or block).buffer}
        dispatch.bind(self.buffers)
        dispatch.enqueue()
        return {i: Tensor(shape, dtype, None, block, at, pitch, True) for i, shape, dtype, at, pitch in self._results}

    def _fill_arena(self, tensors: Mapping[int, Tensor]) -> None:
        """Copy those inputs that the arena does not hold yet."""
        held, self._in_arena = self._in_arena, {}
        new = [(at, tensors[i]) for i, at in self._others.items() if i not in held or held[i]() is not tensors[i]]
        copy_into(self._arena.queue, self._arena.buffer, new)
        self._in_arena = {i: weakref.ref(tensors[i]) for i in self._others if tensors[i].host is None}

    def _carried_block(self, tensors: Mapping[int, Tensor]) -> Block | None:
        """A block with the carried inputs: the one that they are in, if a run of this plan left them so."""
        block = None
        for index, offset in self._carried.items():
            x = tensors[index]
            block = block or x.block
            if x.host is not None or x.offset != offset or x.block is not block:
                break
        else:
            if block is None or block.queue is self._arena.queue:
                return block
        block = self.pool.lend()
        copy_into(block.queue, block.buffer, [(offset, tensors[index]) for index, offset in self._carried.items()])
        return block
