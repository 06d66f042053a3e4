"""Graphs that look like the pattern of a rewrite, but break something that it relies on."""

import numpy as np
import pytest
from onnx import TensorProto

import tilewright as tw
from tests.graph.models import Net, assert_close, compile_program, reference, run_program
from tests.graph.near_misses import LOWEST, NearMiss
from tilewright import graph
from tilewright.relay_import import import_model

SEEN = np.tri(4, dtype=bool)
PADDING = np.arange(4) < 2


def check_attention(net, scores_of):
    scores = scores_of(net.MatMul(net.input((2, 4, 3)), net.input((2, 3, 4))))
    net.check(net.MatMul(net.Softmax(scores), net.input((2, 4, 2))))


@pytest.mark.parametrize("first", ["padding", "subtracted", "logarithm"])
def test_whatever_levels_a_row_keeps_every_key(first):
    net = Net()
    low = net.constant(LOWEST)  # exporters share it between the masks
    hide = {
        "padding": lambda x: net.Where(PADDING, low, x),
        "subtracted": lambda x: net.Sub(x, PADDING * -LOWEST),
        "logarithm": lambda x: net.Log(net.Relu(x)),
    }[first]
    check_attention(net, lambda x: net.Where(SEEN, hide(x), low))


@pytest.mark.parametrize("step", ["divisor", "reciprocal"])
@pytest.mark.parametrize("low", [LOWEST, -np.inf])
def test_scores_that_are_not_finite_at_zero_are_computed_under_the_mask(step, low):
    net, mask = Net(), np.where(SEEN, 0, low).astype("float32")
    bend = {"divisor": lambda x: net.Div(0.1, x), "reciprocal": net.Reciprocal}[step]
    check_attention(net, lambda x: net.Add(bend(x), mask))


def test_scales_stay_in_front_of_a_product_of_halves_that_would_overflow():
    net = Net()
    q, k = np.full((2, 2, 4), [[[200], [-200]], [[160], [240]]], "float16")
    v, eighth = net.random(2, 3), np.array(0.125, "float16")
    dots = net.MatMul(net.Mul(net.input(q), eighth), net.Mul(net.input(k.T), eighth))
    model = net.model(net.MatMul(net.Softmax(net.Cast(dots, to=TensorProto.FLOAT)), v))
    assert_close(run_program(compile_program(model), net.feeds), [v[::-1]])


def test_a_score_of_zero_keeps_its_sign():
    net = Net()
    q = net.Mul(net.input(np.zeros((2, 3), "float32")), -2.0)
    scores = net.Tanh(net.Reciprocal(net.MatMul(q, net.input((3, 4)))))
    net.check(net.MatMul(net.Softmax(net.Mul(scores, net.random(4))), net.random(4, 2)))


def test_a_mean_of_integers_is_not_a_mean_of_means():
    net = Net()
    x = net.Conv(net.input((1, 2, 3, 3)), net.random(8, 2, 1, 1) * 30)
    rows = net.Reshape(net.Cast(x, to=TensorProto.INT32), [1, 4, -1])
    net.check(net.Reshape(net.Sub(rows, net.ReduceMean(rows, [2])), [1, 8, 3, 3]))


@pytest.mark.parametrize("rounding", ["floor", "cast", "comparison"])
@pytest.mark.parametrize("scaling", ["root", "product"])
def test_exact_arithmetic_stays_exact_in_front_of_a_rounding(scaling, rounding):
    net, whole = Net(), np.arange(1, 41, dtype="float32")[:, None]
    if scaling == "root":  # as when finding a patch's row in a square
        x = net.Div(net.input(whole * 41), net.Sqrt(net.input(np.float32(41 * 41))))
    else:
        terms = net.input(np.hstack([whole * 7 + 500, whole * 3 - 500]))
        x = net.Mul(net.MatMul(terms, np.ones((2, 1), "float32")), 0.1)
    rounded = {
        "floor": lambda: net.Floor(net.Transpose(x)),
        "cast": lambda: net.Cast(x, to=TensorProto.INT64),
        "comparison": lambda: net.Equal(x, whole),
    }[rounding]
    net.check(rounded(), tolerance=0)


@pytest.mark.parametrize("seed", range(180))
def test_random_near_misses(seed):
    random = NearMiss(seed)
    random.net.check(*random.outputs, tolerance=1e-4)


ROUNDER = 12582912.0  # 1.5 * 2^23, at which float32 holds only whole numbers


def dense(net, x, weights, op):
    if op == "MatMul":
        return net.MatMul(net.input(x), weights)
    return net.Conv(net.input(x[..., None]), weights.T[..., None])


@pytest.mark.parametrize("op", ["MatMul", "Conv"])
@pytest.mark.parametrize(
    ("size", "steps"),
    [
        (1, [("Add", ROUNDER), ("Add", -ROUNDER)]),
        (1, [("Add", 1e8), ("Add", -1e8)]),
        (1, [("Add", 0.4), ("Add", ROUNDER), ("Sub", ROUNDER)]),
        (1, [("Add", ROUNDER), ("Mul", 0.375), ("Sub", ROUNDER * 0.375)]),
        (1, [("Add", 3e38), ("Add", 3e38), ("Add", -3e38)]),
        (1e-7, [("Add", 1.0), ("Add", -1.0)]),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_constants_whose_order_shows_stay_in_order(size, steps, channels, op):
    net = Net()
    y = dense(net, net.random(8, 2) * np.float32(size), net.random(2, 3) * 4, op)
    for name, number in steps:
        y = net.node(name, y, np.full((channels, 1)[: 1 + (op == "Conv")], number, "float32"))
    net.check(y, tolerance=1e-4)


@pytest.mark.parametrize("op", ["MatMul", "Conv"])
@pytest.mark.parametrize(
    ("x", "weights", "factor"),
    [
        ([1e-30, 0], [1e30, 1e30], 1e30),  # the weights would overflow
        ([1e-30, 0], [3e38, 1], 2.0),
        ([1e30, 1e30], [1e-30, 1e-30], 1e-30),  # or vanish
        ([1e38, 0], [1e-37, 1], 1e-10),
        ([np.inf, 1], [1e-40, 1], 1e-8),  # and so turn an infinity into NaN
        ([1e10, 1e10], [1, -0.5], 1e30),  # as two infinite terms would
        ([1, -1], [1, 1], -2.0),  # the sign of a zero
        ([-1, -1], [1, 1], 0.0),
    ],
)
def test_a_factor_stays_out_of_weights_that_it_would_spoil(x, weights, factor, op):
    net = Net()
    x, weights = np.array([x], "float32"), np.array([weights], "float32").T
    y = net.Mul(dense(net, x, weights, op), factor)
    net.check(net.Reciprocal(y))


def test_a_zero_in_an_output_keeps_its_sign():
    net = Net()
    y = net.Mul(net.MatMul(net.input(np.zeros((2, 3), "float32")), net.random(3, 4)), -2.0)
    (result,) = run_program(compile_program(net.model(net.Transpose(y))), net.feeds)
    assert np.signbit(result).all()


def test_batch_normalization_is_folded_whatever_its_signs():
    net = Net()
    y = net.Conv(net.input((1, 2, 3, 3)), net.random(3, 2, 1, 1), net.random(3))
    scale = np.array([-1, 0, 2], "float32")
    y = net.BatchNormalization(y, scale, net.random(3), net.random(3), net.random(3) + 2)
    text = str(graph.optimize(import_model(net.model(y))))
    assert (text.count("multiply"), text.count("add")) == (0, 1)
    net.check(y)


def test_scores_that_are_rounded_keep_their_divisions():
    net, whole = Net(), np.arange(1, 41, dtype="float32")
    dots = net.MatMul(net.input(np.full((2, 1), 41, "float32")), net.input(whole[None]))
    net.check(net.MatMul(net.Softmax(net.Floor(net.Div(dots, 41.0))), net.random(40, 2)))


def test_scales_that_keep_scores_finite_stay_in_front():
    net = Net()
    q, k = (net.Mul(net.input(net.random(4, 4) * np.float32(1e20)), 0.002) for _ in range(2))
    net.check(net.MatMul(net.Softmax(net.MatMul(q, k)), net.random(4, 2)))


def test_scales_whose_product_overflows_stay_apart():
    net, zeros = Net(), np.zeros((2, 4), "uint8")
    a = net.DequantizeLinear(net.input(zeros), 1e30)
    net.check(net.MatMul(a, net.DequantizeLinear(net.input(zeros.T + 1), 1e30)))


def test_batch_normalization_subtracts_a_distant_mean_first():
    net, mean = Net(), np.array([123456.7, -98765.4], "float32")
    x, scale, bias = mean + net.random(5, 2), net.random(2), net.random(2)
    y = net.BatchNormalization(net.input(x), scale, bias, mean, np.full(2, 0.25, "float32"))
    expected = (x - mean) / np.sqrt(np.float32(0.25001)) * scale + bias
    assert_close(run_program(compile_program(net.model(y)), net.feeds), [expected])


@pytest.mark.parametrize("rounding", ["addition", "floor"])
def test_a_product_is_rounded_by_itself_in_front_of_a_rounding(rounding):
    net = Net()
    x = net.input(np.arange(0, 100, 5, dtype="float32").reshape(4, 5))
    if rounding == "addition":
        y = net.Sub(net.Add(net.Mul(x, 0.1), ROUNDER), ROUNDER)
    else:
        y = net.Floor(net.Add(net.Transpose(net.Mul(x, 0.7)), -7.0))
    model = net.model(y)
    assert_close(tw.compile(model).run(net.feeds).values(), reference(model, net.feeds), 0)
