"""JSON Lines: a line for each window or frame."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from tflrun.core.files import to_json
from tflrun.errors import InputError
from tflrun.tasks.sinks import Sink


@contextmanager
def writing(path: Path) -> Iterator[Sink]:
    """An earlier file stays until there is a first line, and the lines stay whatever ends the run."""
    try:
        with ExitStack() as stack:
            file = cache(lambda: stack.enter_context(path.open("w", encoding="ascii")))
            yield lambda moment: file().write(to_json(moment.entry) + "\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
