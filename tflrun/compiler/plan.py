"""From a specialised graph to a plan: its fused steps, their kernels and order, their memory and their waits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from tflrun.compiler import decoding, dependencies, host_io
from tflrun.compiler.executable import Executable
from tflrun.compiler.fuse import fuse
from tflrun.compiler.half import quantizes_products, to_half
from tflrun.compiler.in_place import check_shared, in_place
from tflrun.compiler.launches import SHORT_STEP_US, group
from tflrun.compiler.layout import lay_out
from tflrun.compiler.lower import Lowered, Step, lower
from tflrun.compiler.merging import main_of
from tflrun.compiler.options import Options
from tflrun.compiler.passes.optimize import optimize
from tflrun.core.ir import Graph
from tflrun.errors import UnsupportedError
from tflrun.kernels import select
from tflrun.kernels.base import Kernel, KernelSpec
from tflrun.kernels.cost import LONG_STEP_US
from tflrun.kernels.gemm.blockwise.product import BlockwiseProduct
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.gemm.gemv.kernel import MatrixVector
from tflrun.kernels.gemm.gemv.streaming import prefetching
from tflrun.kernels.gemm.tiled import TiledConv
from tflrun.kernels.generic import kernels as generic
from tflrun.kernels.target import Target
from tflrun.ops import REGISTRY

_ZERO_COPY_BYTES = 8 << 20  # more than this goes to and from a GPU by its copy engine
_THROUGHPUT_PRODUCTS = 10**9  # in a batch; a model with fewer waits for latency and not for arithmetic
_STREAMING_SHARE = 0.25  # of the steps' time in matrix-vector products; small steps run beside them
_BUSY_STEP_US = 3.5  # a shorter one mostly waits for memory
_EXCLUSIVE_SHARE = 0.6  # of the short steps' time in large tiles, from which a work-group gets a whole compute unit


@dataclass(frozen=True)
class Plan(Executable):
    """An executable with what it was made from. `kernels`, `specs` and `waits` go with `steps`."""

    lowered: Lowered
    kernels: list[Kernel]

    @property
    def steps(self) -> list[Step]:
        return self.lowered.steps

    def with_steps(self) -> "Plan":
        return self


def plan_graph(
    graph: Graph,
    target: Target,
    options: Options,
    resident: Collection[int] = (),
    carried: Mapping[int, int] = {},
    external: Mapping[int, int] = {},
) -> Plan:
    if target.fast and quantizes_products(graph):
        target = replace(target, fast=False, half=False)
    graph = optimize(graph, options.simple, not target.caps.cpu)
    lowered = lower(graph, target, options.simple, resident, carried, external)
    caps, products = target.caps, sum(_products(step) for step in lowered.steps) * target.batch
    target = replace(target, throughput=not caps.cpu and products >= _THROUGHPUT_PRODUCTS)
    lowered = decoding.after_fusion(fuse(in_place(decoding.before_fusion(lowered, target)), target), target)
    check_shared(lowered)
    lowered = to_half(lowered) if target.half else lowered
    times = [step.estimate for step in lowered.steps]
    short = caps.cpu or target.throughput or sum(times) < SHORT_STEP_US * len(times)
    persistent = caps.persistent and short and len(times) > 1 and not options.all_simple
    io_bytes = sum(
        x.storage.nbytes for side in (lowered.inputs, lowered.outputs) for x in lowered.host_io(side).values()
    )
    zero_copy = caps.host_memory and (caps.cpu or (persistent and target.batch == 1 and io_bytes <= _ZERO_COPY_BYTES))
    if zero_copy and not caps.cpu:
        lowered = host_io.add_copies(lowered)
    target = _occupancy(lowered, target) if persistent else target
    kernels = [_kernel(step, target) for step in lowered.steps]
    return schedule(lowered, kernels, target, persistent, zero_copy)


def plan_generic(graph: Graph, target: Target, resident: Collection[int], carried: Mapping[int, int]) -> Plan:
    """A plain step and a launch for each operator. Nothing is chosen by its cost, since that depends on the sizes."""
    target = replace(target, generic=True, fast=False, half=False, tuned={})
    lowered = lower(optimize(graph, REGISTRY.keys()), target, REGISTRY.keys(), resident, carried)
    kernels = [generic.choose(step.value, step.output, target) for step in lowered.steps]
    return schedule(lowered, kernels, target, persistent=False, zero_copy=target.caps.cpu and target.caps.host_memory)


def _products(step: Step) -> int:
    return sum(x.size * x.depth for x in step.value.nodes() if isinstance(x, Convolution | BlockwiseProduct))


def _kernel(step: Step, target: Target) -> Kernel:
    return (select.plain if step.plain else select.best)(step.value, step.output, target)


def _occupancy(lowered: Lowered, target: Target) -> Target:
    """One work-group for each compute unit, if matrix products make up most of the persistent kernel.

    They then get all registers and deep pipelines, and their tiles spread evenly over the units.
    """
    alone = replace(target, caps=replace(target.caps, groups_per_unit=1))
    if _streams_weights(lowered, target) or _has_heavy_waves(lowered, target):
        return alone
    if not (target.throughput and target.caps.large_local_bytes):
        return target
    short = [step for step in lowered.steps if step.estimate <= LONG_STEP_US]
    tiled = sum(step.estimate for step in short if _kernel(step, target).has_large_tiles)
    if tiled <= _EXCLUSIVE_SHARE * sum(step.estimate for step in short) or len(short) < 0.7 * len(lowered.steps):
        return target
    return alone


def _has_heavy_waves(lowered: Lowered, target: Target) -> bool:
    """Whether most of a small model's time is in busy steps with at most one tile for each compute unit.

    Two work-groups of a unit can draw tiles of the same step, which then takes nearly twice as long.
    """
    if target.throughput or not target.caps.ptx:
        return False
    busy = ((step.estimate, _kernel(step, target)) for step in lowered.steps if step.estimate > _BUSY_STEP_US)
    most = target.caps.compute_units // target.batch
    heavy = sum(time for time, kernel in busy if isinstance(kernel, TiledConv) and kernel.tiles <= most)
    return 2 * heavy > sum(step.estimate for step in lowered.steps)


def _streams_weights(lowered: Lowered, target: Target) -> bool:
    """Whether matrix-vector products take much of the time, as when a language model decodes."""
    products = sum(step.estimate for step in lowered.steps if main_of(step, MatrixVector))
    return target.caps.ptx and products > _STREAMING_SHARE * sum(step.estimate for step in lowered.steps)


def schedule(lowered: Lowered, kernels: Sequence[Kernel], target: Target, persistent: bool, zero_copy: bool) -> Plan:
    """Order the steps by when they can start, with these kernels."""
    times = [kernel.cost(target) for kernel in kernels]
    starts = dependencies.earliest_starts(lowered.steps, times) if persistent else [0.0, *accumulate(times)]
    order = sorted(range(len(kernels)), key=starts.__getitem__)
    lowered, kernels = replace(lowered, steps=[lowered.steps[i] for i in order]), [kernels[i] for i in order]
    if persistent and _streams_weights(lowered, target):
        kernels = prefetching(kernels, target)
    specs = [_configured(kernel, step, target) for kernel, step in zip(kernels, lowered.steps)]
    times = [times[i] for i in order]
    layout = lay_out(lowered, specs, [starts[i] for i in order], times, target)
    waits = dependencies.waits(lowered.steps, layout) if persistent else [[] for _ in order]
    return Plan(target, lowered, specs, waits, layout, group(specs, times, target, persistent), zero_copy, kernels)


def _configured(kernel: Kernel, step: Step, target: Target) -> KernelSpec:
    spec = kernel.validate(target) or kernel.configure(target)
    if reason := spec if isinstance(spec, str) else spec.excess(target):
        raise UnsupportedError(f"{', '.join(map(str, step.operators)) or 'an output'}: {reason}")
    assert isinstance(spec, KernelSpec)
    return spec
