"""Faults that users of other tensor compilers have met, each with the right answer."""

import numpy as np
import pytest

from tests.schedule.kernels import assert_preserved, assert_refused, chain, dense, start
from tilewright import tir
from tilewright.build import build
from tilewright.lower import lower
from tilewright.schedule import Schedule
from tilewright.script import tir as T
from tilewright.tir.visit import find_all, substitute


def test_a_ragged_tile_of_row_sums_stays_within_its_rows():
    @T.prim_func
    def sums(A: T.Buffer((101, 4), "float32"), C: T.Buffer((101,), "float32")):
        B = T.alloc_buffer((101,), "float32")
        for i, k in T.grid(101, 4):
            with T.block("B"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    B[vi] = T.float32(0)
                B[vi] = B[vi] + A[vi, vk]
        for i in range(101):
            with T.block("C"):
                vi = T.axis.spatial(101, i)
                C[vi] = B[vi]

    sch, (i,) = start(sums, "C")
    sch.compute_at("B", sch.split(i, [None, 100])[0])
    assert_preserved(sums, sch)  # the interpreter stops at any access past row 100
    sch.decompose_reduction("B", sch.get_loops("B")[1])
    assert_preserved(sums, sch)


def test_cache_write_under_a_guard_copies_only_what_was_written():
    @T.prim_func
    def guarded(A: T.Buffer((128,), "float32"), B: T.Buffer((128,), "float32")):
        for i, j in T.grid(16, 8):
            with T.block("B"):
                v = T.axis.spatial(128, i * 8 + j)
                T.where(i * 8 + j < 120)
                B[v] = A[v] + T.float32(1)

    sch = Schedule(guarded)
    (loop,) = sch.get_loops(sch.cache_write("B", 0, "local"))
    assert int(sch.get(loop).extent) == 120
    assert_preserved(guarded, sch)


@pytest.mark.parametrize("factored", [0, 1])
@pytest.mark.parametrize("depth", [3, 11])
def test_rfactor_rewrites_the_predicate(factored, depth):
    sch, (_, _, k) = start(func := dense(depth=depth), "C")
    sch.rfactor(sch.split(k, [None, 4])[factored], 0)
    assert_preserved(func, sch)


def test_padding_inlined_into_pooling_survives_compaction():
    @T.prim_func
    def pool(A: T.Buffer((14,), "float32"), D: T.Buffer((7,), "float32")):
        B = T.alloc_buffer((14,), "float32")
        P = T.alloc_buffer((16,), "float32")
        for i in range(14):
            with T.block("B"):
                v = T.axis.spatial(14, i)
                B[v] = A[v] * T.float32(2)
        for i in range(16):
            with T.block("P"):
                v = T.axis.spatial(16, i)
                P[v] = T.if_then_else(v >= 1 and v < 15, B[v - 1], T.float32(-9))
        for i, k in T.grid(7, 3):
            with T.block("D"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    D[vi] = T.float32(-9)
                D[vi] = T.max(D[vi], P[vi * 2 + vk])

    sch, (i, _) = start(pool, "D")
    sch.compute_inline("P")
    sch.compute_at("B", sch.split(i, [None, 2])[0])
    assert_preserved(pool, sch)
    sizes = [a.buffer.shape for a in find_all(lower(sch.func)["main"].body, tir.Allocate)]
    assert max(int(extent) for shape in sizes for extent in shape) == 5


@pytest.mark.parametrize("level", range(5))
def test_a_cache_at_any_level_of_a_sum_over_the_middle_axis(level):
    @T.prim_func
    def middle(A: T.Buffer((4, 6, 8), "float32"), B: T.Buffer((4, 8), "float32")):
        for i, k, j in T.grid(4, 6, 8):
            with T.block("B"):
                vi, vk, vj = T.axis.remap("SRS", [i, k, j])
                with T.init():
                    B[vi, vj] = T.float32(0)
                B[vi, vj] = B[vi, vj] + A[vi, vk, vj]

    sch, (i, k, j) = start(middle, "B")
    (k0, k1), (j0, j1) = sch.split(k, [2, 3]), sch.split(j, [2, 4])
    sch.reorder(*(order := [i, k0, j0, k1, j1]))
    sch.reverse_compute_at(sch.cache_write("B", 0, "local"), order[level])
    assert_preserved(middle, sch)


def test_decompose_reduction_inside_a_reduction_loop_is_refused():
    sch, (i, j, k) = start(dense(), "C")
    sch.reorder(i, k, j)
    assert_refused(sch, "loop j is inside loop k", sch.decompose_reduction, "C", j)


@pytest.mark.parametrize("step", ["vectorize", "parallel"])
def test_a_reduction_loop_cannot_run_concurrently(step):
    sch, (_, _, k) = start(dense(), "C")
    assert_refused(sch, "rfactor", getattr(sch, step), k)


def test_loops_whose_extents_depend_on_each_other_are_not_fused_or_swapped():
    @T.prim_func
    def triangle(A: T.Buffer((8, 8), "float32")):
        for i in range(8):
            for j in range(i):
                with T.block("A"):
                    vi, vj = T.axis.spatial(8, i), T.axis.spatial(8, j)
                    A[vi, vj] = T.float32(0)

    sch, (i, j) = start(triangle, "A")
    assert_refused(sch, "extent of loop j depends on loop i", sch.fuse, i, j)
    assert_refused(sch, "extent of loop j depends on loop i", sch.reorder, j, i)


def test_an_output_is_not_inlined_away():
    @T.prim_func
    def both(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32"), C: T.Buffer((4,), "int32")):
        for i in range(4):
            with T.block("B"):
                v = T.axis.spatial(4, i)
                B[v] = A[v] + 1
        for i in range(4):
            with T.block("C"):
                v = T.axis.spatial(4, i)
                C[v] = B[v] + 1

    sch = Schedule(both)
    assert_refused(sch, "B, which is an output", sch.compute_inline, "B")
    assert_refused(sch, "B, which is an output", sch.reverse_compute_inline, "C")


@pytest.mark.parametrize("factor", [0, -4])
def test_a_factor_must_be_positive(factor):
    sch, (i,) = start(chain(), "B")
    assert_refused(sch, f"a factor cannot be {factor}", sch.split, i, [None, factor])


def test_a_producer_is_not_reverse_computed_at_its_consumer():
    sch, (i,) = start(chain(), "C")
    assert_refused(sch, "use compute_at", sch.reverse_compute_at, "B", i)


def test_a_later_step_cannot_make_a_parallel_loop_race():
    @T.prim_func
    def total(A: T.Buffer((8,), "int32"), C: T.Buffer((1,), "int32")):
        B = T.alloc_buffer((8,), "int32")
        for i in range(8):
            with T.block("B"):
                v = T.axis.spatial(8, i)
                B[v] = A[v] * 2
        for k in range(8):
            with T.block("C"):
                v = T.axis.reduce(8, k)
                with T.init():
                    C[0] = 0
                C[0] = C[0] + B[v]

    sch, (i,) = start(total, "B")
    serial = sch.copy()
    serial.reverse_compute_at("C", i)
    assert_preserved(total, serial)
    sch.parallel(i)
    assert_refused(sch, "loop i is parallel.*race on C", sch.reverse_compute_at, "C", i)


def test_reorder_cannot_make_a_parallel_loop_race():
    @T.prim_func
    def overlap_add(A: T.Buffer((4, 4), "int32"), B: T.Buffer((7,), "int32")):
        for i, j in T.grid(4, 4):
            with T.block("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                B[vi + vj] = B[vi + vj] + A[vi, vj]

    sch, (i, j) = start(overlap_add, "B")
    sch.parallel(j)
    assert_refused(sch, "race on B", sch.reorder, j, i)


def test_an_inequality_keeps_a_term_that_may_be_negative():
    x, r = tir.Var("x"), tir.Var("r")
    facts = tir.Analyzer().bind(x, tir.Const(8)).assume((r >= -3) & (r < 8))
    simplified = facts.simplify(8 * x + r < 16)
    assert substitute(simplified, {x: tir.Const(2), r: tir.Const(-1)}).value is True
    assert facts.assume(r >= 0).simplify(8 * x + r < 16) is (x < 2)


def test_remainders_of_vectors_are_right_in_every_lane():
    @T.prim_func
    def remainders(A: T.Buffer((5,), "int64"), B: T.Buffer((3, 16), "int64")):
        for y, x in T.grid(3, 16):
            with T.block("B"):
                vy, vx = T.axis.remap("SS", [y, x])
                B[vy, vx] = (vy - vx % 2) * 100 + A[(vx - 7 + vy) % 5]

    sch, (_, x) = start(remainders, "B")
    sch.vectorize(sch.split(x, [None, 8])[1])
    a, b = np.arange(5), np.zeros((3, 16), "int64")
    build(sch.func)(a, b)
    y, x = np.indices(b.shape)
    np.testing.assert_array_equal(b, (y - x % 2) * 100 + a[(x - 7 + y) % 5])


def test_a_tensor_of_more_than_2_to_the_31_elements():
    rows, columns = 33, 2**26  # only one page of each row is ever touched

    @T.prim_func
    def row_ends(A: T.Buffer((rows, columns), "int8"), B: T.Buffer((rows, 8), "int8")):
        for i, j in T.grid(rows, 8):
            with T.block("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                B[vi, vj] = A[vi, columns - 8 + vj]

    sch, loops = start(row_ends, "B")
    sch.vectorize(sch.split(sch.fuse(*loops), [None, 4])[1])
    a, b = np.zeros((rows, columns), "int8"), np.zeros((rows, 8), "int8")
    a[-2:, -8:] = np.arange(1, 17).reshape(2, 8)
    build(sch.func)(a, b)
    np.testing.assert_array_equal(b, a[:, -8:])
