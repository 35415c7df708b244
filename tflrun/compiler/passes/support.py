"""Whether tflrun has all that a graph needs."""

from collections.abc import Iterator

from tflrun.compiler.passes.prune import verify
from tflrun.core import limits
from tflrun.core.ir import STRING, Graph, Operator, is_bfloat16, type_name
from tflrun.errors import UnsupportedError, require
from tflrun.ops import REGISTRY
from tflrun.ops.control import CALLING, CONTROL
from tflrun.ops.reference import blaming
from tflrun.ops.registry import MANY
from tflrun.ops.strings import TABLES

_ADVICE = {
    "edgetpu-custom-op": "It was compiled for the Edge TPU: use the model from before that step.",
    "Flex": "Flex operators need TensorFlow: convert the model without SELECT_TF_OPS.",
    "DISPATCH_OP": "It was compiled for an NPU: use the model from before that step.",
}


def lack(op: Operator) -> str | None:
    if (definition := REGISTRY.get(op.name)) is None:
        return op.name
    allowed = (None, "resource") if op.name in CONTROL + TABLES else (None,)
    problem = next((x.unsupported for x in (*op.inputs, *op.outputs) if x.unsupported not in allowed), None)
    main = op.optional(definition.main)
    if problem is None and main and definition.dtypes and type_name(main.dtype) not in definition.dtypes:
        problem = type_name(main.dtype)
    if problem is None and op.name not in CONTROL and definition.on_device:
        rare = (type_name(x.dtype) for x in (*op.inputs, *op.outputs) if x.dtype == STRING or is_bfloat16(x.dtype))
        problem = next((name for name in rare if name not in definition.dtypes), None)
    if problem is None and op.outputs and all(op.optional(i) for i in range(definition.inputs[0])):
        with blaming(op):
            problem = definition.refuses(op)
    return problem and f"{op.name} ({problem})"


def refusal(lacking: set[str]) -> UnsupportedError:
    advice = [text for start, text in _ADVICE.items() if any(name.startswith(start) for name in lacking)]
    needs = f"the model needs operators or types that tflrun lacks: {', '.join(sorted(lacking))}"
    return UnsupportedError(". ".join([needs, *advice]))


def reachable(graph: Graph, seen: set[Graph]) -> Iterator[Graph]:
    """The graph and those that it runs, except for those in `seen`."""
    if graph not in seen:
        seen.add(graph)
        yield graph
        for op in graph.operators:
            for inner in op.graphs if op.name in CALLING else ():
                yield from reachable(inner, seen)


def _inlined_size(graph: Graph, sizes: dict[Graph, int]) -> int:
    if graph not in sizes:
        called = (inner for op in graph.operators if op.name in CALLING for inner in op.graphs)
        sizes[graph] = len(graph.operators) + sum(len(g.operands) // 8 + _inlined_size(g, sizes) for g in called)
    return sizes[graph]


def check_support(graph: Graph) -> None:
    """Refuse a graph with one message that lists everything that it needs and tflrun lacks, or if it is malformed."""
    graphs = list(reachable(graph, set()))
    operators = [op for each in graphs for op in each.operators]
    lacking = {missing for op in operators if (missing := lack(op))}
    edges = (graph.operands[index] for index in graph.inputs + graph.outputs)
    lacking |= {f"an input or output of type {x.unsupported}" for x in edges if x.unsupported}
    if lacking:
        raise refusal(lacking)
    limits.enforce("operators", _inlined_size(graph, {}), "with its calls inlined, the model has {} operators")
    for each in graphs:
        verify(each)
    for op in operators:
        least, most = REGISTRY[op.name].inputs
        with blaming(op):
            require(least <= len(op.operands) <= most, f"it has {len(op.inputs)} inputs")
            needed = op.operands if most == MANY and REGISTRY[op.name].builtin else op.operands[:least]
            require(None not in needed, "an input that it needs is left out")
            require(op.outputs or op.name in CONTROL + TABLES, "it has no output")
            REGISTRY[op.name].precheck(op)
