"""Each pass, on a program before and after it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.helpers import (
    assert_same_arrays,
    assert_same_ir,
    assert_same_output,
    outputs_of,
    random_arguments,
)
from tilewright import Schedule, build, lower, te, tir
from tilewright.errors import ExecutionError
from tilewright.lower import PASSES
from tilewright.script import tir as T

TARGET = "x86-64-v3"  # vectors of eight floats


def apply(name, func):
    return next(step for step in PASSES if step.name == name)(func, TARGET)


def check(name, before, after):
    assert_same_ir(replace(apply(name, before), name=after.name), after)
    assert_same_output(before, after)


def test_bind_block_axes_spells_out_axes_init_and_predicate():
    @T.prim_func
    def before(A: T.Buffer((3, 4)), B: T.Buffer((3,))):
        for i, k in T.grid(4, 4):
            with T.block("B"):
                vi, vk = T.axis.spatial(3, i), T.axis.reduce(4, k)
                T.where(i < 3)
                with T.init():
                    B[vi] = 0.0
                B[vi] += A[vi, vk]

    @T.prim_func
    def after(A: T.Buffer((3, 4)), B: T.Buffer((3,))):
        for i, k in T.grid(4, 4):
            if i < 3:
                if k == 0:
                    B[i] = 0.0
                B[i] += A[i, k]

    check("BindBlockAxes", before, after)


def test_simplify_uses_the_ranges_of_loops():
    @T.prim_func
    def before(A: T.Buffer((3, 4))):
        for i, j in T.grid(3, 4):
            if i * 4 + j < 12:
                A[(i * 4 + j) // 4, (i * 4 + j) % 4] = 1.0
            else:
                A[0, 0] = 2.0

    @T.prim_func
    def after(A: T.Buffer((3, 4))):
        for i, j in T.grid(3, 4):
            A[i, j] = 1.0

    check("Simplify", before, after)


def test_check_bounds_checks_only_what_it_cannot_prove():
    @T.prim_func
    def before(A: T.Buffer((4,)), B: T.Buffer((4,)), at: T.int64):
        for i in range(4):
            B[i] = T.if_then_else(i >= 1, A[i - 1], A[at])

    after = apply("CheckBounds", before)
    assert after.script().count("T.require(") == after.script().count("A[T.require(at,") == 1
    assert_same_output(before, after, {"at": 3})
    with pytest.raises(ExecutionError, match="out of range for A"):
        build(before)(*np.zeros((2, 4), "float32"), 4)


@pytest.mark.parametrize("start", [-1, 0, 1, 2])
def test_check_bounds_judges_a_slice_of_a_window_by_its_ends(start):
    @T.prim_func
    def before(A: T.Buffer((9,))):
        for i in range(2):
            A[T.broadcast(i * 4, 4) + T.ramp(start, 1, 4)] = T.broadcast(T.float32(1), 4)

    assert ("T.require" in apply("CheckBounds", before).script()) == (start not in (0, 1))
    a = np.zeros(9, "float32")
    if start in (0, 1):
        build(before)(a)
        assert np.flatnonzero(a).tolist() == list(range(start, start + 8))
    else:
        with pytest.raises(ExecutionError, match="out of range for A"):
            build(before)(a)


def test_a_sum_inside_a_vectorized_loop_builds():
    @T.prim_func
    def func(A: T.Buffer((5, 8)), C: T.Buffer((8,))):
        for i in T.vectorized(8):
            for k in range(5):
                C[i] += A[k, i]

    a, c = np.arange(40, dtype="float32").reshape(5, 8), np.zeros(8, "float32")
    build(func)(a, c)
    np.testing.assert_array_equal(c, a.sum(0))


def test_sink_allocations_enters_loops_that_share_no_cell():
    @T.prim_func
    def before(A: T.Buffer((3, 4))):
        X = T.alloc_buffer((3, 4))
        for i, j in T.grid(3, 4):
            X[i, j] = A[i, j]
            A[i, j] = X[i, j] + X[i, 0]

    @T.prim_func
    def after(A: T.Buffer((3, 4))):
        for i in range(3):
            X = T.alloc_buffer((3, 4))
            for j in range(4):
                X[i, j] = A[i, j]
                A[i, j] = X[i, j] + X[i, 0]

    check("SinkAllocations", before, after)


def test_compact_buffers_keeps_the_box_that_is_touched():
    @T.prim_func
    def before(A: T.Buffer((12,))):
        for i in range(3):
            X = T.alloc_buffer((12,))
            for j in range(4):
                X[i * 4 + j] = A[j]
                A[j] = X[i * 4 + j] + X[i * 4]

    @T.prim_func
    def after(A: T.Buffer((12,))):
        for _ in range(3):
            X = T.alloc_buffer((4,))
            for j in range(4):
                X[j] = A[j]
                A[j] = X[j] + X[0]

    check("CompactBuffers", before, after)


def test_compact_buffers_pads_rows_as_storage_align_asked():
    @T.prim_func
    def before(A: T.Buffer((3, 8))):
        X = T.alloc_buffer((3, 8))
        for i, j in T.grid(3, 8):
            with T.block("X"):
                T.block_attr({"buffer_dim_align": [[0, 0, 8, 1]]})
                X[i, j] = A[i, j]
            A[i, j] = X[i, j] + X[0, 0]

    after = apply("CompactBuffers", before)
    assert "T.alloc_buffer((3, 9)" in after.script()
    assert_same_output(before, after)


def test_lower_opaque_block_removes_unit_loops_and_virtual_threads():
    @T.prim_func
    def before(A: T.Buffer((4,))):
        for i in range(1):
            for j in T.thread_binding(2, thread="vthread.x"):
                with T.block("shell"):
                    A[i + 2] += A[j]

    @T.prim_func
    def after(A: T.Buffer((4,))):
        for j in range(2):
            A[2] += A[j]

    check("LowerOpaqueBlock", before, after)


def test_mark_small_loops_stays_within_the_pragma():
    def program(inner):
        @T.prim_func
        def func(A: T.Buffer((3, 4))):
            with T.attr(0, "pragma_auto_unroll_max_step", 11):
                for i in range(3):
                    for j in inner(4):
                        A[i, j] = 1.0
            for j in range(2):
                A[0, j] = 2.0

        return func

    check("MarkSmallLoops", program(T.serial), program(T.unroll))


def test_fit_vectors_masks_the_last_vector():
    @T.prim_func
    def before(A: T.Buffer((11,))):
        for i in T.vectorized(11):
            A[i] = 1.0

    @T.prim_func
    def after(A: T.Buffer((11,))):
        for i in T.unroll(2):
            for lane in T.vectorized(8):
                if i * 8 + lane < 11:
                    A[i * 8 + lane] = 1.0

    check("FitVectors", before, after)


def test_promote_accumulators_takes_over_the_init():
    @T.prim_func
    def before(A: T.Buffer((5, 2)), C: T.Buffer((2,))):
        for i in T.unroll(2):
            C[i] = 0.0
        for k in range(5):
            for i in T.unroll(2):
                C[i] += A[k, i]

    @T.prim_func
    def after(A: T.Buffer((5, 2)), C: T.Buffer((2,))):
        R = T.alloc_buffer((2,), scope="registers")
        for i in T.unroll(2):
            R[i] = 0.0
        for k in range(5):
            for i in T.unroll(2):
                R[i] += A[k, i]
        for i in T.unroll(2):
            C[i] = R[i]

    check("PromoteAccumulators", before, after)


def test_hoist_guards_turns_a_guard_into_an_extent():
    @T.prim_func
    def before(A: T.Buffer((10,))):
        for i, j in T.grid(3, 4):
            if i * 4 + j < 10:
                A[i * 4 + j] += 1.0

    after = apply("HoistGuards", before)
    assert not tir.find_all(after.body, tir.If)
    outer, inner = tir.find_all(after.body, tir.For)
    extents = [tir.substitute(inner.extent, {outer.var: tir.Const(i)}) for i in range(3)]
    assert list(map(int, extents)) == [4, 4, 2]
    assert_same_output(before, after)


def test_insert_prefetches_fetches_from_the_innermost_loop():
    @T.prim_func
    def before(C: T.Buffer((3, 16)), W: T.Buffer((3, 4, 16))):
        for panel in T.serial(3, annotations={"software_prefetch": 1}):
            for k in range(4):
                for j in T.vectorized(16):
                    C[panel, j] += W[panel, k, j]

    after = apply("InsertPrefetches", before)
    fetch, _ = after.body.body.body.stmts
    assert fetch.value.text == "llvm.prefetch"
    assert fetch.value.operands[0].buffer is after.params[1]
    assert_same_output(before, after)


def test_separate_tiles_gives_full_tiles_no_guards():
    @T.prim_func
    def before(A: T.Buffer(("n",))):
        for i in range((A.shape[0] + 3) // 4):
            for j in T.unroll(4):
                if i * 4 + j < A.shape[0]:
                    A[i * 4 + j] += 1.0

    after = apply("SeparateTiles", before)
    choice = after.body.body
    assert not tir.find_all(choice.body, tir.If)
    assert tir.find_all(choice.otherwise, tir.If)
    for n in (1, 4, 9):
        assert_same_output(before, after, {"n": n})


def test_fold_lanes_sums_partial_results_in_a_tree():
    @T.prim_func
    def before(A: T.Buffer((8,)), S: T.Buffer((1,))):
        P = T.alloc_buffer((8,))
        P[0:8] = A[0:8]
        for i in range(8):
            S[0] += P[i]

    @T.prim_func
    def after(A: T.Buffer((8,)), S: T.Buffer((1,))):
        P = T.alloc_buffer((8,))
        P[0:8] = A[0:8]
        S[0] += T.call_llvm_intrin("float32", "llvm.vector.reduce.fadd", T.float32(-0.0), P[0:8])

    check("FoldLanes", before, after)


def test_vectorize_loops_widens_what_varies():
    @T.prim_func
    def before(A: T.Buffer((16,)), B: T.Buffer((8,))):
        for i in T.vectorized(8):
            B[i] = A[i * 2] * A[1]

    @T.prim_func
    def after(A: T.Buffer((16,)), B: T.Buffer((8,))):
        B[0:8] = A[T.ramp(0, 2, 8)] * T.broadcast(A[1], 8)

    check("VectorizeLoops", before, after)


def test_unroll_loops_copies_the_body():
    @T.prim_func
    def before(A: T.Buffer((3,))):
        for i in T.unroll(2):
            A[i + 1] += A[i]

    @T.prim_func
    def after(A: T.Buffer((3,))):
        A[1] += A[0]
        A[2] += A[1]

    check("UnrollLoops", before, after)


def test_skip_zero_terms_makes_a_guard():
    @T.prim_func
    def before(A: T.Buffer((4, 4)), B: T.Buffer((4,))):
        for i, k in T.grid(4, 4):
            B[i] = B[i] + T.if_then_else(k <= i, A[i, k], 0.0)

    @T.prim_func
    def after(A: T.Buffer((4, 4)), B: T.Buffer((4,))):
        for i, k in T.grid(4, 4):
            if k <= i:
                B[i] = B[i] + A[i, k]

    check("SkipZeroTerms", before, after)


def test_a_looked_up_row_is_copied_in_whole_vectors():
    @T.prim_func
    def copy(A: T.Buffer((4, 8)), row: T.Buffer((1,), "int64"), B: T.Buffer((8,))):
        for j in T.vectorized(8):
            B[j] = A[row[0], j]

    assert_same_ir(apply("FitVectors", copy), copy)


def test_unwrap_loads_chooses_a_side():
    @T.prim_func
    def before(A: T.Buffer((9,)), B: T.Buffer((9,))):
        for j in T.vectorized(9):
            B[j] = A[(j + 2) % 9]

    @T.prim_func
    def after(A: T.Buffer((9,)), B: T.Buffer((9,))):
        for j in T.vectorized(9):
            B[j] = T.if_then_else(j + 2 < 9, A[j + 2], A[j + 2 - 9])

    check("UnwrapLoads", before, after)


@pytest.mark.parametrize(
    "place",
    [
        lambda j, n: j // 2,
        lambda j, n: (j + 1) // 4,
        lambda j, n: (j + 1) % n,
        lambda j, n: (j - 1) % n,
        lambda j, n: (j - 77) % n,
    ],
)
def test_repeats_and_rolls_gather_nothing(place):
    n = te.var("n")
    A = te.placeholder((n,))
    sch = Schedule(te.create_prim_func([A, te.compute((n,), lambda j: A[place(j, n)], "B")]))
    sch.vectorize(sch.split(sch.get_loops(sch.get_block("B"))[0], [None, 32])[1])
    assert "masked.gather" not in build(sch.mod, TARGET).get_source()
    run = build(sch.mod)
    for size in (0, 1, 3, 16, 37, 100):
        a, b = np.arange(size, dtype="float32"), np.empty(size, "float32")
        run(a, b)
        assert b.tolist() == [place(j, size) for j in range(size)]


@pytest.mark.parametrize(("rows", "columns"), [(8, 8), (5, 8), (8, 6), (3, 4)])
def test_a_tile_is_transposed_without_gathering(rows, columns):
    @T.prim_func
    def flip(A: T.Buffer((columns, 11)), bias: T.Buffer((rows,)), B: T.Buffer((rows, columns))):
        for i in T.unroll(rows):
            for j in T.vectorized(columns):
                B[i, j] = T.if_then_else(i >= 1, A[j, i - 1], 0.0) + bias[i] * B[i, j]

    @T.prim_func
    def copy(A: T.Buffer((columns, 11)), bias: T.Buffer((rows,)), B: T.Buffer((rows, columns))):
        for i in T.unroll(rows):
            for j in T.vectorized(columns):
                B[i, j] = T.if_then_else(i >= 1, A[j, i - 1], 0.0) + bias[i]

    for func in (flip, copy):
        arguments = random_arguments(func)
        expected = outputs_of(partial(tir.interpret, func), arguments)
        assert_same_arrays(outputs_of(build(func), arguments), expected)
    assert_same_output(copy, lower(copy, TARGET))
    source = build(copy, TARGET).get_source()
    assert "shufflevector" in source
    assert "gather" not in source


@pytest.mark.parametrize("depth", [9, 16, 21])
def test_spare_lanes_never_reach_a_ragged_sum(depth):
    @T.prim_func
    def partial_sums(A: T.Buffer((24,)), B: T.Buffer((8,))):
        for v in T.vectorized(8):
            B[v] = 0.0
        for k in range(3):
            for v in T.vectorized(8):
                if k * 8 + v < depth:
                    B[v] += A[k * 8 + v]

    assert_same_output(partial_sums, lower(partial_sums, TARGET))


def test_copies_of_a_local_value_are_each_widened():
    @T.prim_func
    def before(A: T.Buffer((8,), "int32"), B: T.Buffer((8,), "int32")):
        for i in T.vectorized(8):
            local = A[i]
            B[i] = local * 2

    (loop,) = tir.find_all(before.body, tir.For)
    twice = before.with_body(replace(loop, body=tir.If(loop.var < 3, loop.body, loop.body)))
    assert_same_output(before, apply("VectorizeLoops", twice))
