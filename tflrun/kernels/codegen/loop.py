"""Entry points that repeat a plan's steps while its predicate holds and no error flag is set."""

from collections.abc import Sequence

from tflrun.kernels.base import KernelSpec
from tflrun.kernels.codegen import entry
from tflrun.kernels.codegen.entry import PersistentProgram, Places
from tflrun.kernels.expr import Storage, View, source
from tflrun.kernels.target import Target

# PoCL 3.1 miscompiles a loop with barriers once tests of the local id have been hoisted out of it.
_UNHOISTED_ID = """#if defined(POCL_DEVICE_ADDRESS_BITS) && WG > 1
INLINE int local_id(void) { volatile int id = get_local_id(0); return id; }
#undef LID
#define LID local_id()
#endif
"""


def _goes_on(predicate: View, flags: Sequence[Storage], places: Places, batch: int) -> str:
    """A function of the predicate's address. The error flags lie in the same buffer."""
    distances = (places[flag].offset - places[predicate.storage].offset for flag in flags)
    errors = " | ".join(["0", *(f"*(const global int*)(predicate + {distance})" for distance in distances)])
    return f"""INLINE bool goes_on(const global uchar* predicate) {{
    int stops = {errors};
    for (int sample = 0; sample < {batch}; sample++) stops |= !predicate[sample];
    return !stops;
}}
"""


def one_group(
    specs: Sequence[KernelSpec],
    waits: Sequence[Sequence[int]],
    predicate: View,
    flags: Sequence[Storage],
    places: Places,
    target: Target,
) -> str:
    """A program whose kernel `loop` takes the steps' `buffers` and the most iterations, and needs one work-group.

    Barriers alone order the steps, so it runs on any device.
    """
    texts: dict[str, int] = {}
    calls, unordered = [], set[int]()
    for step, spec in enumerate(specs):
        if unordered & {*waits[step]} or (spec.local_bytes and any(specs[other].local_bytes for other in unordered)):
            calls.append("MEET();\n")
            unordered.clear()
        unordered.add(step)
        jobs = spec.groups(target.batch)
        arguments = entry.arguments(spec, places, [f"{word}u" for word in entry.words(spec, places)], target.batch)
        call = f"""ROLLED for (int job = 0; job < {jobs}; job++) {{  // {spec.name}
{arguments}    $body(&args, tile, scratch);{" MEET();" * (jobs > 1 and spec.local_bytes > 0)}
}}
"""
        calls.append(call.replace("$", f"k{texts.setdefault(spec.source, len(texts))}_"))
    number, offset = places[predicate.storage]
    macros = {
        "BUFFERS": entry.parameters(entry.buffers(specs, places)),
        "LOCAL_VECTORS": entry.vectors(max(spec.local_bytes for spec in specs)),
        "PREDICATE": f"(b{number} + {offset})",
    }
    program = [
        entry.header(target.caps),
        _UNHOISTED_ID,
        *(text.replace("$", f"k{i}_") for text, i in texts.items()),
        _goes_on(predicate, flags, places, target.batch),
        *(f"#define {name} {text}\n" for name, text in macros.items()),
        source("codegen/loop").replace("$steps\n", "".join(calls)),
    ]
    return "".join(program)


def persistent(
    specs: Sequence[KernelSpec],
    waits: Sequence[Sequence[int]],
    predicate: View,
    flags: Sequence[Storage],
    places: Places,
    target: Target,
) -> PersistentProgram:
    """A persistent kernel that also takes the most iterations. A further step closes each of them."""
    text = f"""#define LOOPING
#define STEPS_OF_LOOP {len(specs)}
#define WORDS_APART {entry.COUNTER_WORDS}
{_goes_on(predicate, flags, places, target.batch)}{source("codegen/loop_end")}"""
    closing = KernelSpec("the end of an iteration", text, (predicate,), (), 1, 0, whole_batch=True)
    return entry.persistent([*specs, closing], [*waits, range(len(specs))], range(len(specs) + 1), places, target)
