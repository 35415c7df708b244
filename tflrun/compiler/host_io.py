"""Zero-copy host I/O on a GPU: steps that copy inputs and outputs across the bus from inside the kernel.

Host memory is slow to reach and is not cached, so each byte crosses once, in wide vectors.
"""

from dataclasses import replace

import numpy as np

from tflrun.compiler import arena
from tflrun.compiler.lower import Lowered, Step, sources
from tflrun.kernels.expr import Storage, Value, View

_SCATTERED_BYTES = 4096  # an output this small may be written piece by piece


def add_copies(lowered: Lowered) -> Lowered:
    """The same graph with the steps working on device memory, and with copies from its inputs and to its outputs."""
    read = {storage for step in lowered.steps for storage in sources(step) if storage.nbytes}
    inward = [view.storage for view in lowered.host_io(lowered.inputs).values() if view.storage in read]
    written = (view.storage for view in lowered.host_io(lowered.outputs).values())
    outward = [s for s in written if s in read or s.nbytes > _SCATTERED_BYTES]
    inner, outer = ({old: Storage(arena.align(old.nbytes, 16)) for old in inward + outward} for _ in range(2))

    def moved(view: View, homes: dict[Storage, Storage]) -> View:
        return replace(view, storage=homes[view.storage]) if view.storage in homes else view

    def inside(node: Value) -> Value | None:
        return moved(node, inner) if isinstance(node, View) else None

    def copy(source: Storage, sink: Storage) -> Step:
        return Step(View.of(source, (sink.nbytes // 4,), np.uint32), View.of(sink, (sink.nbytes // 4,), np.uint32))

    steps = [
        *(copy(outer[old], inner[old]) for old in inward),
        *(
            replace(step, value=step.value.substitute(inside), output=moved(step.output, inner))
            for step in lowered.steps
        ),
        *(copy(inner[old], outer[old]) for old in outward),
    ]
    inputs, outputs = (
        {i: moved(view, outer) for i, view in views.items()} for views in (lowered.inputs, lowered.outputs)
    )
    return replace(lowered, inputs=inputs, outputs=outputs, steps=steps)
