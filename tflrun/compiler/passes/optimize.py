"""The passes that run on a specialised graph before it is lowered, in their order."""

from collections.abc import Callable, Collection
from functools import partial

from tflrun.compiler.passes.dilate import dilate
from tflrun.compiler.passes.padding import merge_padding
from tflrun.compiler.passes.prune import prune, verify
from tflrun.compiler.passes.rounding import mark_bit_exact
from tflrun.compiler.patterns.attention import fuse_attention
from tflrun.compiler.patterns.norm import fuse_norms
from tflrun.compiler.patterns.projections import merge_projections
from tflrun.core.ir import Graph

PASSES = (dilate, merge_padding, mark_bit_exact)


def optimize(graph: Graph, untouched: Collection[str] = (), gpu: bool = False) -> Graph:
    """Run every pass on a specialised graph, leaving the operators named in `untouched` as they are."""
    passes: list[Callable[[Graph, Collection[str]], Graph]] = [*PASSES, partial(fuse_attention, gpu=gpu), fuse_norms]
    for rewrite in (*passes, merge_projections) if gpu else passes:
        graph = prune(rewrite(graph, untouched))
        verify(graph)
    return graph
