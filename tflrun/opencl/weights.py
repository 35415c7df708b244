"""The weight store: one copy on the device of each of a model's constants, for all of its plans."""

import hashlib
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tflrun.compiler.arena import align
from tflrun.compiler.layout import ALIGNMENT, CONSTANTS
from tflrun.core import progress
from tflrun.core.files import release_pages
from tflrun.core.packing import weights_as_float16
from tflrun.errors import DeviceError
from tflrun.kernels.codegen.entry import Place
from tflrun.kernels.expr import Storage
from tflrun.opencl import driver
from tflrun.opencl.device import Device
from tflrun.opencl.driver import Buffer, Queue

_SHARED_BYTES = 1024  # smaller constants often depend on a shape, so each plan has its own
_PIECE_BYTES = 16 << 20  # the most that an upload holds in host memory
_MOST_REUSED = 16  # segments that one plan takes from earlier ones: each is an argument of its persistent kernel


@dataclass(eq=False)
class Segment:
    """A buffer of constants, which is freed with the last plan that reads it."""

    buffer: Buffer
    offsets: dict[Hashable, int]


class WeightStore:
    """A constant in `content`, the model's file, is known by its address, and any other by a hash of its bytes."""

    def __init__(self, device: Device, content: bytes | memoryview = b"") -> None:
        self.device, self._file = device, np.frombuffer(content, np.uint8)
        self._content = content
        self._homes: weakref.WeakValueDictionary[Hashable, Segment] = weakref.WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        """The device memory that the shared constants take now."""
        return sum(segment.buffer.size for segment in set(self._homes.values()))

    def needed_bytes(self, storages: Iterable[Storage]) -> int:
        """What these constants take on the device, without uploading them."""
        return sum({self._key(storage): align(storage.nbytes, ALIGNMENT) for storage in storages}.values())

    def place(
        self, queue: Queue, storages: Sequence[Storage], first: int = CONSTANTS
    ) -> tuple[list[Segment], dict[Storage, Place]]:
        """Upload those constants that are not there yet. The segments' buffers get the numbers from `first` on."""
        keys = {storage: self._key(storage) for storage in storages}
        shared = {
            key: storage for storage, key in keys.items() if storage.nbytes >= _SHARED_BYTES and not storage.is_counter
        }
        found = Counter[Segment]()
        for key, storage in shared.items():
            if segment := self._homes.get(key):
                found[segment] += storage.nbytes
        segments = [segment for segment, _ in found.most_common(_MOST_REUSED)]
        new = self._upload(queue, {key: x for key, x in shared.items() if not any(key in s.offsets for s in segments)})
        self._homes.update({key: segment for segment in new for key in segment.offsets})
        own = self._upload(queue, {key: storage for storage, key in keys.items() if key not in shared})
        segments = [*own, *segments, *new]
        places = {
            key: Place(first + i, at) for i, segment in enumerate(segments) for key, at in segment.offsets.items()
        }
        return segments, {storage: places[key] for storage, key in keys.items()}

    def _key(self, storage: Storage) -> Hashable:
        data = storage.data
        assert data is not None
        if storage.is_counter:
            return storage
        if not np.may_share_memory(data, self._file):
            return storage.nbytes, hashlib.sha256(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data).digest()
        return (
            data.ctypes.data,
            storage.as_half,
            storage.nbytes,
            None if data.flags.c_contiguous else (data.shape, data.strides),
        )

    def _upload(self, queue: Queue, storages: dict[Hashable, Storage]) -> list[Segment]:
        """Upload constants into as few buffers as the device's largest allocation allows."""
        largest, groups, sizes = self.device.caps.max_allocation, list[dict[Hashable, int]](), list[int]()
        for key, storage in storages.items():
            if (size := align(storage.nbytes, ALIGNMENT)) > largest:
                raise DeviceError(f"a constant needs {size} bytes, but the device allocates at most {largest} at once")
            if not groups or sizes[-1] + size > largest:
                groups.append({})
                sizes.append(0)
            groups[-1][key] = sizes[-1]
            sizes[-1] += size
        with (
            driver.driver_errors(f"allocating {sum(sizes)} bytes for the model's weights"),
            progress.shown("Uploading weights", sum(sizes)) as advance,
        ):
            segments = [Segment(self.device.buffer(size), offsets) for size, offsets in zip(sizes, groups)]
            for segment in segments:
                for key, offset in segment.offsets.items():
                    for piece in _pieces(np.asarray(storages[key].data)):
                        raw = (weights_as_float16(piece) if storages[key].as_half else piece).view(np.uint8)
                        driver.copy(queue, segment.buffer, raw, dst_offset=offset)
                        offset += raw.size
                        advance(raw.size)
                        release_pages(self._content)
        return segments


def _pieces(data: np.ndarray) -> Iterator[np.ndarray]:
    """Its elements in row-major order, whatever the array's own, in flat arrays of bounded size."""
    if data.nbytes > _PIECE_BYTES and not data.flags.c_contiguous:
        for rows in np.array_split(data, min(len(data), -(-data.nbytes // _PIECE_BYTES))):
            yield from _pieces(rows[0] if len(rows) == 1 else rows)
    else:
        flat, step = np.ascontiguousarray(data).reshape(-1), _PIECE_BYTES // data.itemsize
        yield from (flat[start : start + step] for start in range(0, flat.size, step))
