"""Transposes, slices and concatenations cost no steps of their own."""

import pytest

from cases import CASES
from support import CPU, HOPPER, plan_of
from tflrun.kernels.gemm.convolution import Convolution


def kernels_of(name, caps):
    """Those that do an operator's work, and do not just move an input or an output."""
    plan = plan_of(CASES[f"{name}-float32"].content, caps)
    return [kernel for kernel, step in zip(plan.kernels, plan.steps) if step.operators]


@pytest.mark.parametrize("caps", [HOPPER, CPU], ids=["GPU", "CPU"])
@pytest.mark.parametrize(
    ("name", "convolutions", "others"),
    [
        ("dense-blocks-appending", 9, 0),
        ("dense-blocks-prepending", 9, 0),
        ("split-and-rejoined-in-order", 3, 0),
        ("split-and-rejoined-swapped", 3, 2),
        ("activations-between-transposes", 2, 0),
        ("class-token-and-positions", 1, 1),
    ],
)
def test_steps_beside_the_convolutions(name, convolutions, others, caps):
    kinds = [isinstance(kernel.main, Convolution) for kernel in kernels_of(name, caps)]
    assert (kinds.count(True), kinds.count(False)) == (convolutions, others)


def test_a_tensor_that_is_transposed_there_and_back_stays_in_order():
    first, second = kernels_of("activations-between-transposes", HOPPER)
    assert first.output.dense and second.main.inputs[0].dense
