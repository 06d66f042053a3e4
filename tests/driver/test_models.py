"""Whole models with default schedules, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.driver.networks import assert_runs_like_the_reference, cnn, resized, transformer
from tests.graph.models import Net
from tests.graph.random_graphs import RandomNet
from tilewright.script import tir as T


@pytest.mark.parametrize("network", [cnn, transformer])
def test_static_models(network):
    model, feeds = network()
    assert_runs_like_the_reference(tw.compile(model), model, feeds)


@pytest.mark.parametrize(
    ("network", "sizes", "empty"),
    [
        (cnn, [(1,), (5,)], {(0,): (0, 10)}),
        (transformer, [(1, 1), (3, 19), (1, 70)], {(0, 4): (0, 4, 24), (2, 0): (2, 0, 24)}),
    ],
)
def test_one_build_serves_every_size(network, sizes, empty):
    model, feeds = network(symbolic=True)
    compiled = tw.compile(model)
    for leading in sizes:
        assert_runs_like_the_reference(compiled, model, resized(feeds, *leading))
    for leading, shape in empty.items():
        assert [x.shape for x in compiled.run(resized(feeds, *leading)).values()] == [shape]


@pytest.mark.parametrize("seed", range(20))
def test_random_networks(seed):
    random = RandomNet(seed)
    model = random.net.model(*random.outputs)
    assert_runs_like_the_reference(tw.compile(model), model, random.net.feeds)


def test_a_register_tile_serves_any_number_of_rows():
    @T.prim_func
    def matmul(a: T.handle, B: T.Buffer((24, 32), "float32"), c: T.handle):
        n = T.int64()
        A = T.match_buffer(a, (n, 24), "float32")
        C = T.match_buffer(c, (n, 32), "float32")
        for i, j, k in T.grid(n, 32, 24):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = T.float32(0)
                C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]

    sch = tw.Schedule(matmul)
    block = sch.get_block("C")
    i, j, k = sch.get_loops(block)
    (i0, i1), (j0, j1) = sch.split(i, [None, 4]), sch.split(j, [None, 16])
    sch.reorder(i0, j0, k, i1, j1)
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), j0)
    sch.unroll(i1)
    sch.vectorize(j1)
    sch.parallel(i0)
    sch.decompose_reduction(block, k)
    built, rng = tw.build(sch.mod), np.random.default_rng(0)
    assert "x float>" in built.get_source()
    for rows in (0, 1, 5, 131):
        a, b = rng.random((rows, 24), "float32"), rng.random((24, 32), "float32")
        c = np.full((rows + 4, 32), -1, "float32")
        built(a, b, c[:rows])
        np.testing.assert_allclose(c[:rows], a @ b, rtol=1e-5)
        assert (c[rows:] == -1).all()


def test_a_constant_may_be_reshaped_to_symbolic_sizes():
    net = Net()
    x = net.input((20, 30), ["rows", "columns"])
    model = net.model(net.MatMul(net.Transpose(x), net.Reshape(net.random(600), net.Shape(x))))
    compiled = tw.compile(model)
    for shape in ((20, 30), (200, 3)):
        assert_runs_like_the_reference(compiled, model, {x: net.random(*shape)})
