"""A 720p video through a detector and an hour of sound through a classifier, beside the usual loops and decoding alone.

python -m tools.bench_media YOLO.tflite YAMNET.tflite --photo PHOTO.jpg --speech SPEECH.wav --device gpu
"""

import json
import subprocess
import sys
import time
import wave
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import click
import numpy as np
from PIL import Image

import tflrun
from tflrun.bulk.pool import cores
from tflrun.tasks.media.pixels import layout

SIZE, FPS, RATE = (1280, 720), 30, 16000
THREADS = 1, 2, 4, 8, 16


def write_clip(path, photo, seconds):
    """A pan over the photo with a camera's grain, in H.264 at about 4 Mbit/s. Four seconds are encoded, and repeat."""
    wide = np.asarray(Image.open(photo).convert("RGB").resize((SIZE[0] + 4 * FPS * 2, SIZE[1])))
    grain = np.random.default_rng(0).integers(0, 8, (SIZE[1] + 4 * FPS, SIZE[0], 1), np.uint8)
    wide, packets = np.minimum(wide, 247), []
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", FPS, {"preset": "veryfast", "g": "60"}, width=SIZE[0], height=SIZE[1])
        stream.bit_rate, stream.thread_type = 4_000_000, "AUTO"
        for i in range(4 * FPS):
            pixels = wide[:, 2 * i : 2 * i + SIZE[0]] + grain[i : i + SIZE[1]]
            packets += stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))
        stored = [(bytes(x), x.pts, x.dts, x.is_keyframe, x.time_base) for x in packets + stream.encode(None)]
        for i in range(round(seconds * FPS)):
            content, pts, dts, key, unit = stored[i % len(stored)]
            packet, shift = av.Packet(content), round(i // len(stored) * 4 / unit)
            packet.stream, packet.time_base, packet.is_keyframe = stream, unit, key
            packet.pts, packet.dts, packet.duration = pts + shift, dts + shift, round(1 / FPS / unit)
            container.mux(packet)


def write_recording(path, speech, seconds):
    """16-bit mono WAV at 16 kHz: the speech, a tone and noise, over and over."""
    converter = av.AudioResampler("s16", "mono", RATE)
    spoken = [x.to_ndarray()[0] for frame in av.open(speech).decode(audio=0) for x in converter.resample(frame)]
    others = 8000 * np.sin(np.arange(2 * RATE) / 3), np.random.default_rng(0).normal(0, 2000, 2 * RATE)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.resize(np.concatenate([*spoken, *others]).astype("<i2"), round(seconds * RATE)))


def frames(path):
    with av.open(str(path)) as container:
        container.streams.video[0].thread_type = "AUTO"
        yield from container.decode(video=0)


def pictures(path, spec):
    """The model's inputs, resized by FFmpeg, which is faster than Pillow."""
    axes, scaler = layout(spec), av.video.reformatter.VideoReformatter()
    for frame in frames(path):
        pixels = scaler.reformat(frame, spec.shape[axes.columns], spec.shape[axes.rows], "rgb24").to_ndarray()
        yield spec.stored((pixels.transpose(2, 0, 1) if axes.channels_first else pixels)[None] / np.float32(255))


def windows(path, spec):
    converter = av.AudioResampler("flt", "mono", RATE, max(spec.shape))
    for frame in sound_frames(path):
        yield from (window.to_ndarray().reshape(spec.shape) for window in converter.resample(frame))


def usual_loop(model, inputs, budget):
    """Inputs a second through LiteRT, with its best number of threads. It neither decodes nor writes the answers."""
    from ai_edge_litert.interpreter import Interpreter

    def rate(threads, seconds):
        interpreter = Interpreter(str(model), num_threads=threads)
        interpreter.allocate_tensors()
        source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
        for count, array in enumerate(inputs()):  # the first is a warm-up
            interpreter.set_tensor(source, array)
            interpreter.invoke()
            interpreter.get_tensor(result)
            if not count:
                start = time.perf_counter()
            elif time.perf_counter() > start + seconds:
                break
        return count / (time.perf_counter() - start)

    counts = [threads for threads in THREADS if threads <= cores()]
    threads = max(counts, key=lambda threads: rate(threads, budget / 2 / len(counts)))
    return rate(threads, budget / 2), threads


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(model, path, inputs, decode, call, device, budget):
    """tflrun's command runs twice: its first run may have to fill the caches of plans and kernels."""
    output = path.with_suffix(".jsonl")
    command = [sys.executable, "-m", "tflrun", model, path, "--output", output, "--device", device]
    first, second = (timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)) for _ in range(2))
    count, predictor = len(output.read_text().splitlines()), tflrun.Predictor(model, device=device)
    seconds = {"first_command": first, "command": second}
    seconds |= {name: timed(lambda: call(predictor, path)) for name in ("first_call", "call")}
    rate, threads = usual_loop(model, lambda: inputs(path, predictor.feeder.inputs[0]), budget)
    usual, decoding = count / rate, timed(lambda: deque(decode(path), 0))
    figures = {"model": Path(model).name, "answers": count, "batch_size": predictor.batch_size}
    figures |= {"usual_s": usual, "usual_threads": threads, "decoding_alone_s": decoding}
    for name, own in seconds.items():
        figures[name] = {"s": own, "speedup": usual / own, "share_of_decoding_speed": decoding / own}
    return figures


def answer_frames(predictor, path):
    scaler = av.video.reformatter.VideoReformatter()
    deque(predictor.predict_many(scaler.reformat(x, format="rgb24").to_ndarray() for x in frames(path)), 0)


def answer_windows(predictor, path):
    predictor({"path": [path]})


def sound_frames(path):
    with av.open(str(path)) as container:
        yield from container.decode(audio=0)


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--photo", type=click.Path(exists=True), help="For models of pictures.")
@click.option("--speech", type=click.Path(exists=True), help="For models of sound at 16 kHz.")
@click.option("--video-seconds", default=60.0, show_default=True)
@click.option("--sound-seconds", default=3600.0, show_default=True)
@click.option("--peer-seconds", default=20.0, show_default=True, help="The usual loop's time is scaled up from these.")
@click.option("--device", default="auto")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the clip and the recording here, and reuse them.")
def main(models, photo, speech, video_seconds, sound_seconds, peer_seconds, device, keep):
    with TemporaryDirectory() as scratch:
        clip, recording = (Path(keep or scratch, name) for name in ("clip.mp4", "recording.wav"))
        if photo and not clip.exists():
            write_clip(clip, photo, video_seconds)
        if speech and not recording.exists():
            write_recording(recording, speech, sound_seconds)
        for model in models:
            loaded = tflrun.load(model, device=device)
            of_pictures = layout(loaded.inputs[0]) is not None
            job = (
                (clip, pictures, frames, answer_frames)
                if of_pictures
                else (recording, windows, sound_frames, answer_windows)
            )
            if not job[0].exists():
                raise click.UsageError(f"{model} needs --{'photo' if of_pictures else 'speech'}")
            figures = compare(model, *job, device, peer_seconds)
            click.echo(json.dumps({"device": loaded.interpreter.device_name, "cores": cores(), **figures}))


if __name__ == "__main__":
    main()
