"""ZIP archives, within a limit on their size: the one that is appended to a model, and .npz files."""

import io
import zipfile
from typing import IO

from tflrun.core.limits import enforce
from tflrun.errors import Invalid, LimitError

_ZIP_END = 22 + 0xFFFF  # the last record of an archive starts within this many bytes of its end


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
