"""The headline operators on their own."""

import cv2
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

from support import assert_matches, exhaustive, oracle, portable_gpu
from tflrun import InputError
from tflrun import functional as F
from tflrun.kernels.spatial.staged import StagedResize
from tflrun.opencl import driver
from tools.builder import Builder, Tensor, const

RANDOM = np.random.default_rng(0)


@pytest.fixture(params=["numpy", "opencl", "opencl-portable-gpu"])
def anywhere(request, monkeypatch):
    """Chooses where NumPy arrays are computed."""
    chosen = None if request.param == "numpy" else request.getfixturevalue("device")
    if request.param == "opencl-portable-gpu":
        chosen = portable_gpu(chosen)
        monkeypatch.setattr("tflrun.opencl.discovery.owner", lambda queue: chosen)
    monkeypatch.setattr(F, "choose_device", lambda wanted: chosen)


@pytest.fixture
def queue(device):
    """In a context of the caller's own."""
    return cl.CommandQueue(cl.Context([device.handle]))


def bits(shape, dtype):
    """Any bit patterns, NaN payloads and denormals among them."""
    return np.random.default_rng(0).integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


def same_bits(a, b):
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def by_reshaping(x, block, paddings, fill):
    padded = np.pad(x, [(0, 0), *paddings, (0, 0)], constant_values=fill)
    blocks = padded.reshape(
        len(x), *(n for size, b in zip(padded.shape[1:], block) for n in (size // b, b)), x.shape[-1]
    )
    moved = blocks.transpose(*range(2, blocks.ndim - 1, 2), 0, *range(1, blocks.ndim, 2))
    return moved.reshape(-1, *moved.shape[len(block) + 1 :])


SHUFFLES = [
    ((2, 9, 5), [4], [[1, 2]], "float64", "NHWC"),
    ((2, 6, 7, 3), [2, 3], [[2, 2], [0, 2]], "uint8", "NHWC"),
    ((1, 4, 6, 21), [2, 2], [[0, 0], [1, 1]], "float32", "NCHW"),
    ((2, 3, 4, 5, 4), [2, 1, 3], [[1, 0], [0, 1], [2, 2]], "float16", "NHWC"),
    ((1, 2, 4, 4, 2), [1, 2, 2], [[0, 0], [0, 0], [2, 0]], "complex64", "NCHW"),
]


def arranged(x, layout):
    return np.moveaxis(x, -1, 1) if layout == "NCHW" else x


@pytest.mark.parametrize(("shape", "block", "paddings", "dtype", "layout"), SHUFFLES)
def test_space_to_batch_and_back_keep_every_bit(shape, block, paddings, dtype, layout, anywhere):
    x = bits(shape, dtype)
    batched = F.space_to_batch(arranged(x, layout), block, paddings, pad_value=7, layout=layout)
    assert same_bits(batched, arranged(by_reshaping(x, block, paddings, 7), layout))
    assert same_bits(F.batch_to_space(batched, block, paddings, layout=layout), arranged(x, layout))


def litert_resize(x, size, method, **flags):
    builder = Builder()
    source = builder.input(Tensor(x.dtype.name, x.shape, None if x.dtype.kind == "f" else 1.0))
    name = "RESIZE_BILINEAR" if method == "bilinear" else "RESIZE_NEAREST_NEIGHBOR"
    return oracle(builder.finish(builder.op(name, [source, const(size)], **flags)), [x])[0]


@pytest.mark.parametrize(
    ("dtype", "method", "layout", "flags"),
    [
        ("float32", "bilinear", "NHWC", {"half_pixel_centers": True}),
        ("uint8", "bilinear", "NCHW", {}),
        ("int8", "bilinear", "NHWC", {"align_corners": True}),
        ("int16", "bilinear", "NCHW", {"half_pixel_centers": True}),
        ("int16", "nearest", "NCHW", {"align_corners": True}),
    ],
)
def test_resize_is_litert_s(dtype, method, layout, flags, anywhere):
    x = RANDOM.random((2, 9, 11, 3), np.float32) if dtype == "float32" else bits((2, 9, 11, 3), dtype)
    resized = F.resize(arranged(x, layout), (20, 14), method=method, layout=layout, **flags)
    assert_matches([resized], [arranged(litert_resize(x, [20, 14], method, **flags), layout)])


def test_float16_is_blended_in_float32(anywhere):
    x = RANDOM.normal(size=(1, 5, 6, 4)).astype(np.float16)
    assert same_bits(F.resize(x, (8, 13)), litert_resize(x.astype(np.float32), [8, 13], "bilinear").astype(np.float16))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", (7, 9)), ("uint8", (10, 15)), ("int16", (13, 30)), ("int8", (1, 4)), ("float16", (6, 7))],
)
def test_area_is_opencv_s(dtype, size, anywhere):
    x = RANDOM.random((1, 20, 30, 3)).astype(dtype) if "float" in dtype else bits((1, 20, 30, 3), dtype)
    native = x[0].astype({"int8": "int16", "float16": "float32"}.get(dtype, dtype))
    expected = cv2.resize(native, size[::-1], interpolation=cv2.INTER_AREA).reshape(*size, 3)
    resized = F.resize(x, size, method="area")
    assert resized.dtype == dtype
    assert np.abs(resized[0].astype(float) - expected).max() <= {"float32": 1e-5, "float16": 5e-4}.get(dtype, 1)


@pytest.mark.parametrize(
    ("method", "dtype", "size", "guard"),
    [
        ("bilinear", "uint8", (411, 549), 7),
        ("area", "uint8", (200, 268), 7),
        ("bilinear", "uint8", (223, 356), 8),
        exhaustive("area", "uint8", (200, 268), 8),
        exhaustive("bilinear", "uint8", (150, 201), 6),
        exhaustive("bilinear", "int8", (431, 662), 5),
    ],
)
def test_large_pictures_at_any_address_with_gpu_kernels(method, dtype, size, guard, device, monkeypatch):
    x, bodies, body = bits((3, 300, 402, 3), dtype), [], StagedResize.body
    monkeypatch.setattr(StagedResize, "body", lambda *arguments: bodies.append(1) or body(*arguments))
    flags = {"half_pixel_centers": method == "bilinear"}
    if method == "bilinear":
        expected = litert_resize(x, list(size), method, **flags)
    else:
        expected = F.Resize(x.shape, x.dtype, size, method=method).reference(x)  # in ninths, so without ties
    for planned in [portable_gpu(device), *[device] * (device.kind == "gpu")]:
        monkeypatch.setattr("tflrun.opencl.discovery.owner", lambda queue, planned=planned: planned)
        queue, inner = device.queue(), slice(guard, -guard)
        source, result = (cla.to_device(queue, np.pad(y.ravel(), guard, constant_values=99)) for y in (x, 0 * expected))
        out = result[inner].reshape(expected.shape)
        F.resize(source[inner].reshape(x.shape), size, method=method, out=out, **flags)
        assert bodies and same_bits(result.get(), np.pad(expected.ravel(), guard, constant_values=99))
        bodies.clear()


def test_area_is_nearest_unless_an_axis_shrinks(anywhere):
    x = np.float32([[0, 6], [12, 18]]).reshape(1, 2, 2, 1)
    assert same_bits(F.resize(x, (3, 2), method="area"), F.resize(x, (3, 2), method="nearest"))
    assert F.resize(x, (1, 3), method="area").ravel().tolist() == [6, 9, 12]


def test_out_may_be_strided_and_tensors_may_be_empty(anywhere):
    x, wide = bits((4, 2, 3, 2), "int32"), np.zeros((1, 4, 6, 4), np.int32)
    assert F.batch_to_space(x, [2, 2], out=(out := wide[..., ::2])) is out
    assert same_bits(by_reshaping(out, [2, 2], [[0, 0]] * 2, 0), x) and not wide[..., 1::2].any()
    assert F.space_to_batch(np.zeros((0, 4, 4, 1)), [2, 2]).shape == (0, 2, 2, 1)
    assert F.space_to_batch(np.zeros((1, 0, 1)), [2], [[1, 1]], pad_value=3).tolist() == [[[3]], [[3]]]


def test_split_gives_numpy_views():
    x = np.arange(24).reshape(2, 12)
    pieces = F.split(x, [3, -1, 0, 4], axis=-1)
    assert [piece.shape[1] for piece in pieces] == [3, 5, 0, 4] and np.shares_memory(pieces[1], x)
    assert np.array_equal(np.hstack(pieces), x) and np.array_equal(F.split(x, 2)[1], x[1:])


def test_opencl_arrays_stay_on_their_queue_and_views_feed_kernels(queue):
    x = bits((2, 4, 6, 7), "uint8")
    on_device = cla.to_device(queue, x)
    pieces = F.split(on_device, [3, 4], axis=3) + F.split(on_device, 2)
    for piece, expected in zip(pieces, [x[..., :3], x[..., 3:], x[:1], x[1:]]):
        assert piece.base_data == on_device.base_data and piece.queue == queue
        result = F.resize(piece, (8, 6), method="nearest")
        assert result.queue == queue and same_bits(result.get(), expected.repeat(2, axis=1))
    whole = cla.zeros(queue, (2, 8, 6, 9), np.uint8)
    F.resize(on_device, (8, 6), method="nearest", out=F.split(whole, [2, 7], axis=3)[1])
    assert same_bits(whole.get(), np.pad(x.repeat(2, axis=1), [(0, 0)] * 3 + [(2, 0)]))


def test_one_configure_serves_many_opencl_buffers(device):
    queue = device.queue()
    configured, builds = F.SpaceToBatch((1, 4, 4, 8), "int32", [2, 2]).configure(queue), device.builds
    stack = bits((3, 4, 4, 8), "int32")
    for x, expected in zip(F.split(cla.to_device(queue, stack), 3), F.split(stack, 3)):
        assert same_bits(configured.run(x).get(), by_reshaping(expected, [2, 2], [[0, 0]] * 2, 0))
    assert device.builds == builds
    with pytest.raises(InputError, match=r"int32\[1, 4, 4, 8\], not int32\[3, 4, 4, 8\]"):
        configured.run(cla.to_device(queue, stack))
    with pytest.raises(InputError, match="overlap"):
        configured.run(x, out=x.reshape(4, 2, 2, 8))


def test_a_split_that_copies_on_opencl(queue):
    x = bits((3, 10), "int16")
    pieces = F.Split(x.shape, x.dtype, [4, -1], axis=1).configure(queue).run(cla.to_device(queue, x))
    assert same_bits(pieces[0].get(), x[:, :4]) and same_bits(pieces[1].get(), x[:, 4:])


@pytest.mark.parametrize(("shape", "block", "paddings", "dtype", "layout"), SHUFFLES[:4])
def test_parameters_in_opencl_tensors(shape, block, paddings, dtype, layout, queue):
    x = np.ascontiguousarray(arranged(bits(shape, dtype), layout))
    batched = np.ascontiguousarray(arranged(by_reshaping(bits(shape, dtype), block, paddings, 7), layout))
    parameters = [cla.to_device(queue, np.int32(values)) for values in (block, paddings)]
    forth = F.DynamicSpaceToBatch(x.shape, dtype, batched.shape, pad_value=7, layout=layout).configure(queue)
    back = F.DynamicBatchToSpace(batched.shape, dtype, x.shape, layout=layout).configure(queue)
    assert same_bits(forth.run(cla.to_device(queue, x), *parameters).get(), batched)
    assert same_bits(back.run(cla.to_device(queue, batched), *parameters).get(), x)


@pytest.mark.parametrize("kind", [F.DynamicSpaceToBatch, F.DynamicBatchToSpace])
def test_hostile_parameters_stay_inside_opencl_buffers(kind, queue):
    """Input and output each sit between guards, and no guard's value may be read or overwritten."""
    source, target = np.full((3, 4, 3, 5, 2), 99, np.int32), np.full((3, 2, 6, 4, 2), 77, np.int32)
    source[1] = 1
    on_device, configured = (
        cla.to_device(queue, source),
        kind(source.shape[1:], "int32", target.shape[1:]).configure(queue),
    )
    for _ in range(300):
        result, drawn = (
            cla.to_device(queue, target),
            RANDOM.choice([-(2**31), -3, -1, 0, 0, 1, 1, 2, 2, 3, 9, 65536, 2**31 - 1], 6).astype(np.int32),
        )
        configured.run(
            on_device[1], cla.to_device(queue, drawn[:2]), cla.to_device(queue, drawn[2:].reshape(2, 2)), out=result[1]
        )
        before, middle, after = result.get()
        assert set(middle.ravel()) <= {0, 1} and (before == 77).all() and (after == 77).all(), drawn


SHAPE = (1, 4, 4, 3)
REFUSALS = [
    (F.Resize(5, "uint8", (2, 2)), "list of lengths"),
    (F.SpaceToBatch(SHAPE, "float32", [2, 2], pad_value=None), "None does not fit"),
    (F.SpaceToBatch(SHAPE, "uint8", [0, 2]), r"block shape \[0, 2\]"),
    (F.SpaceToBatch(SHAPE, "uint8", [3, 2]), "does not divide"),
    (F.SpaceToBatch(SHAPE, "uint8", [2, 2], [[-1, 1], [0, 0]]), "negative"),
    (F.SpaceToBatch(SHAPE, "uint8", [2.5, 2]), "whole numbers"),
    (F.SpaceToBatch(SHAPE, "uint8", [2, 2], pad_value=300), "300 does not fit uint8"),
    (F.SpaceToBatch(SHAPE, "complex128", [2, 2]), "1, 2, 4 or 8 bytes"),
    (F.SpaceToBatch(SHAPE, "uint8", [2, 2], layout="HWC"), "layout"),
    (F.SpaceToBatch((1, 2, 2, 2, 2, 1), "uint8", [1] * 4), "1 to 3 spatial"),
    (F.BatchToSpace(SHAPE, "uint8", [2, 2]), "batch of 1"),
    (F.BatchToSpace(SHAPE, "uint8", [1, 1], [[3, 2], [0, 0]]), "beyond the size"),
    (F.DynamicBatchToSpace(SHAPE, "uint8", (1, 4, 4, 2)), "does not fit"),
    (F.Split(SHAPE, "uint8", 2, axis=4), "axis 4"),
    (F.Split(SHAPE, "uint8", 2, axis=3), "2 equal parts"),
    (F.Split(SHAPE, "uint8", [-1, -1], axis=1), "sizes"),
    (F.Resize(SHAPE, "uint8", (0, 4)), "at least 1"),
    (F.Resize(SHAPE, "int32", (2, 2)), "not int32"),
    (F.Resize(SHAPE, "uint8", (2, 2), method="cubic"), "cubic"),
    (F.Resize(SHAPE, "uint8", (2, 2), align_corners=True, half_pixel_centers=True), "both"),
    (F.Resize(SHAPE, "uint8", (2**15, 2**15), method="nearest"), "more than 2147483647 elements"),
]


@pytest.mark.parametrize(("operation", "reason"), REFUSALS)
def test_refusals_need_no_device(operation, reason):
    assert operation.validate()
    with pytest.raises(InputError, match=reason):
        operation.configure(None)


def test_opencl_arrays_at_odd_addresses_reversed_or_interleaved(queue):
    raw = np.arange(4 * 64 * 16 + 32, dtype=np.float32)
    x = raw[(4 - raw.ctypes.data // 4) % 32 :][: 4 * 64 * 16].reshape(4, 64, 16)
    wrapped = cla.Array(queue, x.shape, x.dtype, data=cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=x))
    halves = F.Split(x.shape, x.dtype, 2).configure(queue)
    assert same_bits(halves.run(wrapped)[1].get(), x[2:])
    assert same_bits(halves.run(cla.to_device(queue, x)[::-1])[1].get(), x[::-1][2:])
    both = cla.to_device(queue, x[None])
    left, right = F.split(both, 2, axis=-1)
    F.resize(left, (4, 64), method="nearest", out=right)
    assert same_bits(both.get()[0, ..., 8:], x[..., :8])


def test_a_repeated_call_on_opencl_is_checked_like_the_first(queue, device):
    x, size = cla.to_device(queue, bits((2, 4, 6, 7), "uint8")), [8, 6]
    out = F.resize(x, size, method="nearest")
    foreign = cla.empty(device.queue(), out.shape, out.dtype)
    aliased = cla.Array(queue, x.shape, x.dtype, data=out.base_data)
    for source, wanted, target, reason in [
        (x, [8.0, 6], out, "whole numbers"),
        (x, (n for n in size), out, "whole numbers"),
        (x, size, out.view(np.int8), "not int8"),
        (x, size, out[:1], r"not uint8\[1, 8, 6, 7\]"),
        (x, size, out.get(), "pyopencl.array.Array"),
        (x, size, foreign, "context"),
        (aliased, size, out, "overlap"),
    ]:
        assert F.resize(x, size, method="nearest", out=out) is out
        with pytest.raises(InputError, match=reason):
            F.resize(source, wanted, method="nearest", out=target)
    out.finish()
    for _ in range(20):
        F.resize(x, size, method="nearest", out=out)
    assert len(out.events) == 1
    size[0] = 0
    assert same_bits(F.resize(x, [8, 6], method="nearest").get(), x.get().repeat(2, axis=1))


def test_opencl_calls_drop_finished_events_and_wait_for_the_others(queue, monkeypatch):
    x, gate, waits = cla.to_device(queue, bits((1, 3, 5, 2), "uint8")), cl.UserEvent(queue.context), []
    enqueue = driver.enqueue
    monkeypatch.setattr(driver, "enqueue", lambda *given: waits.append(given[5:]) or enqueue(*given))
    resize = F.Resize(x.shape, x.dtype, (6, 10), method="nearest").configure(queue)
    resize.run(x), x.add_event(gate), resize.run(x)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert x.events == [gate] and waits[-2:] == [(), ([gate],)]


def test_opencl_calls_wait_for_events_from_elsewhere(queue):
    x = cla.to_device(queue, bits((2, 4, 6, 7), "uint8"))
    out, other = F.resize(x, [8, 6], method="nearest"), cl.CommandQueue(queue.context)
    out.finish()
    gate = cl.UserEvent(queue.context)
    x.add_event(cl.enqueue_fill_buffer(other, x.data, np.uint8(5), 0, x.nbytes, wait_for=[gate]))
    F.resize(x, [8, 6], method="nearest", out=out)
    queue.flush()
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert (out.get() == 5).all()
