"""Decoding ahead of the model, in threads. FFmpeg, NumPy and Pillow release Python's lock while they work."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_WORKERS = 6  # more would only contend for Python's lock
T = TypeVar("T")
U = TypeVar("U")


def map_ahead(function: Callable[[T], U], items: Iterable[T], depth: int) -> Generator[U]:
    """`map`, with `items` read in one thread and `function` called in others, up to `depth` results ahead."""
    futures, stopped = queue.Queue[Future[U] | None](depth), threading.Event()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _WORKERS)) as pool:

        def submit_all() -> None:
            try:
                for item in items:
                    futures.put(pool.submit(function, item))
                    if stopped.is_set():
                        break
            except BaseException as error:
                failure = Future[U]()
                failure.set_exception(error)
                futures.put(failure)
            finally:
                futures.put(None)

        threading.Thread(target=submit_all, daemon=True).start()
        future: Future[U] | None = Future()
        try:
            while future := futures.get():
                yield future.result()
        finally:
            stopped.set()
            while future:  # the caller closes the file next, so the reader has to end first
                future = futures.get()
