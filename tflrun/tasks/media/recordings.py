"""Files that last for some time: which reader takes one, and opening it again to go through all of it."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tflrun.core.files import reading
from tflrun.errors import InputError
from tflrun.tasks.media import containers, pictures, sounds, videos, wav

SOUND, VIDEO, ANIMATION = "audio", "video", "animation"  # the first two are also FFmpeg's kinds of stream


@dataclass(frozen=True)
class Recording:
    """A file, and the input that it goes to."""

    kind: str
    path: Path
    content: bytes | None  # if the path cannot be read again, as a pipe's
    position: int

    def file(self) -> IO[bytes]:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """A `sounds.Sound` or a `videos.Video`."""
        what = str(self.path)
        with ExitStack() as stack:
            with reading(what):
                file = stack.enter_context(self.file())
                source: Any = wav.Wav.open(file)
                if self.kind == ANIMATION and (picture := pictures.opened(file)):
                    source = videos.Animation(picture, what)
                elif not source:
                    container = stack.enter_context(containers.open_container(file))
                    source = decoded(file, container, self.kind, what)
            yield source


def decoded(file: IO[bytes], container: Any, kind: str, what: str) -> Any:
    track = containers.Track(file, container, kind)
    return sounds.Decoded(track) if kind == SOUND else videos.Decoded(track, what)


def open_container(file: IO[bytes], what: str) -> Any:
    """For a file that no other reader takes. If PyAV does not either, the error says what the file is."""
    import filetype

    file.seek(0)
    kind = filetype.guess(file.read(8192))
    known = f"{what}: its format is {kind.extension.upper()} ({kind.mime})" if kind else None
    if kind and kind.mime.startswith(("audio/", "video/")):
        containers.pyav(f"cannot read {known}, which")
        with reading(f"{known}, but it is damaged or incomplete"):
            return containers.open_container(file)
    advice = ""
    if not kind:
        try:
            av = containers.pyav("; a video or a compressed sound")
        except InputError as error:
            advice = str(error)
        else:
            with suppress(av.FFmpegError, OSError, ValueError):
                return containers.open_container(file)
            advice = ", nor a video or a sound that holds its own data"
    with reading(known or f"{what} as a picture, sound or array"):
        raise ValueError(f"it is no PNG, JPEG, BMP, WebP, AVIF, GIF, TIFF, PPM, WAV, .npy or .npz file{advice}")
