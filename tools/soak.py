"""Whether memory stays flat over long runs: `python -m tools.soak [MODEL]... [--device NAME]`. It needs Linux.

Host memory is the resident set. Device memory is the sum of the buffers that are alive; what a driver keeps for itself
shows only as far as it is on the host.
"""

import argparse
import gc
import mmap
import os
import weakref
from pathlib import Path

import pyopencl as cl

from tflrun import Interpreter
from tflrun.perf.timing import caller
from tflrun.verify.random_inputs import random_inputs

MODELS = Path(__file__).parent.parent / "models"
_READINGS = 10
_buffers = weakref.WeakSet()


class CountedBuffer(cl.Buffer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        _buffers.add(self)


def reading():
    """Kibibytes on the host, bytes on the device, and open files."""
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return resident >> 10, sum(buffer.size for buffer in _buffers), len(os.listdir("/proc/self/fd"))


def invocations(path, device):
    interpreter = Interpreter(path, device=device)
    interpreter.allocate_tensors()
    call, feed = caller(interpreter), random_inputs(interpreter)
    return lambda iteration: call(feed)


def cycles(path, device):
    """Create, run, resize the first input's open axes (or else its first), run, and drop."""

    def cycle(iteration):
        interpreter = Interpreter(path, device=device)
        first = interpreter.get_input_details()[0]
        axes = first["shape_signature"] < 0
        axes[0] |= not axes.any()
        for shape in (first["shape"], first["shape"] + axes * (1 + iteration % 3)):
            interpreter.resize_tensor_input(first["index"], shape)
            interpreter.allocate_tensors()
            caller(interpreter)(random_inputs(interpreter))

    return cycle


def soak(step, count):
    """A reading after each tenth of `count` steps."""
    readings = []
    for _ in range(_READINGS):
        for iteration in range(count // _READINGS):
            step(iteration)
        readings.append(reading())
    return readings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=[MODELS / "colours.tflite", MODELS / "totals.tflite"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--invocations", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=1_000)
    arguments = parser.parse_args()
    cl.Buffer = CountedBuffer
    print(f"On {Interpreter(arguments.models[0], device=arguments.device).device_name}, after a tenth, half and all:\n")
    print("| Model | Run | Host, KiB | Device, bytes | Open files |\n|---|---|---|---|---|")
    for path in arguments.models:
        for kind, count in ((invocations, arguments.invocations), (cycles, arguments.cycles)):
            if count:
                gc.collect()
                readings = soak(kind(path, arguments.device), count)
                columns = zip(readings[0], readings[_READINGS // 2 - 1], readings[-1])
                cells = [" / ".join(f"{number:,}" for number in column) for column in columns]
                print(f"| {path.stem} | {count:,} {kind.__name__} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
