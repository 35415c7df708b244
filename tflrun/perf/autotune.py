"""Finding faster kernels by measurement. Each round runs the whole model with every step's next candidate."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean

from tflrun.compiler.plan import schedule
from tflrun.kernels import select
from tflrun.kernels.base import Kernel
from tflrun.opencl.executor import DeviceExecutor
from tflrun.opencl.weights import WeightStore
from tflrun.perf import profile

_MARGIN = 0.97  # a challenger must win by more than the noise


@dataclass(frozen=True)
class Outcome:
    choices: dict[str, str]  # empty if nothing beat what is in use
    before_us: float
    after_us: float


def search(executor: DeviceExecutor, weights: WeightStore, rounds: int, advance: Callable[[], object]) -> Outcome:
    """`advance` is called after each round. Every trial runs on the inputs that `executor` has."""
    plan, target = executor.plan.with_steps(), executor.plan.target
    steps = plan.steps
    keys = {step: select.fingerprint(step.value, step.output, target) for step in steps}
    options = [
        [kernel]
        + (
            []
            if step.plain
            else [k for k in select.candidates(step.value, step.output, target, rounds) if k.name != kernel.name]
        )
        for step, kernel in zip(steps, plan.kernels)
    ]

    def trial(kernels: list[Kernel]) -> DeviceExecutor:
        other = DeviceExecutor(schedule(plan.lowered, kernels, target, plan.persistent, plan.zero_copy), weights)
        for index, tensor in other.inputs.items():
            tensor.write(executor.inputs[index].read())
            tensor.upload()
        return other

    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rank in range(rounds):
        if rank == 0 or any(rank < len(kernels) for kernels in options):
            other = trial([kernels[rank if rank < len(kernels) else 0] for kernels in options])
            tried = other.plan.with_steps()
            for step, kernel, span in zip(tried.steps, tried.kernels, profile.spans(other)):
                times[keys[step]][kernel.name].append(span.end - span.start)
        advance()

    winners = []
    for step, kernels in zip(steps, options):
        measured = {kernel: mean(times[keys[step]][kernel.name]) for kernel in kernels[:rounds]}
        measured[kernels[0]] *= _MARGIN
        winners.append(min(measured, key=measured.__getitem__))
    before, after = (profile.device_microseconds(trial(kernels)) for kernels in (plan.kernels, winners))
    if after >= before or winners == plan.kernels:
        return Outcome({}, before, before)
    return Outcome({keys[step]: kernel.name for step, kernel in zip(steps, winners) if not step.plain}, before, after)
