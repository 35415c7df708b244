"""The sound or the video of a media file, decoded by PyAV up to its end or its first damage."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from tflrun.errors import InputError
from tflrun.tasks.media.truncation import is_truncated

# FFmpeg's demuxers for files that hold their own data. Playlists and scripts (hls, dash, concat, sdp) name others.
_DEMUXERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,nut,dv,ivf,h264,hevc,yuv4mpegpipe,"
    "wav,w64,flac,mp3,ogg,aac,aiff,caf,au,amr,wv,ape,ac3,eac3"
)
_LOCAL_ONLY = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
_LENIENT_VERSION = 19  # of PyAV, which from then on takes tags that are not UTF-8, and has no option for it
_SLACK_SECONDS = 0.15  # by which the times in an intact file may disagree
_B_FRAME, _MOST_B_FRAMES = 3, 16  # FFmpeg's number for that type; the most in a row
_USUAL_RATE = 25  # frames a second, where a file gives no times
_TAG = re.compile(rb"ID3[\2-\4]\0|APETAGEX")  # it stands between MP3 files that were joined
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
    av = pyav()
    lenient = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < _LENIENT_VERSION else {}
    return av.open(nameless, "r", container_options=_LOCAL_ONLY, buffer_size=1 << 18, **lenient)


def best_stream(container: Any, kind: str) -> Any:
    """The "video" or "audio" stream that a player would choose, or None. An album's cover is no video."""
    stream = container.streams.best(kind)
    return None if stream is None or stream.disposition & type(stream.disposition).attached_pic else stream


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
        self._format = container.format.name.partition(",")[0]
        self._truncated = is_truncated(file, self._format)
        self._unit = float(stream.time_base)
        length = stream.duration * self._unit if stream.duration else (container.duration or 0) / 1e6
        self.duration: float | None = length or None
        # FLAC states its length, and MP3 in the header that gives its encoder's delay. Others may be estimates.
        self._states_length = self._format == "flac" or (self._format == "mp3" and bool(stream.start_time))
        self.damage: str | None = None
        self._last_packet = 0  # the latest time of presentation so far, in `_unit`
        stream.codec_context.thread_type = "AUTO" if self._is_video else "NONE"
        if stream.codec_context.name == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}

    def __iter__(self) -> Iterator[Timed]:
        """A decoder conceals what it cannot read, and a model would answer for that, so the first damage ends it."""
        latest, end, waiting = 0, 0.0, list[Timed]()
        for number, timed in enumerate(self._timed()):
            frame = timed.frame
            if frame.is_corrupt or (number and timed.gap > self._longest_gap(timed)):
                self.damage = self.damage or DAMAGED
                return
            latest, end = max(latest, frame.pts or 0), timed.end
            waiting.append(timed)
            if not self._is_video or frame.pict_type != _B_FRAME or len(waiting) > _MOST_B_FRAMES:
                yield from waiting  # a B-frame is only as sound as the frame after it
                waiting.clear()
        if self._is_video and (self._last_packet - latest) * self._unit > _SLACK_SECONDS:
            self.damage = self.damage or DAMAGED  # PyAV hides errors in the frames that its threads still hold
        if self._states_length and end + _SLACK_SECONDS < (self.duration or 0):
            self.damage = self.damage or CUT_OFF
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
        frames = dropwhile(lambda x: x.is_corrupt and not x.key_frame, self._decoded())  # a capture begins anywhere
        for frame in frames:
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
                if self._format == "mp3" and _TAG.search(bytes(packet)):
                    self._states_length = False
                    continue
                if self._is_video or next(packets, None) is not None:  # a sound's last packet may be any trailer
                    self.damage = DAMAGED
                break
            started = started or bool(frames)
            yield from frames
        with suppress(error):
            yield from codec.decode(None)

    def _packets(self) -> Iterator[Any]:
        """The stream's packets, as far as they are whole."""
        # FFmpeg also flags the short last packet of PCM, and a whole one where the segments of a broadcast are joined.
        trusts_flag = self._format != "mpegts" and "pcm" not in self.stream.codec_context.name
        packets = (packet for packet in self._container.demux(self.stream) if packet.size)
        try:
            for packet in packets:
                if packet.is_corrupt and trusts_flag:
                    self.damage = CUT_OFF if next(packets, None) is None else DAMAGED
                    return
                if packet.pts is not None and not packet.is_discard:
                    self._last_packet = max(self._last_packet, packet.pts)
                yield packet
        except pyav().FFmpegError:
            self.damage = DAMAGED
        self.damage = CUT_OFF if self._truncated else self.damage
