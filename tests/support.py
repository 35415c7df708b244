"""Running a model here and in LiteRT, and planning one for devices that are not present."""

from dataclasses import replace

import numpy as np
from ai_edge_litert import interpreter as litert

from tflrun import Interpreter, loader
from tflrun.compare import OPERATOR_TOLERANCE, compare
from tflrun.kernels.target import Capabilities, Target
from tflrun.passes.specialize import specialize
from tflrun.samples import caller
from tflrun.schedule import plan_graph
from tflrun.settings import Settings

HOPPER = Capabilities(
    compute_units=132,
    local_bytes=48 << 10,
    max_allocation=1 << 34,
    doubles=True,
    exact_division=True,
    ptx=True,
    mma=True,
    one_launch=True,
    host_memory=True,
)
CPU = Capabilities(
    cpu=True,
    group_size=1,
    groups_per_unit=1,
    local_bytes=1 << 19,
    vector_width=16,
    doubles=True,
    exact_division=True,
    one_launch=True,
)


def portable_gpu(device):
    """The device, planned for as a GPU with nothing beyond OpenCL 1.2."""
    return device.assuming(Capabilities(doubles=device.caps.doubles, exact_division=device.caps.exact_division))


def separate_launches(device):
    return device.assuming(replace(device.caps, one_launch=False))


def allocated(content, device, **options):
    interpreter = Interpreter(model_content=content, device=device, **options)
    interpreter.allocate_tensors()
    return interpreter


def ours(content, feed, device, **options):
    return caller(allocated(content, device, **options))(feed)


def oracle(content, feed):
    """LiteRT's reference kernels, or its default resolver for the one operator that they lack."""
    resolver = "AUTO" if b"Convolution2DTransposeBias" in content else "BUILTIN_REF"
    interpreter = litert.Interpreter(
        model_content=content, experimental_op_resolver_type=litert.OpResolverType[resolver]
    )
    interpreter.allocate_tensors()
    caller(interpreter, [])(feed)
    return [
        np.empty(d["shape"], d["dtype"]) if 0 in d["shape"] else interpreter.get_tensor(d["index"])
        for d in interpreter.get_output_details()
    ]


def assert_matches(results, expected, tolerance=OPERATOR_TOLERANCE):
    assert len(results) == len(expected)
    for position, (a, b) in enumerate(zip(results, expected)):
        comparison = compare(a, b, tolerance)
        assert comparison.passed, f"output {position}: {comparison}"


def graph_of(content):
    graph = loader.load_bytes(content).graphs[0]
    return specialize(graph, {index: graph.operands[index].shape for index in graph.inputs}, {}).graph


def plan_of(content, caps=HOPPER, kernels=None):
    return plan_graph(graph_of(content), Target(caps), Settings.parse(kernels))


def operators_by_step(plan):
    return [[op.name for op in step.operators] for step in plan.program.steps]
