"""Random valid graphs, run on NumPy and on OpenCL with the tuned and the simple kernels, each against LiteRT.

    python -m tools.random_graphs --count 10000 --device gpu

A graph that fails is shrunk, and printed in the form in which tests/test_random_graphs.py keeps it.
"""

import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from copy import deepcopy
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import hypothesis
import numpy as np
from hypothesis import strategies as st

from tflrun import Interpreter, OperatorError, loader
from tflrun.compiler.passes.specialize import specialize
from tflrun.verify import litert_process
from tflrun.verify.check import record
from tflrun.verify.diagnose import judge
from tools.graph_moves import DTYPES, MOVES, Grower, Unfit

LARGEST = 20_000  # elements of a tensor on which a graph still grows
ROUNDING, ROUNDING_SHARE = "only rounding differs", 0.02  # an outcome, and the share of graphs that may have it
_LENGTHS = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 12, 16])
_STEPS = st.tuples(st.sampled_from(list(MOVES)), st.sampled_from([0, 0, 0, 1, 2, 5]), st.integers(0, 9999))
PROGRAMS = st.tuples(
    st.sampled_from([*DTYPES, "float32", "uint8", "int8", "int8"]),
    st.tuples(st.sampled_from([1, 1, 2]), _LENGTHS, _LENGTHS, _LENGTHS),
    st.booleans(),
    st.integers(1, 14).flatmap(lambda least: st.lists(_STEPS, min_size=least, max_size=16)),
)  # a type, a shape, whether scales are extreme, and steps: a move, how far back its tensor is, and a seed


def build(program):
    """The file and its inputs. Its outputs are the tensors that no step has chosen."""
    dtype, shape, extreme, steps = program
    r = Grower(extreme)
    r.shapes[r.x(dtype, shape)] = shape
    unread = set(r.shapes)
    for name, back, seed in steps:
        x, trial = list(r.shapes)[-1 - min(back, len(r.shapes) - 1)], deepcopy(r)
        trial.random = np.random.default_rng(seed)
        try:
            made = np.ravel(MOVES[name](trial, x)).tolist()
        except Unfit:
            continue
        graph = loader.load_bytes(trial.finish(made)).graphs[0]
        shapes = {index: graph.operands[index].shape for index in graph.inputs}
        try:
            found = specialize(graph, shapes, {}).graph.operands
        except OperatorError as error:
            if "too short for a window" in str(error):
                continue
            raise
        if all(y in found and found[y].size for y in made):
            r, unread = trial, unread - {x} | {*made}
            r.shapes |= {y: found[y].shape for y in made if found[y].size < LARGEST}
    return r.finish(sorted(unread)), r.feed


class Oracle:
    """LiteRT in a process that is replaced when it aborts."""

    def __init__(self):
        self._pool = None

    def __call__(self, content, call):
        """Its tensors, or None if it does not take the graph."""
        self._pool = self._pool or ProcessPoolExecutor(1, get_context("spawn"), _silence)
        with TemporaryDirectory() as folder:
            (path := Path(folder) / "model.tflite").write_bytes(content)
            try:
                return litert_process.by_invocation(
                    self._pool.submit(litert_process.serve_tensors, str(path), [call], "BUILTIN_REF").result(), 1
                )[0]
            except BrokenProcessPool:
                self.close()
            except (ValueError, RuntimeError):
                pass
        return None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _silence():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def compared(program, variants, oracle):
    """`variants` has keywords for `Interpreter`. Says how the comparison ended, unless it finds a fault."""
    (content, feed), theirs, outcome = build(program), None, "equal"
    for options in variants:
        session = Interpreter(model_content=content, **options)._session
        try:
            run = record(session, None, feed, "")
        except OperatorError:
            inputs = dict(zip(loader.load_bytes(content).graphs[0].inputs, feed))
            if oracle(content, litert_process.Call(None, 0, inputs, [])) is None:
                return "both refuse it"
            raise
        if (theirs := theirs or oracle(content, run.call)) is None:
            return "LiteRT refuses it"
        verdict = judge(run.invocation, session.backend, theirs)
        assert verdict.passed or verdict.amplified, f"{program}, {options}: {verdict.first_difference}, {verdict.notes}"
        outcome = ROUNDING if verdict.amplified or verdict.drift else outcome
    return outcome


def explore(seed, count, variants):
    """Compare `count` graphs, and count the outcomes."""
    tally, oracle = Counter(), Oracle()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(PROGRAMS)
    def run(program):
        tally[compared(program, variants, oracle)] += 1

    try:
        run()
    finally:
        oracle.close()
    assert tally[ROUNDING] <= 2 + ROUNDING_SHARE * count, f"too many graphs amplify rounding: {dict(tally)}"
    return tally


def _reported(seed, count, variants):
    try:
        return explore(seed, count, variants)
    except Exception as error:
        print(f"Seed {seed}: {error!r}", *getattr(error, "__notes__", ()), sep="\n", flush=True)
        return Counter(faults=1)


@click.command(help=__doc__)
@click.option("--first", default=0, help="The first seed; each serves 100 graphs.")
@click.option("--count", default=1000)
@click.option("--device", default="auto")
@click.option("--workers", default=os.cpu_count())
def main(first, count, device, workers):
    on_device = [] if device == "numpy" else [{"device": device}, {"device": device, "kernels": "simple"}]
    work = partial(_reported, count=min(count, 100), variants=[{"device": "numpy"}, *on_device])
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        tally = sum(pool.map(work, range(first, first + -(-count // 100))), Counter())
    print(dict(tally))
    raise SystemExit(bool(tally["faults"]))


if __name__ == "__main__":
    main()
