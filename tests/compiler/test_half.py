"""Which tensors precision="half" stores as float16."""

import numpy as np
import pytest

from cases.attention import attention, projected
from cases.base import Recipe
from support import HOPPER, graph_of
from tflrun.compiler.merging import main_of
from tflrun.compiler.options import Options
from tflrun.compiler.plan import plan_graph
from tflrun.kernels.attention.decoding import SplitAttention
from tflrun.kernels.target import Target
from tools.builder import Tensor


def steps_in_half(content):
    return plan_graph(graph_of(content), Target(HOPPER, fast=True, half=True), Options.parse(precision="half")).steps


@pytest.mark.parametrize(
    ("reader", "result", "stored"),
    [
        ("TANH", "float32", np.float16),
        ("SIN", "float32", np.float32),
        ("FLOOR", "float32", np.float32),
        ("CAST", "int32", np.float32),
    ],
)
def test_angles_and_coordinates_stay_float32(reader, result, stored):
    """From 1,024 on, float16 has no fraction."""
    r = Recipe(0)
    y = r.conv(r.x("float32", (1, 8, 8, 4)), 4, 3, 4)
    content = r.finish([r.op(reader, [y], Tensor(result)), r.op("NEG", [y])])
    (step,) = (step for step in steps_in_half(content) if any(op.name == "CONV_2D" for op in step.operators))
    assert step.output.dtype == stored


def test_the_splits_of_attention_stay_float32():
    """A split whose keys are all hidden has the lowest float as its highest score."""
    r = Recipe(0)
    content = r.finish(projected(r, attention(r, "float32", 1, 260, 8, mask="padding"), 16, 16))
    (step,) = (step for step in steps_in_half(content) if main_of(step, SplitAttention))
    assert step.output.dtype == np.float32


@pytest.mark.parametrize(("first", "second", "rounds"), [("float32", "int8", False), ("int8", "float32", True)])
def test_float_layers_before_integer_ones_stay_exact(first, second, rounds):
    r = Recipe(0)
    y = r.conv(r.x(first, (1, 8, 8, 4)), 4, 3, 4)
    y = r.op("DEQUANTIZE" if rounds else "QUANTIZE", [y], r.spec(second))
    steps = steps_in_half(r.finish(r.conv(y, 4, 3, 4)))
    assert any(node.dtype == np.float16 for step in steps for node in step.value.nodes()) == rounds
