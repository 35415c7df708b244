"""How loading and planning grow with the number of operators: `python -m tools.bench_scaling`."""

import time

import numpy as np

from tflrun import Interpreter
from tflrun.kernels.target import Capabilities, Target
from tflrun.passes.specialize import specialize
from tflrun.schedule import plan_graph
from tools.builder import Builder, Tensor, const

CAPS = Capabilities(compute_units=132, local_bytes=48 << 10, one_launch=True)
WEIGHTS = const(np.eye(16), "float32")


def chain(builder, x, count):
    for _ in range(count):
        x = builder.op("TANH", [x])
    return x


def residual(builder, x, count):
    for _ in range(count // 2):
        x = builder.op("ADD", [x, builder.op("FULLY_CONNECTED", [x, WEIGHTS, None])])
    return x


def wide(builder, x, count):
    return builder.op("CONCATENATION", [builder.op("SOFTMAX", [x], beta=1.0) for _ in range(count - 1)], axis=0)


def long_lived(builder, x, count):
    for early in [x := builder.op("SOFTMAX", [x], beta=1.0) for _ in range(count // 2)][::-1]:
        x = builder.op("ADD", [x, early])
    return x


def seconds(shape, count):
    builder = Builder()
    content = builder.finish(shape(builder, builder.input(Tensor("float32", (4, 16))), count))
    start = time.process_time()
    session = Interpreter(model_content=content, device="numpy")._session
    loaded = time.process_time()
    plan_graph(specialize(session.linked.graph, session.shapes, {}).graph, Target(CAPS), session.backend.settings)
    return loaded - start, time.process_time() - loaded


if __name__ == "__main__":
    print("| Graph | Loading, 1,000 | 10,000 | Planning, 1,000 | 10,000 |\n|---|---|---|---|---|")
    for shape in (chain, residual, wide, long_lived):
        (load, plan), (more_load, more_plan) = (seconds(shape, count) for count in (1_000, 10_000))
        print(
            f"| {shape.__name__.replace('_', '-')} | {load:.2f} | {more_load:.2f} | {plan:.2f} | {more_plan:.2f} |",
            flush=True,
        )
