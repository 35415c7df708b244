"""The weight store: one copy on the device of each of a model's constants, for all of its plans."""

import hashlib
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tflrun.compiler.arena import align
from tflrun.compiler.layout import ALIGNMENT, CONSTANTS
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
        shared = {key: storage for storage, key in keys.items() if storage.nbytes >= _SHARED_BYTES}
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
        if not np.may_share_memory(data, self._file):
            return hashlib.sha256(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data).digest()
        return data.ctypes.data, data.nbytes, None if data.flags.c_contiguous else (data.shape, data.strides)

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
        with driver.driver_errors(f"allocating {sum(sizes)} bytes for the model's weights"):
            segments = [Segment(self.device.buffer(size), offsets) for size, offsets in zip(sizes, groups)]
            for segment in segments:
                for key, offset in segment.offsets.items():
                    _write(queue, segment.buffer, offset, np.asarray(storages[key].data))
        return segments


def _write(queue: Queue, buffer: Buffer, offset: int, data: np.ndarray) -> None:
    """Upload an array piece by piece and in row-major order, whatever its own."""
    if data.nbytes > _PIECE_BYTES and not data.flags.c_contiguous:
        for piece in np.array_split(data, min(len(data), -(-data.nbytes // _PIECE_BYTES))):
            _write(queue, buffer, offset, piece[0] if len(piece) == 1 else piece)
            offset += piece.nbytes
        return
    raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    for start in range(0, raw.size, _PIECE_BYTES):
        driver.copy(queue, buffer, raw[start : start + _PIECE_BYTES], dst_offset=offset + start)
