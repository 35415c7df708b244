"""Transposes, slices and concatenations cost no steps of their own, and every element still reaches its place."""

import zlib

import numpy as np
import pytest

from cases import CASES
from support import CPU, HOPPER, graph_of, plan_of
from tflrun.compiler.fuse import fuse
from tflrun.compiler.lower import lower
from tflrun.kernels.expr import Map, Strided, View
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.target import Target
from tools.random_graphs import build

MOVES = ["convolve", "arithmetic", "activate", "reshape", "permute", "permute", "join", "join", "divide", "cut"]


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


def mixed(x):
    x = x * np.uint64(0x9E3779B97F4A7C15)
    return x ^ x >> np.uint64(29)


def places(x):
    return np.ravel(x.offset + sum(i * step for i, step in zip(np.indices(x.shape, sparse=True), x.strides)))


def hashes(lowered):
    """Run the steps on hashes instead of numbers. Two elements are equal if the same work led to them."""
    memory = {}

    def noise(seed, size):
        return mixed(np.arange(size, dtype=np.uint64) + np.uint64(seed))

    def elements(node):
        if isinstance(node, View):
            data = node.storage.data
            stored = memory[node.storage] if data is None else noise(zlib.crc32(data.tobytes()), node.source_size)
            return stored[places(node)]
        inputs = [elements(x) for x in node.inputs]
        if isinstance(node, Strided):
            return inputs[0][places(node)]
        if not isinstance(node, Map):
            return noise(sum(int(mixed(x + noise(i, x.size)).sum()) for i, x in enumerate(inputs)) % 2**63, node.size)
        salt = np.uint64(zlib.crc32(node.expression.encode()))
        return inputs[0] if node.expression == "x0" else mixed(sum(mixed(x + salt + i) for i, x in enumerate(inputs)))

    memory |= {x.storage: noise(index << 32, x.size) for index, x in lowered.inputs.items()}
    for step in lowered.steps:
        result = elements(step.value)
        memory.setdefault(step.output.storage, np.zeros(step.output.source_size, np.uint64))
        memory[step.output.storage][places(step.output)] = result
    return [elements(x).tolist() for x in lowered.outputs.values()]


def test_fusion_keeps_every_element_of_random_graphs(request):
    for seed in range(1000 if request.config.getoption("--everything") else 15):
        random = np.random.default_rng(seed)
        moves = [(random.choice(MOVES), random.choice([0, 0, 1, 2]), random.integers(9999)) for _ in range(10)]
        lowered = lower(graph_of(build(("float32", (1, 4, 6, 8), False, moves))[0]), Target())
        assert hashes(fuse(lowered, Target(HOPPER))) == hashes(lowered), seed
