"""Random numbers from counters, the same as LiteRT's for the same seed. Keys, counters and bits are all uint64."""

import math
import secrets
from collections.abc import Callable

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Position, Value, apply, constant, source
from tflrun.kernels.index.multinomial import Draw
from tflrun.kernels.strides import ceil_div
from tflrun.ops.elementwise.bitcast import reinterpreted
from tflrun.ops.elementwise.convert import calculate
from tflrun.ops.reduce.axes import along_rows
from tflrun.ops.registry import FLOAT, INDICES, Lowering, declared_types, define, integers, single

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_CHANCE = secrets.randbits(64)  # the key where a model gives no seed
_THREEFRY = 2  # after DEFAULT and PHILOX, which are one and the same


def _halves(x: np.ndarray) -> list[np.ndarray]:
    return [x.astype(_UINT32), (x >> 32).astype(_UINT32)]


def _philox(key: np.ndarray, low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
    """Two results for each step of the counter's low half."""
    (a, b), (c, d), (j, k) = _halves(low + np.arange(ceil_div(count, 2), dtype=_UINT64)), _halves(high), _halves(key)
    for _ in range(10):
        (new_b, upper_c), (new_d, upper_a) = _halves(c * np.uint64(0xCD9E8D57)), _halves(a * np.uint64(0xD2511F53))
        a, b, c, d, j, k = upper_c ^ b ^ j, new_b, upper_a ^ d ^ k, new_d, j + 0x9E3779B9, k + 0xBB67AE85
    return np.stack([a, b, c, d], axis=1).ravel().view(_UINT64)[:count]


def _philox_value(key: Value, low: Value, high: Value, count: int) -> Value:
    place = Position.along((count,), 0)
    counter = apply("x0 + x1 / 2", _UINT64, low, place)
    return apply(source("elementwise/philox"), _UINT64, key, counter, high, apply("x0 & 1", np.int32, place), cost=100)


def _threefry(key: np.ndarray, counter: np.ndarray, count: int) -> np.ndarray:
    (a, b), keys = _halves(counter + np.arange(count, dtype=_UINT64)), _halves(key)
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = a + keys[0], b + keys[1]
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = a + b
            b = (b << rotation | b >> (32 - rotation)) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return np.stack([a, b], axis=1).ravel().view(_UINT64)


def _first(x: Value, shape: Shape) -> Value:
    return x.reshape((x.size,)).slice(0, 0, math.prod(shape)).reshape(shape)


def _is_threefry(op: Operator) -> bool:
    return op.options.get("algorithm", 0) == _THREEFRY


def _infer_bits(op: Operator) -> list[Shape]:
    state, algorithm = op.inputs[0], op.options.get("algorithm", 0)
    require(0 <= algorithm <= _THREEFRY, f"the algorithm {algorithm} is unknown")
    require(len(op.outputs) == 2, f"it has {len(op.outputs)} outputs instead of 2")
    require(state.shape == (2,) or (state.shape == (3,) and not _is_threefry(op)), f"the state is {state.describe()}")
    new_state, bits = op.outputs
    require(new_state.dtype == _UINT64, f"the new state must be uint64, not {new_state.dtype.name}")
    require(bits.dtype.kind in "iu" and bits.dtype.itemsize >= 4, f"the bits cannot be {bits.dtype.name}")
    return [state.shape, bits.shape]


def _bit_counts(op: Operator) -> tuple[int, np.ndarray]:
    """The results that it takes, and what that adds to the state."""
    count = ceil_div(op.outputs[1].size * op.outputs[1].dtype.itemsize, 8)
    return count, np.array([0, count if _is_threefry(op) else ceil_div(count, 2), 0], _UINT64)[: op.inputs[0].size]


def _bits(op: Operator, state: np.ndarray) -> list[np.ndarray]:
    """The state has the key, the counter, and perhaps its high half, for which the key stands otherwise."""
    (count, steps), (key, low, high), result = _bit_counts(op), np.resize(state, (3, 1)), op.outputs[1]
    bits = _threefry(key, low, count) if _is_threefry(op) else _philox(key, low, high, count)
    return [state + steps, bits.view(result.dtype)[: result.size]]


def _lower_bits(op: Operator, ctx: Lowering, state: Value) -> list[Value]:
    (count, steps), result = _bit_counts(op), op.outputs[1]
    key, low, high = (state.slice(0, i % state.size, 1) for i in range(3))
    if _is_threefry(op):
        counter = apply("x0 + x1", _UINT64, low, Position.along((count,), 0))
        bits: Value = apply(source("elementwise/threefry"), _UINT64, key, counter, cost=80)
    else:
        bits = _philox_value(key, low, high, count)
    return [apply("x0 + x1", _UINT64, state, constant(steps)), _first(reinterpreted(bits, result.dtype), result.shape)]


define("STABLEHLO_RNG_BIT_GENERATOR", ("uint64",), _infer_bits, _bits, _lower_bits, result_type=declared_types)


def given_seeds(op: Operator) -> np.ndarray:
    """LiteRT keeps 32 bits of each, with their sign."""
    return np.array([[op.options.get(name, 0)] for name in ("seed", "seed2")]).astype(np.int32).astype(_UINT64)


def _seeds(op: Operator) -> np.ndarray:
    seeds = given_seeds(op)
    return seeds if seeds.any() else np.array([[_CHANCE], [op.home << 32 | op.index]], _UINT64)


def _sampler(
    name: str,
    dtypes: tuple[str, ...],
    results: tuple[str, ...],
    shape: Callable[[Operator], Shape],
    reference: Callable[[Operator, np.ndarray, np.ndarray], np.ndarray],
    lower: Callable[[Operator, Lowering, Value, Value], Value],
    inputs: int = 1,
    remark: str = "",
) -> None:
    """`reference` and `lower` get the first input and the random bits. The counter lasts across invocations."""

    def counts(op: Operator) -> tuple[int, np.uint64]:
        """The results that it takes, and how far the counter moves."""
        if name != "MULTINOMIAL":
            return ceil_div(op.output.size, 2), np.uint64(ceil_div(op.output.size, 4))
        return op.output.size, np.uint64(op.output.shape[0] * ceil_div(op.output.shape[1], 4) * 2048)

    def sample(op: Operator, *xs: np.ndarray) -> list[np.ndarray]:
        (key, high), (count, steps) = _seeds(op), counts(op)
        return [reference(op, xs[0], _philox(key, xs[-1], high, count)), xs[-1] + steps]

    def lower_sample(op: Operator, ctx: Lowering, *xs: Value) -> list[Value]:
        (key, high), (count, steps) = map(constant, _seeds(op)), counts(op)
        bits = _philox_value(key, xs[-1], high, count)
        return [lower(op, ctx, xs[0], bits), apply("x0 + steps", _UINT64, xs[-1], steps=steps)]

    define(
        name,
        dtypes,
        lambda op: [shape(op), (1,)],
        sample,
        lower_sample,
        inputs=(inputs, inputs),
        host_inputs=(inputs - 1,),
        result_type=declared_types,
        refuses=lambda op: None if op.output.dtype.name in results else f"to {op.output.dtype.name}",
        own_state=np.zeros(1, _UINT64),
        remark=remark,
    )


def _given_shape(op: Operator) -> Shape:
    require(op.inputs[0].rank == 1, f"the shape must be a vector, not {op.inputs[0].describe()}")
    shape = tuple(integers(op.inputs[0], "shape"))
    require(len(shape) <= 32 and min(shape, default=0) >= 0, f"the shape {list(shape)} is not possible")
    return shape


def _fractions(bits: np.ndarray) -> np.ndarray:
    """Two float32 in [0, 1) from each uint64."""
    return (bits.view(_UINT32).reshape(-1, 2) & 0x7FFFFF).astype(np.float32) * 2**-23


def _lower_uniform(op: Operator, ctx: Lowering, _: Value, bits: Value) -> Value:
    return apply("(x0 & 0x7fffff) * 0x1p-23f", np.float32, _first(reinterpreted(bits, _UINT32), op.output.shape))


def _normal(op: Operator, _: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """The Box-Muller transform."""
    u, v = _fractions(bits).T
    pairs = np.sqrt(-2 * np.log(np.maximum(u, 1e-7))) * [np.sin(math.tau * v), np.cos(math.tau * v)]
    return pairs.T.ravel()[: op.output.size]


def _lower_normal(op: Operator, ctx: Lowering, _: Value, bits: Value) -> Value:
    radius = "sqrt(-2 * log(fmax((x0 & 0x7fffff) * 0x1p-23f, 1e-7f)))"
    expression = f"{radius} * sinpi((x0 >> 32 & 0x7fffff) * 0x1p-22f + 0.5f * x1)"
    pairs = apply(expression, np.float32, bits.reshape((bits.size, 1)), Position.along((2,), 0), cost=80)
    return _first(pairs, op.output.shape)


_sampler(
    "RANDOM_UNIFORM",
    ("int32",),
    FLOAT,
    _given_shape,
    lambda op, _, bits: _fractions(bits).ravel()[: op.output.size],
    _lower_uniform,
)
_sampler("RANDOM_STANDARD_NORMAL", ("int32",), FLOAT, _given_shape, _normal, _lower_normal)


def _samples_shape(op: Operator) -> Shape:
    logits, samples = op.inputs[0], single(op.inputs[1], "number of samples")
    require(logits.rank == 2 and logits.shape[1], f"the logits must be rows of classes, not {logits.describe()}")
    require(samples >= 0, f"the number of samples is {samples}")
    return logits.shape[0], samples


def _multinomial(op: Operator, logits: np.ndarray, bits: np.ndarray) -> np.ndarray:
    logits = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
    sums = np.exp(logits - logits.max(axis=1, keepdims=True, initial=np.finfo(np.float32).min)).cumsum(axis=1)
    shares = ((bits & 0xFFFFF) << 32 | bits >> 32).reshape(op.output.shape) * 2.0**-52
    return np.array([np.searchsorted(row, share * row[-1], "right") for row, share in zip(sums, shares)])


def _lower_multinomial(op: Operator, ctx: Lowering, logits: Value, bits: Value) -> Value:
    logits = apply("isfinite(x0) ? x0 : -INFINITY", np.float32, logits)
    top = along_rows(ctx, logits, "fmax(a, b)", float(np.finfo(np.float32).min))
    weights = ctx.store(calculate("exp((double)x0 - x1)", np.float64, logits, top, cost=60))
    shares = calculate("((x0 & 0xfffff) << 32 | x0 >> 32) * 0x1p-52", np.float64, bits).reshape(op.output.shape)
    return Draw.of(weights, shares, op.output.dtype, ctx.store)


_sampler(
    "MULTINOMIAL",
    FLOAT,
    INDICES,
    _samples_shape,
    _multinomial,
    _lower_multinomial,
    2,
    "It needs a device with doubles.",
)
