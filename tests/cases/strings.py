"""Strings and hash tables."""

from cases.base import WORDS, case
from cases.control import counting, following, loop
from tools.builder import Tensor, const

TEXT = ("string",)


def handle(r, number=1, keys="string", values="int64"):
    return r.op("HASHTABLE", [], Tensor("resource", (1,)), table_id=number, key_dtype=keys, value_dtype=values)


def fill(r, keys, values, number=1):
    r.op("HASHTABLE_IMPORT", [handle(r, number, keys.dtype, values.dtype), keys, values], [])


def find(r, x, default, number=1):
    table = handle(r, number, r.dtype(x), default.dtype)
    return r.op("HASHTABLE_FIND", [table, x, default], Tensor(default.dtype))


def once(r, *tables):
    """Fill tables, numbered from 1, in the graph that CALL_ONCE runs."""
    graph = r.subgraph([], lambda: [fill(r, *table, number) for number, table in enumerate(tables, 1)] and [])
    r.op("CALL_ONCE", [], [], init_subgraph_index=graph)


def classifier(r, x):
    """From words [1, n] to scores and the name of the best class, as a Keras text model goes."""
    once(r, (const(WORDS[:5], "string"), const([4, 2, 5, 1, 3], "int64")))
    numbers = find(r, x, const(0, "int64"))
    vectors = r.op("GATHER", [r.constant(Tensor("float32", (6, 8))), numbers], Tensor("float32"))
    scores = r.filtered("FULLY_CONNECTED", r.op("MEAN", [vectors, const([1])]), (3, 8))
    best = r.op("ARG_MAX", [scores, const(1)], Tensor("int32"), output_type="int32")
    return [scores, r.op("GATHER", [const([b"low", b"mid", b"high"], "string"), best], Tensor("string"))]


@case("text-classifier", TEXT, core=TEXT)
def _(r, dtype):
    return classifier(r, r.x(dtype, (1, 9)))


@case("HASHTABLE-both-ways", TEXT)
def _(r, dtype):
    words, numbers = const([b"oak", b"elm", b"oak", b"oak\0"], dtype), const([4, 9, 5, 2**40], "int64")
    once(r, (words, numbers), (numbers, words))
    found = find(r, r.x(dtype, (7,), WORDS), const([-1], "int64"))
    sizes = [r.op("HASHTABLE_SIZE", [handle(r, number)], Tensor("int64")) for number in (1, 2, 3)]
    return [found, find(r, found, const(b"?", dtype), 2), find(r, r.tensor(words), const(0, "int64")), *sizes]


@case("HASHTABLE-filled-by-each-invocation", TEXT)
def _(r, dtype):
    fill(r, const([b"oak", b"elm"], dtype), const([4, 9], "int64"))
    fill(r, const([b"fir"], dtype), const([7], "int64"))
    return find(r, r.x(dtype, (2, 6)), const(-1, "int64"))


@case("HASHTABLE-in-a-branch", TEXT)
def _(r, dtype):
    once(r, (const(WORDS, dtype), const(range(len(WORDS)), "int64")))

    def branch(offset):
        def body(x):
            return [r.op("ADD", [find(r, x, const(-1, "int64")), const(offset, "int64")]), x]

        return r.subgraph([Tensor(dtype, (5,))], body)

    inputs, outputs = [r.x("bool", (1,)), r.x(dtype, (5,))], [Tensor("int64", (5,)), Tensor(dtype, (5,))]
    return r.op("IF", inputs, outputs, then_subgraph_index=branch(10), else_subgraph_index=branch(20))


@case("HASHTABLE-in-a-loop", TEXT)
def _(r, dtype):
    """Each iteration reverses the words, and adds their numbers to a total."""
    once(r, (const(WORDS, dtype), const(range(len(WORDS)), "int64")))

    def body(i, x, total):
        total = r.op("ADD", [total, find(r, x, const(-1, "int64"))])
        return [following(r, i), r.op("GATHER", [x, const([2, 1, 0])]), total]

    return loop(r, [r.parameter(0), r.x(dtype, (3,)), r.x("int64", (3,))], counting(r, 3), body)


@case("strings-moved", TEXT)
def _(r, dtype):
    x = r.x(dtype, (2, 1, 6))
    return [
        r.op("RESHAPE", [x, r.parameter([3, -1])]),
        r.op("SQUEEZE", [x]),
        r.op("EXPAND_DIMS", [x, const(0)]),
        r.op("SHAPE", [x], Tensor("int32"), out_type="int32"),
        r.op("SLICE", [x, r.parameter([1, 0, 2]), const([1, 1, 3])]),
        r.op("STRIDED_SLICE", [x, const([0, 0, 5]), const([2, 1, 0]), const([1, 1, -2])], shrink_axis_mask=2),
        r.op("TILE", [x, const([1, 2, 2])]),
        r.op("FILL", [r.parameter([2, 3]), const(b"oak\0", dtype)], Tensor(dtype)),
    ]


@case("strings-chosen", TEXT)
def _(r, dtype):
    words, x, hits = const(WORDS, dtype), r.x(dtype, (3, 4)), Tensor("uint8")
    lookup = [r.parameter([5, 2, 9]), const([1, 2, 5]), r.x(dtype, (3,), WORDS[:3])]
    return [
        r.op("GATHER", [words, r.parameter([6, 4, 3, 5])]),
        r.op("GATHER", [words, r.parameter(4)]),
        r.op("GATHER_ND", [x, r.parameter([[2, 1], [0, 3]])]),
        *r.op("HASHTABLE_LOOKUP", lookup, [Tensor(dtype), hits]),
        *(r.op(name, [x, r.x(dtype, (4,))], Tensor("bool")) for name in ("EQUAL", "NOT_EQUAL")),
    ]


@case("strings-beside-numbers", TEXT)
def _(r, dtype):
    """No operator reads the strings, and one of them is an output."""
    x, _ = r.x(dtype, (2,)), r.x(dtype, (3,))
    return [x, r.op("NEG", [r.x("float32", (4,))])]
