"""The weights of a plan's matrix-vector products as one stream, which runs ahead of the steps that read it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tflrun.kernels.base import Kernel
from tflrun.kernels.expr import Storage, View
from tflrun.kernels.gemm.gemv.kernel import UPCOMING, Gemv
from tflrun.kernels.target import Target

_BYTES_PER_TILE = 64 << 10  # about what memory delivers to a compute unit in the latency of a step
_WINDOW_PER_UNIT = 144 << 10  # of the L2 cache, for weights whose step has not begun; more would evict each other
_LEAST_BYTES = 16 << 10  # smaller tables of scales are left to their own step


def prefetching(kernels: Sequence[Kernel], target: Target) -> list[Kernel]:
    """The same kernels in their order, with each product prefetching for those after it.

    Memory then stays busy while small steps wait for each other, and large ones find their first weights in the cache.
    """
    products = [(step, kernel) for step, kernel in enumerate(kernels) if isinstance(kernel, Gemv)]
    stored = ((step, view.storage) for step, kernel in products for x in kernel.main.stored for view in x.views)
    stream: deque[tuple[int, Storage, int]] = deque((step, x, 0) for step, x in stored if x.nbytes >= _LEAST_BYTES)
    ahead, result = dict[int, int](), list(kernels)  # the bytes that have been asked for, by their steps
    for step, kernel in products:
        ahead.pop(step, None)
        while stream and stream[0][0] <= step:
            stream.popleft()
        window = _WINDOW_PER_UNIT * target.caps.compute_units - sum(ahead.values())
        tiles, stretches = kernel.tiles(target), list[View]()
        room = min(window, _BYTES_PER_TILE * min(tiles, target.slots))
        while stream and room > 0 and len(stretches) < UPCOMING:
            reader, storage, start = stream.popleft()
            length = min(storage.nbytes - start, room)
            stretches.append(replace(View.of(storage, (length,), np.uint8), offset=start))
            if start + length < storage.nbytes:
                stream.appendleft((reader, storage, start + length))
            ahead[reader], room = ahead.get(reader, 0) + length, room - length
        result[step] = replace(kernel, upcoming=tuple(stretches))
    return result
