import numpy as np

from cases.base import case, variants
from tools.builder import Tensor, const

BOOL, COUNTER, HANDLE = Tensor("bool"), Tensor("int32"), Tensor("resource")


def handle(r, name):
    return r.op("VAR_HANDLE", [], HANDLE, shared_name=name, container="")


def assign(r, variable, value):
    r.op("ASSIGN_VARIABLE", [variable, value], [])


def start_with(r, **values):
    def body():
        for name, value in values.items():
            assign(r, handle(r, name), value)
        return []

    r.op("CALL_ONCE", [], [], init_subgraph_index=r.subgraph([], body))


def loop(r, inputs, condition, body):
    specs = [x.like(shape=x.shape) if isinstance(x, Tensor) else r.specs[x] for x in inputs]
    graphs = {"cond_subgraph_index": r.subgraph(specs, condition), "body_subgraph_index": r.subgraph(specs, body)}
    return r.op("WHILE", inputs, specs, **graphs)


def counting(r, limit):
    return lambda i, *rest: r.op("LESS", [i, const(limit)], BOOL)


def following(r, i):
    return r.op("ADD", [i, const(1)])


@case("STABLEHLO_COMPOSITE", ("float32", "int8"))
def _(r, dtype):
    spec, result = r.spec(dtype, (4, 40)), r.spec(dtype, (4, 40), 0.1)
    options = {"name": "double", "version": 1, "composite_attributes": [0]}
    inner = r.subgraph([spec], lambda x: r.op("ADD", [x, x], result))
    outer = r.subgraph(
        [spec], lambda x: r.op("STABLEHLO_COMPOSITE", [x], result, decomposition_subgraph_index=inner, **options)
    )
    return [
        r.op("STABLEHLO_COMPOSITE", [r.given(spec)], result, decomposition_subgraph_index=i, **options)
        for i in (inner, outer)
    ]


@variants("IF", ("float32",), {"then": {"sign": 1}, "else": {"sign": -1}})
def _(r, dtype, sign):
    spec = Tensor(dtype, (3, 50))
    x = r.op("MUL", [r.given(spec, np.abs(r.data(dtype, (3, 50))) * sign), const(2, dtype)], spec)
    positive = r.op("GREATER", [r.op("SUM", [x, const([0, 1])]), const(0, dtype)], BOOL)
    then = r.subgraph([spec], lambda x: [r.op("TANH", [x]), x])
    otherwise = r.subgraph([spec], lambda x: [r.op("SUM", [x, const([1])]), r.op("NEG", [x])])
    a, b = r.op(
        "IF", [positive, x], [spec.like(), spec.like()], then_subgraph_index=then, else_subgraph_index=otherwise
    )
    return [a, r.op("ADD", [b, x]), x]


@variants("STABLEHLO_CASE", ("int32",), {"first": {"pick": 0}, "beyond": {"pick": 7}})
def _(r, dtype, pick):
    spec = Tensor(dtype, (5,))
    branches = [r.subgraph([spec], lambda x, n=n: r.op("MUL", [x, const(n)], spec)) for n in (2, 3, 5)]
    return r.op("STABLEHLO_CASE", [r.parameter(pick), r.given(spec)], spec, branch_subgraph_indices=branches)


@variants(
    "WHILE",
    ("float32",),
    {"never": {"iterations": 0}, "unrolled": {"iterations": 4}, "from-data": {"iterations": None}},
)
def _(r, dtype, iterations):
    """The two vectors swap places, and the matrix and the bias never change."""

    def body(i, a, b, matrix, bias):
        return [following(r, i), b, r.op("TANH", [r.op("FULLY_CONNECTED", [a, matrix, bias])]), matrix, bias]

    start = r.parameter(-2) if iterations is None else const(0)
    inputs = [start, r.x(dtype, (2, 8)), r.x(dtype, (2, 8)), const(r.data(dtype, (8, 8)) / 9, dtype), r.x(dtype, (8,))]
    return loop(r, inputs, counting(r, 3 if iterations is None else iterations), body)


def set_item(r, rows, i, item, skip=1, reshaped=True):
    """As TensorFlow's converter sets an item of a list."""
    spec = r.specs[rows]

    def vector(first, others):
        first = r.op("RESHAPE", [first, const([1])])
        return r.op("CONCATENATION", [first, const([others] * (len(spec.shape) - 1))]) if spec.shape[1:] else first

    before = r.op("SLICE", [rows, const([0] * len(spec.shape)), vector(i, -1)])
    after = r.op("SLICE", [rows, vector(r.op("ADD", [i, const(skip)]), 0), const([-1] * len(spec.shape))])
    if reshaped:
        item = r.op("RESHAPE", [item, const([1, *spec.shape[1:]])], spec.like(shape=(1, *spec.shape[1:])))
    return r.op("CONCATENATION", [before, item, after], spec)


LISTS = {
    "unrolled": {"iterations": 3},
    "counted": {"iterations": 530},
    "from-data": {"iterations": 5, "start": None},
    "of-numbers": {"iterations": 4, "start": None, "shape": ()},
    "of-one": {"iterations": 1, "start": None},
    "shrinking": {"iterations": 3, "length": 9, "skip": 2},
}


@variants("WHILE-list", ("float32",), LISTS)
def filling(r, dtype, iterations, length=None, start=0, shape=(2, 4), skip=1):
    """A recurrence with a list of its states. `last` is written in each iteration and never read."""
    state, rows = Tensor(dtype, shape), Tensor(dtype, (length or iterations, *shape))

    def body(i, h, last, states, xs):
        h = r.op("TANH", [r.op("ADD", [r.op("MUL", [h, const(0.5, dtype)]), r.op("GATHER", [xs, i])])], state)
        return [following(r, i), h, r.op("NEG", [h]), set_item(r, states, i, h, skip), xs]

    first, xs = r.parameter(0) if start is None else const(start), r.x(dtype, (iterations, *shape))
    return loop(r, [first, r.given(state), r.given(state), r.constant(rows), xs], counting(r, iterations), body)[:4]


@case("WHILE-growing", ("int32",))
def _(r, dtype):
    def body(i, items):
        return [following(r, i), r.op("CONCATENATION", [items, r.op("RESHAPE", [i, const([1])])], axis=0)]

    _, items = loop(r, [r.parameter(0), r.x(dtype, (2,))], counting(r, 3), body)
    return r.op("MUL", [items, items])


@case("WHILE-settling", ("int32",))
def _(r, dtype):
    """The first iteration widens x, on whose length the step of the counter depends."""

    def body(i, x):
        step = r.op("RESHAPE", [r.op("SHAPE", [x], COUNTER, out_type="int32"), const([])])
        return [r.op("SUB", [r.op("ADD", [i, const(5)]), step]), r.op("ADD", [x, const([1, 2, 3, 4])])]

    return loop(r, [const(0), r.x(dtype, (1,))], counting(r, 530), body)


@case("WHILE-nested", ("int32",))
def _(r, dtype):
    def outer(i, x):
        _, y = loop(r, [i, x], counting(r, 3), lambda j, y: [following(r, j), r.op("ADD", [y, j])])
        return [following(r, i), r.op("SUB", [r.op("MUL", [y, const(3)]), x])]

    return loop(r, [r.parameter(0), r.x(dtype, (70,))], counting(r, 4), outer)


@case("variables", ("float32", "int32"))
def _(r, dtype):
    """`total` changes with each invocation, and `factor` never."""
    spec = Tensor(dtype, (3, 30))
    start_with(r, total=r.constant(spec), factor=const(3, dtype))
    total = handle(r, "total")
    before = r.op("READ_VARIABLE", [total], spec)
    scaled = r.op("MUL", [r.given(spec), r.op("READ_VARIABLE", [handle(r, "factor")], Tensor(dtype))])
    assign(r, total, r.op("ADD", [before, scaled]))
    return [before, r.op("READ_VARIABLE", [total], spec)]


@case("variables-in-loops-and-branches", ("int32",))
def _(r, dtype):
    spec = Tensor(dtype, (6,))

    def add(variable, x):
        assign(r, variable, r.op("ADD", [r.op("READ_VARIABLE", [variable], spec), x]))
        return r.op("NEG", [x])

    def body(i, x):
        odd = r.op("EQUAL", [r.op("FLOOR_MOD", [i, const(2)]), const(1)], BOOL)
        then, otherwise = (
            r.subgraph([spec], lambda x: add(handle(r, "a"), x)),
            r.subgraph([spec], lambda x: r.op("ADD", [x, x])),
        )
        return [following(r, i), r.op("IF", [odd, x], spec, then_subgraph_index=then, else_subgraph_index=otherwise)]

    start_with(r, a=r.constant(spec))
    _, x = loop(r, [r.parameter(0), r.given(spec)], counting(r, 4), body)
    return [x, r.op("READ_VARIABLE", [handle(r, "a")], spec)]


@case("variables-growing", ("float32",))
def _(r, dtype):
    start_with(r, history=const([1, 2], dtype))
    history = handle(r, "history")
    longer = r.op("CONCATENATION", [r.op("READ_VARIABLE", [history], Tensor(dtype)), r.x(dtype, (3,))], axis=0)
    assign(r, history, longer)
    return longer


@variants("DENSIFY", ("float32", "int8"), {"rows": {"block": ()}, "blocks": {"block": (2, 4)}})
def _(r, dtype, block):
    spec = r.spec(dtype, (6, 8))
    dense = r.data(dtype, (6, 8)) * np.kron(r.random.random((3, 2)) < 0.5, np.ones((2, 4))).astype(dtype)
    return r.op("DENSIFY", [r.sparse(spec.like(shape=(6, 8), data=dense), block)], spec)
