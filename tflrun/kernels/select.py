"""Choosing the kernel for a value."""

import hashlib
from collections.abc import Hashable
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple

from tflrun.kernels.attention.decoding import DecodingAttention
from tflrun.kernels.attention.portable import TiledAttention
from tflrun.kernels.attention.tensor_cores import TensorCoreAttention
from tflrun.kernels.attention.vector import VectorAttention
from tflrun.kernels.base import Kernel
from tflrun.kernels.elementwise.evaluate import Evaluate
from tflrun.kernels.elementwise.narrow import Dequantized, Widened, is_narrow
from tflrun.kernels.expr import Value, View, epilogue_inputs
from tflrun.kernels.gemm.blockwise.kernel import BlockwiseProducts
from tflrun.kernels.gemm.dot import DotProducts
from tflrun.kernels.gemm.gemv.kernel import Gemv
from tflrun.kernels.gemm.outer import OuterProducts
from tflrun.kernels.gemm.pipelined.kernel import PipelinedConv
from tflrun.kernels.gemm.stationary.expansion import ExpandAndFilter
from tflrun.kernels.gemm.stationary.kernel import StationaryConv
from tflrun.kernels.gemm.tiled import TiledConv
from tflrun.kernels.gemm.vector import VectorConv
from tflrun.kernels.index.nms import Suppress
from tflrun.kernels.index.soft_nms import Decay
from tflrun.kernels.index.sort import RankSort
from tflrun.kernels.reduce.fold import Reduce
from tflrun.kernels.reduce.norm import RowNorm
from tflrun.kernels.reduce.scan import Scan
from tflrun.kernels.reduce.softmax import RowSoftmax
from tflrun.kernels.reduce.vector import VectorFold, VectorNorm, VectorSoftmax
from tflrun.kernels.rnn.sequence import Sequential
from tflrun.kernels.rnn.step_product import StepProduct
from tflrun.kernels.spatial.bilinear import BilinearBytes, BilinearColumns, BilinearLines
from tflrun.kernels.spatial.remap import RemapColumns, RemapLines
from tflrun.kernels.spatial.staged import StagedResize
from tflrun.kernels.target import Target
from tflrun.kernels.window.depthwise_strips import DepthwiseStrips
from tflrun.kernels.window.geometry import Window

# Every kernel but `Evaluate`, which has no main operation. Between equal estimates, the earlier one wins.
KERNELS: tuple[type[Kernel], ...] = (
    BilinearBytes,
    BilinearColumns,
    BilinearLines,
    BlockwiseProducts,
    Decay,
    DecodingAttention,
    DepthwiseStrips,
    DotProducts,
    ExpandAndFilter,
    Gemv,
    OuterProducts,
    PipelinedConv,
    RankSort,
    Reduce,
    RemapColumns,
    RemapLines,
    RowNorm,
    RowSoftmax,
    Scan,
    Sequential,
    StagedResize,
    StationaryConv,
    StepProduct,
    Suppress,
    TiledAttention,
    TensorCoreAttention,
    TiledConv,
    VectorAttention,
    VectorConv,
    VectorFold,
    VectorNorm,
    VectorSoftmax,
)
_STORED_NAMES: dict[type, str] = {Widened: "Map", Dequantized: "Map"}
MAX_CANDIDATES = 32  # the most that tuning looks at
_STORED_RANKS = 256  # an earlier version's choice may rank lower now


class _Choice(NamedTuple):
    kind: type[Kernel]
    name: str
    cost: float


def _elementwise(value: Value) -> bool:
    """Whether every element can be computed on its own."""
    return all(node.any_columns or type(node).code is not Value.code for node in value.nodes())


def _mains(value: Value) -> list[Value]:
    tops = [node for node in epilogue_inputs(value) if not isinstance(node, View)]
    return [node for node in tops if node.is_anchor] or tops


def candidates(value: Value, output: View, target: Target, count: int = 1) -> list[Kernel]:
    """The kernels that can store `value`, the fastest by estimate first. `count` is how many tilings to offer."""
    found: list[Kernel] = [
        k for main in _mains(value) for kind in KERNELS for k in kind.candidates(value, output, main, target, count)
    ]
    if _elementwise(value):
        found += Evaluate.candidates(value, output, value, target, count)
    return sorted(found, key=lambda kernel: kernel.cost(target))


def best(value: Value, output: View, target: Target) -> Kernel:
    if target.tuned and (name := target.tuned.get(fingerprint(value, output, target))):
        for kernel in candidates(value, output, target, _STORED_RANKS):
            if kernel.name == name:
                return kernel
    if (choice := target.choices.get(key := _form(value, output))) is not None:
        for main in [value] if choice.kind is Evaluate else _mains(value):
            # Its class makes it anew, and so still decides whether it can do this work.
            for kernel in choice.kind.candidates(value, output, main, target, 1):
                if kernel.name == choice.name:
                    return kernel
    return _chosen(key, value, output, target)


def estimate(value: Value, output: View, target: Target) -> float:
    """The microseconds of the best kernel."""
    if (key := _form(value, output)) not in target.choices:
        _chosen(key, value, output, target)
    return target.choices[key].cost


def _chosen(key: Hashable, value: Value, output: View, target: Target) -> Kernel:
    kernel = candidates(value, output, target)[0]
    target.choices[key] = _Choice(type(kernel), kernel.name, kernel.cost(target))
    return kernel


def _form(value: Value, output: View) -> Hashable:
    """Equal for steps that differ only in which memory they use, and in the numbers that are their arguments."""
    numbers: dict[Value, int] = {}

    def form(node: Any) -> Any:
        if node in numbers:
            return numbers[node]
        numbers[node] = len(numbers)
        if isinstance(node, View):
            return node.shape, node.dtype, node.strides, node.widest, node.whole, node.storage.data is None
        kind: Any = type(node)
        settings = (getattr(node, name) for name in _settings(kind))
        own = (x if _is_compared(x) else x is None for x in settings)
        return kind, node.shape, node.dtype, *own, *map(form, node.inputs)

    return form(value), form(output)


def _is_compared(setting: object) -> bool:
    return isinstance(setting, (int, float, str, Window)) or (
        isinstance(setting, tuple) and all(map(_is_compared, setting))
    )


@cache
def _settings(kind: Any) -> list[str]:
    return [item.name for item in fields(kind)[len(fields(Value)) :]]


def plain(value: Value, output: View, target: Target) -> Kernel:
    """The simplest kernel, for telling a kernel's bug from a model's."""
    if _elementwise(value):
        return Evaluate.plain(value, output)
    main = next(node for node in epilogue_inputs(value) if node.is_anchor)
    return next(kernel for kind in KERNELS for kernel in kind.candidates(value, output, main, target, 1))


def fingerprint(value: Value, output: View, target: Target) -> str:
    """A step's key in tuning files, equal for steps that tune alike. It must not change between versions."""
    plain = value.substitute(lambda node: View.empty(node.shape, node.dtype) if is_narrow(node) else None)
    nodes = [
        (_STORED_NAMES.get(type(n), type(n).__name__), n.shape, n.dtype.name, getattr(n, "window", None))
        for n in (*plain.nodes(), output)
    ]
    return hashlib.sha256(repr((nodes, target.batch, "half" if target.half else target.fast)).encode()).hexdigest()[:24]
