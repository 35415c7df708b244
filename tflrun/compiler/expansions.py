"""Fusing a convolution into the depthwise convolution after it, so that a block's widest tensor is never stored."""

from collections import Counter
from dataclasses import replace

from tflrun.compiler.lower import Step, sources
from tflrun.compiler.merging import operators_of
from tflrun.kernels import select
from tflrun.kernels.cost import GPU_BYTES_PER_US
from tflrun.kernels.expr import Storage, Value, View, epilogue_inputs
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.gemm.stationary.expansion import RUN, ExpandedDepthwise
from tflrun.kernels.target import Target
from tflrun.kernels.window.depthwise import Depthwise
from tflrun.kernels.window.depthwise_strips import has_strips


def fuse_expansions(steps: list[Step], fixed: set[Storage], target: Target) -> list[Step]:
    if not target.caps.mma or any(step.overwrites for step in steps):
        return steps
    readers = Counter(storage for step in steps for storage in sources(step))
    writers = {x.output.storage: x for x in steps if x.output.whole and not x.plain and x.output.storage not in fixed}
    remaining = dict.fromkeys(steps)
    fused = {}
    for step in steps:
        for producer in (writers[storage] for storage in sources(step) if storage in writers and readers[storage] == 1):
            if not step.plain and (value := _fused_value(step.value, producer)):
                saved = 2 * producer.output.storage.nbytes * target.batch / GPU_BYTES_PER_US
                times = [kernel.cost(target) for kernel in select.candidates(value, step.output, target)]
                if times and times[0] < producer.estimate + step.estimate + saved:
                    fused[step] = replace(step, value=value, operators=operators_of(step, producer), estimate=times[0])
                    del remaining[producer]
                    break
    return [fused.get(step, step) for step in remaining]


def _fused_value(value: Value, producer: Step) -> Value | None:
    """`value`, whose depthwise convolution is all that reads the producer's result, with the producer inside it."""
    below = [node for node in epilogue_inputs(producer.value) if not node.is_constant]
    above = [node for node in epilogue_inputs(value) if not isinstance(node, View)]
    match below, above:
        case [Convolution() as expansion], [Depthwise() as depthwise]:
            pass
        case _:
            return None
    x, storage = depthwise.inputs[0], producer.output.storage
    if not (isinstance(x, View) and x.whole and x.storage is storage and has_strips(depthwise)):
        return None
    same = (
        x.shape == expansion.shape
        and expansion.window.output == depthwise.window.input
        and x.dtype == producer.value.dtype
    )
    if not (same and expansion.on_signed_weights and x.columns % RUN == 0 and expansion.inputs[2].is_constant):
        return None
    if any(node.sets_error_flag for node in producer.value.nodes()):
        return None
    sums = expansion.biased(expansion.offset_bias())
    activation = producer.value.substitute(lambda node: sums if node is expansion else None)
    both = ExpandedDepthwise(depthwise.shape, depthwise.dtype, expansion.inputs[:1], expansion, activation, depthwise)
    fused = value.substitute(lambda node: both if node is depthwise else None)
    return None if any(view.storage is storage for view in fused.views) else fused
