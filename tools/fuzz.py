"""Mutate the generated models, and bundles of them; each mutant must be refused with a `tflrun.Error`, or run.

    python -m tools.fuzz --count 100000

A mutant is loaded, run on NumPy, and lowered to OpenCL source for a GPU or a CPU. With `--device` it runs there
instead. A seed gives the same mutant as long as the cases stay the same.
"""

import os
import random
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np
from ai_edge_litert import schema_py_generated as schema

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import tflrun
from cases import CASES
from support import CPU, HOPPER
from tflrun.compiler.plan import plan_graph
from tflrun.kernels.target import Target
from tflrun.loader import bundle
from tflrun.perf.timing import caller
from tflrun.verify.random_inputs import random_inputs
from tools import bundles, language_models
from tools.builder import pack
from tools.language_models import Form

LIMITS = {"TFLRUN_MAX_MEMORY_BYTES": str(4 << 20), "TFLRUN_MAX_LOOP_ITERATIONS": "40"}  # so that a mutant is quick
SECONDS = 60
FORMS = [Form(), Form(mask=None), Form(mask="bool", param_tensor=True), Form(embedder=(1,)), Form(window=3, ring=4)]
INTEGERS = [0, 0, 1, 1, -1, -1, 2, 3, 4, 5, -2, 7, 16, 127, 128, 255, 1000, 2**15, 2**16, 2**30, 2**31 - 1, -(2**31)]
FLOATS = [0.0, -1.0, 1.0, np.nan, np.inf, -np.inf, 1e-45, 1e-30, 1e-9, 1e9, 3e38]


def fields(table):
    """Every (table, name) below a schema object that holds a number or a vector."""
    for name, value in vars(table).items():
        if hasattr(value, "Pack"):
            yield from fields(value)
        elif isinstance(value, list) and value and hasattr(value[0], "Pack"):
            yield table, name
            for item in value:
                yield from fields(item)
        elif isinstance(value, int | float | list | np.ndarray):
            yield table, name


def other_number(old, draw):
    if isinstance(old, bool | np.bool_):
        return not old
    if isinstance(old, float | np.floating):
        return draw.choice(FLOATS)
    return draw.choice([*INTEGERS, *[int(old) + step for step in (-1, 1)] * 4, draw.randrange(24), draw.randrange(210)])


def other_vector(old, name, draw):
    if name == "data" and len(old) % 4 == 0:
        return np.array(other_vector(np.frombuffer(bytes(old), np.int32), "", draw)).astype(np.int32).view(np.uint8)
    items, place = list(old), draw.randrange(max(len(old), 1))
    if not items or draw.random() < 0.35:
        items = draw.choice([items[:place] + items[place + 1 :], items[: place + 1] + items[place:], [], items[::-1]])
    elif hasattr(items[0], "Pack"):
        items[place] = draw.choice(items)
    else:
        items[place] = other_number(items[place], draw)
    return np.array(items).astype(old.dtype) if isinstance(old, np.ndarray) else items


def bundled(content, draw):
    """A model in a bundle or an archive, whose own tables are damaged or cut off."""
    if draw.random() < 0.5:
        whole = bytearray(bundles.litertlm({"prefill_decode": content}, tokenizer_json=b"{}"))
        places = range(int.from_bytes(whole[24:32], "little"))
    else:
        whole = bytearray(bundles.archive({"a.tflite": content, "METADATA": b"x"}, compress=draw.random() < 0.5))
        places = [*range(48), *range(-140, 0)]
    for _ in range(draw.choice([1, 1, 2, 8])):
        whole[draw.choice(places)] = draw.choice([0, 1, 127, 128, 255, draw.randrange(256)])
    return bytes(whole[: draw.randrange(1, len(whole))] if draw.random() < 0.1 else whole)


def mutant(seed):
    draw = random.Random(seed)
    case = CASES[draw.choice(sorted(CASES))]
    if seed % 10 == 9:
        return case, bundled(case.content, draw)
    if draw.random() < 0.25:
        content = bytearray(case.content)
        for _ in range(draw.choice([1, 1, 2, 8])):
            content[draw.randrange(min(len(content), 3000))] = draw.choice([0, 1, 127, 128, 255, draw.randrange(256)])
        return case, bytes(content)
    return case, altered(case.content, draw)


def altered(content, draw):
    """The model with other values in a few fields."""
    while True:
        model = schema.ModelT.InitFromPackedBuf(content)
        for _ in range(draw.choice([1, 1, 1, 2, 3])):
            by_kind = {}
            for table, name in fields(model):
                by_kind.setdefault((type(table).__name__, name), []).append(table)
            weights = [
                8 if name in ("shape", "data", "inputs", "type", "scale") or "Options" in kind else 1
                for kind, name in by_kind
            ]
            (_, name), tables = draw.choices(list(by_kind.items()), weights)[0]
            old = getattr(table := draw.choice(tables), name)
            setattr(table, name, other_number(old, draw) if np.isscalar(old) else other_vector(old, name, draw))
        try:
            return pack(model)
        except Exception:  # the value does not fit its field
            continue


@contextmanager
def deadline():
    def ring(*details):
        raise RuntimeError(f"no answer within {SECONDS} s")

    before = signal.signal(signal.SIGALRM, ring)
    signal.alarm(SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def is_language(seed):
    return seed % 50 == 8


def language_mutant(seed):
    """A language model's bundle with a mutant for its decoder, or with damage in one of its other parts."""
    draw = random.Random(seed)
    form = replace(draw.choice(FORMS), prefills=(2,), context=9)
    if draw.random() < 0.5:
        return language_models.bundle(form, models={"prefill_decode": altered(language_models.tflite(form), draw)})
    whole = bytearray(content := language_models.bundle(form, jinja_prompt_template=""))
    part = draw.choice([x for x in bundle.parts(content, "") if x.name != "prefill_decode"]).content
    for _ in range(draw.choice([1, 1, 2, 8])):
        place = content.index(part) + draw.randrange(min(len(part), 1000))
        whole[place] = draw.choice([0, 1, 127, 128, 255, draw.randrange(256)])
    return bytes(whole)


def generate(content, device):
    with tflrun.LanguageModel(content, device=device) as model:
        list(model.generate_tokens([1, 2, 3, 4], 2, top_k=2))
        list(model.generate("the cat", 1, raw=True))


def invoke(case, content, seed, device):
    interpreter = tflrun.Interpreter(model_content=content, device=device)
    interpreter.get_tensor_details(), interpreter._get_ops_details()
    interpreter.allocate_tensors()
    feed = random_inputs(interpreter, seed)
    own = [(x.shape, x.dtype) for x in feed] == [(x.shape, x.dtype) for x in case.feed]
    caller(interpreter)(case.feed if own else feed)
    for stage in interpreter.open_model.session(0).stages if device == "numpy" else ():
        target, settings = Target((HOPPER, CPU)[seed % 2]), interpreter.open_model.session(0).backend.options
        plan_graph(stage.runnable, target, settings, stage.resident, stage.carried)


def attempt(seed, device="numpy"):
    """Gives "ran" or "refused". Any other exception is a fault."""
    with np.errstate(all="ignore"):
        run = partial(generate, language_mutant(seed)) if is_language(seed) else partial(invoke, *mutant(seed), seed)
    try:
        with patch.dict(os.environ, LIMITS), deadline():
            run(device)
    except tflrun.Error as error:
        if isinstance(error, tflrun.DeviceError):
            raise
        return "refused"
    return "ran"


def outcome(seed, device):
    try:
        return attempt(seed, device), seed
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/tflrun/" in frame.filename]
        place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        name = "language model" if is_language(seed) else mutant(seed)[0].name
        return f"FAULT {place} {type(error).__name__}", f"{seed} ({name}): {str(error)[:120]}"


def capped():
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))


@click.command(help=__doc__)
@click.option("--first", default=0, help="The first seed.")
@click.option("--count", default=1000)
@click.option("--device", default="numpy")
@click.option("--workers", default=os.cpu_count())
def main(first, count, device, workers):
    tally = Counter()
    with ProcessPoolExecutor(workers, get_context("spawn"), capped if device == "numpy" else None) as pool:
        for kind, example in pool.map(partial(outcome, device=device), range(first, first + count), chunksize=50):
            if kind.startswith("FAULT") and tally[kind] < 3:
                print(kind, example, flush=True)
            tally[kind] += 1
    print(dict(tally))
    sys.exit(bool(tally.keys() - {"ran", "refused"}))


if __name__ == "__main__":
    main()
