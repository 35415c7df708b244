"""The CPU's vector kernels on ragged sizes, against NumPy in float64, with junk around every tensor."""

from dataclasses import replace

import numpy as np
import pytest

from support import assert_matches
from tflrun.kernels import select
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.codegen.entry import Place, separate
from tflrun.kernels.elementwise.narrow import floats
from tflrun.kernels.expr import View, constant
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.reduce.norm import Norm
from tflrun.kernels.reduce.softmax import Softmax
from tflrun.kernels.target import Target
from tflrun.kernels.window.geometry import Window
from tflrun.opencl import dispatch, driver

GUARD = 256
POINT = Window((1, 1), (1, 1), (1, 1))


def noise(*shape, dtype="float32"):
    random = np.random.default_rng(shape)
    if np.dtype(dtype).kind == "f":
        return random.standard_normal(shape).astype(dtype)
    return random.integers(0, 256, shape).astype(dtype)


def computed(device, value, kind, lanes, **wanted):
    if not device.caps.cpu:
        pytest.skip("the device is no CPU")
    caps = replace(device.caps, vector_width=lanes, compute_units=1, vnni=device.caps.vnni and lanes == 16)
    if value.dtype.kind == "i" and not caps.vnni:
        pytest.skip("the CPU has no dot products of bytes")
    target, output = Target(caps), View.empty(value.shape, value.dtype)
    kernels = [k for k in select.candidates(value, output, target) if type(k).__name__ == kind]
    spec, places, size = replace(kernels[0], **wanted).configure(target), {}, GUARD
    for storage in dict.fromkeys(view.storage for view in spec.pointers):
        places[storage], size = Place(0, size), size + (storage.nbytes // GUARD + 2) * GUARD
    before = np.full(size, 0xFF, np.uint8)
    for storage, (_, offset) in places.items():
        if storage.data is not None:
            before[offset : offset + storage.nbytes] = storage.data.reshape(-1).view(np.uint8)
    queue, buffer, after = device.queue(), device.upload(before), np.empty_like(before)
    text, (name,) = separate([spec], places, target)
    kernel = dispatch.plain(device.build_all([text])[0], name, spec, places, target)
    kernel.bind({0: buffer})
    kernel.launcher(queue)()
    driver.copy(queue, after, buffer)
    written = np.arange(output.storage.nbytes) + places[output.storage].offset
    assert (np.delete(after, written) == np.delete(before, written)).all()
    return after[written].view(value.dtype).reshape(value.shape)


def softmax(x):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("lanes", "rows", "depth", "outputs", "groups", "x_type", "weight_type"),
    [
        (16, 70, 64, 21, 2, "float32", "float32"),
        (8, 37, 72, 24, 1, "float32", "float16"),
        (16, 53, 128, 40, 1, "int8", "int8"),
    ],
)
def test_outer_products_on_opencl(lanes, rows, depth, outputs, groups, x_type, weight_type, device):
    x, weights = noise(rows, 1, 1, groups * depth, dtype=x_type), noise(groups * outputs, depth, dtype=weight_type)
    dtype, zero = (np.dtype(np.int32), -7) if x_type == "int8" else (np.dtype(np.float32), 0)
    bias = noise(groups * outputs, dtype=dtype)
    inputs = constant(x), floats(constant(weights)), constant(bias)
    value = Convolution((rows, 1, 1, bias.size), dtype, inputs, POINT, zero)
    factors = x.reshape(rows, groups, depth).astype(float) - zero, weights.reshape(groups, outputs, depth)
    expected = np.einsum("rgd,god->rgo", *factors).reshape(value.shape) + bias
    assert_matches([computed(device, value, "OuterProducts", lanes)], [expected.astype(dtype)])


@pytest.mark.parametrize(
    ("lanes", "vectors", "heads", "queries", "keys", "size", "masked", "causal"),
    [(16, 3, 4, 37, 80, 32, "all", True), (8, 2, 2, 19, 131, 12, "keys", False), (16, 1, 4, 3, 67, 5, "all", False)],
)
def test_attention_on_opencl(lanes, vectors, heads, queries, keys, size, masked, causal, device):
    q, k, v = noise(heads, queries, size), noise(2, keys, size), noise(2, keys, size + 16)
    mask = noise(*((queries, keys) if masked == "all" else (keys,)))
    mask[..., :65] = -np.inf  # a whole block
    if masked == "all":
        mask[0, 0], mask[1] = 0, np.finfo(np.float32).min
    stored = [constant(x.swapaxes(1, 2)).transpose((0, 2, 1)) if causal else constant(x) for x in (k, v)]
    value = Attention.of(constant(q), *stored, constant(mask), 0.3, causal)
    k, v = (x.astype(float).repeat(heads // 2, axis=0) for x in (k, v))
    scores = np.where(
        np.tri(queries, keys, keys - queries if causal else keys), q @ k.swapaxes(1, 2) * 0.3 + mask, -np.inf
    )
    result = computed(device, value, "VectorAttention", lanes, vectors=vectors)
    assert_matches([result], [(softmax(scores) @ v).astype(np.float32)])


@pytest.mark.parametrize(("columns", "beta"), [(197, 0.0), (40, 1.5)])
def test_softmax_on_opencl(columns, beta, device):
    x = noise(30, columns) * 10
    x[0, 3], x[1, -1], x[2], x[3, 5] = np.nan, -np.inf, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        expected = softmax(x.astype(float) * beta).astype(np.float32)
    assert_matches([computed(device, Softmax(x.shape, x.dtype, (constant(x),), beta), "VectorSoftmax", 16)], [expected])


@pytest.mark.parametrize(("columns", "centred"), [(2080, True), (7, False)])
def test_norm_on_opencl(columns, centred, device):
    x = noise(5, columns) + 10
    moved = x - centred * x.mean(axis=1, keepdims=True, dtype=float)
    expected = moved / np.sqrt((moved**2).mean(axis=1, keepdims=True) + 0.01)
    result = computed(device, Norm.of(constant(x), centred, 0.01), "VectorNorm", 16)
    assert_matches([result], [expected.astype(np.float32)])
