"""Latency of Keras layers that become WHILE loops, beside LiteRT at the best of 1, 4 and 16 threads.

python -m tools.bench_loops FOLDER --device gpu    # models that the folder lacks are converted with TensorFlow
"""

from pathlib import Path

import click
import numpy as np

from tflrun import Interpreter
from tflrun.perf.timing import caller, median_latency

MODELS = {  # an input, and the layers behind it
    "lstm": ((1, 200, 40), "float32", lambda layers: [layers.LSTM(128, return_sequences=True)]),
    "lstm_masked": (
        (1, 200),
        "int32",
        lambda layers: [layers.Embedding(1000, 32, mask_zero=True), layers.LSTM(64, return_sequences=True)],
    ),
    "gru_all": ((1, 300, 40), "float32", lambda layers: [layers.GRU(128, return_sequences=True)]),
    "gru_last": ((1, 300, 40), "float32", lambda layers: [layers.GRU(128)]),
}


def converted(name):
    import tensorflow as tf

    shape, dtype, layers = MODELS[name]
    model = tf.keras.Sequential([tf.keras.Input(batch_shape=shape, dtype=dtype), *layers(tf.keras.layers)])
    return tf.lite.TFLiteConverter.from_keras_model(model).convert()


def feeds_for(interpreter):
    (detail,), random = interpreter.get_input_details(), np.random.default_rng(0)
    return [[np.abs(random.normal(0, 2, detail["shape"])).astype(detail["dtype"])] for _ in range(3)]


def opened(kind, path, **options):
    interpreter = kind(model_path=str(path), **options)
    interpreter.allocate_tensors()
    return interpreter


def litert_microseconds(path, feeds):
    from ai_edge_litert import interpreter as litert

    return min(median_latency(caller(opened(litert.Interpreter, path, num_threads=n)), feeds, 20) for n in (1, 4, 16))


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--device", default="gpu")
def main(folder, device):
    folder.mkdir(parents=True, exist_ok=True)
    click.echo("| Model | tflrun µs | LiteRT µs |\n|---|---|---|")
    for name in MODELS:
        if not (path := folder / f"{name}.tflite").exists():
            path.write_bytes(converted(name))
        feeds = feeds_for(interpreter := opened(Interpreter, path, device=device))
        ours = median_latency(caller(interpreter), feeds, 200)
        click.echo(f"| {name} | {ours:,.0f} | {litert_microseconds(path, feeds):,.0f} |")


if __name__ == "__main__":
    main()
