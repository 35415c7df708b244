"""Variants and tilings that the rules would not pick, on ragged sizes and in memory that holds junk."""

from dataclasses import replace

import numpy as np
import pytest
from forcing import force, run_poisoned

from cases import CASES
from cases.base import Recipe, reaching, selection
from support import (
    CPU,
    HOPPER,
    SMALL,
    assert_matches,
    every_kind,
    exhaustive,
    kinds_in,
    oracle,
    ours,
    plan_of,
    portable_gpu,
)
from tflrun import Error, check
from tflrun.compiler import host_io
from tflrun.compiler import plan as schedule
from tflrun.opencl import driver
from tflrun.opencl.executor import DeviceExecutor
from tools.builder import Tensor, const

STAGED = "size-from-data-float32"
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


def with_outputs_in_the_arena(monkeypatch):
    """As on a GPU that works on host memory, where a last step copies them out."""
    fuse = schedule.fuse
    monkeypatch.setattr(host_io, "_SCATTERED_BYTES", 0)
    monkeypatch.setattr(schedule, "fuse", lambda program, target: host_io.add_copies(fuse(program, target)))


def pytest_generate_tests(metafunc):
    if "guarded" in metafunc.fixturenames:
        everything = metafunc.config.getoption("--everything")
        metafunc.parametrize("guarded", selection() if everything else [*FORCED[::2], STAGED])


def test_nothing_is_written_outside_a_tensor_on_opencl(guarded, device, monkeypatch):
    with_outputs_in_the_arena(monkeypatch)
    assert_matches(run_poisoned(CASES[guarded], device), CASES[guarded].expected)


def test_a_write_into_a_guard_of_a_later_stage_is_found_on_opencl(device, monkeypatch):
    run, seen = DeviceExecutor.run, []

    def stray(executor, *arguments):
        seen.append(executor)
        if executor is not seen[0]:
            driver.copy(executor.queue, executor.arena.buffer, np.zeros(1, np.uint8))
        return run(executor, *arguments)

    monkeypatch.setattr(DeviceExecutor, "run", stray)
    with pytest.raises(AssertionError, match="a guard was overwritten"):
        run_poisoned(CASES[STAGED], device)


@pytest.mark.parametrize("rank", [1, exhaustive(2), exhaustive(17), 43])
@pytest.mark.parametrize("name", FORCED)
def test_other_variants_on_opencl(name, rank, device, monkeypatch):
    force(monkeypatch, rank)
    for variant in [portable_gpu(device)] + [device] * (rank < 3 or not device.caps.cpu):
        assert_matches(run_poisoned(CASES[name], variant), oracle(CASES[name].content, CASES[name].feed))


@pytest.mark.parametrize(
    ("name", "rank"),
    [("attention-5x9x7", 0), ("attention-37x70x64_select", 5), ("norm-long_rows", 1), ("norm-keras", 2)],
)
def test_attention_and_norms_in_a_poisoned_arena_on_opencl(name, rank, device, monkeypatch):
    force(monkeypatch, rank)
    with_outputs_in_the_arena(monkeypatch)
    case = CASES[f"{name}-float32"]
    assert_matches(run_poisoned(case, portable_gpu(device)), case.expected)


@pytest.mark.parametrize("rank", [0, exhaustive(9), 31])
@pytest.mark.parametrize(
    "name", ["CONV_2D-pointwise-int8", "CONV_2D-deep-uint8", "CONV_2D-stem-uint8", "FULLY_CONNECTED-kept-uint8"]
)
def test_tensor_cores_sum_exactly(name, rank, tensor_cores, monkeypatch):
    force(monkeypatch, rank)
    assert_matches(run_poisoned(CASES[name], tensor_cores), oracle(CASES[name].content, CASES[name].feed))


def test_check_gives_fast_precision_its_own_tolerance(tensor_cores):
    case = CASES["CONV_2D-pointwise-float32"]
    report = check(case.content, case.feed, device=tensor_cores, precision="fast")
    assert report.passed and report.drift and report.outputs[0][1].litert_difference > 1e-5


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
        "BATCH_MATMUL-attention-int8",
        "FULLY_CONNECTED-hybrid-edges-symmetric-float32",
        "QUANTIZE-ties-int8",
        "floored-FLOOR_DIV-float32",
        "MEAN-float32",
        "lstm-wide-hybrid",
        "CUMSUM-int32",
        "SCATTER_ND-int8",
        "RFFT2D-short-float32",
        "NON_MAX_SUPPRESSION-V5-soft-float32",
        "TFLite_Detection_PostProcess-fast-uint8",
    ],
)
def test_a_small_device_without_doubles_or_exact_division(name, device):
    assert_matches(ours(CASES[name].content, CASES[name].feed, device.assuming(SMALL)), CASES[name].expected)


def test_fusion_stays_within_a_small_device_s_arguments(device):
    r = Recipe(0)
    x = r.x("int8", (5, 8))
    for _ in range(8):
        x = r.rescaling("ADD", [x, r.x("int8", (5, 8))])
    content = r.finish(x)
    assert_matches(ours(content, r.feed, device.assuming(SMALL)), oracle(content, r.feed))


@pytest.mark.parametrize(
    ("name", "limits", "message"),
    [
        ("SIGN-float64", {}, "SIGN.*the device has no doubles"),
        ("MULTINOMIAL-float32", {}, "MULTINOMIAL.*the device has no doubles"),
        ("lstm-everything-int8", {}, r"\d+ bytes of arguments, and the device takes 256"),
        (
            "TFLite_Detection_PostProcess-fast-uint8",
            {"local_bytes": 32},
            "local memory, and the device has 32",
        ),
        ("MEAN-float32", {"max_allocation": 1024}, r"need \d+ bytes, but the device allocates at most 1024"),
    ],
)
def test_what_a_small_device_cannot_do_is_refused(name, limits, message):
    with pytest.raises(Error, match=message):
        plan_of(CASES[name].content, replace(SMALL, **limits))


def test_long_work_with_few_results_is_spread_over_a_gpu(device):
    r = Recipe(0)
    x, logits = r.x("int32", (257, 263)), r.x("float32", (1, 70001))
    reduced = [r.op(name, [x, const([0, 1])]) for name in ("SUM", "REDUCE_MIN")]
    content = r.finish([*reduced, r.op("MULTINOMIAL", [logits, const(9)], Tensor("int32"), seed=1)])
    plan = plan_of(content, HOPPER)
    assert max(kernel.cost(plan.target) for kernel in plan.kernels) < 20
    assert sum(spec.tiles >= 64 for spec in plan.specs) >= 4
    assert_matches(ours(content, r.feed, device), oracle(content, r.feed))


def test_the_usual_cases_reach_every_kernel_and_value():
    def planned(names, caps):
        return [plan_of(CASES[name].content, caps) for name in names]

    plans = planned(selection(), CPU) + planned(reaching(), HOPPER)
    reached = {kind for plan in plans for kernel in plan.kernels for kind in kinds_in(kernel, plan.target)}
    unusual = {"Area", "DynamicShuffle", "Custom"}  # of no builtin operator; tested on their own
    large = {"PipelinedConv", "DepthwiseStrips", "Address", "Narrowed"}  # of large models; see test_pipelined.py
    large |= {"StationaryConv", "ExpandAndFilter", "ExpandedDepthwise"}
    elsewhere = {"Displaced", "TiledAttention"}  # see test_compiled_model.py, and the cases with portable kernels
    elsewhere |= {"GenericElements", "GenericProduct"}  # see test_lengths.py
    elsewhere |= {"StepProduct", "StagedResize", "Resample"}  # see test_loops.py, test_functional.py, test_videos.py
    assert every_kind() - reached <= unusual | large | elsewhere


@pytest.mark.parametrize("name", [name for name in CASES if "float64" in name or name.startswith(("CAST", "MULTINOM"))])
def test_each_step_that_computes_with_doubles_declares_it(name):
    plan = plan_of(CASES[name].content)
    for step, spec in zip(plan.steps, plan.specs):
        declared = any(node.needs_doubles for node in step.value.nodes())
        # MULTINOMIAL's block sums lie between steps that declare it.
        assert declared == ("as_double(" in spec.source or "(double)" in spec.source) or "as_double(a)" in spec.source
