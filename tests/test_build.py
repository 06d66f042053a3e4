import itertools
import os
import threading

import numpy as np
import pytest

import tilewright as tw
from tests.helpers import assert_same_arrays, outputs_of, random_arguments
from tilewright.errors import ArgumentError, ExecutionError, ProgramError
from tilewright.script import from_source
from tilewright.script import ir as I
from tilewright.script import tir as T


@T.prim_func
def double(a: T.handle, b: T.handle):
    n = T.int64()
    A = T.match_buffer(a, (n, 5), "float32")
    B = T.match_buffer(b, (n, 5), "float32")
    for i in T.parallel(n):
        for j in T.vectorized(5):
            B[i, j] = A[n - 1 - i, j] * 2.0


@T.prim_func
def lookup(
    table: T.Buffer((10,), "float32"),
    ids: T.Buffer((40,), "int64"),
    out: T.Buffer((40,), "float32"),
):
    for i in T.parallel(2):
        for j in T.vectorized(20):
            out[i * 20 + j] = table[ids[i * 20 + j]]


def rows(count):
    return np.arange(count * 5, dtype=np.float32).reshape(count, 5)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("count", [0, 1, 3, 1000])
def test_parallel_loop_covers_every_iteration(threads, count):
    out = np.zeros((count, 5), np.float32)
    tw.build(double, threads=threads)(rows(count), out)
    np.testing.assert_array_equal(out, rows(count)[::-1] * 2)


def test_arrays_may_be_strided_unaligned_or_overlapping():
    built = tw.build(double)
    unaligned = np.zeros(81, np.uint8)[1:].view(np.float32).reshape(4, 5)
    for out in (np.zeros((5, 4), np.float32).T, unaligned):
        built(np.asfortranarray(rows(4)), out)
        np.testing.assert_array_equal(out, rows(4)[::-1] * 2)
    both = rows(4)
    built(both, both)
    np.testing.assert_array_equal(both, rows(4)[::-1] * 2)


def test_dlpack_arrays_are_written_in_place():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    out = np.zeros((2, 5), np.float32)
    tw.build(double)(Foreign(rows(2)), Foreign(out))
    np.testing.assert_array_equal(out, rows(2)[::-1] * 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((rows(2),), "expected 2 arguments"),
        ((rows(2), rows(3)), r"B must have shape \(n=2, 5\), not \(3, 5\)"),
        ((rows(2).astype(float), rows(2)), "A must have dtype float32, not float64"),
        (([[1.0] * 5], rows(1)), "A must be a NumPy or DLPack array, not list"),
        ((rows(1), np.broadcast_to(np.float32(0), (1, 5))), "read-only"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        tw.build(double)(*arguments)


def test_compound_extents_and_scalars():
    @T.prim_func
    def differences(a: T.handle, b: T.handle, scale: T.float32):
        n = T.int64()
        A = T.match_buffer(a, (n + 1,), "float32")
        B = T.match_buffer(b, (n,), "float32")
        for i in range(n):
            B[i] = (A[i + 1] - A[i]) * scale

    built, out = tw.build(differences), np.zeros(2, np.float32)
    built(np.float32([1, 4, 9]), out, 0.5)
    np.testing.assert_array_equal(out, [1.5, 2.5])
    with pytest.raises(ExecutionError, match=r"axis 0 of A must have the extent n \+ 1"):
        built(np.float32([1, 4]), out, 0.5)


@pytest.mark.parametrize("bad", [10, -1, 2**40])
def test_index_from_memory_is_checked(bad):
    built, table = tw.build(lookup), np.arange(10, dtype=np.float32)
    ids, out = np.arange(40) % 10, np.zeros(40, np.float32)
    with pytest.raises(ExecutionError, match="out of range for table"):
        built(table, np.where(np.arange(40) == 39, bad, ids), out)
    built(table, ids, out)
    np.testing.assert_array_equal(out, ids)


def test_access_past_the_end_is_stopped():
    @T.prim_func
    def overrun(A: T.Buffer((4,), "float32")):
        for i in range(5):
            A[i] = 1.0

    room = np.zeros(5, np.float32)
    with pytest.raises(ExecutionError, match="out of range for A"):
        tw.build(overrun)(room[:4])
    assert room[4] == 0


def test_allocation_that_cannot_be_met_is_an_error():
    @T.prim_func
    def greedy(A: T.Buffer((1,), "float32"), n: T.int64):
        B = T.alloc_buffer((n,), "float32")
        for i in range(n):
            B[i] = A[0]
        A[0] = B[0] + B[n - 1]

    built, cell = tw.build(greedy), np.ones(1, np.float32)
    built(cell, 100_000)
    assert cell[0] == 2
    with pytest.raises(ExecutionError, match="out of memory for B"):
        built(cell, 2**58)


def test_control_flow_and_calls():
    @T.prim_func
    def steps(A: T.Buffer((6,), "int32"), B: T.Buffer((6,), "int32")):
        for i in range(6):
            start = A[i]
            A[i] = start * start + 1
            B[i] = start
            while A[i] > 1:
                if A[i] % 2 == 0:
                    A[i] = A[i] // 2
                else:
                    A[i] = A[i] * 3 + 1
                B[i] = B[i] + 1

    arguments = random_arguments(steps)
    expected = outputs_of(lambda *args: tw.tir.interpret(steps, *args), arguments)
    assert_same_arrays(outputs_of(tw.build(steps), arguments), expected)

    @T.prim_func
    def foreign(A: T.Buffer((1,), "float32"), B: T.Buffer((1,), "int32")):
        A[0] = T.call_extern("float32", "cbrtf", A[0])
        B[0] = T.call_llvm_intrin("int32", "llvm.ctpop", B[0])

    a, b = np.float32([27]), np.int32([7])
    tw.build(foreign)(a, b)
    assert (a[0], b[0]) == (3, 3)


def test_module_with_several_functions():
    @I.ir_module
    class Module:
        @T.prim_func
        def one(A: T.Buffer((1,), "int32")):
            A[0] = 1

        @T.prim_func
        def two(A: T.Buffer((1,), "int32")):
            A[0] = 2

    built, cell = tw.build(Module), np.zeros(1, np.int32)
    built["two"](cell)
    assert cell[0] == 2
    with pytest.raises(ArgumentError, match="no function 'main', only one, two"):
        built(cell)


def test_names_stay_text():
    name = 'a"\\\n é }'
    buffer = tw.tir.Buffer(name, (1,), "int64")
    func = tw.tir.PrimFunc((buffer,), tw.tir.Store(buffer, (buffer[0],), tw.tir.Const(0)))
    with pytest.raises(ExecutionError) as caught:
        tw.build(tw.IRModule({name: func}))(np.int64([3]))
    assert str(caught.value).endswith(name)


def test_lowered_text_builds_again():
    out = np.zeros((3, 5), np.float32)
    tw.build(from_source(tw.lower(double).script()))(rows(3), out)
    np.testing.assert_array_equal(out, rows(3)[::-1] * 2)


def test_time_evaluator_and_sources():
    built, out = tw.build(double), np.zeros((3, 5), np.float32)
    timing = built.time_evaluator(number=2, repeat=3)(rows(3), out)
    assert len(timing.results) == 3
    assert 0 < timing.min <= timing.median <= timing.max
    assert "x float>" in built.get_source("ll")
    assert "tw.entry.main" in built.get_source("asm")


def test_code_for_another_cpu_is_refused():
    other = "aarch64" if tw.target.host().architecture == "x86_64" else "x86-64-v3"
    with pytest.raises(tw.Error, match="which this one lacks"):
        tw.build(double, other)(rows(1), rows(1))


def test_concurrent_calls_share_the_pool():
    built, wrong = tw.build(double, threads=3), []

    def work(count):
        for _ in range(200):
            out = np.zeros((count, 5), np.float32)
            built(rows(count), out)
            wrong.extend(out[out != rows(count)[::-1] * 2])

    threads = [threading.Thread(target=work, args=(count,)) for count in (50, 500, 5000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_pool_works_after_a_fork():
    built, out = tw.build(double, threads=2), np.zeros((900, 5), np.float32)
    built(rows(900), out)
    if (child := os.fork()) == 0:
        built(-rows(900), out)
        os._exit(int(not np.array_equal(out, rows(900)[::-1] * -2)))
    assert os.waitpid(child, 0)[1] == 0


def test_a_checked_vector_is_still_loaded_whole():
    @T.prim_func
    def prefix(a: T.handle, B: T.Buffer((40,), "float32")):
        n = T.int64()
        A = T.match_buffer(a, (n,), "float32")
        for i in T.vectorized(40):
            B[i] = A[i]

    built, out = tw.build(prefix), np.zeros(40, np.float32)
    built(np.arange(41, dtype=np.float32), out)
    np.testing.assert_array_equal(out, np.arange(40))
    assert "gather" not in built.get_source()
    with pytest.raises(ExecutionError, match="out of range for A"):
        built(np.zeros(39, np.float32), out)


@pytest.mark.parametrize("threaded", [False, True])
def test_loops_that_are_left_scalar_are_vectorized_unless_the_build_is_quick(threaded):
    rows = T.parallel if threaded else T.serial

    @T.prim_func
    def product(A: T.Buffer((4, 9)), B: T.Buffer((9, 16)), C: T.Buffer((4, 16))):
        for i in rows(4):
            for k, j in T.grid(9, 16):
                C[i, j] += A[i, k] * B[k, j]

    quick, thorough = tw.build(product, quick=True), tw.build(product)
    assert "x float>" in thorough.get_source()
    assert "x float>" not in quick.get_source()
    arguments = random_arguments(product)
    assert_same_arrays(outputs_of(thorough, arguments), outputs_of(quick, arguments))


def calling(arguments):
    return from_source(f"""
@I.ir_module
class Module:
    @T.prim_func
    def add(X: T.Buffer((16,)), Y: T.Buffer((16,)), Z: T.Buffer((16,))):
        for i in range(16):
            Z[i] = X[i] + Y[i]

    @T.prim_func
    def main(A: T.Buffer((32,))):
        T.call_kernel("add", {arguments})
        for i in range(31):
            A[i + 1] += A[i]
""")


def test_a_sibling_may_get_two_parts_of_one_buffer():
    tw.build(calling("A, A, T.address_of(A[16])"))(a := np.arange(32, dtype="float32"))
    np.testing.assert_array_equal(a, np.cumsum([*range(16), *range(0, 32, 2)]))


def test_parts_of_one_buffer_that_are_placed_at_run_time_must_not_overlap():
    built = tw.build(from_source("""
@I.ir_module
class Module:
    @T.prim_func
    def copy(x: T.handle, y: T.handle):
        n = T.int64()
        X = T.match_buffer(x, (n,))
        Y = T.match_buffer(y, (n,))
        for i in range(n):
            Y[i] = X[i]

    @T.prim_func
    def main(A: T.Buffer((3, 4)), to: T.int64, count: T.int64):
        T.call_kernel("copy", T.address_of(A[1, 0]), T.address_of(A[to // 4, to % 4]), count)
"""))  # fmt: skip
    for to, count in itertools.product(range(9), range(5)):
        cells = np.arange(12, dtype="float32")
        expected = cells.copy()
        if set(range(to, to + count)) & set(range(4, 4 + count)):
            with pytest.raises(tw.Error, match="copy writes Y, so X must not overlap it"):
                built(cells.reshape(3, 4), to, count)
        else:
            expected[to : to + count] = cells[4 : 4 + count]
            built(cells.reshape(3, 4), to, count)
        np.testing.assert_array_equal(cells, expected)


def test_a_call_that_the_sibling_cannot_serve_is_refused():
    with pytest.raises(ProgramError, match="add writes Z, so Y must not overlap it"):
        tw.build(calling('T.address_of(A[16]), A.access_ptr("r"), A'))
    with pytest.raises(ProgramError, match="add writes Z, so X must not overlap it"):
        tw.build(calling("A, A, T.address_of(A[15])"))
    with pytest.raises(ProgramError, match="no function 'add'"):
        tw.build(calling("A, A, A")["main"])
