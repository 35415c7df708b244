"""Assembles OpenCL C: a function for each value that a kernel reads, its store, and its handwritten body.

Generated names start with `$`, which `entry.py` replaces so that many bodies can share one program.
Structs go by pointer and are never copied, here and in the bodies: Mesa's compiler gets such copies wrong.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from tflrun.kernels import strides as layout
from tflrun.kernels.expr import Code, Displaced, Load, Map, Produced, Value, View, epilogue_inputs
from tflrun.kernels.generic import sizes
from tflrun.kernels.target import Target

_C_TYPES = {
    "b1": "uchar", "u1": "uchar", "i1": "char", "u2": "ushort", "i2": "short", "u4": "uint", "i4": "int",
    "u8": "ulong", "i8": "long", "f2": "ushort", "f4": "float", "f8": "ulong", "c8": "ulong", "V2": "ushort",
}  # fmt: skip
_POSITION = "const $Args* args, const int row, const int col"


def c_type(dtype: np.dtype, width: int = 1) -> str:
    """Types that OpenCL cannot compute with are held as integers of their size."""
    return _C_TYPES[f"{dtype.kind}{dtype.itemsize}"] + _suffix(width)


def _suffix(width: int) -> str:
    return str(width) if width > 1 else ""


def _lanes(name: str, width: int, start: int, count: int = 1) -> str:
    return name if count == width else name + ".s" + "".join(f"{lane:x}" for lane in range(start, start + count))


class Emitter:
    """Collects the functions of one kernel, and the pointers and scalar words that they need at run time."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.pointers: list[View] = []
        self.words: list[int] = []
        self._parts: list[str] = []
        self._names: dict[object, str] = {}

    def source(self, whole_batch: bool = False) -> str:
        fields = [f"global {c_type(view.dtype)}* p{i};" for i, view in enumerate(self.pointers)]
        fields += [f"uint s{i};" for i in range(len(self.words))]
        text = f"typedef struct {{ Waiter waiter; {' '.join(fields)} }} $Args;\n"
        body = "".join(self._parts)
        return text + (self._in_sample(whole_batch) + body + "#undef IN_SAMPLE\n" if "IN_SAMPLE" in body else body)

    def _in_sample(self, whole_batch: bool) -> str:
        """A statement after which the rest of its block loads and stores in that sample of the batch."""
        if not whole_batch:
            return "#define IN_SAMPLE(sample)\n"
        pitches = (view.storage.sample_pitch // view.dtype.itemsize for view in self.pointers)
        lines = [f"to->p{i} = from->p{i} + sample * {pitch}ul;" for i, pitch in enumerate(pitches)]
        lines += [f"to->s{i} = from->s{i};" for i in range(len(self.words))]
        function = f"INLINE void $move(const $Args* from, const uint sample, $Args* to) {{ {' '.join(lines)} }}\n"
        macro = "#define IN_SAMPLE(sample) $Args moved; $move(args, sample, &moved); const $Args* const args = &moved\n"
        return function + macro

    def body(self, code: Code, epilogue: Load, output: View) -> None:
        """Emit `$body`. It hands each result to `STORE(row, col, result)`, which passes it through `epilogue`.

        A body may `FETCH(row, col, &operands)` the epilogue's other operands early, and later `FINISH` with them.
        For `code.inner`, it uses `INNER_FETCH` likewise, and `INNER(&operands, result)` gives the value.
        It calls `AWAIT()` before it reads anything but constants; if it does not, that comes first.
        """
        value, width, columns = epilogue
        produced, known = self._operands("$", epilogue)
        lines, result = self._chain(value, width, known)
        piece = min(width, output.widest)
        if self.target.generic and output.dense:
            address = f"(row * {self._size(columns)} + col)"
        else:
            address = self._sized(layout.address(output.axes, columns))
        if isinstance(value, Displaced):
            piece = layout.common_width(piece, value.alignment)
            address += f" + {_lanes(known[value.inputs[1]], width, 0)}"
        for start in range(0, width, piece):
            words = word_type(output.dtype, piece)
            place = f"{self._pointer(output)} + {address.replace('col', f'(col + {start})')}"
            lines.append(f"*(global {words}*)({place}) = as_{words}({_lanes(result, width, start, piece)});")
        self._write(
            f"void $finish({_POSITION}, const $Operands* o, const {c_type(produced.dtype, width)} result)", lines
        )
        macros = {
            "OPERANDS": "$Operands",
            "FETCH(row, col, operands)": "$fetch(args, row, col, operands)",
            "FINISH(row, col, operands, result)": "$finish(args, row, col, operands, result)",
            "STORE(row, col, result)": (
                "do { OPERANDS o_; FETCH(row, col, &o_); FINISH(row, col, &o_, result); } while (0)"
            ),
        }
        macros |= self._inner(code.inner) if code.inner else {}
        signature = "void $body(const $Args* args, const int tile, local uint4* scratch)"
        opening = [] if "AWAIT()" in code.text else ["AWAIT();"]
        self._function(signature, replace(code, defines={**macros, **code.defines}), produced, width, opening)

    def _operands(self, prefix: str, epilogue: Load) -> tuple[Value, dict[Value, str]]:
        """Emit a struct of an epilogue's other operands and its `fetch`. Gives `Produced` and the leaves' names."""
        value, width, columns = epilogue
        produced = next(node for node in epilogue_inputs(value) if isinstance(node, Produced))
        others = [node for node in epilogue_inputs(value) if node is not produced]
        fields = [f"{c_type(node.dtype, width)} v{i};" for i, node in enumerate(others)]
        self._parts.append(f"typedef struct {{ {' '.join(fields) or 'int none;'} }} {prefix}Operands;\n")
        fetches = [
            f"o->v{i} = {self.load(Load(node, width, columns))}(args, row, col);" for i, node in enumerate(others)
        ]
        self._write(f"void {prefix}fetch({_POSITION}, {prefix}Operands* o)", fetches)
        return produced, {produced: "result"} | {node: f"o->v{i}" for i, node in enumerate(others)}

    def _inner(self, epilogue: Load) -> dict[str, str]:
        value, width, _ = epilogue
        produced, known = self._operands("$inner_", epilogue)
        lines, result = self._chain(value, width, known)
        parameters = f"const $Args* args, const $inner_Operands* o, const {c_type(produced.dtype, width)} result"
        self._write(f"{c_type(value.dtype, width)} $inner({parameters})", [*lines, f"return {result};"])
        return {
            "INNER_OPERANDS": "$inner_Operands",
            "INNER_FETCH(row, col, operands)": "$inner_fetch(args, row, col, operands)",
            "INNER(operands, result)": "$inner(args, operands, result)",
        }

    def load(self, load: Load) -> str:
        """The name of a function of (args, row, col) that serves `load`."""
        if load not in self._names:
            value, width, _ = load
            code = self._code(load)
            self._names[load] = name = f"$load{len(self._names)}"
            self._function(f"{c_type(value.dtype, width)} {name}({_POSITION})", code, value, width)
        return self._names[load]

    def _code(self, load: Load) -> Code:
        value, width, columns = load
        if width > value.widest:
            pieces = ", ".join(f"x(row, col + {start})" for start in range(0, width, value.widest))
            return Code(f"return (VEC(T))({pieces});", loads={"x": Load(value, value.widest, columns)})
        if columns != value.columns and not value.any_columns:
            place = layout.address(((value.size // value.columns, 1), (value.columns, 0)), columns)
            within = layout.address(((value.size // value.columns, 0), (value.columns, 1)), columns)
            return Code(f"return x({place}, {within});", loads={"x": Load(value, width, value.columns)})
        if isinstance(value, Map):
            loads = {f"x{i}": Load(node, width, columns) for i, node in enumerate(epilogue_inputs(value))}
            lines = [f"const {c_type(x.value.dtype, width)} v_{name} = {name}(row, col);" for name, x in loads.items()]
            chain, result = self._chain(value, width, {x.value: f"v_{name}" for name, x in loads.items()})
            return Code("\n".join([*lines, *chain, f"return {result};"]), loads=loads)
        return value.code(width, columns, self.target)

    def _chain(self, value: Value, width: int, known: dict[Value, str]) -> tuple[list[str], str]:
        """Statements that compute a tree of maps from the variables in `known`, and the variable with the result."""
        lines = []

        def visit(node: Value) -> str:
            if node not in known:
                assert isinstance(node, Map)
                operands = [visit(child) for child in node.inputs]
                if node.expression == "x0" and node.dtype == node.inputs[0].dtype:
                    known[node] = operands[0]
                    return known[node]
                vector, taken = c_type(node.dtype, width), width if node.on_vectors else 1
                function = self._map(node, taken)
                lanes = [", ".join(_lanes(x, width, i, taken) for x in operands) for i in range(0, width, taken)]
                known[node] = f"t{len(known)}"
                lines.append(
                    f"const {vector} {known[node]} = ({vector})({', '.join(f'{function}(args, {x})' for x in lanes)});"
                )
            return known[node]

        return lines, visit(value)

    def _map(self, node: Map, width: int) -> str:
        if (node, width) not in self._names:
            self._names[node, width] = name = f"$map{len(self._names)}"
            operands = ", ".join(f"const {c_type(x.dtype, width)} x{i}" for i, x in enumerate(node.inputs))
            result = c_type(node.dtype, width)
            expression = self._sized(f"convert_{result}({node.expression})" if node.on_vectors else node.expression)
            whole_body = "return " in expression
            lines = self._bindings(node.pointers, node.scalars)
            lines += expression.splitlines() if whole_body else [f"return {expression};"]
            if node.on_vectors:
                lines = [f"#define VN {_suffix(width)}", *lines, "#undef VN"]
            self._write(f"{result} {name}(const $Args* args, {operands})", lines)
        return self._names[node, width]

    def _function(self, signature: str, code: Code, value: Value, width: int, opening: Iterable[str] = ()) -> None:
        code = sizes.in_code(code, self._size) if self.target.generic else code
        defines: dict[str, object] = {"T": value.dtype, "V": width, "VN": _suffix(width), **code.defines}
        if "READ(" in code.text or "WORDS," in code.text:
            defines["WORDS"] = word_type(value.dtype, width)
        for name, load in code.loads.items():
            defines[f"{name}(row, col)"] = f"{self.load(load)}(args, row, col)"
        self._parts += [f"#define {name} {_literal(item)}\n" for name, item in defines.items()]
        self._parts.append(code.helpers)
        block = ["{", *code.text.strip().splitlines(), "}"]  # a pragma must come first in its block
        self._write(signature, [*self._bindings(code.pointers, code.scalars), *opening, *block])
        self._parts += [f"#undef {name.partition('(')[0]}\n" for name in defines]

    def _write(self, signature: str, lines: Iterable[str]) -> None:
        self._parts.append(f"INLINE {signature} {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n")

    def _bindings(self, pointers: Mapping[str, View], scalars: Mapping[str, np.generic]) -> list[str]:
        lines = [
            f"global {c_type(view.dtype)}* const {name} = {self._pointer(view)};" for name, view in pointers.items()
        ]
        return lines + [f"const {c_type(item.dtype)} {name} = {self._scalar(item)};" for name, item in scalars.items()]

    def _pointer(self, view: View) -> str:
        if view not in self.pointers:
            self.pointers.append(view)
        return f"args->p{self.pointers.index(view)}"

    def _sized(self, text: str) -> str:
        return sizes.in_text(text, self._size) if self.target.generic else text

    def _size(self, number: int) -> str:
        self.words.append(number & 0xFFFFFFFF)
        return f"((int)args->s{len(self.words) - 1})"

    def _scalar(self, item: np.generic) -> str:
        first, kind, size = len(self.words), c_type(item.dtype), item.dtype.itemsize
        self.words += np.frombuffer(item.tobytes().ljust(4, b"\0"), np.uint32).tolist()
        if size == 8:
            return f"as_{kind}((uint2)(args->s{first}, args->s{first + 1}))"
        return f"as_{kind}(({c_type(np.dtype(f'u{size}'))})args->s{first})"


def undefining(text: str) -> str:
    """The directives that end the macros which a handwritten text defines."""
    return "".join(f"#undef {name}\n" for name in dict.fromkeys(re.findall(r"#define (\w+)", text)))


def word_type(dtype: np.dtype, width: int) -> str:
    """The type of a vector's size with the widest lanes. Compilers take vectors of bytes apart at every branch."""
    size = dtype.itemsize * width
    if dtype.itemsize >= 4:
        return c_type(dtype, width)
    return c_type(np.dtype(f"u{min(size, 4)}"), max(size // 4, 1))


def _literal(item: object) -> str:
    if isinstance(item, np.dtype):
        return c_type(item)
    if isinstance(item, int | np.integer):
        return str(int(item)) if item >= 0 else f"({item})"
    return str(item)
