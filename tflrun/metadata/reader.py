"""What a model says about itself: its TFLITE_METADATA flatbuffer, and the zip archive behind it."""

import io
import math
import struct
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from flatbuffers import number_types, table

from tflrun.errors import InputError, Invalid, LimitError, require
from tflrun.ir import Shape
from tflrun.limits import enforce

_CONTENTS = {1: "feature", 2: "image", 3: "boxes", 4: "audio"}
_FILE_KINDS = {1: "description", 2: "axis labels", 3: "value labels", 4: "score calibration", 5: "vocabulary"}
_BOX_KINDS = {1: "corners", 2: "corner and size", 3: "centre and size"}
_TRANSFORMS = {0: "identity", 1: "log", 2: "inverse logistic"}
_NORMALIZATION, _CALIBRATION, _THRESHOLD = 1, 2, 3
_ZIP_END = 22 + 0xFFFF  # the last record of an archive starts within this many bytes of its end


@dataclass(frozen=True)
class Port:
    """An input or output of a model. `name` is the signature's for it, or else the tensor's."""

    name: str
    tensor_name: str
    index: int
    dtype: np.dtype
    shape: Shape
    shape_signature: Shape  # -1 for an axis that the model leaves open
    scale: float = 0.0
    zero_point: int = 0
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return f"'{self.name}' is {self.dtype.name}{list(self.shape_signature)}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def real(self, stored: np.ndarray) -> np.ndarray:
        return (stored.astype(np.float32) - self.zero_point) * np.float32(self.scale) if self.scale else stored

    def stored(self, real: np.ndarray) -> np.ndarray:
        if self.dtype.kind == "f":
            return real.astype(self.dtype)
        bounds = np.iinfo(self.dtype)
        return np.clip(np.rint(real / (self.scale or 1)) + self.zero_point, bounds.min, bounds.max).astype(self.dtype)

    def fitted(self, array: np.ndarray, what: str, many: bool = False) -> np.ndarray:
        """A leading axis of 1 may be missing, and the type may be another if only floats are rounded by that.

        With `many`, the first of several axes may have any length.
        """
        signature, held = self.shape_signature, array

        def check(condition: object, remark: str = "") -> None:
            if not condition:
                raise InputError(f"{what} holds {held.dtype.name}{list(held.shape)}, but the input {self}{remark}")

        if array.ndim == len(signature) - 1 and signature[0] in (1, -1):
            array = array[None]
        check(array.ndim == len(signature))
        first = many and array.ndim > 1
        check(all(wanted in (-1, length) for wanted, length in zip(signature[first:], array.shape[first:])))
        if array.dtype == self.dtype:
            return array
        alike = any(array.dtype.kind in kinds and self.dtype.kind in kinds for kinds in ("biu", "f", "c"))
        whole = array.dtype.kind in "biu"
        check(alike or (whole and self.dtype.kind == "f"), "; an array is neither normalised nor quantised")
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(self.dtype)
            same = np.isinf(converted) == np.isinf(array)
            if whole:  # back in their own type too, since a comparison with a float rounds large integers
                same &= (converted == array) & (converted.astype(array.dtype) == array)
        check(same.all(), ", which cannot hold those values")
        return converted


def find(inputs: Sequence[Port], name: str) -> int:
    """The position of the input that the signature, the graph or the metadata calls `name`."""
    for names in zip(*((port.name, port.tensor_name, port.metadata.get("name")) for port in inputs)):
        if names.count(name) == 1:
            return names.index(name)
    raise InputError(f"the model has no input {name!r}; it has {[port.name for port in inputs]}")


class _Table:
    """A flatbuffer table whose fields go by their numbers in the schema.

    Tables can share their parts, so a small file could spell a huge tree: all reading draws on one `budget`.
    """

    def __init__(self, content: bytes, reference: int, budget: list[int]) -> None:
        self._table, self._budget = table.Table(content, reference), budget
        self._table.Pos = self._table.Indirect(reference)
        self._spend(4)

    def _spend(self, size: int) -> None:
        self._budget[0] -= size
        require(self._budget[0] >= 0, "it describes more than it holds")

    def _offset(self, number: int) -> int:
        return self._table.Offset(4 + 2 * number)

    def number(self, number: int, kind: str = "Uint8") -> Any:
        return self._table.GetSlot(4 + 2 * number, 0, getattr(number_types, f"{kind}Flags"))

    def vector(self, number: int, kind: str) -> np.ndarray:
        if not (offset := self._offset(number)):
            return np.zeros(0, np.uint8)
        self._spend(self._table.VectorLen(offset))
        return self._table.GetVectorAsNumpy(getattr(number_types, f"{kind}Flags"), offset)

    def text(self, number: int) -> str:
        return self.vector(number, "Uint8").tobytes().decode(errors="replace")

    def child(self, number: int) -> "_Table | None":
        offset = self._offset(number)
        return _Table(self._table.Bytes, self._table.Pos + offset, self._budget) if offset else None

    def children(self, number: int) -> list["_Table"]:
        if not (offset := self._offset(number)):
            return []
        start = self._table.Vector(offset)
        return [_Table(self._table.Bytes, start + 4 * i, self._budget) for i in range(self._table.VectorLen(offset))]


def parse(content: bytes, graph: int = 0) -> dict[str, Any]:
    """Plain data, with `inputs` and `outputs` in the order of that graph's. Raises `Invalid` if it is damaged."""
    require(content[4:8] == b"M001", "it lacks the identifier M001")
    try:
        root = _Table(content, 0, [4 * len(content)])
        texts = {"name": 0, "description": 1, "version": 2, "author": 4, "license": 5}
        graphs = root.children(3)[graph : graph + 1]
        return {
            **{key: root.text(number) for key, number in texts.items()},
            "inputs": [_tensor(tensor) for own in graphs for tensor in own.children(2)],
            "outputs": [_tensor(tensor) for own in graphs for tensor in own.children(3)],
            "files": _files(root, 6) + [file for own in graphs for file in _files(own, 4)],
        }
    except (struct.error, TypeError, ValueError):
        raise Invalid("an offset in it points outside it") from None


def _files(owner: _Table, number: int) -> list[dict[str, str]]:
    return [
        {"name": file.text(0), "kind": _FILE_KINDS.get(file.number(2), "other"), "locale": file.text(3)}
        for file in owner.children(number)
    ]


def _tensor(tensor: _Table) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": tensor.text(0), "description": tensor.text(1), "files": _files(tensor, 6)}
    if (content := tensor.child(3)) and (properties := content.child(1)):
        facts |= _content(_CONTENTS.get(content.number(0), "other"), properties)
    for unit in tensor.children(4):
        kind, options = unit.number(0), unit.child(1)
        if options and kind == _NORMALIZATION:
            facts |= {"mean": options.vector(0, "Float32").tolist(), "std": options.vector(1, "Float32").tolist()}
        elif options and kind == _CALIBRATION:
            transform = _TRANSFORMS.get(options.number(0), "other")
            facts["calibration"] = {"transform": transform, "default_score": options.number(1, "Float32")}
        elif options and kind == _THRESHOLD and math.isfinite(threshold := options.number(0, "Float32")):
            facts["threshold"] = threshold
    return facts


def _content(kind: str, properties: _Table) -> dict[str, Any]:
    facts: dict[str, Any] = {"content": kind}
    if kind == "image" and (size := properties.child(1)):
        facts["size"] = [size.number(0, "Uint32"), size.number(1, "Uint32")]
    elif kind == "boxes":
        facts["order"] = properties.vector(0, "Uint32").tolist() or [0, 1, 2, 3]
        require(sorted(facts["order"]) == [0, 1, 2, 3], "the order of a box is no permutation of 0 to 3")
        facts |= {"form": _BOX_KINDS.get(properties.number(1), "corners"), "in_pixels": properties.number(2) == 1}
    elif kind == "audio":
        facts |= {"sample_rate": properties.number(0, "Uint32"), "channels": properties.number(1, "Uint32")}
    return facts


def open_archive(file: IO[bytes], what: str) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise LimitError(f"{what} uses a compression other than deflate, whose size cannot be bounded")
    enforce("archive_bytes", sum(member.file_size for member in archive.infolist()), what + " unpacks to {} bytes")
    return archive


def packed_files(model: memoryview) -> dict[str, bytes]:
    """The files in the archive that is appended to a model. Raises `Invalid` if it is damaged."""
    if b"PK\x05\x06" not in bytes(model[-_ZIP_END:]) or not zipfile.is_zipfile(file := io.BytesIO(model)):
        return {}
    try:
        with open_archive(file, "the model's archive") as archive:
            return {member.filename: archive.open(member).read(member.file_size) for member in archive.infolist()}
    except (LimitError, MemoryError):
        raise
    except Exception as error:  # zipfile and zlib have many kinds
        raise Invalid(str(error)) from None
