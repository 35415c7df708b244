"""Seeded random graphs, in which views, fusion and in-place concatenation meet in ways that nobody planned."""

from contextlib import closing

import pytest

from support import portable_gpu
from tools.random_graphs import Oracle, compared, explore

KEPT = {"both refuse it": ("int8", (1, 1, 1, 1), True, [("activate", 0, 592)])}


@pytest.mark.parametrize("outcome", KEPT)
def test_a_shrunk_graph(outcome):
    with closing(Oracle()) as oracle:
        assert compared(KEPT[outcome], [{"device": "numpy"}], oracle) == outcome


@pytest.mark.parametrize("seed", range(2))
def test_random_graphs_on_numpy(seed):
    assert explore(seed, 60, [{"device": "numpy"}])["equal"] > 50


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_on_opencl(seed, device, request):
    count = 80 if request.config.getoption("--everything") else 5
    variant = [
        {"device": device},
        {"device": device},
        {"device": portable_gpu(device)},
        {"device": device, "kernels": "simple"},
    ]
    assert explore(100 + seed, count, [variant[seed]])["equal"] > count / 2
