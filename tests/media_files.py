"""Sounds and videos for tests, written by PyAV."""

import av
import numpy as np


def write_sound(path, samples, rate=8000, codec=None):
    """`samples` are [time] or [time, 2], from -1 to 1."""
    with av.open(str(path), "w") as container:
        _add_sound(container, samples, rate, codec or container.default_audio_codec)()
    return path


def write_video(path, frames, codec="h264", rate=10, sound=None, rotation=0, options=None, **muxer):
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, rate, options or {})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"ffv1": "bgr0", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        write = _add_sound(container, sound, 8000, "aac") if sound is not None else None
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode(None))
        if write:
            write()
    return path


def _add_sound(container, samples, rate, codec):
    layout = "stereo" if np.ndim(samples) == 2 else "mono"
    stream = container.add_stream(codec, rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(np.int16(np.reshape(samples, (1, -1)) * 32768), "s16", layout)
    frame.sample_rate, frame.pts = rate, 0
    return lambda: container.mux([*stream.encode(frame), *stream.encode(None)])
