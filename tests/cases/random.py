from cases.base import SPECIALS, each_type, variants
from tools.builder import Tensor, const


@each_type("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _(r, dtype, name):
    table = ([9, 30], 7, 0), ([2, 3], -5, 2**40 + 1), ([0, 4], 1, 1)
    return [r.op(name, [const(shape)], Tensor(), seed=seed, seed2=seed2) for shape, seed, seed2 in table]


@each_type("MULTINOMIAL", core=("float32",))
def _(r, dtype, name):
    table = (
        (r.x(dtype, (3, 50)), 41, "int64"),
        (r.x(dtype, (8, 2), SPECIALS), 5, "int32"),
        (r.x(dtype, (1, 3)), 0, "int32"),
        (r.x(dtype, (2, 1201)), 60, "int32"),
    )
    return [r.op(name, [x, const(samples)], Tensor(kind), seed=3, seed2=4) for x, samples, kind in table]


GENERATORS = {"default": (0, 2), "philox": (1, 3), "threefry": (2, 2)}


@variants("RNG_BIT_GENERATOR", ("uint64",), {name: {"form": form} for name, form in GENERATORS.items()})
def _(r, dtype, form):
    algorithm, length = form
    state, results = r.x(dtype, (length,), [2**63 + 12345678901, 2**32 - 3, 2**50 + 9][:length]), []
    for bits in Tensor("uint32", (7, 3)), Tensor("int64", (5,)), Tensor("int32", ()):
        state, y = r.op("STABLEHLO_RNG_BIT_GENERATOR", [state], [Tensor(dtype, (length,)), bits], algorithm=algorithm)
        results.append(y)
    return [*results, state]
