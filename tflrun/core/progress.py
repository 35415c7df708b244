"""A line on the terminal for work that keeps the user waiting. It goes away when the work is done."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY_SECONDS, _REFRESH_SECONDS = 0.5, 0.1
_line = threading.Lock()  # the terminal has room for one, so the outermost work speaks for all


@contextmanager
def reserved() -> Iterator[bool]:
    """Whether the line is the caller's now. A command with a progress bar of its own holds it meanwhile."""
    acquired = _line.acquire(blocking=False)
    try:
        yield acquired
    finally:
        if acquired:
            _line.release()


@contextmanager
def shown(what: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    """Gives a function that takes each further part of `total` that is done."""
    parts: list[int] = []
    with reserved() as is_ours:
        if not (is_ours and hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
            yield parts.append
            return
        ended = threading.Event()
        painter = threading.Thread(target=_paint, args=(what, total, parts, ended), daemon=True)
        painter.start()
        try:
            yield parts.append
        finally:
            ended.set()
            painter.join()


def _paint(what: str, total: int | None, parts: list[int], ended: threading.Event) -> None:
    start = time.monotonic()
    if ended.wait(_DELAY_SECONDS):
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = what, BarColumn(), TaskProgressColumn(), "{task.fields[seconds]:.0f} s"
    passive = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=Console(stderr=True), transient=True, **passive) as bar:  # type: ignore[arg-type]
        bar.console.show_cursor()  # Ctrl-C during a build ends the process without tidying up
        task = bar.add_task(what, total=total, seconds=_DELAY_SECONDS)
        while not ended.wait(_REFRESH_SECONDS):
            bar.update(task, completed=sum(parts), seconds=time.monotonic() - start, refresh=True)
