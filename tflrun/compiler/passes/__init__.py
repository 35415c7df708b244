"""Rewrites from one `Graph` to another."""

from collections.abc import Collection

from tflrun.compiler.passes.dilate import dilate
from tflrun.compiler.passes.padding import merge_padding
from tflrun.compiler.passes.prune import prune, verify
from tflrun.compiler.passes.rounding import mark_bit_exact
from tflrun.compiler.patterns.attention import fuse_attention
from tflrun.compiler.patterns.norm import fuse_norms
from tflrun.compiler.patterns.projections import merge_projections
from tflrun.core.ir import Graph

PASSES = (dilate, merge_padding, mark_bit_exact, fuse_attention, fuse_norms)


def optimize(graph: Graph, untouched: Collection[str] = (), gpu: bool = False) -> Graph:
    """Run every pass on a specialised graph, leaving the operators named in `untouched` as they are."""
    for rewrite in (*PASSES, merge_projections) if gpu else PASSES:
        graph = prune(rewrite(graph, untouched))
        verify(graph)
    return graph
