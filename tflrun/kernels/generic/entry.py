"""The entry point of a shape-generic body. Its text depends neither on sizes nor on which buffer holds a tensor."""

from tflrun.kernels.base import KernelSpec
from tflrun.kernels.codegen import entry
from tflrun.kernels.codegen.emitter import c_type
from tflrun.kernels.codegen.entry import Places


def text(spec: KernelSpec, batch: int) -> str:
    """A kernel `$kernel` that takes a buffer for each pointer, and then `words`."""
    count, lines = len(spec.pointers), ["const int job = get_group_id(0);", "$Args args;"]
    extra = 2 * count + len(spec.words)  # where the words for a batch start
    for i, view in enumerate(spec.pointers):
        address = f"b{i} + as_ulong((uint2)(w{2 * i}, w{2 * i + 1}))"
        if batch > 1:
            address += f" + DIV(job, w{extra}) * as_ulong((uint2)(w{extra + 2 * i + 1}, w{extra + 2 * i + 2}))"
        lines.append(f"args.p{i} = (global {c_type(view.dtype)}*)({address});")
    lines += [f"args.s{i} = w{2 * count + i};" for i in range(len(spec.words))]
    lines.append(f"$body(&args, {f'MOD(job, w{extra})' if batch > 1 else 'job'}, scratch);")
    scalars = "".join(f", uint w{i}" for i in range(extra + (1 + 2 * count) * (batch > 1)))
    return (
        f"{spec.source}kernel __attribute__((reqd_work_group_size(WG, 1, 1)))\n"
        f"void $kernel({entry.parameters(range(count))}{scalars}) {{\n"
        f"    SCRATCH({entry.vectors(spec.local_bytes)});\n" + "".join(f"    {line}\n" for line in lines) + "}\n"
    )


def words(spec: KernelSpec, places: Places, batch: int) -> list[int]:
    """After the usual ones, a batch has the tiles of a sample, and for each pointer the bytes between samples."""
    pitches = (word for view in spec.pointers for word in entry.offset_words(view.storage.sample_pitch))
    return entry.words(spec, places) + ([spec.tiles, *pitches] if batch > 1 else [])
