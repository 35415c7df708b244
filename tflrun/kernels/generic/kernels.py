"""The kernels whose form does not depend on sizes. Each has two widths at most: whole vectors, and single elements."""

from dataclasses import dataclass

from tflrun.kernels import cost, select
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import c_type
from tflrun.kernels.elementwise.evaluate import Evaluate
from tflrun.kernels.expr import Code, Load, Value, View, epilogue_inputs, source
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target

_SIDE = 4
_CPU_TILE_CYCLES = 50_000
_DIVISION_WORK = 3  # times the work of a kernel whose divisors are constants


def choose(value: Value, output: View, target: Target) -> Kernel:
    """A kernel for a plain step."""
    main = next((node for node in epilogue_inputs(value) if node.is_anchor), None)
    if isinstance(main, Convolution):
        return GenericProduct(value, output, main)
    kernel = select.plain(value, output, target)
    return GenericElements(value, output, value) if isinstance(kernel, Evaluate) else kernel


def _width(count: int, target: Target) -> int:
    return 1 if count % target.caps.vector_width else target.caps.vector_width


def _span(item_cycles: float, target: Target) -> int:
    return int(_CPU_TILE_CYCLES // item_cycles) + 1 if target.caps.cpu else target.caps.group_size


def _time(items: int, item_cycles: float, target: Target) -> float:
    tiles = ceil_div(items, span := _span(item_cycles, target))
    if target.caps.cpu:
        return cost.cpu_time(target, tiles, min(span, items) * item_cycles)
    return float(cost.gpu_time(target, tiles, 8 * item_cycles, cost.TRIP_CYCLES))


@dataclass(frozen=True, eq=False)
class GenericElements(Kernel):
    def _item_cycles(self, width: int) -> float:
        return _DIVISION_WORK * cost.cpu_cycles(self.value, width) + 5

    def cost(self, target: Target) -> float:
        width = _width(self.value.columns, target)
        return _time(self.value.size // width, self._item_cycles(width), target)

    def body(self, target: Target) -> Body:
        columns = self.value.columns
        width = _width(columns, target)
        items, span = self.value.size // width, _span(self._item_cycles(width), target)
        defines = {"ITEMS": items, "ACROSS": columns // width, "SPAN": span}
        code = Code(source("generic/elements"), defines, {"x": Load(self.value, width, columns)})
        return Body(code, ceil_div(items, span), width, columns)


@dataclass(frozen=True, eq=False)
class GenericProduct(Kernel):
    main: Convolution

    @property
    def _items(self) -> int:
        return ceil_div(self.main.rows, _SIDE) * ceil_div(self.main.outputs, _SIDE) * self.main.groups

    def _item_cycles(self, target: Target) -> float:
        conv, lanes = self.main, _width(self.main.channels, target)
        loads = _SIDE * sum(cost.cpu_cycles(x, lanes) for x in conv.inputs[:2])
        return conv.depth / lanes * (loads + _SIDE**2 / 2) + 100 * conv.window.taps + 200

    def cost(self, target: Target) -> float:
        return _time(self._items, self._item_cycles(target), target)

    def epilogue(self, target: Target) -> Value:
        return self.around(self.main.biased(self.main.inputs[2]))

    def body(self, target: Target) -> Body:
        conv, lanes = self.main, _width(self.main.channels, target)
        (x, weights, _), span, total = conv.inputs, _span(self._item_cycles(target), target), "(v)"
        for _halving in range(lanes.bit_length() - 1):
            total = f"({total}.lo + {total}.hi)"
        defines: dict[str, int | str] = {"LANES": lanes, "SIDE": _SIDE, "SUMS": c_type(conv.dtype, lanes)}
        defines |= {"TOTAL(v)": total, "ITEMS": self._items, "SPAN": span, **conv.defines()}
        loads = {"x": Load(x, lanes, x.columns), "weights": Load(weights, lanes, conv.depth)}
        scalars = {"input_zero": conv.dtype.type(conv.input_zero), "weight_zero": conv.dtype.type(conv.weight_zero)}
        code = Code(source("generic/product"), defines, loads, scalars=scalars)
        return Body(code, ceil_div(self._items, span), 1, conv.columns)
