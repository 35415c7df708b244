"""How loading and planning grow with the number of operators: `python -m tools.bench_scaling`."""

import time

import numpy as np

from tflrun import Interpreter
from tflrun.compiler.plan import plan_graph
from tflrun.kernels.target import Capabilities, Target
from tflrun.perf.timing import caller
from tools.builder import Builder, Tensor, const

CAPS = Capabilities(compute_units=132, local_bytes=48 << 10, persistent=True)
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


def branches(builder, x, count):
    """Each IF depends on the one before and ends a stage, so planning is quadratic."""
    spec, flag = builder.specs[x], Tensor("bool")
    then, otherwise = (builder.subgraph([spec], lambda x, name=name: builder.op(name, [x])) for name in ("NEG", "COS"))
    for _ in range(count // 3):
        positive = builder.op("GREATER", [builder.op("SUM", [x, const([0, 1])]), const(0, "float32")], flag)
        x = builder.op("IF", [positive, x], spec.like(), then_subgraph_index=then, else_subgraph_index=otherwise)
    return x


def seconds(shape, count):
    builder = Builder()
    content = builder.finish(shape(builder, builder.input(Tensor("float32", (4, 16))), count))
    start = time.process_time()
    interpreter = Interpreter(model_content=content, device="numpy")
    session, loaded = interpreter.open_model.session(0), time.process_time()
    session.allocate()
    if session.first.rest is not None:  # only a run finds its other stages
        caller(interpreter)([np.ones((4, 16), np.float32)])
    for stage in session.stages:
        plan_graph(stage.runnable, Target(CAPS), session.backend.options, stage.resident)
    return loaded - start, time.process_time() - loaded


if __name__ == "__main__":
    print("| Graph | Operators | Loading | Planning |\n|---|---|---|---|")
    for shape in (chain, residual, wide, long_lived, branches):
        for count in (100, 300) if shape is branches else (1_000, 10_000):
            load, plan = seconds(shape, count)
            print(f"| {shape.__name__.replace('_', '-')} | {count:,} | {load:.2f} | {plan:.2f} |", flush=True)
