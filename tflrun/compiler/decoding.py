"""Rewrites of steps that shorten a transformer's layer when it decodes a token, and each step's latency counts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tflrun.compiler.caches import over_caches
from tflrun.compiler.lower import Lowered, Step, sources
from tflrun.compiler.merging import main_of, operators_of, swapped
from tflrun.kernels import select
from tflrun.kernels.elementwise.halves import Halves
from tflrun.kernels.expr import Map, Storage, Value, View, apply, constant, data_of, epilogue_inputs
from tflrun.kernels.gemm.gemv.kernel import Gemv, MatrixVector
from tflrun.kernels.reduce.norm import Norm
from tflrun.kernels.target import Target

_ROTARY_DEPTH = 4  # elementwise steps between a slice and the concatenation
_LARGEST = float(np.finfo(np.float32).max)
_SAFE_GAIN = 1e9  # times a normalised element it cannot overflow, so that a clamp to the range of floats does nothing


def before_fusion(lowered: Lowered, target: Target) -> Lowered:
    """Steps that nothing reads afterwards are left for fusion to drop."""
    whole = {step.output.storage: step for step in lowered.steps if step.output.whole and not step.plain}
    steps: list[Step] = []
    for step in lowered.steps:
        if step.plain:
            steps.append(step)
        elif steps and (rotated := _rotary(steps[-1], step, whole)):
            steps[-1] = rotated
        else:
            steps.append(_with_norm(step, whole, target))
    return over_caches(replace(lowered, steps=steps), target)


def _rotary(front: Step, back: Step, whole: Mapping[Storage, Step]) -> Step | None:
    """A concatenation of two halves that come from different slices of one tensor, as one step that can be fused."""
    a, b, storage = front.output, back.output, back.output.storage
    if a.storage is not storage or a.shape != b.shape or 2 * a.size != a.source_size or b.offset != a.columns:
        return None

    def slices(value: Value, depth: int) -> Iterator[View]:
        for node in epilogue_inputs(value):
            if isinstance(node, View) and not node.whole:
                yield node
            elif isinstance(node, View) and depth and node.storage in whole:
                yield from slices(whole[node.storage].value, depth - 1)

    left, right = (list(slices(step.value, _ROTARY_DEPTH)) for step in (front, back))
    if not any(x.storage is y.storage and x.offset != y.offset for x in left for y in right):
        return None
    shape = (*a.shape[:-1], 2 * a.columns)
    return replace(
        back, value=Halves(shape, a.dtype, (front.value, back.value)), output=View.of(storage, shape, a.dtype)
    )


def _origin(value: Value, whole: Mapping[Storage, Step], path: list[Step]) -> Value:
    """What is behind copies, reshapes and clamps to the range of floats. The steps on the way are added to `path`."""
    while True:
        if isinstance(value, View) and value.whole and value.storage in whole:
            path.append(whole[value.storage])
            inner = path[-1].value
        elif isinstance(value, Map) and (value.expression == "x0" or _is_widest_clamp(value)):
            inner = value.inputs[0]
        else:
            return value
        if inner.dtype != value.dtype:
            return value
        value = inner


def _is_widest_clamp(value: Map) -> bool:
    return (
        value.expression == "CLAMP(x0, low, high)" and -value.scalars["low"].item() == value.scalars["high"] == _LARGEST
    )


def _with_norm(step: Step, whole: Mapping[Storage, Step], target: Target) -> Step:
    """A matrix-vector product does the RMS norm of its input itself, even if others need that too."""
    product, path = main_of(step, MatrixVector), [step]
    if not product:
        return step
    norm, gain = _origin(product.inputs[0], whole, path), None
    if isinstance(norm, Map) and norm.expression == "x0 * x1":
        norm, gain = sorted(norm.inputs, key=lambda factor: factor.is_constant)
        norm = _origin(norm, whole, path)
    if not isinstance(norm, Norm) or norm.centred or norm.columns != product.depth or norm.epsilon <= 0:
        return step
    gains = np.ones(norm.shape, np.float32) if gain is None else data_of(gain)
    if gains is None:
        return step
    gains = gains.reshape(-1, product.depth)
    if (gains != gains[0]).any() or np.abs(gains).max() > _SAFE_GAIN:
        return step
    fused = product.normalizing(norm.inputs[0], constant(gains[0]), norm.epsilon)
    if not Gemv.can_run(fused, target):
        return step
    return replace(step, value=swapped(step.value, product, fused), operators=operators_of(*path))


def after_fusion(lowered: Lowered, target: Target) -> Lowered:
    """Where the epilogue of a matrix-vector product needs another of the same input, as a gate does, they pair up."""
    steps = dict(enumerate(lowered.steps))
    readers = Counter(storage for step in lowered.steps for storage in sources(step))
    overwritten, fixed = {step.output.storage for step in lowered.steps if step.overwrites}, lowered.boundary
    movable: dict[Storage, int] = {}
    for index, step in enumerate(lowered.steps):
        if not main_of(step, MatrixVector):
            continue
        for view in epilogue_inputs(step.value):
            position = movable.get(view.storage) if isinstance(view, View) and view.whole else None
            if position is not None and (paired := _paired(step, steps[position], target)):
                steps[index] = paired
                del steps[position]
                break
        else:
            storage = step.output.storage
            if (
                step.output.whole
                and readers[storage] == 1
                and storage not in fixed
                and overwritten.isdisjoint(sources(step))
            ):
                movable[storage] = index
    return replace(lowered, steps=_side_by_side(list(steps.values())))


def _side_by_side(steps: list[Step]) -> list[Step]:
    """Products of the same input learn of each other, so that their tiles together make one wave."""
    products = {step: product for step in steps if (product := main_of(step, MatrixVector))}
    inputs = {step: frozenset(x.storage for x in product.inputs[0].views) for step, product in products.items()}
    rows = Counter[frozenset[Storage]]()
    for step, product in products.items():
        rows[inputs[step]] += product.weight_rows

    def informed(step: Step, product: MatrixVector) -> Step:
        new = replace(product, concurrent=rows[inputs[step]] - product.weight_rows)
        return replace(step, value=swapped(step.value, product, new))

    return [informed(step, products[step]) if step in products else step for step in steps]


def _paired(step: Step, gate: Step, target: Target) -> Step | None:
    first, second = main_of(step, MatrixVector), main_of(gate, MatrixVector)
    assert first and second
    if _input_key(first) != _input_key(second) or not Gemv.can_run(pair := first.beside(second), target):
        return None
    own, other = (apply(f"as_float2(x0).{lane}", np.float32, pair, cost=0) for lane in "xy")
    storage, result = gate.output.storage, swapped(gate.value, second, other)
    direct = [x for x in epilogue_inputs(step.value) if isinstance(x, View) and x.storage is storage and x.whole]
    value = step.value.substitute(lambda x: own if x is first else result.reshape(x.shape) if x in direct else None)
    if any(view.storage is storage for view in value.views):
        return None
    kernel = select.candidates(value, step.output, target)[0]
    if kernel.configure(target).excess(target):
        return None
    return replace(step, value=value, operators=operators_of(step, gate), estimate=kernel.cost(target))


def _input_key(product: MatrixVector) -> object:
    """Equal for products that prepare the same input in the same way, for weights of the same kind."""
    x, *gains = product.prologue
    source = (x.storage, x.axes, x.offset) if isinstance(x, View) else x
    norm = [np.asarray(gain.data).tobytes() for gain in gains], product.epsilon
    return source, norm, product.shape, product.format, [view.dtype for view in product.stored]
