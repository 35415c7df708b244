"""Kernel objects: ways to compute a value into memory, tile by tile."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import ClassVar, NamedTuple, Self

from tflrun.kernels.codegen.emitter import Emitter
from tflrun.kernels.expr import MAX_ELEMENTS, Code, Displaced, Load, Map, Produced, Value, View
from tflrun.kernels.target import Target

_RESERVED_BYTES = 16  # of local memory, for the entry point around a body


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """A configured kernel as plain data: a body that each of `tiles` work-groups runs once for each sample."""

    name: str
    source: str
    pointers: tuple[View, ...]
    words: tuple[int, ...]
    tiles: int
    local_bytes: int
    whole_batch: bool = False  # the tiles serve all samples together
    exclusive: bool = False  # a work-group needs all the registers or the large local memory of a compute unit
    inlined: bool = False  # into a persistent kernel: in a function of its own, wgmma would not be asynchronous

    def groups(self, batch: int) -> int:
        return self.tiles * (1 if self.whole_batch else batch)

    def excess(self, target: Target) -> str | None:
        """Which of the device's limits the kernel exceeds, or None."""
        if self.local_bytes + _RESERVED_BYTES > max(target.caps.local_bytes, target.caps.large_local_bytes):
            return f"it needs {self.local_bytes} bytes of local memory, and the device has {target.caps.local_bytes}"
        if (size := 4 * 8 + 8 * len(self.pointers) + 4 * len(self.words)) > target.caps.argument_bytes:
            return f"it needs {size} bytes of arguments, and the device takes {target.caps.argument_bytes}"
        return None


class Body(NamedTuple):
    """What a kernel adds to the generated code. It stores vectors of `width` elements in rows of `columns`.

    A pointer of its code to a storage that is no part of the step's value gets memory for the length of the step.
    """

    code: Code
    tiles: int
    width: int
    columns: int
    local_bytes: int = 0
    whole_batch: bool = False  # as in `KernelSpec`; the code then reaches a sample through `IN_SAMPLE`
    exclusive: bool = False
    inlined: bool = False


@dataclass(frozen=True, eq=False)
class Kernel:
    """Stores `value` in `output`. The body computes the main operation, and the maps above that are its epilogue."""

    value: Value
    output: View
    main: Value

    computes: ClassVar[type[Value]]  # for a kernel without variants: the class of its main operation
    has_large_tiles: ClassVar[bool] = False  # whether it gains from a compute unit to itself

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        """Up to about `count` variants that can do this work on the target, the most promising first."""
        if isinstance(main, cls.computes):
            yield cls(value, output, main)

    def cost(self, target: Target) -> float:
        """Estimated microseconds for a whole batch."""
        raise NotImplementedError

    def body(self, target: Target) -> Body:
        raise NotImplementedError

    @property
    def name(self) -> str:
        """The variant and its parameters."""
        own = [f"{item.name}={getattr(self, item.name)}" for item in fields(self)[3:] if item.repr]
        return f"{type(self).__name__}({', '.join(own)})"

    def epilogue(self, target: Target) -> Value:
        return self.around(Produced(self.main.shape, self.main.dtype, ()))

    def around(self, replacement: Value) -> Value:
        if isinstance(self.main, Displaced):
            return replace(self.main, inputs=(replacement, self.main.inputs[1]))
        return self.value.substitute(lambda node: replacement if node is self.main else None)

    @property
    def direct(self) -> bool:
        """Whether `main` goes from dense memory to dense memory unchanged, so that plain pointers will do."""
        top, x = self.value, self.main.inputs[0]
        while isinstance(top, Map) and top.expression == "x0" and top.dtype == self.main.dtype:
            top = top.inputs[0]
        return top is self.main and isinstance(x, View) and x.dense and self.output.dense

    def validate(self, target: Target) -> str | None:
        """Why the target cannot run this kernel, or None."""
        if (largest := max(node.size for node in self.value.nodes())) > MAX_ELEMENTS:
            return f"a tensor has {largest} elements, and at most {MAX_ELEMENTS} are supported"
        if not target.caps.doubles and any(node.needs_doubles for node in self.value.nodes()):
            return "it computes with float64, and the device has no doubles (cl_khr_fp64)"
        return None

    def configure(self, target: Target) -> KernelSpec:
        body, emitter = self.body(target), Emitter(target)
        emitter.body(body.code, Load(self.epilogue(target), body.width, body.columns), self.output)
        pointers, words = tuple(emitter.pointers), tuple(emitter.words)
        return KernelSpec(
            self.name,
            emitter.source(body.whole_batch),
            pointers,
            words,
            body.tiles,
            body.local_bytes,
            body.whole_batch,
            body.exclusive,
            body.inlined,
        )
