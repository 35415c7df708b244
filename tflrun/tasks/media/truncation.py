"""Whether a media file lacks its end. FFmpeg reads what is there, and mostly does not say."""

import io
import struct
from typing import IO

PIPED_SIZE = 0x7FFF0000  # a program that writes RIFF to a pipe puts at least this in place of a size
_OGG_PAGE = 65307  # the most bytes
_SEGMENT = b"\x18\x53\x80\x67"  # Matroska's element that holds all others


def is_truncated(file: IO[bytes], form: str) -> bool:
    """`form` is FFmpeg's name for the format. False if that has no way to tell. The file's position stays."""
    position, size = file.tell(), file.seek(0, io.SEEK_END)

    def read(offset: int, count: int) -> bytes:
        file.seek(offset)
        return file.read(count).ljust(count, b"\0")

    try:
        if form in ("wav", "avi", "aiff"):
            return size + 1 < 8 + int.from_bytes(read(4, 4), "big" if form == "aiff" else "little") < PIPED_SIZE
        if form == "mpegts":  # by the sizes that its packets can have
            return read(0, 1) == b"G" and all(size % packet for packet in (188, 204))
        if form == "ogg":  # a whole stream's last page has a flag
            end = read(max(size - _OGG_PAGE, 0), min(size, _OGG_PAGE))
            page = end[end.rfind(b"OggS\0") :].ljust(27, b"\0")
            return not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
        if form == "matroska" and (at := (start := read(0, 256)).find(_SEGMENT, 0, 200) + 4) > 3:
            width = 9 - start[at].bit_length()  # of a size, whose bits are all set if it is unknown
            length = int.from_bytes(start[at : at + width]) & (unknown := 2 ** (7 * width) - 1)
            return length != unknown and at + width + length > size
        offset, name = 0, b""
        while form == "mov" and offset < size:
            length, name, long_length = struct.unpack(">I4sQ", read(offset, 16))
            if (length := long_length if length == 1 else length) < 8:
                break
            offset += length
        return offset > size and name in (b"mdat", b"moof")
    finally:
        file.seek(position)
