"""From a command line to a model and its inputs."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tflrun.cli.common import note
from tflrun.core.limits import enforce
from tflrun.errors import DeviceError, InputError, LimitError
from tflrun.kernels.expr import MAX_ELEMENTS
from tflrun.metadata.tensor_spec import find
from tflrun.model import Model, load
from tflrun.opencl.device import Device
from tflrun.opencl.executor import DeviceExecutor
from tflrun.tasks.answers import conventions_of
from tflrun.tasks.feeding import Feeder, Follow, Sample
from tflrun.tasks.media.pixels import Numbers
from tflrun.verify.random_inputs import random_arrays


class Request:
    """What `model_options` ask for. Each of `inputs` is a file or `name=file`, and the other keywords are `load`'s."""

    def __init__(
        self,
        path: Path,
        inputs: Sequence[str],
        seed: int = 0,
        mean: Numbers = None,
        std: Numbers = None,
        fit: str = "stretch",
        bgr: bool = False,
        rate: int | None = None,
        hop: float | None = None,
        follow: Follow = "never",
        **keywords: Any,
    ) -> None:
        self.model, self._seed = load(path, **keywords), seed
        self.session = self.model.session
        self.files = [self._addressed(argument) for argument in inputs]
        batched = (keywords.get("batch_size") or 1) > 1  # files hold one sample
        single = load(path, self.model.signature, device="numpy") if batched else self.model
        self._feeder = Feeder(
            single.inputs,
            mean,
            std,
            fit,
            bgr=bgr,
            conventions=conventions_of(single),
            rate=rate,
            hop=hop,
            follow=follow,
        )

    def announce_graph(self) -> None:
        if self.model.signature is None and len(self.model.signatures) > 1:
            note(f"Taking the main graph; --signature chooses among {', '.join(self.model.signatures)}.")

    def read(self, running: Model | None = None) -> tuple[Sample, list[np.ndarray]]:
        """What the files hold, and an array for every input. They hold one sample, which a batch repeats.

        `running` is what will run in the model's place, if anything.
        """
        self.session.functional  # noqa: B018 (refuses a model that lacks operators before any file is read)
        inputs, sample, count = self.model.inputs, Sample(), len(self.files)
        enforce("memory_bytes", sum(spec.nbytes for spec in inputs), "the model's inputs need {} bytes")
        if large := next((spec for spec in inputs if math.prod(spec.shape) > MAX_ELEMENTS), None):
            raise LimitError(f"the input {large}, which has more than {MAX_ELEMENTS} elements")
        if count > len(inputs):
            counts = f"the model takes {len(inputs)} input{'s' * (len(inputs) != 1)}, but {count} files were given"
            raise InputError(f"{counts}; `tflrun batch` runs a folder of them")
        if not count:
            (running or self.model).session.allocate()  # refuses a model beyond the limits before its inputs are made
            note(f"No input was given: using random data with seed {self._seed}.")
            return sample, self.random(0)
        for position, path in sorted(self.files, key=lambda pair: pair[0] is None):
            if os.path.isdir(path):
                raise InputError(f"{path} is a folder; `tflrun batch` runs a model on all that is in one")
            before = set(sample.arrays)
            self._feeder.read(sample, path, position)
            if len(inputs) > 1 and position is None:
                names = ", ".join(repr(inputs[i].name) for i in sample.arrays if i not in before)
                sample.notes.append(f"{path.name} goes to {names}.")
        sample.notes += [
            f"No file was given for the input '{spec.name}': using zeros."
            for position, spec in enumerate(inputs)
            if position not in sample.arrays
        ]
        for text in sample.notes:
            note(text)
        arrays = self._feeder.complete(sample)
        return sample, [np.broadcast_to(x, self.session.backend.outer(x.shape)).copy() for x in arrays]

    def random(self, iteration: int) -> list[np.ndarray]:
        return random_arrays(
            [{"dtype": x.dtype, "shape": x.shape} for x in self.model.inputs],
            self._seed + iteration,
            self.model.interpreter.open_model.model.words,
        )

    def run_once(self) -> list[np.ndarray]:
        """Invoke the model, and give its inputs."""
        self.announce_graph()
        self.model.run(feed := self.read()[1])
        return feed

    def require_device(self) -> Device:
        if self.session.device is None:
            raise DeviceError("this command needs an OpenCL device; `tflrun devices` lists them")
        return self.session.device

    def executors(self) -> list[DeviceExecutor]:
        """One for each stage of the last invocation that ran on the device."""
        stages = self.session.stages
        if any(stage.loops for stage in stages):
            note("The model loops: the kernels of a loop count once, as its last iteration ran them.")
        executors = (x for stage in stages for x in (getattr(stage.executor, "before", None), stage.executor))
        return list(dict.fromkeys(x for x in executors if isinstance(x, DeviceExecutor)))

    def _addressed(self, argument: str) -> tuple[int | None, Path]:
        name, _, rest = argument.partition("=")
        if not rest or os.path.exists(argument):
            return None, Path(argument)
        return find(self.model.inputs, name), Path(os.path.expanduser(rest))
