"""Seeded random graphs, in which views, fusion and in-place concatenation meet in ways that nobody planned."""

import math

from cases.base import Recipe
from cases.movement import sliced
from cases.spatial import split
from support import assert_matches, graph_of, oracle, ours, portable_gpu
from tflrun.compare import MODEL_TOLERANCE
from tools.builder import const


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(300 if metafunc.config.getoption("--everything") else 24))


def grow(r, x, shapes):
    """Add one random operator on the NHWC tensor `x`, and give its outputs."""
    n, h, w, c = shape = shapes[x]

    def choose(options):
        return options[r.random.integers(len(options))]

    axis, stride = choose([1, 2, 3]), choose([1, 1, 2])
    other = choose([y for y in shapes if all(b in (1, a) for a, b in zip(shape, shapes[y]))])
    joinable = [y for y in shapes if all(a == b or i == axis for i, (a, b) in enumerate(zip(shape, shapes[y])))]
    joinable = [y for y in joinable if r.dtype(x) != "int8" or r.specs[y].scale == r.specs[x].scale]
    window = {"stride_h": stride, "stride_w": stride}
    return choose(
        [
            lambda: r.conv(x, choose([3, 4, 8, 20]), choose([1, 1, 3]), c, **window),
            lambda: r.depthwise(x, c, choose([2, 3]), **window),
            lambda: r.rescaling(choose(["ADD", "SUB", "MUL"]), [x, other], 0.2),
            lambda: r.rescaling(choose(["RELU", "HARD_SWISH"]), [x]),
            lambda: r.op(choose(["MAX_POOL_2D", "AVERAGE_POOL_2D"]), [x], filter_height=2, filter_width=3, **window),
            lambda: r.rescaling("MEAN", [x, const(choose([[1, 2], [3], [1]]))], keep_dims=True),
            lambda: r.op("PAD", [x, const([[0, 0], [choose([0, 1]), 1], [0, 2], [0, choose([0, 0, 4])]])]),
            lambda: r.op("RESHAPE", [x, const(choose([[n, w, h, c], [n, 1, h * w, c], [n, h, c, w]]))]),
            lambda: r.op("CONCATENATION", [choose(joinable), x, choose(joinable)][: choose([2, 3])], axis=axis),
            lambda: r.op("CONCATENATION", [x, choose(joinable)], axis=axis),
            lambda: split(r, x, math.gcd(shape[axis], choose([2, 3, 4])), axis),
            lambda: sliced(
                r, x, [0] * 4, [0] * 4, [1, stride, choose([1, -1]), choose([1, 1, 2])], begin_mask=15, end_mask=15
            ),
            lambda: r.op(
                choose(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"]),
                [x, const([choose([2 * h, 5]), 6])],
                half_pixel_centers=True,
            ),
            lambda: r.op("SPACE_TO_BATCH_ND", [x, const([2, 1]), const([[h % 2, 0], [0, 1]])]),
            lambda: r.op("BATCH_TO_SPACE_ND", [x, const([1, math.gcd(n, 2)]), const([[0, 0], [0, 0]])]),
        ]
    )()


def random_graph(seed):
    r = Recipe(seed)
    shape = (1, *r.random.integers(2, 10, 2).tolist(), int(r.random.choice([3, 4, 8, 12])))
    shapes = {r.x(("float32", "uint8", "int8")[seed % 3], shape): shape}
    unread = set(shapes)
    for _ in range(12):
        x = list(shapes)[-min(r.random.geometric(0.6), len(shapes))]
        made = grow(r, x, shapes)
        made = made if isinstance(made, list) else [made]
        operands = graph_of(r.finish(made)).operands
        shapes |= {y: operands[y].shape for y in made if operands[y].size < 20_000}
        unread = unread - {x} | {*made}
    return r.finish(sorted(unread)), r.feed


def test_random_graph_on_opencl(seed, device):
    content, feed = random_graph(seed)
    expected = oracle(content, feed)
    assert_matches(ours(content, feed, "numpy"), expected, MODEL_TOLERANCE)
    assert_matches(ours(content, feed, portable_gpu(device) if seed % 4 == 3 else device), expected, MODEL_TOLERANCE)
