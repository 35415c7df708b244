"""Rewrites from one `Graph` to another."""

from collections.abc import Collection

from tflrun.ir import Graph
from tflrun.passes.dilate import dilate
from tflrun.passes.padding import merge_padding
from tflrun.passes.prune import prune, verify
from tflrun.passes.rounding import round_products

PASSES = (dilate, merge_padding, round_products)


def optimize(graph: Graph, untouched: Collection[str] = ()) -> Graph:
    """Run every pass on a specialised graph, leaving the operators named in `untouched` as they are."""
    for rewrite in PASSES:
        graph = prune(rewrite(graph, untouched))
        verify(graph)
    return graph
