"""Run cases under Oclgrind, which reports races and accesses that are out of bounds or misaligned.

    python -m tools.oclgrind [PART OF A NAME]...

Each case runs in all of `VARIANTS`. Without arguments it takes a few small cases, and fails unless they reach every
kernel and value. A few other cases end in "Undefined external function": Oclgrind lacks some of LLVM's intrinsics.
"""

import math
import multiprocessing
import os
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from unittest.mock import patch

import numpy as np
import pyopencl.array

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from cases import CASES
from cases.base import Recipe
from support import CPU, SMALL, assert_matches, every_kind, kinds_in, oracle, ours
from tflrun import functional, load, register_operator
from tflrun.compiled_model import CompiledModel
from tflrun.compiler import expansions, host_io
from tflrun.compiler import plan as schedule
from tflrun.compiler.layout import ARENA, CONSTANTS
from tflrun.kernels import select
from tflrun.kernels.base import Kernel
from tflrun.kernels.codegen import entry
from tflrun.kernels.codegen.entry import Place
from tflrun.kernels.spatial import staged
from tflrun.kernels.target import Capabilities
from tflrun.opencl import discovery
from tflrun.opencl.executor import DeviceExecutor
from tflrun.predictor.device_fit import DeviceFit
from tflrun.tasks.feeding import Feeder
from tools.builder import Tensor

SECONDS = 900
HARMLESS = re.compile(r"(INFO|WARNING): |\d+ warnings? generated")  # from LiteRT and from the compiler
GPU = Capabilities(doubles=True)
PORTABLE_CPU = replace(CPU, vnni=False, persistent=False, exact_division=False)
NARROW = replace(GPU, group_size=64)  # quicker to simulate
ONE_GROUP = replace(NARROW, compute_units=1, groups_per_unit=1, persistent=True)  # Oclgrind orders no two groups
VARIANTS = {  # the device to plan for, the kernels, and the place of the one to take among the candidates
    "GPU": (GPU, None, 0),
    "GPU, simple": (NARROW, "simple", 0),
    "GPU, persistent kernel": (ONE_GROUP, None, 0),
    "small GPU, second choices": (replace(SMALL, doubles=True, argument_bytes=1024), None, 1),
    "GPU, throughput": (GPU, None, 0),
    "GPU, throughput, imitated tensor cores": (replace(GPU, mma=True), None, 0),
    "CPU": (PORTABLE_CPU, None, 0),
    "CPU, simple": (PORTABLE_CPU, "simple", 0),
    "GPU, shape-generic": (NARROW, None, 0),
    "CPU, shape-generic": (PORTABLE_CPU, None, 0),
}
# In exact precision, only inline assembly for tensor cores or for VNNI reaches these.
WITH_ASSEMBLY = {"TensorCoreAttention", "Address", "Narrowed", "BlockwiseProducts"}
USUAL = (
    "FULLY_CONNECTED-int8-weights-weights-as-inputs-float32",
    "hybrid-after-depthwise-float32",
    "atrous-read-after-float32",
    "feature-pyramid-uint8",
    "RESIZE_BILINEAR-whole-ratios-corners-uint8",
    "MaxPoolingWithArgmax2D-by-hand-float32",
    "SOFTMAX-to-int16-uint8",
    "REDUCE_PROD-scaled-int8",
    "SPARSE_TO_DENSE-float32",
    "WHERE-float32",
    "segments-specials-float32",
    "RFFT2D-of-nothing-float32",
    "MULTINOMIAL-float32",
    "TFLite_Detection_PostProcess-fast-few-float32",
    "NON_MAX_SUPPRESSION-V5-soft-float32",
    "lstm-everything-asymmetric",
    "lstm-everything-int8",
    "lstm-wide-hybrid",
    "FULLY_CONNECTED-blockwise-rows-float32",
    "CONV_2D-wide-uint8",
    "CONV_2D-ragged-float32",
    "DEPTHWISE_CONV_2D-strips-uint8",
    "inverted-residual-expansions-uint8",
    "transformer_layer-float32",
    "attention-5x9x7-float32",
    "few-rows-int4-asymmetric-float32",
    "updated_cache-transposed-float32",
    "decoder_layer-int8-float32",
    "SOFTMAX-narrow-float32",
    "SOFTMAX-float16",
    "narrow-weights-int8-float32",
    "narrow-weights-int4-float32",
    "custom",
    "standalone",
    "pictures",
    "frames",
    "outer_products",
    "updated_state",
    "WHILE-from-data-float32",
)
TENSOR_CORES = (Path(__file__).parent.parent / "tests/kernels/mma_emulation.cl").read_text()
BUILTINS = """
#define __atomic_load_n(counter, order) atomic_add(counter, 0)
#define __atomic_fetch_add(counter, step, order) atomic_add(counter, step)
#define __atomic_thread_fence(order)
"""


def case(name, device, kernels):
    assert_matches(ours(CASES[name].content, CASES[name].feed, device, kernels=kernels), CASES[name].expected)


def custom(device, kernels):
    register_operator("Mirrored", opencl="return x0(x0_size - 1 - i) + x0(i - 99);")
    r = Recipe(0)
    content = r.finish(r.op("Mirrored", [r.x("float32", (37,))]))
    assert_matches(ours(content, r.feed, device, kernels=kernels), [r.feed[0][::-1] + r.feed[0][0]])


def standalone(device, kernels):
    x = np.random.default_rng(0).random((1, 6, 9, 4), np.float32)
    queue, phases = device.queue(), (6, 4, 4, 4)
    image, *parameters = (pyopencl.array.to_device(queue, y) for y in (x, *map(np.int32, ([2, 3], [[1, 1], [0, 3]]))))
    with patch.object(discovery, "owner", lambda queue: device), patch.dict(os.environ, TFLRUN_KERNELS=kernels or ""):
        mean = functional.Resize(x.shape, x.dtype, (3, 3), method="area").configure(queue).run(image)
        batched = functional.DynamicSpaceToBatch(x.shape, x.dtype, phases).configure(queue).run(image, *parameters)
        restored = functional.DynamicBatchToSpace(phases, x.dtype, x.shape).configure(queue).run(batched, *parameters)
    assert_matches([mean.get(), restored.get()], [x.reshape(1, 3, 2, 3, 3, 4).mean((2, 4)), x])


def pictures(device, kernels):
    """Resized as large ones are."""
    x, queue = np.random.default_rng(0).integers(0, 256, (2, 19, 23, 3), np.uint8), device.queue()
    with patch.object(discovery, "owner", lambda queue: device), patch.dict(os.environ, TFLRUN_KERNELS=kernels or ""):
        for method, size in (("bilinear", (26, 31)), ("area", (7, 9))):
            resize = functional.Resize(x.shape, x.dtype, size, method=method, half_pixel_centers=True)
            with patch.object(staged, "LEAST_BYTES", 0):
                result = resize.configure(queue).run(pyopencl.array.to_device(queue, x))
            assert_matches([result.get()], [resize.reference(x)])


def frames(device, kernels):
    """Fitted to a model's input. The kernels are kept only if they give the host's bits."""
    r = Recipe(0)
    feeder = Feeder(load(r.finish(r.op("ABS", [r.x("float32", (1, 9, 13, 3))])), device="numpy").inputs, fit="pad")
    assert DeviceFit(device, feeder.pixels[0], feeder.fit, 1)._proven((20, 17, 3), 0)


def outer_products(device, kernels):
    """A layer with enough rows for that kernel."""
    r = Recipe(0)
    content = r.finish(r.filtered("FULLY_CONNECTED", r.x("float32", (64, 256)), (256, 256)))
    assert_matches(ours(content, r.feed, device, kernels=kernels), oracle(content, r.feed))


def updated_state(device, kernels):
    """Updated in place, from a start that is clamped."""
    r, cache = Recipe(0), Tensor("float32", (40, 40))
    operands = [r.input(cache), r.input(Tensor("float32", (2, 40))), r.input(Tensor("int32", (2,)))]
    model = CompiledModel.from_buffer(
        r.finish(r.op("DYNAMIC_UPDATE_SLICE", operands, cache)), device=device, kernels=kernels
    )
    buffers = model.create_input_buffers(0)
    for buffer, x in zip(buffers, (np.zeros(1600, "f"), np.ones(80, "f"), np.int32([99, -3])), strict=True):
        buffer.write(x)
    model.run_by_index(0, buffers, buffers[:1])
    assert buffers[0].read(1600, "f").tolist() == [0] * 1520 + [1] * 80


JOBS = {name: partial(case, name) for name in CASES}
JOBS |= {x.__name__: x for x in (custom, standalone, pictures, frames, outer_products, updated_state)}


def apart(executor, plan, weights, create=DeviceExecutor.__init__, **options):
    """Oclgrind knows the bounds of buffers only, so each constant and each intermediate tensor gets one of its own."""
    create(executor, plan, weights, **options)
    device, buffers = executor.device, executor._fixed
    for storage, place in [] if plan.persistent else [*executor.places.items()]:
        if storage.data is not None or (place.buffer == ARENA and storage not in plan.lowered.boundary):
            executor.places[storage] = Place(number := max(CONSTANTS, *buffers) + 1, 0)
            constant = storage.data is not None
            buffers[number] = device.upload(storage.data.copy()) if constant else device.buffer(storage.nbytes)


def for_latency(kernel):
    return type(kernel).__name__ not in ("PipelinedConv", "StationaryConv", "DepthwiseStrips")


def simulate(name, log, report):
    """In a process of its own, whose complaints go to `log`. It reports the kernels and values that it ran."""
    os.dup2(log.fileno(), 2)
    os.environ["TFLRUN_MAX_CACHE_BYTES"] = "0"  # the key of a plan does not cover the replacements below
    reached, configure, fuse, header = set(), Kernel.configure, schedule.fuse, entry.header
    Kernel.configure = lambda self, target: reached.update(kinds_in(self, target)) or configure(self, target)
    schedule.fuse = lambda *arguments: host_io.add_copies(
        fuse(*arguments)
    )  # inputs and outputs become such tensors too
    host_io._SCATTERED_BYTES = 0
    entry.header = lambda caps, *rest: BUILTINS + header(caps, *rest) + TENSOR_CORES * caps.mma
    expansions.GPU_BYTES_PER_US = 1  # so that fusing always pays
    DeviceExecutor.__init__ = apart
    device = discovery.find("oclgrind")
    for label, (caps, kernels, place) in VARIANTS.items():
        os.environ["TFLRUN_MAX_SPECIALIZED_SHAPES"] = "0" if "generic" in label else "1000"
        schedule._THROUGHPUT_PRODUCTS = 0 if "throughput" in label else math.inf
        select.best = lambda *work, count=place + 1: sorted(select.candidates(*work, count), key=for_latency)[:count][
            -1
        ]
        try:
            JOBS[name](device.assuming(caps), kernels)
        except AssertionError as error:
            sys.exit(f"{error}, in the variant: {label}")
        log.seek(0)
        if not all(map(HARMLESS.match, log)):
            sys.exit(f"in the variant: {label}")
    report.put(reached)


def complaints(name, reached):
    forking = multiprocessing.get_context("fork")
    with TemporaryFile("w+") as log:
        report = forking.SimpleQueue()
        process = forking.Process(target=simulate, args=(name, log, report))
        process.start()
        process.join(SECONDS)
        if process.exitcode is None:
            process.kill()
            return f"no result within {SECONDS} s"
        if process.exitcode == 0:
            reached |= report.get()
            return ""
        log.seek(0)
        return f"exit status {process.exitcode}\n{log.read()}"


def main(parts):
    names = [name for name in JOBS if any(part in name for part in parts)] if parts else USUAL
    failed, reached = 0, set()
    for name in names:
        text = complaints(name, reached)
        print(f"{name}: {text or 'clean'}", flush=True)
        failed += bool(text)
    missing = sorted(every_kind() - reached - WITH_ASSEMBLY)
    print(f"{len(names) - failed} of {len(names)} cases are clean in all variants: {'; '.join(VARIANTS)}")
    print(f"they reach {len(reached)} of {len(every_kind())} kernels and values: {', '.join(sorted(reached))}")
    if missing:
        print(f"not reached: {', '.join(missing)}")
    sys.exit(bool(failed or not names or (missing and not parts)))


if __name__ == "__main__":
    if "OCLGRIND_DATA_RACES" not in os.environ:
        options = ["--data-races", "--max-errors", "2", "--local-mem-size", str(CPU.local_bytes)]
        os.environ["TFLRUN_MAX_CACHE_BYTES"] = "0"  # a cached plan would ignore the variant's choices
        os.execvp("oclgrind", ["oclgrind", *options, sys.executable, "-m", "tools.oclgrind", *sys.argv[1:]])
    main(sys.argv[1:])
