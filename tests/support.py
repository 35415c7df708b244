"""Running a model here and in LiteRT, and planning one for devices that are not present."""

import re
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

from tflrun import Interpreter, loader
from tflrun.compiler.options import Options
from tflrun.compiler.passes.specialize import specialize
from tflrun.compiler.plan import plan_graph
from tflrun.kernels.base import Kernel
from tflrun.kernels.expr import Value
from tflrun.kernels.target import Capabilities, Target
from tflrun.ops import REGISTRY
from tflrun.perf.timing import caller
from tflrun.verify.compare import OPERATOR_TOLERANCE, compare

RESOLVERS = ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "AUTO")
HOPPER = Capabilities(
    compute_units=132,
    local_bytes=48 << 10,
    max_allocation=1 << 34,
    doubles=True,
    exact_division=True,
    ptx=True,
    mma=True,
    wgmma=True,
    splits_floats=True,
    large_local_bytes=226 << 10,
    persistent=True,
    host_memory=True,
    acquire_fence=True,
)
CPU = Capabilities(
    cpu=True,
    group_size=1,
    groups_per_unit=1,
    local_bytes=1 << 19,
    vector_width=16,
    vnni=True,
    doubles=True,
    exact_division=True,
    persistent=True,
)
SMALL = Capabilities(compute_units=2, group_size=32, local_bytes=4096, max_allocation=8 << 20, argument_bytes=256)


def exhaustive(*values, **keywords):
    """Parameters of a test that run only with --everything."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **keywords)


def portable_gpu(device):
    """The device, planned for as a GPU with nothing beyond OpenCL 1.2."""
    return device.portable


def separate_launches(device):
    return device.assuming(replace(device.caps, persistent=False))


def allocated(content, device, **options):
    interpreter = Interpreter(model_content=content, device=device, **options)
    interpreter.allocate_tensors()
    return interpreter


def invoked(call, content, feed):
    """The outputs of one invocation, or of three in a row if the model keeps state."""
    graphs = loader.load_bytes(content).graphs
    stateful = any(x.is_variable or x.unsupported == "resource" for graph in graphs for x in graph.operands.values())
    return [result for _ in range(3 if stateful else 1) for result in call(feed)]


def ours(content, feed, device, **options):
    return invoked(caller(allocated(content, device, **options)), content, feed)


def litert_interpreter(content, resolver=None, **options):
    """With LiteRT's reference kernels, or the first of its other resolvers that has the model's operators."""
    for name in [resolver] if resolver else RESOLVERS:
        try:
            interpreter = litert.Interpreter(
                model_content=content, experimental_op_resolver_type=litert.OpResolverType[name], **options
            )
            interpreter.allocate_tensors()
            return interpreter
        except (ValueError, RuntimeError) as error:
            if resolver or name == RESOLVERS[-1] or not re.search("Didn't find op|unresolved custom op", str(error)):
                raise


def oracle(content, feed, resolver=None):
    interpreter = litert_interpreter(content, resolver)

    def call(feed):
        caller(interpreter, [])(feed)
        return [
            np.empty(d["shape"], object if d["dtype"] is np.bytes_ else d["dtype"])
            if 0 in d["shape"]
            else interpreter.get_tensor(d["index"])
            for d in interpreter.get_output_details()
        ]

    return invoked(call, content, feed)


def assert_matches(results, expected, tolerance=OPERATOR_TOLERANCE):
    assert len(results) == len(expected)
    for position, (a, b) in enumerate(zip(results, expected)):
        comparison = compare(a, b, tolerance)
        assert comparison.passed, f"output {position}: {comparison}"


def graph_of(content):
    """As much of the model as can be planned without data."""
    flow, kinds = Interpreter(model_content=content, device="numpy")._session.prepare()
    found = specialize(
        flow.graph, {i: kind[0] for i, kind in kinds.items()}, {}, {i: kind[1] for i, kind in kinds.items()}
    )
    return (
        replace(found.graph, outputs=tuple(found.graph.producers())) if found.blocking or found.pending else found.graph
    )


def plan_of(content, caps=HOPPER, kernels=None):
    return plan_graph(graph_of(content), Target(caps), Options.parse(kernels))


def every_kind():
    """The names of all kernels and values."""
    kinds = [Kernel, Value]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {kind.__name__ for kind in kinds} - {"Kernel", "Value", "Strided", "Filtered"}


def kinds_in(kernel, target):
    """The names of a kernel and of the values in its code, which include those that it adds itself."""
    trees = [kernel.value, kernel.epilogue(target), *(load.value for load in kernel.body(target).code.loads.values())]
    return {type(item).__name__ for item in (kernel, *(node for tree in trees for node in tree.nodes()))}


def operators_by_step(plan):
    return [[op.name for op in step.operators] for step in plan.steps]


def tamper(monkeypatch, name, change):
    """Pass the results of an operator's NumPy reference through `change`."""
    definition = REGISTRY[name]
    monkeypatch.setitem(
        REGISTRY, name, replace(definition, reference=lambda *inputs: change(definition.reference(*inputs)))
    )
