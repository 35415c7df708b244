"""The outputs of all windows or frames, gathered on disk for a .npz file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from tflrun.core import files
from tflrun.errors import InputError
from tflrun.tasks.sinks import Moment, Sink


@contextmanager
def writing(path: Path, names: Sequence[str], whole: dict[str, np.ndarray]) -> Iterator[Sink]:
    """`names` are for the starts and then each output. `whole` holds further arrays by the end."""
    forms: list[tuple[np.dtype, tuple[int, ...]]] = []
    with files.replacing(path) as file, ExitStack() as stack:
        spools: list[IO[bytes]] = [stack.enter_context(TemporaryFile(dir=path.parent)) for _ in names]

        def add(moment: Moment) -> None:
            arrays = [np.asarray(x) for x in (moment.start, *moment.arrays)][: len(names)]
            forms[:] = forms or [(x.dtype, x.shape) for x in arrays]
            if len(arrays) != len(names) or any(
                x.dtype.hasobject or (x.dtype, x.shape) != y for x, y in zip(arrays, forms)
            ):
                reason = moment.entry.get("error", "they are strings, or change their shapes")
                raise InputError(f"the outputs at {moment.start:.2f} s do not fit in {path}: {reason}")
            for spool, array in zip(spools, arrays):
                spool.write(array.tobytes())

        yield add
        count = spools[0].tell() // forms[0][0].itemsize
        for spool in spools:
            spool.write(b"\0"), spool.flush()  # an empty file cannot be mapped
        stacks = (np.memmap(spool, dtype, "r", shape=(count, *shape)) for spool, (dtype, shape) in zip(spools, forms))
        files.write_arrays(file, whole | dict(zip(names, stacks)))
