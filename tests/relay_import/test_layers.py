"""Operators as machine code: at sizes that take their fast forms, and between convolutions."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.graph.models import Net, assert_close, compile_program, reference
from tilewright.errors import ExecutionError
from tilewright.relay_import import import_model


def run(model, feeds):
    return list(tw.compile(model).run(feeds).values())


def spectrum(array):
    return array[..., 0] + 1j * array[..., 1] if array.shape[-1] == 2 else array[..., 0]


@pytest.mark.parametrize(
    ("length", "parts", "inverse", "onesided"),
    [(400, 1, 0, 1), (8192, 2, 1, 0), (263, 2, 0, 0), (134, 1, 0, 0), (129, 2, 1, 1)],
)
def test_long_transforms(length, parts, inverse, onesided):
    net = Net()
    y = net.DFT(
        net.input((2, length, parts), ["n", length, parts]), inverse=inverse, onesided=onesided
    )
    (result,) = run(net.model(y), net.feeds)
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    expected = transform(spectrum(net.feeds["input0"].astype("float64")))
    np.testing.assert_allclose(spectrum(result), expected, atol=1e-6 * abs(expected).max())


def test_one_transform_serves_every_length():
    net = Net()
    model = tw.compile(net.model(net.DFT(net.input((2, 4, 1), [2, "n", 1]), onesided=1)))
    for length in (1, 4, 500, 100_003):  # the square of the last would not fit in memory
        x = net.random(2, length, 1)
        (result,), expected = model.run({"input0": x}).values(), np.fft.rfft(spectrum(x))
        np.testing.assert_allclose(spectrum(result), expected, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize("length", [2**16, 65537])
def test_a_transform_is_not_quadratic(length):
    net = Net()
    graph = import_model(net.model(net.DFT(net.input((1, length, 2)))))
    products = [x for x in graph.values() if x.op and x.op.name == "matmul"]
    steps = sum(np.prod([*map(int, (*x.shape, x.inputs[0].shape[-1]))]) for x in products)
    assert 0 < steps < length**2 / 4


LAYERS = {
    "transposed": lambda n, x: n.ConvTranspose(
        x, n.random(16, 16, 4, 4), n.random(16), strides=[2, 2], pads=[1, 1, 1, 1]
    ),
    "repeated": lambda n, x: n.Resize(x, "", np.float32([1, 1, 2, 2])),
    "nearest": lambda n, x: n.Resize(x, "", np.float32([1, 1, 1.5, 0.75])),
    "linear": lambda n, x: n.Resize(x, "", np.float32([1, 1, 2, 2]), mode="linear"),
    "response": lambda n, x: n.LRN(x, size=5, alpha=0.1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_channels_stay_last_between_convolutions(name):
    net = Net()
    x = net.Conv(net.input((1, 3, 12, 9), [1, 3, "h", "w"]), net.random(16, 3, 1, 1))
    model = net.model(net.Conv(net.Relu(LAYERS[name](net, x)), net.random(4, 16, 1, 1)))
    assert_close(run(model, net.feeds), reference(model, net.feeds))
    stored = [step.variants[0].arguments[-1] for step in compile_program(model).steps[:-1]]
    assert all(int(x.shape[-1]) % 16 == 0 for x in stored if x.ndim >= 4)


@pytest.mark.parametrize(
    "build",
    [
        lambda n: n.GridSample(n.input((2, 19, 7, 9)), n.input(n.random(2, 5, 11, 2) * 1.3)),
        lambda n: n.RoiAlign(
            n.input((2, 19, 9, 9)),
            n.input(np.float32([[0, 1, 8, 7], [-4, 3, 30, 5]])),
            n.input([1, 0]),
            output_height=3,
            output_width=2,
        ),
        lambda n: n.ArgMax(n.input(np.round(n.random(5, 300) * 9)), axis=1),
        lambda n: n.Einsum(
            n.input((2, 9, 3, 16)), n.input((2, 7, 3, 16)), equation="bqhd,bkhd->bhqk"
        ),
    ],
)
def test_against_onnx_runtime(build):
    net = Net(opset=20)
    model = net.model(build(net))
    assert_close(run(model, net.feeds), reference(model, net.feeds))


def test_deformed_convolution_with_groups():
    net = Net(opset=19)
    offsets, mask = net.input(net.random(1, 16, 2, 3) * 2), net.input((1, 8, 2, 3))
    y = net.DeformConv(
        net.input((1, 16, 4, 4)), net.random(4, 8, 2, 2), offsets, net.random(4), mask,
        group=2, offset_group=2, strides=[2, 1],
    )  # fmt: skip
    model = net.model(y)
    assert_close(run(model, net.feeds), ReferenceEvaluator(model).run(None, net.feeds))


@pytest.mark.parametrize(
    "rule",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_every_way_to_resize(rule):
    modes = [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "linear", "antialias": 1}]
    roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    modes += [{"nearest_mode": rounding} for rounding in roundings]
    net = Net(opset=19)
    x = net.constant(net.random(1, 1, 4, 8))
    outputs = [
        net.Resize(x, "", "", [1, 1, *sizes], coordinate_transformation_mode=rule, **mode)
        for mode, sizes in itertools.product(modes, [(8, 2), (1, 32), (3, 11)])
    ]
    model = net.model(*outputs)
    folded = [value.array for _, value in import_model(model).outputs]
    assert_close(folded, ReferenceEvaluator(model).run(None, {}))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("edge", ["zeros", "border", "reflection"])
def test_wild_coordinates_stay_inside_the_image(mode, edge):
    net = Net(opset=20)
    grid = np.float32([np.nan, np.inf, -np.inf, 3e38, -1e20, 0]).repeat(2).reshape(1, 1, 6, 2)
    y = net.GridSample(
        net.input(np.ones((1, 1, 5, 5), "float32")), net.input(grid), mode=mode, padding_mode=edge
    )
    assert run(net.model(y), net.feeds)[0][0, 0, 0, -1] == 1


@pytest.mark.parametrize(
    ("box", "image", "message"), [(4, 1, "image is missing"), (1e30, 0, "spans over 4096 cells")]
)
def test_wild_regions_are_errors(box, image, message):
    net = Net()
    y = net.RoiAlign(
        net.input((1, 2, 4, 4)), net.input(np.float32([[0, 0, box, box]])), net.input([image])
    )
    with pytest.raises(ExecutionError, match=message):
        run(net.model(y), net.feeds)


def test_reflections_wider_than_the_axis():
    net = Net()
    (result,) = run(net.model(net.Pad(net.input((3,)), [7, 4], mode="reflect")), net.feeds)
    np.testing.assert_array_equal(result, np.pad(net.feeds["input0"], (7, 4), "reflect"))


def test_integer_powers_are_exact():
    net = Net()
    (result,) = run(net.model(net.Pow(net.input([3, -7]), net.input([39, 21]))), net.feeds)
    assert result.tolist() == [3**39, (-7) ** 21]


def test_gelu_keeps_its_digits_in_the_tail():
    net = Net(opset=20)
    x = net.input(np.linspace(-5, 8, 999, dtype="float32"))
    wide = net.Cast(x, to=TensorProto.DOUBLE)
    outputs = [net.Gelu(y, approximate=form) for form in ["none", "tanh"] for y in (x, wide)]
    results = run(net.model(*outputs), net.feeds)
    for single, double in zip(results[::2], results[1::2], strict=True):
        np.testing.assert_allclose(single, double, rtol=1e-3)
        np.testing.assert_allclose(single, double, rtol=0, atol=1e-6)


DTYPES = ["float16", "bfloat16", "float64", "int8", "uint8", "int16", "uint16", "int32", "uint32",
          "int64", "uint64"]  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    """The cells are small whole numbers, so every type gives the same results as int64."""
    net = Net()
    a, b = net.rng.integers(1, 4, (2, 1, 3, 5, 9))
    x, y = net.input(a.astype(dtype)), net.input(b.astype(dtype))
    outputs = {
        net.Mod(net.Mul(net.Add(x, y), x), y): (a + b) * a % b,
        net.Where(net.Less(x, y), net.Max(x, y), net.Sign(x)): np.where(a < b, b, 1),
        net.ReduceSum(x, [3]): a.sum(3, keepdims=True),
        net.ArgMin(x, axis=3): a.argmin(3, keepdims=True),
        net.MatMul(x, net.Transpose(y, perm=[0, 1, 3, 2])): a @ b.swapaxes(2, 3),
        net.MaxPool(x, kernel_shape=[1, 2]): np.maximum(a[..., 1:], a[..., :-1]),
        net.Pad(net.Concat(x, y, axis=3), [1, 0], "", [2]): np.pad(
            np.concatenate([a, b], 3), [(0, 0), (0, 0), (1, 0), (0, 0)]
        ),
    }
    for result, expected in zip(run(net.model(*outputs), net.feeds), outputs.values(), strict=True):
        np.testing.assert_array_equal(result.astype("int64"), expected)
