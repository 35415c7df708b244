"""Layers with weights: their kernels, what they refuse, and known LiteRT bugs."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flatbuffers import flexbuffers
from forcing import force, run_poisoned

import tflrun
from cases import CASES
from cases.base import Recipe
from cases.weights import activations, blockwise, layer, product, sparse, weights_of
from commands import as_json, in_scratch_folder  # noqa: F401
from support import CPU, HOPPER, allocated, assert_matches, graph_of, oracle, ours, plan_of, portable_gpu
from tflrun.errors import OperatorError, UnsupportedError
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.target import Capabilities
from tflrun.ops import REGISTRY
from tflrun.perf.timing import caller
from tflrun.verify import litert_bugs
from tools.builder import Tensor, const, pack

F = "float32"


def built(function):
    recipe = Recipe(0)
    return recipe.finish(function(recipe)), recipe.feed


LARGE = {
    "hybrid": lambda r: layer(r, "CONV_2D", r.x(F, (1, 32, 32, 32)), (32, 3, 3, 32)),
    "int16": lambda r: layer(r, "CONV_2D", r.x("int16", (1, 32, 32, 32)), (32, 3, 3, 32)),
    "computed": lambda r: layer(r, "CONV_2D", r.x("int8", (1, 32, 32, 32)), (32, 3, 3, 32), variable=True),
    "int8 attention": lambda r: product(r, "int8", (4, 128, 128), (4, 128, 64)),
    "int16 attention": lambda r: product(r, "int16", (4, 128, 64), (4, 128, 64), adj_y=True),
}


@pytest.mark.parametrize("name", LARGE)
def test_integer_sums_take_the_fast_kernels(name):
    for caps, kinds in ((HOPPER, ["TiledConv"]), (CPU, ["VectorConv", "DotProducts"])):
        kernels = plan_of(built(LARGE[name])[0], caps).kernels
        sums = [k for k in kernels if any(isinstance(node, Convolution) for node in k.value.nodes())]
        assert sums and all(type(k).__name__ in kinds and k.main.on_bytes for k in sums)


@pytest.mark.parametrize(
    "name", ["BATCH_MATMUL-large-int8", "BATCH_MATMUL-attention-int16", "CONV_2D-weights-as-inputs-uint8"]
)
def test_tensor_cores_sum_computed_weights_exactly(name, tensor_cores, monkeypatch):
    force(monkeypatch, 1)
    assert_matches(run_poisoned(CASES[name], tensor_cores), CASES[name].expected)


def test_computed_weights_that_do_not_fit_local_memory_on_opencl(device):
    content, feed = built(lambda r: product(r, "int8", (2, 20, 100), (2, 100, 40)))
    small = device.assuming(replace(device.caps, local_bytes=8192))
    assert_matches(ours(content, feed, small), oracle(content, feed))


def test_hybrid_layers_on_opencl_without_doubles_or_exact_division(device):
    content, feed = built(lambda r: layer(r, "CONV_2D", activations(r, F, (3, 5, 5, 4)), (4, 3, 3, 4)))
    assert_matches(ours(content, feed, device.assuming(Capabilities())), oracle(content, feed))


def test_a_chain_of_hybrid_and_depthwise_layers_keeps_every_bit(backend):
    def chain(r):
        x = activations(r, F, (2, 9, 9, 8))
        for per_channel in (False, True):
            x = layer(r, "CONV_2D", r.depthwise(x, 8), (8, 1, 1, 8), per_channel=per_channel)
        return layer(r, "FULLY_CONNECTED", layer(r, "DEPTHWISE_CONV_2D", x, (1, 3, 3, 8)), (10, 72))

    content, feed = built(chain)
    for device in [backend] if backend == "numpy" else [backend, portable_gpu(backend)]:
        np.testing.assert_array_equal(ours(content, feed, device), oracle(content, feed))


def dense(r, x, weights, result=None, bias=None, **options):
    return r.op("FULLY_CONNECTED", [r.x(x, (2, 32)), weights, bias], result or r.spec(x), **options)


def plain(r, **changes):
    return replace(weights_of(r, "int8", (4, 32), 32), **changes)


def volume(r, weights=(2, 2, 2, 3, 4), kind=F, shape=(1, 4, 4, 4, 3), **options):
    options = {"stride_d": 1, "stride_h": 1, "stride_w": 1, **options}
    return r.op("CONV_3D", [r.x(F, shape), r.constant(r.spec(kind, weights))], **options)


def volume_transposed(r, shape, **options):
    inputs = [const(shape), r.constant(Tensor(F, (2, 2, 2, 4, 3))), r.x(F, (1, 4, 4, 4, 3))]
    return r.op("CONV_3D_TRANSPOSE", inputs, Tensor(F), stride_d=1, stride_h=1, stride_w=1, **options)


def lookup(r, table, result=F, indices=(0, 1)):
    return r.op("EMBEDDING_LOOKUP", [r.parameter(indices), table], Tensor(result))


UNSUPPORTED = {
    "int8 input with blockwise": lambda r: dense(r, "int8", blockwise(r, "int4", (4, 32), 32)),
    "float32 input with blockwise": lambda r: r.op("BATCH_MATMUL", [r.x(F, (2, 4)), blockwise(r, "int4", (4, 32), 32)]),
    "a quant_spec": lambda r: dense(r, F, plain(r), quant_spec=[*flexbuffers.Dumps({"spec": "any"})]),
    "float16 weights": lambda r: dense(r, F, r.constant(Tensor("float16", (4, 32)))),
    "float16 with float32": lambda r: r.op("SUB", [r.x("float16", (4,)), r.x(F, (4,))]),
    "int16 input with a float32 bias": lambda r: dense(r, "int16", plain(r), bias=const([0] * 4, F)),
    "CONV_3D .float32 input with int8": lambda r: volume(r, kind="int8"),
    "a table of int4 to int8": lambda r: lookup(r, weights_of(r, "int4", (4, 8), 1), "int8"),
}
MALFORMED = {
    "has no scale": lambda r: dense(r, F, plain(r, scale=None)),
    "has the scale": lambda r: dense(r, F, plain(r, scale=-1)),
    "3 scales for 4 channels": lambda r: dense(r, F, plain(r, scale=[1, 2, 3])),
    "the activation TANH": lambda r: dense(r, F, r.constant(Tensor(F, (4, 32))), fused_activation_function="tanh"),
    "not finite": lambda r: dense(r, F, replace(blockwise(r, "int4", (4, 32), 32), scale=[np.nan] * 4)),
    "zero point 0": lambda r: dense(r, "int16", plain(r), Tensor("int16", (), 0.1, 5)),
    "output is too small": lambda r: dense(r, "int16", plain(r), Tensor("int16", (), 1e-20)),
    "shuffled weights must": lambda r: dense(r, "int8", plain(r), weights_format=1),
    "one for each row": lambda r: lookup(r, weights_of(r, "int8", (4, 8), 1, axis=1)),
    "do not fit the input": lambda r: volume(r, (2, 2, 2, 4, 3)),
    "at least 1": lambda r: volume(r, stride_d=0),
    "over 32767": lambda r: volume(r, dilation_d_factor=2**30),
    "too large along the depth": lambda r: volume(r, shape=(1, 4, 200, 200, 3), dilation_d_factor=60000),
    "output shape": lambda r: volume_transposed(r, [1, 5, 4, 4, 4]),
    "window are too large": lambda r: volume_transposed(
        r, [1, 4, 4, 4, 4], dilation_h_factor=60000, dilation_w_factor=60000
    ),
}


@pytest.mark.parametrize("message", UNSUPPORTED | MALFORMED)
def test_a_form_is_refused_with_its_cause(message):
    with pytest.raises(UnsupportedError if message in UNSUPPORTED else OperatorError, match=message):
        allocated(built((UNSUPPORTED | MALFORMED)[message])[0], "numpy")


@pytest.mark.parametrize("index", [-1, 4])
def test_a_row_outside_a_quantised_table_raises(index, backend):
    content, feed = built(lambda r: lookup(r, blockwise(r, "int4", (4, 64), 32), indices=(0, index)))
    with pytest.raises(OperatorError, match="out of range"):
        ours(content, feed, backend)


def hybrid_product(a, b, **options):
    def recipe(r):
        return r.op("BATCH_MATMUL", [activations(r, F, a), weights_of(r, "int8", b, 8, per_channel=False)], **options)

    return recipe


def hybrid_window(name, kind, shape, **how):
    return lambda r: layer(
        r, name, activations(r, F, (1, 5, 5, 8)), shape, weights=weights_of(r, kind, shape, 9, **how)
    )


KNOWN_BUGS = {
    "scales of a batch": hybrid_product((2, 3, 4, 8), (8, 5)),
    "scales of a flattened batch": hybrid_product((2, 3, 4, 8), (1, 8, 5)),
    "sums of a batch": hybrid_product((4, 8), (2, 3, 8, 5), asymmetric_quantize_inputs=True),
    "no sums of a batch": hybrid_product((4, 8), (2, 3, 8, 5)),
    "weights of -128": lambda r: dense(r, F, plain(r, data=np.full((4, 32), -128, "int8"))),
    "weights of -127": lambda r: dense(r, F, plain(r, data=np.full((4, 32), -127, "int8"))),
    "sparse blocks of 16": lambda r: dense(r, F, sparse(r, weights_of(r, "int8", (16, 32), 32), 16)),
    "sparse blocks of 4": lambda r: dense(r, F, sparse(r, weights_of(r, "int8", (16, 32), 32), 4)),
    "one depthwise scale": hybrid_window("DEPTHWISE_CONV_2D", "int8", (1, 3, 3, 8), per_channel=False),
    "depthwise scales": hybrid_window("DEPTHWISE_CONV_2D", "int8", (1, 3, 3, 8), axis=3),
    "int2 convolution": hybrid_window("CONV_2D", "int2", (4, 3, 3, 8)),
    "int4 convolution": hybrid_window("CONV_2D", "int4", (4, 3, 3, 8)),
    "odd packed rows": lambda r: lookup(r, weights_of(r, "int4", (4, 5), 1)),
    "even packed rows": lambda r: lookup(r, weights_of(r, "int4", (4, 6), 1)),
}


@pytest.mark.parametrize("name", KNOWN_BUGS)
def test_a_known_bug_is_found_where_litert_goes_wrong_and_only_there(name):
    content, feed = built(KNOWN_BUGS[name])
    (op,), theirs = graph_of(content).operators, oracle(content, feed)
    bug = litert_bugs.find(op, [*feed, op.inputs[1].data], theirs)
    assert (bug is None) == np.allclose(ours(content, feed, "numpy"), theirs, atol=1e-5)


@pytest.mark.parametrize("block", [[1, 32], [2, 16]])
def test_blocks_may_be_given_by_their_shape(block):
    r = Recipe(0)
    model = r.model(dense(r, F, blockwise(r, "int4", (4, 32), 32)))
    expected = oracle(pack(model), r.feed, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    (details,) = (x.quantization.details for x in model.subgraphs[0].tensors if x.quantization)
    details.blockSize, details.blockShape = 0, block
    with pytest.raises(UnsupportedError, match="several axes") if block[0] > 1 else nullcontext():
        assert_matches(ours(pack(model), r.feed, "numpy"), expected)


def test_hybrid_products_keep_each_rows_scale_over_several_batch_axes(backend):
    (deep, feed), (flat, _) = (built(hybrid_product(shape, (8, 5))) for shape in ((2, 3, 4, 8), (2, 12, 8)))
    assert_matches([ours(deep, feed, backend)[0].reshape(2, 12, 5)], oracle(flat, [feed[0].reshape(2, 12, 8)]))


def long_window(name, length, stride=1):
    r = Recipe(0)
    x = r.given(Tensor(F, (1, 1, length, 1), signature=(1, 1, -1, 1)))
    options = {"depth_multiplier": 1} if name == "DEPTHWISE_CONV_2D" else {}
    return r.finish(r.filtered(name, x, (1, 1, 16, 1), padding="VALID", stride_w=stride, **options)), r.feed


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D"])
@pytest.mark.parametrize(("shortest", "stride"), [(15, 1), (13, 2)])
def test_an_input_that_is_too_short_raises_where_it_does_in_litert(name, shortest, stride):
    content, feed = long_window(name, shortest, stride)
    assert_matches(ours(content, feed, "numpy"), oracle(content, feed))
    content, feed = long_window(name, shortest - 1, stride)
    for run in (oracle, lambda *model: ours(*model, "numpy")):
        with pytest.raises(RuntimeError, match=r"failed to prepare|too short for a window of 16"):
            run(content, feed)


@pytest.mark.usefixtures("in_scratch_folder")
def test_a_model_whose_stored_input_is_too_short_runs_on_a_longer_one():
    (content, _), x = long_window("CONV_2D", 1), np.linspace(0, 1, 20, dtype=F).reshape(1, 1, 20, 1)
    interpreter = tflrun.Interpreter(model_content=content)
    with pytest.raises(OperatorError, match="too short"):
        interpreter.allocate_tensors()
    interpreter.resize_tensor_input(0, x.shape)
    interpreter.allocate_tensors()
    (result,) = caller(interpreter)([x])
    assert result.shape == (1, 1, 5, 1)
    assert np.array_equal(tflrun.load(content)(x), result)
    assert np.array_equal(*tflrun.Predictor(content)({"x": x}).values(), result)
    Path("model.tflite").write_bytes(content)
    np.save("x.npy", x)
    assert as_json("model.tflite", "x.npy")["outputs"][0]["values"] == result.ravel().tolist()
    assert as_json("check", "model.tflite", "x.npy")["passed"]


def test_check_allows_float16_layers_their_rounding_and_no_more(monkeypatch):
    r = Recipe(0)
    y = r.op("FULLY_CONNECTED", [r.x("float16", (40, 576)), r.constant(Tensor("float16", (64, 576))), None])
    content, right = r.finish(y), REGISTRY["FULLY_CONNECTED"]
    report = tflrun.check(content, r.feed, device="numpy")
    assert (report.passed, report.resolver) == (True, "AUTO")
    fault = 1.05 if litert_bugs.sums.has_float16_arithmetic() else 1.008  # LiteRT itself is then about 1% off
    monkeypatch.setitem(REGISTRY, right.name, replace(right, reference=lambda *xs: right.reference(*xs) * fault))
    assert tflrun.check(content, r.feed, device="numpy").first_difference.operator == right.name


def test_float16_accumulators_are_a_known_bug_but_explain_no_larger_error(monkeypatch):
    monkeypatch.setattr(litert_bugs.sums, "has_float16_arithmetic", lambda: True)
    r = Recipe(0)
    x, weights = (r.random.normal(size=(16, 1024)).astype(np.float16) for _ in range(2))
    inputs = [r.input(Tensor("float16", x.shape)), const(weights, "float16"), None]
    (op,) = graph_of(r.finish(r.op("FULLY_CONNECTED", inputs, Tensor("float16", (16, 16))))).operators
    in_order = np.add.accumulate(x[:, None] * weights, axis=-1)[..., -1]
    rounded_once = (x.astype(np.float32) @ weights.T).astype(np.float16)
    bugs = [litert_bugs.find(op, [x, weights, None], [y]) for y in (in_order, rounded_once, rounded_once + 8)]
    assert "float16 sums of 1024 products" in bugs[0].reason and bugs[1:] == [None, None]
