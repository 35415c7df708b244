"""The sound or the video of a media file, decoded by PyAV up to its end or its first damage."""

import io
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from tflrun.errors import InputError

# FFmpeg's demuxers for files that hold their own data. Playlists and scripts (hls, dash, concat, sdp) name others.
_DEMUXERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,nut,dv,ivf,h264,hevc,yuv4mpegpipe,"
    "wav,w64,flac,mp3,ogg,aac,aiff,caf,au,amr,wv,ape,ac3,eac3"
)
_LOCAL_ONLY = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
_STATE_LENGTH = {"mov", "matroska", "flv", "flac", "aiff"}  # the durations of the others may be estimates
_SLACK_SECONDS = 0.15  # by which a whole file's packets may end before its duration
_B_FRAME, _MOST_B_FRAMES = 3, 16  # FFmpeg's number for that type; the most in a row
_USUAL_RATE = 25  # frames a second, where a file gives no times
_OGG_PAGE = 65307  # the most bytes
PIPED_SIZE = 0x7FFF0000  # a program that writes RIFF to a pipe puts at least this in place of a size
CUT_OFF, DAMAGED = "is cut off", "is damaged"


def pyav(purpose: str = "decoding") -> Any:
    try:
        import av
    except ImportError:
        raise InputError(f"{purpose} needs PyAV: pip install 'tflrun[media]'") from None
    return av


def open_container(file: IO[bytes]) -> Any:
    """FFmpeg gets the file without its name, so it goes by the content, and may open nothing itself."""
    file.seek(0)
    nameless = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
    return pyav().open(nameless, "r", container_options=_LOCAL_ONLY, metadata_errors="replace", buffer_size=1 << 18)


def best_stream(container: Any, kind: str) -> Any:
    """The "video" or "audio" stream that a player would choose, or None. An album's cover is no video."""
    stream = container.streams.best(kind)
    return None if stream is None or stream.disposition & type(stream.disposition).attached_pic else stream


def _is_short(file: IO[bytes]) -> bool:
    """Whether a RIFF or an Ogg file lacks its end. FFmpeg takes their durations from what is there."""
    position, size = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(0)
    start, _ = file.read(8), file.seek(max(size - _OGG_PAGE, 0))
    end, _ = file.read(), file.seek(position)
    if start.startswith(b"RIFF"):
        return size + 1 < 8 + int.from_bytes(start[4:], "little") < PIPED_SIZE
    page = end[end.rfind(b"OggS\0") :].ljust(27, b"\0")
    return start.startswith(b"OggS") and not (
        page[5] & 4 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
    )


class Timed(NamedTuple):
    """One of PyAV's frames. Its times are in seconds from the track's first frame."""

    frame: Any
    start: float
    end: float
    gap: float  # since the end of the frame before


class Track:
    """The "video" or the "audio" of a file. After its frames, `damage` is CUT_OFF or DAMAGED if they ended early."""

    def __init__(self, file: IO[bytes], container: Any, kind: str) -> None:
        if (stream := best_stream(container, kind)) is None:
            raise ValueError(f"it has no {kind} track")
        if stream.codec_context is None:
            raise ValueError(f"PyAV has no decoder for its {kind} track")
        self.stream, self._container, self._is_video = stream, container, kind == "video"
        self._format, self._is_short = container.format.name.partition(",")[0], _is_short(file)
        self._unit = float(stream.time_base)
        self._has_own_length = self._format == "mov" and bool(stream.duration)  # other tracks, or chapters, may go on
        length = stream.duration * self._unit if self._has_own_length else (container.duration or 0) / 1e6
        self.duration: float | None = length or None
        self.damage: str | None = None
        self._last_shown = 0.0  # the time of the latest frame that has a packet
        stream.codec_context.thread_type = "AUTO" if self._is_video else "NONE"
        if stream.codec_context.name == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}

    def __iter__(self) -> Iterator[Timed]:
        """A decoder conceals what it cannot read, and a model would answer for that, so the first damage ends it."""
        latest, waiting = 0.0, list[Timed]()
        for number, timed in enumerate(self._timed()):
            frame = timed.frame
            if frame.is_corrupt or (number and timed.gap > self._longest_gap(timed)):
                self.damage = self.damage or DAMAGED
                return
            latest = max(latest, (frame.pts or 0) * self._unit)
            waiting.append(timed)
            if not self._is_video or frame.pict_type != _B_FRAME or len(waiting) > _MOST_B_FRAMES:
                yield from waiting  # a B-frame is only as sound as the frame after it
                waiting.clear()
        if self._is_video and latest + _SLACK_SECONDS < self._last_shown:
            self.damage = self.damage or DAMAGED  # PyAV hides errors in the frames that its threads still hold
        yield from () if self.damage else waiting

    def _longest_gap(self, timed: Timed) -> float:
        """Behind a cut, reordered video frames lack their neighbours. FLAC's and Ogg's damage is skipped."""
        if self._is_video:
            return (timed.end - timed.start) / 2 if self.damage else math.inf
        return {"flac": 0.001, "ogg": _SLACK_SECONDS}.get(self._format, math.inf)

    def _timed(self) -> Iterator[Timed]:
        """A frame without a time follows the last. So does one whose clock starts anew, as where files were joined."""
        video, origin, start, end = self._is_video, None, -1.0, 0.0
        usual = 1 / float(self.stream.guessed_rate or _USUAL_RATE) if video else 0
        for frame in dropwhile(
            lambda x: x.is_corrupt and not x.key_frame, self._decoded()
        ):  # a capture begins anywhere
            ticks = frame.dts if video and self._format == "avi" else frame.pts  # AVI stores no times of presentation
            if ticks is not None and (origin is None or ticks * self._unit - origin <= start):
                origin = ticks * self._unit - end
            start, previous = end if ticks is None or origin is None else ticks * self._unit - origin, end
            end = start + (frame.duration * self._unit or usual if video else frame.samples / frame.sample_rate)
            yield Timed(frame, start, end, start - previous)

    def _decoded(self) -> Iterator[Any]:
        error, codec, packets, started = pyav().FFmpegError, self.stream.codec_context, self._packets(), False
        for packet in packets:
            try:
                frames = codec.decode(packet)
            except error:
                if not started:
                    continue
                if self._is_video or next(packets, None) is not None:  # behind the last sound there may be a tag
                    self.damage = DAMAGED
                break
            started = started or bool(frames)
            yield from frames
        with suppress(error):
            yield from codec.decode(None)

    def _packets(self) -> Iterator[Any]:
        """The stream's packets, as far as they are whole."""
        container, av = self._container, pyav()
        reached = longest = 0.0  # over the streams that `duration` is of
        try:
            for packet in container.demux():
                stream, time = packet.stream, packet.dts if packet.pts is None else packet.pts
                if not packet.size:
                    continue
                own = stream is self.stream
                if own and packet.is_corrupt and "pcm" not in stream.codec_context.name:
                    self.damage = DAMAGED if any(other.size for other in container.demux(stream)) else CUT_OFF
                    break
                if time is not None and (own or not self._has_own_length):
                    unit = self._unit if own else float(stream.time_base)
                    seconds = (packet.duration or 0) * unit
                    reached, longest = max(reached, time * unit + seconds), max(longest, seconds)
                    if own and self._is_video and packet.pts is not None and not packet.is_discard:
                        self._last_shown = max(self._last_shown, time * unit)
                if own:
                    yield packet
        except av.FFmpegError:
            self.damage = DAMAGED
        early = self._states_length() and reached + min(longest, 1) + _SLACK_SECONDS < (self.duration or 0)
        if early or self._is_short:
            self.damage = self.damage or CUT_OFF

    def _states_length(self) -> bool:
        """An MP3 file does so in the header that also gives its encoder's delay."""
        return self._format in _STATE_LENGTH or (self._format == "mp3" and bool(self.stream.start_time))
