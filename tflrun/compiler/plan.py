"""From a specialised graph to a plan: its fused steps, their kernels and order, their memory and their waits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

from tflrun.compiler import dependencies, host_io
from tflrun.compiler.fuse import fuse
from tflrun.compiler.in_place import in_place
from tflrun.compiler.layout import Layout, lay_out
from tflrun.compiler.lower import Lowered, Step, lower
from tflrun.compiler.options import Options
from tflrun.compiler.passes import optimize
from tflrun.core.ir import Graph
from tflrun.errors import UnsupportedError
from tflrun.kernels import select
from tflrun.kernels.base import Kernel, KernelSpec
from tflrun.kernels.expr import Storage
from tflrun.kernels.target import Target

_BODIES_ALONE = 36  # so many different bodies still build within a few seconds in one program
_BODIES_PER_PROGRAM = 25
_ZERO_COPY_BYTES = 8 << 20  # more than this goes to and from a GPU by its copy engine
_SHORT_STEP_US = 12  # a GPU launches longer steps separately: that hides the cost of launching, and more groups fit


@dataclass(frozen=True)
class Plan:
    """All that a device needs to run a graph. `kernels`, `specs` and `waits` go with `steps`."""

    target: Target
    lowered: Lowered
    kernels: list[Kernel]
    specs: list[KernelSpec]
    waits: list[list[int]]
    layout: Layout
    persistent: bool  # whether a persistent kernel runs many steps in one launch
    zero_copy: bool  # whether the kernels reach the inputs and outputs in host memory

    @property
    def steps(self) -> list[Step]:
        return self.lowered.steps

    @property
    def constants(self) -> list[Storage]:
        pointed = (view.storage for spec in self.specs for view in spec.pointers)
        return [storage for storage in dict.fromkeys(pointed) if storage.data is not None]

    @cached_property
    def programs(self) -> list[range]:
        """The steps of each OpenCL program. A GPU's compiler is slow on a large one, and several build side by side."""
        bodies = len({spec.source for spec in self.specs})
        alone = self.target.caps.cpu or bodies <= _BODIES_ALONE
        room = bodies if alone else bodies // -(-bodies // _BODIES_PER_PROGRAM) + 3  # some recur in several programs
        starts, held = list[int](), set[str]()
        for index, spec in enumerate(self.specs):
            if not starts or (spec.source not in held and len(held) == room):
                starts.append(index)
                held.clear()
            held.add(spec.source)
        return [range(start, stop) for start, stop in pairwise([*starts, len(self.specs)])]

    @property
    def launch_count(self) -> int:
        return len(self.programs if self.persistent else self.specs)


def plan_graph(
    graph: Graph,
    target: Target,
    options: Options,
    resident: Collection[int] = (),
    carried: Mapping[int, int] = {},
    external: Mapping[int, int] = {},
) -> Plan:
    lowered = lower(optimize(graph, options.simple, not target.caps.cpu), options.simple, resident, carried, external)
    lowered = fuse(in_place(lowered), target)
    count, caps = len(lowered.steps), target.caps
    short = caps.cpu or sum(step.estimate for step in lowered.steps) < _SHORT_STEP_US * count
    persistent = caps.persistent and short and count > 1 and not options.all_simple
    io_bytes = sum(
        x.storage.nbytes for side in (lowered.inputs, lowered.outputs) for x in lowered.host_io(side).values()
    )
    zero_copy = caps.host_memory and (caps.cpu or (persistent and target.batch == 1 and io_bytes <= _ZERO_COPY_BYTES))
    if zero_copy and not caps.cpu:
        lowered = host_io.add_copies(lowered)
    kernels = [(select.plain if step.plain else select.best)(step.value, step.output, target) for step in lowered.steps]
    return schedule(lowered, kernels, target, persistent, zero_copy)


def schedule(lowered: Lowered, kernels: Sequence[Kernel], target: Target, persistent: bool, zero_copy: bool) -> Plan:
    """Order the steps by when they can start, with these kernels."""
    times = [kernel.cost(target) for kernel in kernels]
    starts = dependencies.earliest_starts(lowered.steps, times) if persistent else [0.0, *accumulate(times)]
    order = sorted(range(len(kernels)), key=starts.__getitem__)
    lowered, kernels = replace(lowered, steps=[lowered.steps[i] for i in order]), [kernels[i] for i in order]
    specs = [_configured(kernel, step, target) for kernel, step in zip(kernels, lowered.steps)]
    layout = lay_out(lowered, specs, [starts[i] for i in order], [times[i] for i in order], target)
    waits = dependencies.waits(lowered.steps, layout) if persistent else [[] for _ in order]
    return Plan(target, lowered, kernels, specs, waits, layout, persistent, zero_copy)


def _configured(kernel: Kernel, step: Step, target: Target) -> KernelSpec:
    spec = kernel.validate(target) or kernel.configure(target)
    if reason := spec if isinstance(spec, str) else spec.excess(target):
        raise UnsupportedError(f"{', '.join(map(str, step.operators)) or 'an output'}: {reason}")
    assert isinstance(spec, KernelSpec)
    return spec
