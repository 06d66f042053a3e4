"""Definitions whose worth is in their digits or their form, against NumPy in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tilewright import te, tir
from tilewright.build import build
from tilewright.errors import ModelError
from tilewright.ops import elementwise, product, reduction, sizes, winograd
from tilewright.ops.window import Window
from tilewright.tir.expr import ONE


def run(op, arrays, shape, shapes=None, **attrs):
    given = shapes or [array.shape for array in arrays]
    tensors = [te.placeholder(s, array.dtype.name) for s, array in zip(given, arrays, strict=True)]
    result = op(*tensors, **attrs)
    build(te.create_prim_func([*tensors, result]))(*arrays, out := np.empty(shape, result.dtype))
    return out


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("count", [2**20, 1_000_003])
def test_a_long_sum_keeps_its_digits(count, symbolic):
    x = np.full(count, 0.1, "float32")
    total = run(reduction.reduce_sum, [x], 1, symbolic and [(te.var(),)], axes=(0,))
    np.testing.assert_allclose(total, x.sum(dtype="float64"), rtol=5e-5)


def test_a_deep_product_keeps_its_digits():
    a, b = np.full((1, 200_000), 0.1, "float32"), np.ones((200_000, 2), "float32")
    np.testing.assert_allclose(run(product.matmul, [a, b], (1, 2)), 20_000, rtol=5e-5)


def test_halves_are_summed_in_float32():
    assert run(reduction.reduce_sum, [np.ones(4000, "float16")], 1, axes=(0,)) == 4000


@pytest.mark.parametrize(
    ("size", "tile"), [(n, x) for n in winograd.TILES for x in winograd.TILES[n]]
)
def test_winograd_is_the_convolution_and_keeps_its_digits(size, tile):
    """A deep network can magnify the errors of its layers thirty times."""
    rng = np.random.default_rng(tile)
    shapes = [(2, 17, 9, 96), (size, size, 96, 7)]
    x, w = (rng.normal(size=shape).astype("float32") for shape in shapes)
    patches = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (size, size), (1, 2))
    expected = np.einsum("nyxcij,ijck->nyxk", patches.astype("float64"), w)
    arrays, windows = [x, winograd.transform_weights(w, tile)], [Window(size, 1, 1, ONE, ONE)] * 2
    out = run(winograd.winograd_conv, arrays, expected.shape, windows=windows, groups=1, tile=tile)
    np.testing.assert_allclose(out, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


def test_what_sizes_cannot_decide_becomes_a_check():
    n, m = te.var("n"), te.var("m")
    with sizes.collecting_checks() as checks:
        total = elementwise.add(te.placeholder((n, 1)), te.placeholder((m, 4)))
    ((condition, message),) = checks
    assert total.shape == (n, tir.Const(4))
    assert condition.vars == {n, m}
    assert message == "cannot broadcast: the extents n and m must be equal"
    with pytest.raises(ModelError, match="the extents 3 and 4 must be equal"):
        elementwise.add(te.placeholder((3,)), te.placeholder((4,)))
