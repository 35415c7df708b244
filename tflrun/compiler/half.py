"""precision="half": the factors of matrix products become float16, and so do feature maps in memory.

Everything is still computed in float32. Tensors that no product reads, such as a transformer's residual stream and the
statistics of a norm, stay float32 in memory too. So do angles and coordinates, whose absolute error counts.
"""

from dataclasses import replace

import numpy as np

from tflrun.compiler.lower import Lowered, Step, sources
from tflrun.compiler.merging import main_of
from tflrun.core.ir import Graph, Operator
from tflrun.core.packing import OVERFLOW
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.attention.decoding import SplitAttention
from tflrun.kernels.elementwise.narrow import Narrowed, Widened
from tflrun.kernels.expr import Storage, Value, View
from tflrun.kernels.gemm.convolution import Convolution, Filtered
from tflrun.kernels.gemm.operand import as_halves
from tflrun.kernels.gemm.stacked import Stacked

_HALF = np.dtype(np.float16)
_ABSOLUTE = ("SIN", "COS", "FLOOR", "CEIL", "ROUND", "FLOOR_DIV", "FLOOR_MOD")
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")


def _factor_count(node: Value) -> int:
    """How many of its first inputs are factors."""
    if node.dtype != np.float32:
        return 0
    return 3 if isinstance(node, Attention) else 2 if isinstance(node, Convolution) else int(isinstance(node, Filtered))


def quantizes_products(graph: Graph) -> bool:
    """Whether integer layers read what float layers computed. A rounded factor would flip their bytes."""
    rounded = set[int]()
    for op in graph.operators:
        follows = any(x.index in rounded for x in op.inputs)
        if op.name in _LAYERS and follows and op.output.dtype.kind in "iu":
            return True
        if follows or (op.name in _LAYERS and op.output.dtype.kind == "f"):
            rounded.update(x.index for x in op.outputs)
    return False


def _takes_positions(op: Operator) -> bool:
    """Whether it needs the fraction of a float, however large that is."""
    truncates = op.name == "CAST" and op.output.dtype.kind in "iu"
    return (truncates or op.name in _ABSOLUTE) and op.inputs[0].dtype.kind == "f"


def _narrowable(lowered: Lowered) -> set[Storage]:
    """Intermediate float32 tensors that a factor is made of, unless it broadcasts them, and convolutions' results."""
    steps = [step for step in lowered.steps if not step.plain]
    factors = (x for step in steps for node in step.value.nodes() for x in node.inputs[: _factor_count(node)])
    wanted = {view.storage for x in factors for view in x.views if view.storage.data is None and not view.repeats}
    for step in steps:
        if any(isinstance(node, Convolution) and node.window.input != (1, 1) for node in step.value.nodes()):
            wanted.add(step.output.storage)
    wanted -= {storage for step in steps if any(map(_takes_positions, step.operators)) for storage in sources(step)}
    wanted -= {step.output.storage for step in steps if main_of(step, SplitAttention)}  # it has a softmax's statistics
    views = [(view, step) for step in lowered.steps for view in (*step.value.views, step.output)]
    return wanted - lowered.boundary - {view.storage for view, step in views if view.dtype != np.float32 or step.plain}


def _half_constant(x: Value) -> Value:
    """A float32 constant, read from a float16 copy."""
    if isinstance(x, Stacked):
        return replace(x, inputs=tuple(map(_half_constant, x.inputs)))
    if isinstance(x, View) and x.storage.data is not None and x.storage.data.dtype == np.float32:
        return Widened.of(replace(x, dtype=_HALF, storage=Storage(x.storage.nbytes // 2, x.storage.data, as_half=True)))
    return x


def to_half(lowered: Lowered) -> Lowered:
    homes = {storage: Storage(storage.nbytes // 2) for storage in _narrowable(lowered)}
    flags = dict(lowered.error_flags)

    def rewrite(step: Step) -> Step:
        flag = View.of(Storage(4, is_error_flag=True), (), np.int32)
        message = f"{', '.join(map(str, step.operators)) or 'a copy'}: {OVERFLOW}"

        def visit(node: Value) -> Value | None:
            if isinstance(node, View) and node.storage in homes:
                return Widened.of(replace(node, dtype=_HALF, storage=homes[node.storage]))
            if not isinstance(node, Attention | Convolution) or not (count := _factor_count(node)):
                return None
            inputs, flags[flag.storage] = [x.substitute(visit) for x in node.inputs], message
            return replace(node, inputs=(*map(_half_constant, inputs[:count]), *inputs[count:]), overflow=flag)

        value = step.value.substitute(visit)
        if step.output.storage not in homes:
            return replace(step, value=value)
        output, flags[flag.storage] = replace(step.output, dtype=_HALF, storage=homes[step.output.storage]), message
        return replace(step, value=as_halves(value) or Narrowed.of(value, flag), output=output)

    steps = [step if step.plain else rewrite(step) for step in lowered.steps]
    return replace(lowered, steps=steps, error_flags=flags)
