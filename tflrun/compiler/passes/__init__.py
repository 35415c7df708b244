"""Rewrites from one `Graph` to another."""

from collections.abc import Collection

from tflrun.compiler.passes.dilate import dilate
from tflrun.compiler.passes.padding import merge_padding
from tflrun.compiler.passes.prune import prune, verify
from tflrun.compiler.passes.rounding import mark_bit_exact
from tflrun.core.ir import Graph

PASSES = (dilate, merge_padding, mark_bit_exact)


def optimize(graph: Graph, untouched: Collection[str] = ()) -> Graph:
    """Run every pass on a specialised graph, leaving the operators named in `untouched` as they are."""
    for rewrite in PASSES:
        graph = prune(rewrite(graph, untouched))
        verify(graph)
    return graph
