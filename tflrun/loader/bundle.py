"""Files that hold models among other parts: LiteRT-LM's .litertlm bundles and MediaPipe's .task archives."""

import io
import mmap
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from flatbuffers.number_types import Uint8Flags, Uint64Flags
from flatbuffers.table import Table

from tflrun.core.limits import enforce
from tflrun.errors import Invalid, ModelError, require
from tflrun.loader import schema

MODEL, METADATA, SENTENCEPIECE, TOKENIZER_JSON = "model", "metadata", "SentencePiece tokeniser", "JSON tokeniser"
EXECUTOR_METADATA = "executor metadata"
_SECTION_KINDS = {3: MODEL, 4: SENTENCEPIECE, 5: METADATA, 6: TOKENIZER_JSON, 7: "weights", 9: EXECUTOR_METADATA}
_MEMBER_KINDS = {"METADATA": METADATA, "TOKENIZER_MODEL": SENTENCEPIECE}
_MAGIC, _MAJOR_VERSION, _STRING_VALUE = b"LITERTLM", 1, 9
_PREAMBLE = struct.Struct("<8sI12xQ")  # the magic, the major version and the end of the header, which follows
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # of a member of a ZIP archive: its magic and the sizes of two fields
_ZIP = re.compile(rb"\0{0,64}PK\x03\x04")  # MediaPipe pads an archive to align its first member
_MOST_ENTRIES, _MOST_NAME_BYTES, _MOST_DEPTH = 256, 256, 2


@dataclass(frozen=True, eq=False)
class Part:
    """`content` is a view of the file, unless an archive has compressed it."""

    name: str
    kind: str
    content: memoryview


def is_litertlm(content: bytes | mmap.mmap | memoryview) -> bool:
    return content[:8] == _MAGIC


def is_bundle(content: bytes | mmap.mmap | memoryview) -> bool:
    return content[4:8] != b"TFL3" and (is_litertlm(content) or bool(_ZIP.match(content[:68])))


def parts(content: bytes | mmap.mmap, origin: str) -> list[Part]:
    try:
        return list(_sections(memoryview(content)) if is_litertlm(content) else _members(content))
    except Invalid as error:
        raise ModelError(f"{origin} is a bundle that cannot be read: {error}") from None


def inflate(content: memoryview, size: int, window: int = zlib.MAX_WBITS) -> bytes:
    enforce("archive_bytes", size, "a part of the bundle unpacks to {} bytes")
    try:
        unpacked = zlib.decompressobj(window).decompress(content, size + 1)
    except zlib.error as error:
        raise Invalid(f"a compressed part is damaged ({error})") from None
    require(len(unpacked) == size, "a compressed part is not as long as it claims")
    return unpacked


def _require_length(content: memoryview, end: int) -> None:
    require(end <= len(content), f"it is cut off after {len(content):,} bytes and needs at least {end:,}")


def _sections(content: memoryview) -> Iterator[Part]:
    _require_length(content, _PREAMBLE.size)
    _, major, header_end = _PREAMBLE.unpack_from(content)
    require(major == _MAJOR_VERSION, f"its format has version {major}, and tflrun reads version {_MAJOR_VERSION}")
    _require_length(content, header_end)
    header = content[_PREAMBLE.size : header_end]
    try:
        root = Table(header, struct.unpack_from("<I", header)[0])
        sections = [
            (_name(x), x.GetSlot(6, 0, Uint64Flags), x.GetSlot(8, 0, Uint64Flags), x.GetSlot(10, 0, Uint8Flags))
            for x in _tables(_table(root, 6), 4)
        ]
    except (struct.error, TypeError, IndexError, ValueError, OverflowError):
        raise Invalid("its header is damaged") from None
    _require_length(content, max((end for _, _, end, _ in sections), default=0))
    for name, begin, end, number in sections:
        kind = _SECTION_KINDS.get(number, "other")
        yield Part(_short(name) or kind, kind, content[begin:end])


def _table(table: Table, slot: int) -> Table:
    require(offset := table.Offset(slot), "its header is damaged")
    return Table(table.Bytes, table.Indirect(table.Pos + offset))


def _tables(table: Table, slot: int) -> list[Table]:
    count = table.VectorLen(offset) if (offset := table.Offset(slot)) else 0
    require(count <= _MOST_ENTRIES, f"its header lists {count:,} entries")
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * i)) for i in range(count)]


def _string(table: Table) -> str:
    """The first field, which is a key or a StringValue's value."""
    if not (offset := table.Offset(4)):
        return ""
    start = table.Vector(offset)
    return schema.text(bytes(table.Bytes[start : start + min(table.VectorLen(offset), _MOST_NAME_BYTES)]))


def _name(section: Table) -> str:
    pairs = (pair for pair in _tables(section, 4) if pair.GetSlot(6, 0, Uint8Flags) == _STRING_VALUE)
    return next((_string(_table(pair, 8)) for pair in pairs if _string(pair) == "model_type"), "")


def _short(name: str) -> str:
    """Both formats name a language model's parts so, as in TF_LITE_PREFILL_DECODE."""
    return name[8:].lower() if name.lower().startswith("tf_lite_") else name


def _members(content: bytes | mmap.mmap, prefix: str = "", depth: int = 1) -> Iterator[Part]:
    file: Any = content if isinstance(content, mmap.mmap) else io.BytesIO(content)  # neither is a copy
    try:
        listed = zipfile.ZipFile(file).infolist()
    except Exception as error:  # zipfile has many kinds
        raise Invalid(f"the zip archive is cut off or damaged ({error})") from None
    view, unpacked = memoryview(content), sum(x.file_size for x in listed if x.compress_type or _is_archive(x))
    enforce("archive_bytes", unpacked, "the archive unpacks to {} bytes")
    for member in listed:
        name, data = prefix + _short(member.filename), _member(view, member)
        if _is_archive(member) and depth < _MOST_DEPTH:  # as a gesture recogniser holds a hand landmarker
            require(sum(map(_is_archive, listed)) <= 8, "it holds too many archives")
            yield from _members(bytes(data), name + "/", depth + 1)
        elif not name.endswith("/"):
            yield Part(name, MODEL if data[4:8] == b"TFL3" else _MEMBER_KINDS.get(member.filename, "other"), data)


def _is_archive(member: zipfile.ZipInfo) -> bool:
    return member.filename.endswith(".task")


def _member(archive: memoryview, member: zipfile.ZipInfo) -> memoryview:
    start = member.header_offset + _LOCAL_HEADER.size
    require(_LOCAL_HEADER.size <= start <= len(archive), f"{member.filename!r} lies outside the archive")
    magic, *sizes = _LOCAL_HEADER.unpack_from(archive, member.header_offset)
    require(magic == b"PK\x03\x04", f"the entry of {member.filename!r} is damaged")
    require(not member.flag_bits & 1, f"{member.filename!r} is encrypted")
    start += sum(sizes)
    _require_length(archive, end := start + member.compress_size)
    if member.compress_type == zipfile.ZIP_STORED:
        return archive[start:end]
    require(member.compress_type == zipfile.ZIP_DEFLATED, f"{member.filename!r} has a compression other than deflate")
    return memoryview(inflate(archive[start:end], member.file_size, -zlib.MAX_WBITS))
