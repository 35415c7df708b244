"""The kernels for large models, with tilings that the rules would not pick, on ragged sizes and in a poisoned arena.

A device without tensor cores runs the portable inner product alone.
"""

from dataclasses import replace

import numpy as np
import pytest
from forcing import run_poisoned

import tflrun
from cases import CASES
from cases.base import Recipe
from support import assert_matches, oracle, ours, portable_gpu
from tflrun.kernels import select
from tflrun.kernels.gemm.blockwise.product import BlockwiseProduct
from tflrun.kernels.gemm.stationary.expansion import ExpandAndFilter
from tflrun.kernels.gemm.stationary.kernel import StationaryConv
from tflrun.kernels.window.depthwise_strips import DepthwiseStrips
from tools.builder import Tensor, const

PRODUCTS = [
    "CONV_2D-wide-float32",
    "CONV_2D-wide-uint8",
    "CONV_2D-ragged-float32",
    "CONV_2D-grouped-int8",
    "CONV_2D-wide-int8",
    "CONV_2D-deep-float32",
    "CONV_2D-stem-uint8",
    "CONV_2D-weights-as-inputs-float32",
    "FULLY_CONNECTED-deep-rows-int4-int8",
    "BATCH_MATMUL-large-int8",
    "narrow-weights-int8-float32",
]
SHORT_PRODUCTS = [
    "CONV_2D-stem-uint8",
    "CONV_2D-pointwise-float32",
    "CONV_2D-pointwise-int8",
    "CONV_2D-stem-float32",
    "CONV_2D-dilated-uint8",
    "CONV_2D-dilated-float32",
    "CONV_2D-window-beyond-input-int8",
]
ATTENTION = [name for name in CASES if name.startswith("attention-") and "-1x" not in name and "5x9" not in name]
ATTENTION = [name for name in ATTENTION if "decoding" not in name or "prefill" in name]
FOLDED = [
    "split-and-rejoined-in-order",
    "activations-between-transposes",
    "class-token-and-positions",
    "dense-blocks-prepending",
    "projections-after_a_gain",
]
NORM_ERRORS = {"fast": 2e-3, "half": 2e-3}


def pytest_generate_tests(metafunc):
    """Every variant needs a build, so without --everything only a few run."""
    everything = metafunc.config.getoption("--everything")
    if "product" in metafunc.fixturenames:
        metafunc.parametrize("product", PRODUCTS if everything else PRODUCTS[:4])
    if "short_product" in metafunc.fixturenames:
        metafunc.parametrize("short_product", SHORT_PRODUCTS if everything else SHORT_PRODUCTS[:2])
    if "attention" in metafunc.fixturenames:
        metafunc.parametrize("attention", ATTENTION if everything else ATTENTION[:1])
    if "folded" in metafunc.fixturenames:
        metafunc.parametrize("folded", FOLDED if everything else FOLDED[2:3])


def inner_products(device):
    """The device with each inner product that it can run."""
    caps = device.caps
    forms = [replace(caps, wgmma=False), replace(caps, wgmma=False, splits_floats=False)] if caps.mma else []
    return [*[device] * caps.wgmma, *map(device.assuming, forms), portable_gpu(device)]


@pytest.fixture
def forcing(monkeypatch):
    """A function after which kernels of a kind, or those with large tiles, are picked by rank. It lists the picks."""

    def force(rank, kind=None):
        def pick(value, output, target):
            both = [replace(target, caps=replace(target.caps, groups_per_unit=n)) for n in (1, 2)]
            kernels = [k for form in both[:: 1 - rank % 2 * 2] for k in select.candidates(value, output, form, 500)]
            large = [kernel for kernel in kernels if (isinstance(kernel, kind) if kind else kernel.has_large_tiles)]
            picked.extend(large[rank % len(large) :][:1] if large else [])
            return picked[-1] if large else kernels[0]

        picked = []
        monkeypatch.setattr("tflrun.compiler.plan._THROUGHPUT_PRODUCTS", 0)
        monkeypatch.setattr(select, "best", pick)
        return picked

    return force


def assert_close(results, expected, precision):
    if precision == "exact" or expected[0].dtype.kind != "f":
        return assert_matches(results, expected)
    for ours_, theirs in zip(results, expected, strict=True):
        assert (np.isnan(ours_) == np.isnan(theirs)).all()
        assert np.linalg.norm(np.nan_to_num(ours_ - theirs)) <= NORM_ERRORS[precision] * np.linalg.norm(
            np.nan_to_num(theirs)
        )


def test_every_inner_product_on_opencl(product, device, forcing):
    case, seed = CASES[product], PRODUCTS.index(product)
    precisions = ("exact", "half", "fast")[: 1 if "float32" not in product else 3 if device.caps.mma else 2]
    for number, variant in enumerate(inner_products(device)):
        for precision in precisions:
            for rank in (0, 7 + 12 * seed, 90 + 34 * seed)[
                not variant.caps.mma : 3 if number == 0 and variant.caps.mma else 2
            ]:
                picked = forcing(rank)
                assert_close(run_poisoned(case, variant, precision=precision), case.expected, precision)
                assert picked


def test_blocks_are_summed_in_integers_on_opencl(device, forcing):
    case = CASES["FULLY_CONNECTED-blockwise-deep-float32"]
    for variant in [device] * device.caps.mma + [portable_gpu(device)]:
        for rank in (0, 7, 40, 121) if variant.caps.mma else [3]:
            picked = forcing(rank)
            assert_matches(run_poisoned(case, variant), case.expected)
            assert [type(kernel.main) for kernel in picked[-2:]] == [BlockwiseProduct] * 2


def test_folded_copies_on_opencl(folded, device, forcing):
    """Products read and write strided parts of other tensors, which half precision stores as float16."""
    case, variant = CASES[f"{folded}-float32"], inner_products(device)[0]
    for precision in ("exact", "half")[not variant.caps.mma :]:
        picked = forcing(FOLDED.index(folded))
        assert_close(run_poisoned(case, variant, precision=precision), case.expected, precision)
        assert picked


def test_input_stationary_product_on_opencl(short_product, tensor_cores, forcing):
    case, seed, real = CASES[short_product], SHORT_PRODUCTS.index(short_product), tensor_cores.caps.ptx
    device = tensor_cores.assuming(replace(tensor_cores.caps, splits_floats=True))
    for precision in ("half", "exact", "fast")[: 3 if real and "float32" in short_product else 1]:
        for rank in (seed, 5 + 3 * seed, 11 + 7 * seed)[: 3 if real else 1]:
            picked = forcing(rank, StationaryConv)
            assert_close(run_poisoned(case, device, precision=precision), case.expected, precision)
            assert picked


def assert_batch_matches(case, device):
    feeds = [[np.roll(x, shift) for x in case.feed] for shift in range(3)]
    expected = [np.concatenate(results) for results in zip(*(oracle(case.content, feed) for feed in feeds))]
    batch = [np.concatenate(arrays) for arrays in zip(*feeds)]
    assert_matches(ours(case.content, batch, device, batch_size=3), expected)


@pytest.mark.parametrize("name", ["CONV_2D-wide-float32", "CONV_2D-wide-uint8"])
def test_samples_become_rows_of_one_product_on_opencl(name, device, forcing):
    for variant in inner_products(device):
        picked = forcing(3)
        assert_batch_matches(CASES[name], variant)
        assert picked


def test_samples_become_rows_of_an_input_stationary_product_on_opencl(tensor_cores, forcing):
    picked = forcing(0, StationaryConv)
    assert_batch_matches(CASES["CONV_2D-stem-uint8"], tensor_cores)
    assert picked


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_depthwise_strips_on_opencl(dtype, device, forcing):
    case = CASES[f"DEPTHWISE_CONV_2D-strips-{dtype}"]
    picked = forcing(dtype == "int8", DepthwiseStrips)
    assert_matches(run_poisoned(case, portable_gpu(device) if device.caps.cpu else device), case.expected)
    assert len({kernel.main for kernel in picked}) == 2


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_an_expansion_stays_in_local_memory_on_opencl(dtype, tensor_cores, forcing, monkeypatch):
    monkeypatch.setattr("tflrun.compiler.expansions.GPU_BYTES_PER_US", 1)
    case = CASES[f"inverted-residual-expansions-{dtype}"]
    for rank in (0, 3, 8, 13, 22, 35) if tensor_cores.caps.ptx else [3 * (dtype == "int8")]:
        picked = forcing(rank, ExpandAndFilter)
        assert_matches(run_poisoned(case, tensor_cores), case.expected)
        assert len({kernel.main for kernel in picked}) == 2


def test_attention_on_opencl(attention, device, forcing):
    case, seed = CASES[attention], ATTENTION.index(attention)
    for precision in ("exact", "half", "fast")[: 3 if device.caps.mma else 2]:
        for rank in (seed, 2 * seed + 5)[: 2 if device.caps.mma else 1]:
            picked = forcing(rank)
            assert_close(run_poisoned(case, device, precision=precision), case.expected, precision)
            assert picked or not device.caps.large_local_bytes


def chain(factor, weight=1.0):
    """Two layers, with a tensor between them that is `factor` times the input."""
    r = Recipe(0)
    x = r.op("FULLY_CONNECTED", [r.input(Tensor("float32", (1, 8))), const(np.eye(8) * factor, "float32"), None])
    return r.finish(r.op("FULLY_CONNECTED", [x, const(np.eye(8) * weight, "float32"), None]))


def test_half_precision_reports_an_overflow_on_opencl(device):
    model, ones = tflrun.load(chain(1000), device=device, precision="half"), np.ones((1, 8), np.float32)
    for too_large in (70, 1e5):  # between the layers, and in the input
        with pytest.raises(tflrun.OperatorError, match=r"FULLY_CONNECTED.*float16.*precision='fast'"):
            model(ones * np.float32(too_large))
    assert (model(ones * 64) == 64000).all()
    with pytest.raises(tflrun.OperatorError, match=r"weights.*float16"):
        tflrun.load(chain(1, 1e5), device=device, precision="half")(ones)


def test_half_precision_leaves_integers_exact_on_opencl(device):
    case = CASES["CONV_2D-ragged-uint8"]
    assert_matches(ours(case.content, case.feed, device, precision="half"), case.expected)
