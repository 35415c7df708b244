"""Variants and tilings that the rules would not pick, on ragged sizes and in memory that holds junk."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cases import CASES
from support import CPU, HOPPER, allocated, assert_matches, oracle, ours, plan_of, portable_gpu
from tflrun import device as driver
from tflrun.kernels import entry, select
from tflrun.kernels.target import Capabilities
from tflrun.samples import caller
from tflrun.schedule import ARENA

FORCED = [
    "CONV_2D-ragged-uint8",
    "CONV_2D-deep-float32",
    "CONV_2D-grouped-int8",
    "inverted-residuals-uint8",
    "MEAN-float32",
    "SOFTMAX-wide-int8",
    "RESIZE_BILINEAR-whole-ratios-centres-uint8",
    "RESIZE_BILINEAR-centres-float32",
    "SPACE_TO_BATCH_ND-int16",
]


@pytest.fixture
def tensor_cores(device, monkeypatch):
    """The device if it has them, else an imitation."""
    if device.caps.mma:
        return device
    header, emulation = entry.header, (Path(__file__).parent / "mma_emulation.cl").read_text()
    monkeypatch.setattr(entry, "header", lambda *arguments: header(*arguments) + emulation)
    return device.assuming(replace(portable_gpu(device).caps, mma=True))


def force(monkeypatch, rank):
    def pick(value, output, target):
        kernels = select.candidates(value, output, target, 60)
        return kernels[rank % len(kernels)]

    monkeypatch.setattr(select, "best", pick)


def run_poisoned(case, device, **options):
    interpreter = allocated(case.content, device, **options)
    executor = interpreter._session.first.runner
    driver.copy(executor.queue, executor.buffers[ARENA], np.full(executor.buffers[ARENA].size, 0xFF, np.uint8))
    return caller(interpreter)(case.feed)


@pytest.mark.parametrize("rank", [1, 2, 17, 43])
@pytest.mark.parametrize("name", FORCED)
def test_other_variants_on_opencl(name, rank, device, monkeypatch):
    force(monkeypatch, rank)
    for variant in [portable_gpu(device)] + [device] * (rank < 3 or not device.caps.cpu):
        assert_matches(run_poisoned(CASES[name], variant), oracle(CASES[name].content, CASES[name].feed))


@pytest.mark.parametrize("rank", [0, 9, 31])
@pytest.mark.parametrize(
    "name", ["CONV_2D-pointwise-int8", "CONV_2D-deep-uint8", "CONV_2D-stem-uint8", "FULLY_CONNECTED-kept-uint8"]
)
def test_tensor_cores_sum_exactly(name, rank, tensor_cores, monkeypatch):
    force(monkeypatch, rank)
    assert_matches(run_poisoned(CASES[name], tensor_cores), oracle(CASES[name].content, CASES[name].feed))


def test_fast_precision_rounds_float_factors_and_leaves_integers_exact(tensor_cores):
    real, whole = CASES["CONV_2D-pointwise-float32"], CASES["CONV_2D-pointwise-int8"]
    (fast,), (expected,) = (
        ours(real.content, real.feed, tensor_cores, precision="fast"),
        oracle(real.content, real.feed),
    )
    assert 1e-5 < np.abs(fast - expected).max() / np.abs(expected).max() < 3e-3  # tf32 keeps 11 bits of each factor
    assert_matches(ours(whole.content, whole.feed, tensor_cores, precision="fast"), oracle(whole.content, whole.feed))


@pytest.mark.parametrize(
    "name",
    [
        "inverted-residuals-int8",
        "CONV_2D-deep-float32",
        "QUANTIZE-ties-int8",
        "floored-FLOOR_DIV-float32",
        "MEAN-float32",
    ],
)
def test_a_small_device_without_doubles_or_exact_division(name, device):
    small, case = device.assuming(Capabilities(compute_units=2, group_size=32, local_bytes=4096)), CASES[name]
    assert_matches(ours(case.content, case.feed, small), oracle(case.content, case.feed))


def test_the_core_cases_reach_every_kernel():
    plans = (plan_of(case.content, caps) for case in CASES.values() if case.core for caps in (HOPPER, CPU))
    assert {type(kernel) for plan in plans for kernel in plan.kernels} >= set(select.KERNELS)
