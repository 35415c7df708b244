"""Planning a loop whose shapes are fixed: its body in place, for one work-group or for the whole device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tflrun.compiler import arena, dependencies
from tflrun.compiler.launches import Launch
from tflrun.compiler.layout import ALIGNMENT
from tflrun.compiler.options import Options
from tflrun.compiler.plan import Plan, plan_graph, schedule
from tflrun.core.ir import Graph
from tflrun.kernels.target import Target

_CLOSING_US = 0.5  # that the end of an iteration adds in the persistent kernel
_LAUNCH_US = 7
_WAIT_US = 25  # for the host to read a predicate
_MOST_STEPS = 64  # that are inlined into one kernel
_BURST_US = 20_000  # of one launch. Ctrl-C acts between launches, and a display's watchdog ends a long one


@dataclass(frozen=True)
class LoopPlan:
    """The first output of `body` is the predicate. All its other tensors are external, in one buffer of `size` bytes.

    A loop-carried output has the offset of its input.
    """

    body: Plan
    offsets: Mapping[int, int]
    size: int
    one_group: bool
    iteration_us: float

    @property
    def in_kernel(self) -> bool:
        """Whether a kernel tests the predicate. If not, the host does, after the launches of each iteration."""
        return self.one_group or _is_one_launch(self.body)

    @property
    def burst(self) -> int:
        """The most iterations of a launch."""
        return max(int(_BURST_US / self.iteration_us), 1) if self.in_kernel else 1


def plan_loop(graph: Graph, target: Target, options: Options, carried: Mapping[int, int]) -> LoopPlan:
    """`carried` has for some inputs the output that they are in the next iteration."""
    external = {index: index for index in (*carried, *graph.inputs, *graph.outputs[1:])}
    external |= {after: before for before, after in carried.items()}
    offsets, size = dict[int, int](), 0
    for index, first in external.items():
        x = graph.operands[index]
        offsets[index] = offsets.get(first, size)
        size += arena.align(x.size * x.dtype.itemsize * target.batch, ALIGNMENT) * (first == index)

    caps, target = replace(target.caps, host_memory=False), replace(target, shares_external=False)
    body = plan_graph(graph, replace(target, caps=caps), options, external=external)
    spread = LoopPlan(body, offsets, size, False, _spread_us(body))
    if len(body.steps) > _MOST_STEPS or body.target.throughput or options.all_simple:
        return spread
    caps = replace(caps, compute_units=1, groups_per_unit=1, large_local_bytes=0, wgmma=False)
    body = plan_graph(graph, replace(target, caps=caps), options, external=external)
    if _one_group_us(body) > spread.iteration_us:
        return spread
    body = schedule(body.lowered, body.kernels, body.target, persistent=True, zero_copy=False)
    if not caps.persistent:  # the launches serve only to profile it
        body = replace(body, launches=[Launch(range(i, i + 1), False) for i in range(len(body.steps))])
    return LoopPlan(body, offsets, size, True, _one_group_us(body))


def _is_one_launch(plan: Plan) -> bool:
    return plan.persistent and plan.launch_count == 1


def _times(plan: Plan) -> list[float]:
    return [kernel.cost(plan.target) for kernel in plan.kernels]


def _spread_us(plan: Plan) -> float:
    times = _times(plan)
    if not _is_one_launch(plan):
        return max(sum(times), _LAUNCH_US * plan.launch_count) + _WAIT_US
    path = max(start + time for start, time in zip(dependencies.earliest_starts(plan.steps, times), times))
    return path + _CLOSING_US


def _one_group_us(plan: Plan) -> float:
    """The cheapest step, such as the predicate's, is all overhead, of which little is left within a work-group."""
    times = _times(plan)
    return sum(times) - 0.95 * min(times) * len(times)
