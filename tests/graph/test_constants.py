"""Constants are read when they are needed, and folding keeps nothing but its result."""

import tracemalloc

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.graph.models import Net
from tilewright.graph.ir import Value, apply
from tilewright.ops import elementwise
from tilewright.relay_import import import_model
from tilewright.tir import Const, IndexMap, index_map


def traced_peak(work):
    """The most bytes that NumPy and Python held at once. Mapped pages do not count."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_chain_of_diamonds_is_folded_once_and_keeps_no_copies():
    cells, loads = 20_000, []

    def load():
        loads.append(1)
        return np.ones(cells, "int64")

    x = Value("ones", (Const(cells),), "int64", load=load)
    for _ in range(400):
        x = apply(elementwise.larger, apply(elementwise.add, x, 1), apply(elementwise.negative, x))
    assert not loads
    assert traced_peak(lambda: x.array) < 16 * cells * 8
    assert loads == [1]
    np.testing.assert_array_equal(x.array, 401)


def saved(net, y, folder):
    path = folder / "model.onnx"
    onnx.save(net.model(y), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def test_external_weights_are_packed_without_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(index_map, "SLAB_CELLS", 1 << 16)
    net = Net()
    weights = net.random(2001, 3000)
    path = saved(net, y := net.Gemm(net.input((3, 3000)), weights, transB=1), tmp_path)
    result = tw.compile(path).run(net.feeds)[y]
    np.testing.assert_allclose(result, net.feeds["input0"] @ weights.T, atol=1e-3)
    assert traced_peak(lambda: tw.compile(path)) < weights.nbytes / 4


@pytest.mark.parametrize("dtype", ["int4", "uint2", "float6_e2m3fn", "float8_e5m2", "bfloat16"])
def test_narrow_external_cells(dtype, tmp_path):
    net = Net(opset=28)
    cells = net.rng.integers(0, 4, (3, 5)).astype(dtype)
    ((_, value),) = import_model(saved(net, net.Identity(cells), tmp_path)).outputs
    assert (value.array.dtype, value.array.tobytes()) == (cells.dtype, cells.tobytes())


@pytest.mark.parametrize(
    "mapping", [lambda k, j: (j // 8, k, j % 8), lambda k, j: (k // 4, j * 4 + k % 4)]
)
@pytest.mark.parametrize("order", "CF")
def test_packing_by_slabs(mapping, monkeypatch, order):
    monkeypatch.setattr(index_map, "SLAB_CELLS", 100)
    array = np.arange(1, 23 * 19 + 1).reshape(23, 19, order=order)
    packed = IndexMap.from_func(mapping).pack(array)
    np.testing.assert_array_equal(packed[mapping(*np.indices(array.shape))], array)
    assert np.count_nonzero(packed) == array.size
