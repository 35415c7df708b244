"""The entry points around configured bodies: a kernel for each, or a persistent kernel that runs them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tflrun.kernels.base import KernelSpec
from tflrun.kernels.codegen.emitter import c_type
from tflrun.kernels.expr import Storage, source
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Capabilities, Target

EXCLUSIVE = "// One work-group for each compute unit.\n"  # starts a program that may use all registers
COUNTER_WORDS = 32  # each counter has a cache line to itself
_NARROW_SHARE = 0.6  # of the compute units: the others can prepare the next step, and more groups only cost their start
_SPARE_BYTES = 2048  # of local memory, which the driver and the entry point take for each work-group
_FEATURES = (
    "doubles", "exact_division", "integer_dot", "sub_groups", "vnni", "persistent",
    "ptx", "mma", "wgmma", "acquire_fence",
)  # fmt: skip
_HEADERS = (
    "codegen/prelude",
    "codegen/intrinsics",
    "codegen/tensor_cores",
    "codegen/half",
    "codegen/fixed_point",
    "gemm/register_block",
    "window/geometry",
    "spatial/resize",
    "codegen/wait",
)


class Place(NamedTuple):
    """Where a storage starts: the buffer's number and the offset in bytes."""

    buffer: int
    offset: int


Places = Mapping[Storage, Place]


def header(caps: Capabilities, persistent: bool = False, tracing: bool = False) -> str:
    defines = {f"HAS_{name.upper()}": getattr(caps, name) for name in _FEATURES}
    defines |= {"WG": caps.group_size, "PERSISTENT": persistent, "TRACING": tracing}
    functions = (f"#define VN {n}\n{source('codegen/transcendental')}#undef VN\n" for n in ("", 2, 4, 8, 16))
    return _defines(defines) + "".join((*map(source, _HEADERS), *functions))


def _defines(values: Mapping[str, int]) -> str:
    return "".join(f"#define {name} {int(value)}\n" for name, value in values.items())


def parameters(buffers: Sequence[int]) -> str:
    return ", ".join(f"global uchar* b{number}" for number in buffers)


def vectors(size: int) -> int:
    return max(ceil_div(size, 16), 1)


def arguments(spec: KernelSpec, places: Places, word: Sequence[str], batch: int) -> str:
    """Statements that set `tile` and `args` from `job`. `word` has the expression for each of `words`."""
    batch = 1 if spec.whole_batch else batch
    job = f"sample = DIV(job, {spec.tiles}), tile = MOD(job, {spec.tiles})" if batch > 1 else "tile = job"
    lines = [f"const int {job};", "$Args args;"]
    for i, view in enumerate(spec.pointers):
        storage = view.storage
        address = f"b{places[storage].buffer} + as_ulong((uint2)({word[2 * i]}, {word[2 * i + 1]}))"
        if batch > 1 and storage.sample_pitch:
            address += f" + sample * {storage.nbytes}ul"
        lines.append(f"args.p{i} = (global {c_type(view.dtype)}*)({address});")
    lines += [f"args.s{i} = {word[2 * len(spec.pointers) + i]};" for i in range(len(spec.words))]
    return "".join(f"    {line}\n" for line in lines)


def offset_words(offset: int) -> tuple[int, int]:
    """The low and the high word. An offset below 0 wraps around, as the address does."""
    return offset & 0xFFFFFFFF, offset >> 32 & 0xFFFFFFFF


def words(spec: KernelSpec, places: Places) -> list[int]:
    """The run-time arguments: two words for the offset of each pointer, then the scalars."""
    offsets = [places[view.storage].offset + view.offset * view.dtype.itemsize for view in spec.pointers]
    return [word for offset in offsets for word in offset_words(offset)] + list(spec.words)


def buffers(specs: Sequence[KernelSpec], places: Places) -> list[int]:
    return sorted({places[view.storage].buffer for spec in specs for view in spec.pointers})


def separate(specs: Sequence[KernelSpec], places: Places, target: Target) -> tuple[str, list[str]]:
    """A program, and the name of each spec's kernel in it. Its arguments are `buffers`, then `words`.

    It takes a work-group for each tile of each sample.
    """
    texts: dict[str, int] = {}
    names = []
    for spec in specs:
        given = [f"w{i}" for i in range(2 * len(spec.pointers) + len(spec.words))]
        scalars = "".join(f", uint {name}" for name in given)
        text = f"""// {spec.name}
{spec.source}kernel __attribute__((reqd_work_group_size(WG, 1, 1)))
void $kernel({parameters(buffers([spec], places))}{scalars}) {{
    SCRATCH({vectors(spec.local_bytes)});
    const int job = get_group_id(0);
{arguments(spec, places, given, target.batch)}    $body(&args, tile, scratch);
}}
"""
        names.append(f"k{texts.setdefault(text, len(texts))}_kernel")
    start = EXCLUSIVE * any(spec.exclusive for spec in specs) + header(target.caps)
    return start + "".join(text.replace("$", f"k{i}_") for text, i in texts.items()), names


@dataclass(frozen=True)
class PersistentProgram:
    """A program whose kernel `persistent` takes its steps' `buffers`, then its state, the table and a trace."""

    source: str
    buffers: list[int]
    table: np.ndarray
    state_bytes: int
    groups: int


def persistent(
    specs: Sequence[KernelSpec],
    waits: Sequence[Sequence[int]],
    steps: range,
    places: Places,
    target: Target,
    tracing: bool = False,
) -> PersistentProgram:
    """A persistent kernel for `steps`. `waits` has for each step those that it needs."""
    specs = specs[steps.start : steps.stop]
    waits = [[other - steps.start for other in waits[step] if other in steps] for step in steps]
    texts: dict[str, int] = {}
    table: list[int] = []
    numbers = buffers(specs, places)
    declared = parameters(numbers)
    tiles = [spec.groups(target.batch) for spec in specs]
    ends = [*accumulate(tiles)]
    for step, spec in enumerate(specs):
        values = words(spec, places)
        filling = arguments(spec, places, [f"record[{i}]" for i in range(len(values))], target.batch)
        # Inlined into the loop over tickets, the bodies would compete for registers and compile slowly.
        linkage = "INLINE" if spec.inlined else "__attribute__((noinline))"
        text = f"""// {spec.name}
{spec.source}{linkage} void $run({declared}, const int job, const RECORDS uint* restrict record,
                                    global uint* counters, global ulong* trace, local uint4* scratch) {{
{filling}    args.waiter.waits = record + {len(values)}, args.waiter.counters = counters, args.waiter.trace = trace;
    args.waiter.local_id = MOD(LID + (job >> 31), WG);
    $body(&args, tile, scratch);
    SYNC_ALL();
}}
"""
        record = [texts.setdefault(text, len(texts)), (1 + step) * COUNTER_WORDS, *values, len(waits[step])]
        record += [word for other in waits[step] for word in ((1 + other) * COUNTER_WORDS, tiles[other])]
        table += [ends[step], 2 + len(record), *record]
    table += [0] * (-len(table) % 4)
    passed = ", ".join(f"b{number}" for number in numbers)
    call = f"({passed}, ticket - first, record + 4, counters, trace + 3 * ticket, scratch); break;"
    local_vectors = vectors(max(spec.local_bytes for spec in specs))
    sizes = {"TICKETS": ends[-1], "COUNTERS": 1 + len(specs), "COUNTER_WORDS": COUNTER_WORDS}
    exclusive = any(spec.exclusive for spec in specs)
    narrow = max(tiles) <= _NARROW_SHARE * target.caps.compute_units
    groups = target.caps.compute_units if exclusive or narrow else target.slots
    local_table = _fits_local_memory(16 * local_vectors + 4 * len(table), groups, target.caps)
    groups = min(groups * (2 if target.caps.cpu else 1), ends[-1])  # PoCL hands a thread several groups at once
    sizes |= {"LOCAL_VECTORS": local_vectors, "TABLE_VECTORS": len(table) // 4, "LOCAL_TABLE": local_table}
    program = [
        EXCLUSIVE * exclusive,
        f"#define RECORDS {'local' if local_table else 'global'}\n",
        header(target.caps, True, tracing),
        *(text.replace("$", f"k{i}_") for text, i in texts.items()),
        _defines(sizes),
        f"#define BUFFERS {declared}\n",
        "#define BODIES" + "".join(f" \\\n    case {i}: k{i}_run{call}" for i in texts.values()) + "\n",
        source("codegen/persistent"),
    ]
    state_bytes = 4 * COUNTER_WORDS * (1 + 2 * sizes["COUNTERS"])
    return PersistentProgram("".join(program), numbers, np.array(table, np.uint32), state_bytes, groups)


def _fits_local_memory(size: int, groups: int, caps: Capabilities) -> bool:
    """Whether that many work-groups of a GPU can be resident with `size` bytes each."""
    room = max(caps.local_bytes, caps.large_local_bytes // ceil_div(groups, caps.compute_units))
    return not caps.cpu and size + _SPARE_BYTES <= room
