"""From the files on the command line to a model's inputs."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tflrun.cli.common import note
from tflrun.errors import InputError
from tflrun.interpreter import Interpreter
from tflrun.limits import enforce
from tflrun.metadata import find
from tflrun.model import Model
from tflrun.passes.support import check_support
from tflrun.samples import caller, random_arrays
from tflrun.tasks.feeding import Feeder, Sample


def read_sample(model: Model, arguments: Sequence[Path], seed: int, **choices: Any) -> tuple[Sample, list[np.ndarray]]:
    """What the arguments hold, each a file or `name=file`, and an array for every input."""
    check_support(model.graph)
    inputs = model.inputs
    size = sum(math.prod(port.shape) * port.dtype.itemsize for port in inputs)
    enforce("memory_bytes", size, "the model's inputs need {} bytes")
    if len(arguments) > len(inputs):
        counts = f"the model takes {len(inputs)} input{'s' * (len(inputs) != 1)}, but {len(arguments)} files were given"
        raise InputError(f"{counts}; `tflrun batch` runs a folder of them")
    feeder, sample = Feeder(inputs, **choices), Sample()
    if not arguments:
        note(f"No input was given: using random data with seed {seed}.")
        return sample, random_arrays([{"dtype": port.dtype, "shape": port.shape} for port in inputs], seed)
    for position, path in sorted((_addressed(model, x) for x in arguments), key=lambda pair: pair[0] is None):
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder; `tflrun batch` runs a model on all that is in one")
        before = set(sample.arrays)
        feeder.read(sample, path, position)
        if len(inputs) > 1 and position is None:
            sample.notes.append(
                f"{path.name} goes to {', '.join(repr(inputs[i].name) for i in sample.arrays if i not in before)}."
            )
    sample.notes += [
        f"No file was given for the input '{port.name}': using zeros."
        for position, port in enumerate(inputs)
        if position not in sample.arrays
    ]
    for text in sample.notes:
        note(text)
    return sample, feeder.complete(sample)


def read_inputs(interpreter: Interpreter, paths: Sequence[Path], seed: int) -> list[np.ndarray]:
    """One array for each input. An input whose shape the file leaves open is resized to fit its array."""
    model = Model(interpreter)
    feed = read_sample(model, paths, seed)[1]
    model.resize(feed)
    return feed


def run_once(model: Path, paths: Sequence[Path], seed: int, **options: Any) -> tuple[Interpreter, list[np.ndarray]]:
    """An interpreter that has been invoked on the files, and its inputs."""
    interpreter = Interpreter(model, **options)
    feed = read_inputs(interpreter, paths, seed)
    interpreter.allocate_tensors()
    caller(interpreter, [])(feed)
    return interpreter, feed


def _addressed(model: Model, argument: Path) -> tuple[int | None, Path]:
    name, equals, rest = argument.as_posix().partition("=")
    if not equals or os.path.exists(argument):
        return None, argument
    return find(model.inputs, name), Path(os.path.expanduser(rest))
