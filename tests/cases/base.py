"""A case is a seeded recipe for a real .tflite file and its inputs."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from support import kinds_in, oracle, plan_of
from tflrun.kernels.target import Capabilities
from tflrun.ops import REGISTRY
from tflrun.ops.linear.float16 import VIA_FLOAT32
from tools.builder import Builder, Tensor, array, const

BYTES = ("uint8", "int8")
NUMBERS = ("float32", *BYTES)
MOVABLE = (*NUMBERS, "float16", "int16", "int32", "int64", "bool")
WORDS = [b"oak", b"elm", b"fir", b"", b"oak\0", b"\xff\0\x80", "tr\u00e4d".encode()]
SPECIALS = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-30, -1e-30, 3e38, -3e38, 1.0, -1.0, 2.5, -2.5, 7.0, -100.0, 0.5]


class Recipe(Builder):
    """A builder that also draws scales and data."""

    def __init__(self, seed):
        super().__init__()
        self.random, self.feed = np.random.default_rng(seed), []
        self.resolver = None  # LiteRT's, where its reference kernels refuse or lack this form of an operator
        self.expected = None  # the outputs, for an operator that LiteRT lacks altogether

    def spec(self, dtype, shape=(), scale=0.05, zero=None):
        """8 and 16-bit types get a scale near `scale` and some zero point."""
        if dtype not in (*BYTES, "int16"):
            return Tensor(dtype, tuple(shape))
        if zero is None:
            zero = 0 if dtype == "int16" else int(self.random.integers(-40, 40)) + (128 if dtype == "uint8" else 0)
        return Tensor(dtype, tuple(shape), scale * self.random.uniform(0.8, 1.25), zero)

    def data(self, dtype, shape):
        if dtype == "complex64":
            return self.data("float32", (*shape, 2)).view(dtype)[..., 0]
        if dtype == "string":
            return self.random.choice(array(WORDS, dtype), shape)
        if "float" in dtype:
            return np.asarray(self.random.normal(0, 2.5, shape)).astype(dtype)
        low, high = (0, 1) if dtype == "bool" else (max(np.iinfo(dtype).min, -40000), min(np.iinfo(dtype).max, 40000))
        return np.asarray(self.random.integers(low, high, shape, endpoint=True)).astype(dtype)

    def given(self, spec, data=None):
        """An input of the model."""
        self.feed.append(
            self.data(spec.dtype, spec.shape) if data is None else array(data, spec.dtype).reshape(spec.shape)
        )
        return self.input(spec)

    def x(self, dtype, shape, data=None):
        return self.given(self.spec(dtype, shape), data)

    def parameter(self, data, dtype="int32"):
        """An input that decides shapes."""
        return self.x(dtype, np.shape(data), data)

    def constant(self, spec):
        return replace(spec, data=self.data(spec.dtype, spec.shape))

    def dtype(self, index):
        return self.specs[index].dtype

    def filtered(self, name, x, shape, per_channel=True, bias=True, variable=False, result=None, **options):
        """A convolution or fully connected layer with weights of `shape`, whose results spread over their range."""
        dtype, axis = self.dtype(x), 3 if name == "DEPTHWISE_CONV_2D" else 0
        channels, depth = shape[axis], np.prod(shape) // shape[axis]
        weights, out = (
            self.spec(dtype, shape, 0.02 / np.sqrt(depth)),
            self.spec(result or dtype, scale=0.1 if result is None else 0.001),
        )
        offsets = Tensor("float32", (channels,))
        if dtype in BYTES:
            if dtype == "int8":
                scale = weights.scale * self.random.uniform(0.5, 1.5, channels if per_channel else 1)
                weights = replace(weights, scale=scale, zero=0, axis=axis)
            offsets = Tensor("int32", (channels,), np.float32(weights.scale) * np.float32(self.specs[x].scale))
        weights = self.constant(weights)
        if dtype == "float32":
            weights = replace(weights, data=(weights.data / np.sqrt(6 * depth)).astype(dtype))
        offsets = replace(offsets, data=self.data(offsets.dtype, (channels,)) // (20 if dtype in BYTES else 0.7))
        if variable:
            weights, offsets = (self.given(replace(spec, data=None), spec.data) for spec in (weights, offsets))
        if name != "FULLY_CONNECTED":
            options = {"stride_h": 1, "stride_w": 1, **options}
        inputs = [x, weights, offsets if bias else None]
        if name == "TRANSPOSE_CONV":
            inputs = [const(options.pop("output_shape")), weights, x, *[offsets] * bias]
        return self.op(name, inputs, out, **options)

    def conv(self, x, outputs, size, inputs, **options):
        return self.filtered("CONV_2D", x, (outputs, *np.broadcast_to(size, 2).tolist(), inputs), **options)

    def depthwise(self, x, channels, size=3, depth_multiplier=1, **options):
        shape = (1, *np.broadcast_to(size, 2).tolist(), channels * depth_multiplier)
        return self.filtered("DEPTHWISE_CONV_2D", x, shape, depth_multiplier=depth_multiplier, **options)

    def rescaling(self, name, inputs, scale=0.08, **options):
        """An operator whose output has a quantisation of its own."""
        return self.op(name, inputs, self.spec(self.dtype(inputs[0]), scale=scale), **options)

    def logistic(self, x):
        dtype = self.dtype(x)
        return self.op("LOGISTIC", [x], self.probabilities(dtype))

    def probabilities(self, dtype):
        return (
            Tensor(dtype)
            if dtype == "float32"
            else Tensor(dtype, (), 1 / 2 ** np.iinfo(dtype).bits, np.iinfo(dtype).min)
        )


@dataclass(frozen=True)
class Case:
    name: str
    recipe: Callable  # adds operators to a Recipe and returns the outputs
    core: bool = False  # always in the selection that runs on OpenCL

    @cached_property
    def _built(self):
        recipe = Recipe(zlib.crc32(self.name.encode()))
        return recipe.finish(self.recipe(recipe)), recipe

    @property
    def content(self):
        return self._built[0]

    @property
    def feed(self):
        return self._built[1].feed

    @property
    def operators(self):
        return set(self._built[1]._codes)

    @property
    def expected(self):
        recipe = self._built[1]
        return recipe.expected or oracle(self.content, self.feed, recipe.resolver)


CASES = {}


@cache
def selection():
    """The core cases, and enough others to reach every operator; those with the types of most models come first."""
    chosen, reached = [], set()
    for name in sorted(
        CASES, key=lambda name: (not CASES[name].core, not name.endswith(NUMBERS), zlib.crc32(name.encode()))
    ):
        if CASES[name].core or CASES[name].operators - reached:
            chosen.append(name)
            reached |= CASES[name].operators
    return chosen


@cache
def reaching(kernels=None):
    """Enough core cases to reach each kernel with floats and integers, and each value, in plans for a GPU."""
    chosen, reached = [], set()
    for name in (name for name in selection() if CASES[name].core):
        plan = plan_of(CASES[name].content, Capabilities(doubles=True), kernels)
        kinds = {kind for kernel in plan.kernels for kind in kinds_in(kernel, plan.target)}
        kinds |= {
            (type(kernel), type(kernel.main), kernel.main.inputs[0].dtype.kind)
            for kernel in plan.kernels
            if kernel.main.inputs
        }
        if kinds - reached:
            chosen.append(name)
            reached |= kinds
    return chosen


def case(name, dtypes, core=()):
    """Add a case for each type from a function of (recipe, dtype). Those of the types in `core` are core cases."""

    def add(function):
        for dtype in dtypes:
            label = f"{name}-{dtype}"
            assert label not in CASES
            CASES[label] = Case(label, lambda r, dtype=dtype: function(r, dtype), dtype in core)
        return function

    return add


def reference_types(name):
    """The types of numbers that an operator declares and LiteRT's reference kernels have."""
    others = ("string", "float16") if name in VIA_FLOAT32 else ("string",)
    return [dtype for dtype in REGISTRY[name].dtypes if dtype not in others]


def each_type(*names, core=()):
    """Add a case for each type that these operators declare, from a function of (recipe, dtype, operator name)."""

    def add(function):
        for name in names:
            case(name, reference_types(name), core)(lambda r, dtype, name=name: function(r, dtype, name))
        return function

    return add


def variants(name, dtypes, table, core=()):
    """The same for a function of (recipe, dtype, **entry), once for each entry of `table`."""

    def add(function):
        for label, entry in table.items():
            case(f"{name}-{label}", dtypes, core)(lambda r, dtype, entry=entry: function(r, dtype, **entry))
        return function

    return add
