"""What each primitive builds, and what it refuses."""

import numpy as np
import pytest

from tests.helpers import assert_same_ir, outputs_of, random_arguments
from tests.schedule.kernels import (
    allocated_in,
    any_rows,
    assert_preserved,
    assert_refused,
    blur,
    chain,
    dense,
    extents,
    start,
    wavefront,
)
from tilewright import tir
from tilewright.build import build
from tilewright.lower import lower
from tilewright.schedule import Schedule
from tilewright.script import tir as T
from tilewright.tir.visit import find_all


def names(sch, blocks):
    return [sch.get(block).name for block in blocks]


def test_blocks_are_found_by_their_relations():
    sch = Schedule(dense())
    cache = sch.cache_read("C", 1, "local")
    assert names(sch, sch.get_child_blocks(sch.get_block("root"))) == ["B_local", "C", "D"]
    assert names(sch, sch.get_producers("C")) == ["B_local"]
    assert names(sch, sch.get_consumers(cache)) == ["C"]
    assert names(sch, sch.get_output_blocks("root")) == ["D"]


def test_split_and_compute_at_guard_the_last_tile():
    @T.prim_func
    def after(A: T.Buffer((10,), "float32"), C: T.Buffer((10,), "float32")):
        for o in range(3):
            B = T.alloc_buffer((10,), "float32")
            for x in range(4):
                with T.block("B"):
                    vi = T.axis.spatial(10, o * 4 + x)
                    T.where(o * 4 + x < 10)
                    B[vi] = A[vi] * T.float32(2)
            for x in range(4):
                with T.block("C"):
                    vi = T.axis.spatial(10, o * 4 + x)
                    T.where(o * 4 + x < 10)
                    C[vi] = B[vi] + T.float32(1)

    for move in ("compute_at", "reverse_compute_at"):
        stays, moves = ("C", "B") if move == "compute_at" else ("B", "C")
        sch, (i,) = start(chain(10), stays)
        getattr(sch, move)(moves, sch.split(i, [None, 4])[0])
        assert_same_ir(sch.func, after)


def test_split_needs_factors_that_cover_the_loop():
    sch, (i,) = start(chain(), "B")
    assert_refused(sch, "multiply to 15", sch.split, i, [3, 5])
    assert_refused(sch, "at most one None", sch.split, i, [None, None])
    sch.annotate(i, "note", 1)
    assert_refused(sch, "is annotated", sch.split, i, [4, 4])


@pytest.mark.parametrize("rows", [0, 1, 5, 13])
@pytest.mark.parametrize("factors", [[None, 4], [3, None]])
def test_a_register_tile_over_a_symbolic_extent(rows, factors):
    sch, (i, j, k) = start(any_rows, "C")
    (i0, i1), (j0, j1) = sch.split(i, factors), sch.split(j, [None, 8])
    sch.reorder(i0, j0, k, i1, j1)
    sch.parallel(outer := sch.fuse(i0, j0))
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), outer)
    sch.vectorize(j1)
    sch.decompose_reduction("C", k)
    assert allocated_in(sch, outer) == ["C_local"]
    assert_preserved(any_rows, sch, {"n": rows})


def test_a_cache_of_loops_fused_over_a_symbolic_extent_is_a_plain_box():
    sch, (i, j, _) = start(any_rows, "C")
    sch.reorder(j, i)
    sch.fuse(j, sch.split(i, [None, 4])[0])
    copy = sch.cache_write("C", 0, "local")
    assert [str(sch.get(loop).extent) for loop in sch.get_loops(copy)] == ["n", "20"]
    assert_preserved(any_rows, sch, {"n": 0})


def test_declared_axis_kinds_are_not_believed():
    sch, (i, j) = start(wavefront, "A")
    assert_refused(sch, "would change order", sch.reorder, j, i)
    assert_refused(sch, "may touch one cell of A", sch.parallel, i)
    sch.vectorize(j)
    assert_preserved(wavefront, sch)


def test_reorder_keeps_the_init_first():
    sch, (_, j, k) = start(dense(depth=3), "C")
    outer, inner = sch.split(sch.fuse(j, k), [None, 4])
    assert_refused(sch, "would change order", sch.reorder, inner, outer)


def test_overlapping_tiles_are_private_under_a_fused_and_split_parallel_loop():
    sch, (i, j, _, _) = start(blur, "B")
    (i0, i1), (j0, j1) = sch.split(i, [None, 4]), sch.split(j, [None, 5])
    sch.reorder(i0, j0, i1, j1)
    outer, inner = sch.split(sch.fuse(i0, j0), [None, 3])
    sch.parallel(outer)
    sch.compute_at("P", inner)
    assert extents(sch, "P") == [2, 3, 6, 7]
    assert allocated_in(sch, inner) == ["P"]
    assert_preserved(blur, sch)


def test_a_block_moves_in_and_out_again_with_its_allocation():
    sch, (i, j, _, _) = start(blur, "B")
    sch.compute_at("P", j, preserve_unit_loops=True)
    assert (extents(sch, "P"), allocated_in(sch, j)) == ([12, 10, 3, 3], ["P"])
    sch.compute_at("P", i)
    assert (extents(sch, "P"), allocated_in(sch, j)) == ([12, 3, 12], [])
    assert_preserved(blur, sch)


def test_a_producer_leaves_its_own_producer_behind():
    sch, (i, _, _) = start(func := dense(), "C")
    sch.compute_at(sch.cache_read("C", 0, "local"), i)
    sch.compute_at("C", sch.get_loops("D")[1])
    assert extents(sch, "C") == [6, 12, 8]
    assert_preserved(func, sch)


def test_a_stencil_is_not_folded_into_its_producer():
    sch = Schedule(blur)
    assert_refused(sch, "not a single store", sch.reverse_compute_inline, "B")
    sch.compute_inline("P")
    assert_preserved(blur, sch)


def test_a_block_does_not_move_past_a_change_to_its_input():
    @T.prim_func
    def swap(A: T.Buffer((4,), "int32"), C: T.Buffer((4,), "int32")):
        B = T.alloc_buffer((4,), "int32")
        for i in range(4):
            with T.block("B"):
                v = T.axis.spatial(4, i)
                B[v] = A[v]
        for i in range(4):
            with T.block("A"):
                v = T.axis.spatial(4, i)
                A[v] = 0
        for i in range(4):
            with T.block("C"):
                v = T.axis.spatial(4, i)
                C[v] = B[v]

    sch, (i,) = start(swap, "C")
    assert_refused(sch, "A would not hold the same values", sch.compute_at, "B", i)
    assert_refused(sch, "A would not hold the same values", sch.compute_inline, "B")
    sch.reverse_compute_inline("C")
    assert_preserved(swap, sch)


@pytest.mark.parametrize(
    ("step", "block", "kept"), [("compute_inline", "B", "C"), ("reverse_compute_inline", "C", "B")]
)
def test_inlining_leaves_one_block(step, block, kept):
    sch = Schedule(chain())
    getattr(sch, step)(block)
    assert sch.get(sch.get_block(kept)).body.script().strip() == (
        "C[vi] = A[vi] * T.float32(2.0) + T.float32(1.0)"
    )
    assert not find_all(sch.func.body, tir.Allocate)


def test_a_bias_goes_into_the_init():
    sch = Schedule(func := dense())
    sch.fuse_reduction_epilogue("C", "D")
    assert "bias[vj]" in sch.get(sch.get_block("C")).init.script()
    assert not find_all(sch.func.body, tir.Allocate)
    assert_preserved(func, sch)


def test_rfactor_makes_a_reduction_loop_spatial():
    sch, (_, _, k) = start(func := dense(), "C")
    _, lanes = sch.split(k, [None, 4])
    partial = sch.rfactor(lanes, -1)
    sch.vectorize(lanes)
    assert [int(n) for n in sch.get(partial).body.buffer.shape] == [6, 12, 4]
    assert extents(sch, "C") == [6, 12, 4]
    assert_preserved(func, sch)


def test_loop_partition_and_merge():
    sch, (i,) = start(func := chain(), "B")
    merged = sch.merge(i, sch.get_loops("C")[0])
    assert names(sch, sch.get_child_blocks(merged)) == ["B", "C"]
    pieces = sch.loop_partition(merged, [2, 3])
    assert [int(sch.get(piece).extent) for piece in pieces] == [2, 3, 11]
    assert_preserved(func, sch)


def test_merge_lets_a_body_look_back_but_not_ahead():
    def shifted(offset):
        @T.prim_func
        def main(A: T.Buffer((10,), "int32"), B: T.Buffer((8,), "int32")):
            for i in range(8):
                with T.block("A"):
                    v = T.axis.spatial(8, i)
                    A[v + 1] = 5
            for i in range(8):
                with T.block("B"):
                    v = T.axis.spatial(8, i)
                    B[v] = A[v + offset]

        sch = Schedule(main)
        return main, sch, [*sch.get_loops("A"), *sch.get_loops("B")]

    func, sch, loops = shifted(0)
    sch.merge(*loops)
    assert_preserved(func, sch)
    _, sch, loops = shifted(2)
    assert_refused(sch, "cells of A before", sch.merge, *loops)


def test_transform_layout_packs_a_parameter_with_padding():
    sch = Schedule(func := dense(columns=10))
    sch.transform_layout("C", "B", lambda k, n: (n // 4, k, n % 4))
    sch.transform_layout("D", ("write", 0), lambda i, j: (i, j // 4, j % 4), pad_value=-1)
    arguments = random_arguments(func)
    expected = outputs_of(build(func), arguments)[3]
    arguments[1] = sch.parameter_layouts[1][0].pack(arguments[1])
    arguments[3] = np.zeros((6, 3, 4), "float32")
    actual = outputs_of(build(sch.func), arguments)[3].reshape(6, 12)
    np.testing.assert_allclose(actual[:, :10], expected, rtol=1e-5)
    assert (actual[:, 10:] == -1).all()


@pytest.mark.parametrize(
    ("index_map", "message"),
    [
        (lambda i, j: (i, j // 2), "two points to one"),
        (lambda i, j: (i + j,), "two points to one"),
        (lambda i, j: (i - 1, j), "may be negative"),
        (lambda i: (i,), "takes 1 indices, not 2"),
    ],
)
def test_a_bad_index_map_is_refused(index_map, message):
    sch = Schedule(dense())
    assert_refused(sch, message, sch.transform_layout, "C", ("write", 0), index_map)


def test_transform_block_layout_gives_new_loops():
    sch = Schedule(func := dense())
    assert_refused(sch, "mixes", sch.transform_block_layout, "C", lambda i, j, k: (i, j * 8 + k))
    sch.transform_block_layout("C", lambda i, j, k: (k // 3, i * 12 + j, k % 3))
    assert extents(sch, "C") == [3, 72, 3]
    assert_preserved(func, sch)


def test_caches_indexed_by_axes():
    sch = Schedule(blur)
    copy = sch.get(sch.reindex("B", ("read", 0)))
    assert [int(n) for n in copy.body.buffer.shape] == [12, 10, 3, 3]
    copy = sch.get(sch.reindex_cache_write("B", 0, "local", lambda i, j, r, s: (j, i // 4, i % 4)))
    assert [int(n) for n in copy.body.value.buffer.shape] == [10, 3, 4]
    assert len(sch.cache_index("P", "global")) == 2
    assert_preserved(blur, sch)


def test_read_at_and_write_at_copy_one_iterations_cells():
    sch, (i, _, _) = start(func := dense(), "C")
    assert extents(sch, sch.read_at(i, "C", 0, "shared")) == [6, 1, 8]
    assert extents(sch, sch.write_at(i, "C", 0, "shared")) == [6, 1, 12]
    assert_preserved(func, sch)


def test_only_cache_inplace_caches_an_update():
    sch = Schedule(wavefront)
    assert_refused(sch, "cache_inplace", sch.cache_write, "A", 0, "local")
    assert names(sch, sch.cache_inplace("A", 0, "local")) == ["A_local", "A_local_1"]
    assert_preserved(wavefront, sch)


def test_rolling_buffer_keeps_a_ring_and_its_loop_serial():
    sch, (i, _, _, _) = start(blur, "B")
    outer, _ = sch.split(i, [None, 4])
    sch.compute_at("P", outer)
    sch.rolling_buffer("P", 0)
    assert [int(n) for n in sch.get(sch.get_block("P")).body.buffer.shape] == [6, 12]
    assert_refused(sch, "one cell of P", sch.parallel, outer)
    assert_preserved(blur, sch)


def test_storage_align_and_set_scope_reach_the_lowered_buffer():
    sch = Schedule(func := dense(rows=40, columns=64))
    sch.storage_align("C", 0, axis=0, factor=32, offset=8)
    sch.set_scope("C", 0, "shared")
    allocations = find_all(lower(sch.func)["main"].body, tir.Allocate)
    (buffer,) = [a.buffer for a in allocations if a.buffer.name == "C_shared"]
    assert (buffer.scope, int(buffer.shape[-1])) == ("shared", 72)
    assert_refused(sch, "D is a parameter", sch.storage_align, "D", 0, 0, 32, 8)
    assert_preserved(func, sch)


def test_decompose_padding_leaves_the_interior():
    sch, (i, _) = start(blur, "P")
    assert extents(sch, sch.decompose_padding("P", i)) == [14, 12]
    assert extents(sch, "P") == [12, 10]
    assert_preserved(blur, sch)


def test_pad_einsum_rounds_the_axes_up():
    sch = Schedule(func := dense())
    sch.pad_einsum("C", [4, 4, 5])
    assert extents(sch, "C") == [8, 12, 10]
    assert names(sch, sch.get_child_blocks("root")) == ["A_pad", "B_pad", "C", "C_pad", "D"]
    assert_preserved(func, sch)


def test_padded_terms_do_not_turn_an_infinity_into_nan():
    @T.prim_func
    def scaled(
        A: T.Buffer((3,), "float32"), S: T.Buffer((1,), "float32"), C: T.Buffer((1,), "float32")
    ):
        for k in range(3):
            with T.block("C"):
                v = T.axis.reduce(3, k)
                with T.init():
                    C[0] = T.float32(0)
                C[0] = C[0] + A[v] * S[0]

    sch = Schedule(scaled)
    sch.pad_einsum("C", [4])
    build(sch.func)(
        np.ones(3, "float32"), np.full(1, np.inf, "float32"), c := np.zeros(1, "float32")
    )
    assert c[0] == np.inf


def test_an_input_that_a_while_loop_keeps_changing_is_not_read_later():
    @T.prim_func
    def first_value(A: T.Buffer((1,), "int32"), C: T.Buffer((1,), "int32")):
        B = T.alloc_buffer((1,), "int32")
        A[0] = 0
        while A[0] < 3:
            A[0] = A[0] + 1
            if A[0] == 1:
                with T.block("B"):
                    B[0] = A[0]
        with T.block("C"):
            C[0] = B[0]

    sch = Schedule(first_value)
    assert_refused(sch, "A would not hold the same values", sch.compute_inline, "B")


def test_external_calls_keep_their_order():
    @T.prim_func
    def draws(A: T.Buffer((4, 4), "int32")):
        for i, j in T.grid(4, 4):
            with T.block("A"):
                vi, vj = T.axis.remap("SS", [i, j])
                A[vi, vj] = T.call_extern("int32", "rand")

    sch, (i, j) = start(draws, "A")
    assert_refused(sch, "external call", sch.parallel, i)
    assert_refused(sch, "external call", sch.reorder, j, i)


def test_a_cell_that_both_branches_store_is_always_written():
    @T.prim_func
    def branches(
        A: T.Buffer((8,), "int32"), B: T.Buffer((8,), "int32"), C: T.Buffer((8,), "int32")
    ):
        for i in range(8):
            with T.block("B"):
                v = T.axis.spatial(8, i)
                if A[v] > 0:
                    B[v] = A[v]
                else:
                    B[v] = 0
        for i in range(8):
            with T.block("C"):
                v = T.axis.spatial(8, i)
                if A[v] > 0:
                    C[v] = A[v]
                else:
                    C[v] = C[v] + 1

    sch = Schedule(branches)
    sch.cache_write("B", 0, "local")
    assert_refused(sch, "fresh cache would lack", sch.cache_write, "C", 0, "local")
    assert_preserved(branches, sch)


def test_calls_of_the_standard_maths_functions_may_move():
    @T.prim_func
    def roots(A: T.Buffer((4, 6), "float32"), C: T.Buffer((4, 6), "float32")):
        B = T.alloc_buffer((4, 6), "float32")
        for i, j in T.grid(4, 6):
            with T.block("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                B[vi, vj] = T.call_extern("float32", "cbrtf", A[vi, vj])
        for i, j in T.grid(4, 6):
            with T.block("C"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = B[vi, vj] + T.float32(1)

    sch, (i, j) = start(roots, "C")
    sch.reorder(j, i)
    sch.compute_at("B", j)
    sch.parallel(j)
    sch.vectorize(sch.get_loops("B")[-1])
    a, c = outputs_of(build(sch.func), random_arguments(roots))
    np.testing.assert_allclose(c, np.cbrt(a) + 1, atol=1e-5)


def test_pad_einsum_works_under_shared_loops_on_the_axes_that_a_block_has_to_itself():
    sch, (i, _, _) = start(func := dense(), "C")
    sch.reverse_compute_at("D", i)
    assert_refused(sch, "has to itself", sch.pad_einsum, "C", [4, 1, 1])
    sch.pad_einsum("C", [1, 5, 3])
    assert extents(sch, "C") == [6, 1, 15, 9]
    assert_preserved(func, sch)


def test_pad_einsum_copies_a_conditional_load_only_where_it_happens():
    sch = Schedule(func := blur)
    sch.pad_einsum("P", [4, 5])
    assert extents(sch, "P") == [16, 15]
    assert_preserved(func, sch)


def test_pad_einsum_does_not_divide_by_what_is_zero_in_the_padding():
    @T.prim_func
    def shares(A: T.Buffer((7,), "int64"), B: T.Buffer((7,), "int64")):
        for i in range(7):
            with T.block("B"):
                vi = T.axis.spatial(7, i)
                B[vi] = A[vi] // (7 - vi)

    sch = Schedule(shares)
    assert_refused(sch, "safe to run on padding", sch.pad_einsum, "B", [4])


def test_loops_of_a_split_within_a_split_can_be_reordered_though_both_overshoot():
    sch, (i,) = start(func := chain(9), "B")
    outer, inner = sch.split(i, [None, 5])
    first, second, third = sch.split(inner, [None, 2, 4])
    sch.reorder(second, first, third, outer)
    assert_preserved(func, sch)


def test_cache_inplace_puts_back_only_the_cells_that_it_took():
    @T.prim_func
    def clipped(A: T.Buffer((4,), "int32"), C: T.Buffer((4,), "int32")):
        B = T.alloc_buffer((12,), "int32")
        for i in range(4):
            B[i * 3] = A[i]
        for i in range(4):
            with T.block("clip"):
                vi = T.axis.spatial(4, i)
                if B[vi * 3] < 0:
                    B[vi * 3] = 0
        for i in range(4):
            C[i] = B[i * 3]

    sch = Schedule(clipped)
    sch.cache_inplace("clip", 0, "local")
    assert_preserved(clipped, sch)
