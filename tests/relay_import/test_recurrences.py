"""Recurrent layers, running totals, sorting, scatters and determinants."""

import numpy as np
import pytest

import tilewright as tw
from tests.graph.models import Net, assert_close, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def check(net, *outputs, feeds=(), tolerance=1e-5):
    """The kernels as defined, and as scheduled. `feeds` are more inputs for the same module."""
    net.check(*outputs, tolerance=tolerance)
    model = net.model(*outputs)
    compiled = tw.compile(model, threads=2)
    for given in (net.feeds, *feeds):
        assert_close(compiled.run(given).values(), reference(model, given), tolerance)


def layer(net, kind, x, depth, width, *, bias=True, lengths="", first=(), peepholes=False, **attrs):
    count, rows = 1 + (attrs.get("direction") == "bidirectional"), GATES[kind] * width
    operands = [x, net.random(count, rows, depth), net.random(count, rows, width) / 2]
    operands += [net.random(count, 2 * rows) if bias else "", lengths, *first]
    operands += [net.random(count, 3 * width)] if peepholes else []
    return net.node(kind, *operands, outputs=2 + (kind == "LSTM"), hidden_size=width, **attrs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {"direction": "reverse", "activations": ["Softsign"], "clip": 0.5}),
        ("GRU", {"direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("GRU", {"linear_before_reset": 1, "bias": False, "direction": "reverse"}),
        ("LSTM", {"direction": "bidirectional", "peepholes": True, "clip": 0.4}),
        ("LSTM", {"input_forget": 1, "bias": False}),
        (
            "LSTM",
            {
                "direction": "bidirectional",
                "activations": ["HardSigmoid", "Elu", "Tanh", "Sigmoid", "ScaledTanh", "Affine"],
                "activation_alpha": [0.3, 0.9, 1.2, 0.5],
                "activation_beta": [0.4, 0.7, 0.1],
            },
        ),
    ],
)
def test_layers_with_lengths_and_first_states(kind, options):
    net = Net()
    x, count = net.input((4, 3, 2)), 1 + (options.get("direction") == "bidirectional")
    first = [net.input((count, 3, 5)) for _ in range(1 + (kind == "LSTM"))]
    lengths = net.input(np.array([4, 0, 2], "int32"))
    check(net, *layer(net, kind, x, 2, 5, lengths=lengths, first=first, **options))


@pytest.mark.parametrize("kind", GATES)
def test_one_module_serves_any_length_and_batch(kind):
    net = Net()
    x = net.input((2, 1, 3), ["steps", "batch", 3])
    outputs = layer(net, kind, x, 3, 20, direction="bidirectional")
    check(net, *outputs, feeds=[{x: net.random(*shape, 3)} for shape in ((1, 7), (9, 19))])


def test_threads_share_the_steps_of_a_wide_layer():
    net = Net()
    x = net.input((6, 1, 8), ["steps", 1, 8])
    w, r = net.random(1, 4 * 400, 8), net.random(1, 4 * 400, 400) / 20
    model = net.model(*net.LSTM(x, w, r, hidden_size=400, outputs=3))
    results = tw.compile(model, threads=2).run(net.feeds).values()
    assert_close(results, reference(model, net.feeds))


def test_the_batch_may_come_first():
    def outputs(x, first, layout):
        net = Net()
        results = layer(
            net,
            "LSTM",
            net.input(x),
            2,
            3,
            first=[net.input(first)],
            direction="bidirectional",
            layout=layout,
        )
        return net.model(*results), net.feeds

    x, first = Net().random(4, 5, 2), Net(seed=1).random(2, 5, 3)
    y, h, c = reference(*outputs(x, first, 0))
    model, feeds = outputs(x.swapaxes(0, 1), first.swapaxes(0, 1), 1)
    expected = [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)]
    assert_close(tw.compile(model).run(feeds).values(), expected)


def test_a_length_past_the_input_is_an_error():
    net = Net()
    lengths = net.input(np.array([3], "int32"))
    model = net.model(*layer(net, "RNN", net.input((2, 1, 2)), 2, 2, lengths=lengths))
    with pytest.raises(tw.Error, match="sequence length is out of range"):
        tw.compile(model).run(net.feeds)


@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (-1, 1, 1)])
def test_running_sums(axis, exclusive, reverse):
    net = Net()
    x = net.input((3, 4, 21), ["a", 4, "b"])
    y = net.CumSum(x, np.array(axis), exclusive=exclusive, reverse=reverse)
    check(net, y, feeds=[{x: net.random(2, 4, 150)}])


def test_half_precision_totals_keep_their_digits():
    net = Net()
    model = net.model(net.CumSum(net.input(np.ones(4096, "float16")), np.array(0)))
    (total,) = tw.compile(model).run(net.feeds).values()
    assert total[-1] == 4096


@pytest.mark.parametrize(("k", "largest"), [(1, 1), (7, 0), (33, 1), (50, 0), (700, 1)])
def test_top_k_is_stable_and_puts_nan_on_top(k, largest):
    net = Net()
    x = net.rng.integers(-20, 20, (2, 700, 3)).astype("float32")
    x[0, ::40], x[1, 5], x[1, 9], x[1, ::7] = np.nan, np.inf, -np.inf, -0.0
    model = net.model(*net.TopK(net.input(x), [k], axis=1, largest=largest, outputs=2))
    ranks = np.nan_to_num(x, nan=99, posinf=98, neginf=-98)
    order = np.argsort(-ranks if largest else ranks, axis=1, kind="stable")[:, :k]
    assert_close(
        tw.compile(model).run(net.feeds).values(), [np.take_along_axis(x, order, 1), order]
    )


def test_sorting_a_symbolic_length():
    net = Net()
    x = net.input(net.rng.integers(-9, 9, 13), ["n"])
    outputs = net.TopK(x, net.Shape(x), outputs=2)
    check(net, *outputs, feeds=[{x: net.rng.integers(-99, 99, n)} for n in (1, 33, 1000)])


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters(reduction):
    net = Net()
    x = net.input((3, 4, 19), ["n", 4, 19])
    by_cell = net.input(net.rng.integers(-4, 4, (2, 6, 19)))
    y = net.ScatterElements(x, by_cell, net.input((2, 6, 19)), axis=1, reduction=reduction)
    by_row = net.input(np.array([[[0, 1], [-1, -1]], [[1, 3], [2, 0]]]))
    check(net, net.ScatterND(y, by_row, net.input((2, 2, 19)), reduction=reduction))


def test_the_mean_of_integers_rounds_down_and_cannot_overflow():
    net, most = Net(opset=29), np.iinfo("int64").max
    data, updates = np.array([most, -most - 1, 5, -7]), np.array([most, most - 3, -most, 2])
    y = net.ScatterElements(*map(net.input, (data, [0, 0, 1, 3], updates)), reduction="mean")
    (mean,) = tw.compile(net.model(y)).run(net.feeds).values()
    assert mean.tolist() == [most - 1, -most - 1, 5, -3]


@pytest.mark.parametrize(
    "build",
    [
        lambda net: net.ScatterND(net.input((3,)), net.input([[3]]), net.input((1,))),
        lambda net: net.ScatterElements(net.input((3,)), net.input([-4]), net.input((1,))),
        lambda net: net.TensorScatter(net.input((1, 3, 2)), net.input((1, 2, 2)), net.input([2])),
        lambda net: net.MaxUnpool(net.input((1, 1, 1)), net.input([[[2]]]), kernel_shape=[2]),
    ],
)
def test_a_scatter_cannot_leave_its_buffer(build):
    net = Net(opset=24)
    with pytest.raises(tw.Error, match="scatter index out of range"):
        tw.compile(net.model(build(net))).run(net.feeds)


@pytest.mark.parametrize("size", [0, 1, 3, 37])
def test_determinants(size):
    net = Net()
    x = net.rng.uniform(-1, 1, (2, 3, size, size))
    x[0, 0, :1], x[0, 1, :, -1:] = 0, 0
    (result,) = tw.compile(net.model(net.Det(net.input(x)))).run(net.feeds).values()
    np.testing.assert_allclose(result, np.linalg.det(x), rtol=1e-9)


@pytest.mark.parametrize(("dtype", "zero", "shape"), [("int8", 0, (2,)), ("uint8", 120, (2, 80))])
def test_a_quantized_lstm_is_as_close_to_the_float_one_as_the_reference(dtype, zero, shape):
    rng = np.random.default_rng(0)
    x, bias = rng.uniform(-1, 1, (9, 2, 10)).astype("float32"), Net().random(2, 160)
    codes = [rng.integers(-100, 100, (2, depth, 80)) for depth in (10, 20)]
    scales = [rng.uniform(0.002, 0.004, shape).astype("float32") for _ in codes]
    attrs = {"hidden_size": 20, "direction": "bidirectional"}

    plain = Net()
    weights = [(q * s.reshape(2, 1, -1)).swapaxes(1, 2) for q, s in zip(codes, scales, strict=True)]
    y = plain.LSTM(plain.input(x), *(w.astype("float32") for w in weights), bias, **attrs)
    (exact,) = reference(plain.model(y), plain.feeds)

    net, zeros = Net(), np.full(shape, zero, dtype)
    operands = [net.input(x), *((q + zero).astype(dtype) for q in codes), bias, "", "", "", ""]
    operands += [scales[0], zeros, scales[1], zeros]
    model = net.model(net.DynamicQuantizeLSTM(*operands, domain="com.microsoft", **attrs))
    model.opset_import.add(domain="com.microsoft", version=1)
    (ours,), (theirs,) = tw.compile(model).run(net.feeds).values(), reference(model, net.feeds)
    assert np.abs(ours - exact).mean() <= 1.05 * np.abs(theirs - exact).mean() < 0.01
