"""Blocks of tiles, and intrinsics in their place."""

import pytest

from tests.helpers import assert_same_arrays, outputs_of, random_arguments
from tests.schedule.kernels import assert_preserved, assert_refused, chain, dense, extents, start
from tilewright.build import build
from tilewright.errors import ArgumentError
from tilewright.schedule import TensorIntrin
from tilewright.script import tir as T


@T.prim_func
def outer_desc(
    A: T.Buffer((2, 1), "float32"), B: T.Buffer((4,), "float32"), C: T.Buffer((2, 4), "float32")
):
    for i, j in T.grid(2, 4):
        with T.block("update"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = C[vi, vj] + A[vi, 0] * B[vj]


@T.prim_func
def outer_impl(
    A: T.Buffer((2, 1), "float32"), B: T.Buffer((4,), "float32"), C: T.Buffer((2, 4), "float32")
):
    for i in T.unroll(2):
        C[i, 0:4] = C[i, 0:4] + A[i, 0] * B[0:4]


@T.prim_func
def copy_desc(A: T.Buffer((2, 4), "float32"), B: T.Buffer((2, 4), "float32")):
    for i, j in T.grid(2, 4):
        B[i, j] = A[i, j]


TensorIntrin.register("test_outer", outer_desc, outer_impl, override=True)


def tiled(func):
    sch, (i, j, k) = start(func, "C")
    (i0, i1), (j0, j1) = sch.split(i, [None, 2]), sch.split(j, [None, 4])
    sch.reorder(i0, j0, k, i1, j1)
    return sch, i0, k, i1


@pytest.mark.parametrize("rows", [6, 7])
def test_blockize_moves_the_init_outward(rows):
    sch, _, k, i1 = tiled(func := dense(rows=rows))
    outer = sch.blockize(i1)
    assert [int(axis.extent) for axis in sch.get(outer).axes] == [(rows + 1) // 2, 3, 8]
    assert (extents(sch, "C"), extents(sch, "C_init")) == ([2, 4], [2, 4])
    sch.decompose_reduction(outer, k)
    assert_preserved(func, sch)


def test_a_blockized_tile_moves_as_one():
    sch, (i,) = start(func := chain(), "B")
    tile = sch.blockize(sch.split(i, [None, 4])[1])
    sch.compute_at(tile, sch.split(sch.get_loops("C")[0], [None, 8])[0])
    assert extents(sch, tile) == [2, 2]
    assert_preserved(func, sch)


def test_a_blockized_consumer_follows_only_tiles_that_hold_it():
    sch, (i,) = start(func := chain(), "C")
    tile = sch.blockize(sch.split(i, [None, 4])[1])
    uneven = sch.copy()
    outer, _ = uneven.split(uneven.get_loops("B")[0], [None, 6])
    assert_refused(uneven, "different iterations write", uneven.reverse_compute_at, tile, outer)
    sch.reverse_compute_at(tile, sch.split(sch.get_loops("B")[0], [None, 8])[0])
    assert extents(sch, tile) == [2, 2]
    assert_preserved(func, sch)


def test_tensorize_keeps_the_result_and_the_outer_loops_schedulable():
    sch, i0, k, i1 = tiled(func := dense())
    sch.tensorize(i1, "test_outer")
    assert sch.get(sch.get_block("C_o")).body.body.value.dtype == "float32x4"
    sch.decompose_reduction("C_o", k)
    sch.compute_at(copy := sch.cache_read("C_o_update", 1, "local"), i0)
    assert extents(sch, copy) == [3, 2, 8]
    sch.parallel(i0)
    assert_refused(sch, "rfactor", sch.parallel, k)
    assert_preserved(func, sch)


def test_a_consumer_follows_a_tensorized_producer():
    sch, i0, _, i1 = tiled(func := dense())
    sch.tensorize(i1, "test_outer")
    sch.reverse_compute_at("D", sch.get_loops("C_o")[1])
    assert extents(sch, "D") == [3, 3, 2, 4]
    sch.parallel(i0)
    assert_preserved(func, sch)


def test_a_tile_that_differs_from_the_description_is_refused():
    sch, _, k, i1 = tiled(dense(rows=7))
    assert_refused(sch, "description has", sch.tensorize, i1, "test_outer")
    assert_refused(sch, "description has 2, the program has 8", sch.tensorize, k, "test_outer")
    assert_refused(sch, "no intrinsic is registered", sch.tensorize, i1, "missing")


@T.prim_func
def copy_impl(A: T.Buffer((2, 4), "float32"), B: T.Buffer((2, 4), "float32")):
    T.evaluate(T.call_extern("handle", "memcpy", B.access_ptr("w"), A.access_ptr("r"), T.int64(32)))


TensorIntrin.register("test_copy", copy_desc, copy_impl, override=True)


def test_rows_are_never_padded_under_a_call_that_takes_them_to_be_contiguous():
    sch, _ = start(dense(columns=4), "C")
    _, rows = sch.split(sch.get_loops(sch.cache_write("C", 0, "local"))[0], [None, 2])
    aligned = sch.copy()
    aligned.storage_align("C", 0, axis=0, factor=8, offset=1)
    assert_refused(aligned, "contiguous", aligned.tensorize, rows, "test_copy")
    sch.tensorize(rows, "test_copy")
    assert_refused(sch, "without its strides", sch.storage_align, "C", 0, 0, 8, 1)


@pytest.mark.parametrize("columns", [4, 12])
def test_an_external_call_gets_an_address_only_if_the_window_is_contiguous(columns):
    sch, _ = start(func := dense(columns=columns), "C")
    i, j = sch.get_loops(sch.cache_read("C", 1, "local"))
    (i0, i1), (j0, j1) = sch.split(i, [None, 2]), sch.split(j, [None, 4])
    sch.reorder(i0, j0, i1, j1)
    if columns > 4:
        assert_refused(sch, "contiguous", sch.tensorize, i1, "test_copy")
        return
    sch.tensorize(i1, "test_copy")
    sch.parallel(i0)
    arguments = random_arguments(func)
    assert_same_arrays(outputs_of(build(sch.func), arguments), outputs_of(build(func), arguments))


def test_registering_checks_the_name_and_the_signatures():
    with pytest.raises(ArgumentError, match="already registered"):
        TensorIntrin.register("test_outer", outer_desc, outer_impl)
    with pytest.raises(ArgumentError, match="same buffers"):
        TensorIntrin.register("test_mismatch", outer_desc, copy_desc)
