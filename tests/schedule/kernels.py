"""Small programs that the schedule tests share, and a check on whole schedules."""

import pytest

from tests.helpers import assert_same_arrays, outputs_of, random_arguments
from tilewright import tir
from tilewright.build import build
from tilewright.errors import ScheduleError
from tilewright.schedule import Schedule
from tilewright.script import tir as T
from tilewright.tir.visit import find_all


def assert_preserved(before, sch, sizes=None):
    """The scheduled function computes what `before` does, interpreted and compiled."""
    tir.verify(sch.func)
    arguments = random_arguments(before, sizes)
    expected = outputs_of(lambda *args: tir.interpret(before, *args), arguments)
    for run in (lambda *args: tir.interpret(sch.func, *args), build(sch.func)):
        assert_same_arrays(outputs_of(run, arguments), expected, tolerance=1e-4)


def assert_refused(sch, message, step, *args, **keywords):
    """The step raises an error that matches `message`, and changes nothing."""
    func, steps = sch.func, len(sch.trace.steps)
    with pytest.raises(ScheduleError, match=message):
        step(*args, **keywords)
    assert sch.func is func
    assert len(sch.trace.steps) == steps


def extents(sch, block):
    return [int(sch.get(loop).extent) for loop in sch.get_loops(block)]


def allocated_in(sch, loop):
    return [stmt.buffer.name for stmt in find_all(sch.get(loop), tir.Allocate)]


def start(func, block):
    sch = Schedule(func)
    return sch, sch.get_loops(block)


def dense(rows=6, columns=12, depth=8):
    @T.prim_func
    def main(
        A: T.Buffer((rows, depth), "float32"),
        B: T.Buffer((depth, columns), "float32"),
        bias: T.Buffer((columns,), "float32"),
        D: T.Buffer((rows, columns), "float32"),
    ):
        C = T.alloc_buffer((rows, columns), "float32")
        for i, j, k in T.grid(rows, columns, depth):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = T.float32(0)
                C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
        for i, j in T.grid(rows, columns):
            with T.block("D"):
                vi, vj = T.axis.remap("SS", [i, j])
                D[vi, vj] = C[vi, vj] + bias[vj]

    return main


def chain(size=16):
    @T.prim_func
    def main(A: T.Buffer((size,), "float32"), C: T.Buffer((size,), "float32")):
        B = T.alloc_buffer((size,), "float32")
        for i in range(size):
            with T.block("B"):
                vi = T.axis.spatial(size, i)
                B[vi] = A[vi] * T.float32(2)
        for i in range(size):
            with T.block("C"):
                vi = T.axis.spatial(size, i)
                C[vi] = B[vi] + T.float32(1)

    return main


@T.prim_func
def blur(A: T.Buffer((12, 10), "float32"), B: T.Buffer((12, 10), "float32")):
    P = T.alloc_buffer((14, 12), "float32")
    for i, j in T.grid(14, 12):
        with T.block("P"):
            vi, vj = T.axis.remap("SS", [i, j])
            P[vi, vj] = T.if_then_else(
                vi >= 1 and vi < 13 and vj >= 1 and vj < 11, A[vi - 1, vj - 1], T.float32(0)
            )
    for i, j, r, s in T.grid(12, 10, 3, 3):
        with T.block("B"):
            vi, vj, vr, vs = T.axis.remap("SSRR", [i, j, r, s])
            with T.init():
                B[vi, vj] = T.float32(0)
            B[vi, vj] = B[vi, vj] + P[vi + vr, vj + vs]


@T.prim_func
def any_rows(a: T.handle, B: T.Buffer((8, 20), "float32"), c: T.handle):
    n = T.int64()
    A = T.match_buffer(a, (n, 8), "float32")
    C = T.match_buffer(c, (n, 20), "float32")
    for i, j, k in T.grid(n, 20, 8):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = T.float32(0)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]


@T.prim_func
def wavefront(A: T.Buffer((6, 6), "int32")):
    for i, j in T.grid(5, 5):
        with T.block("A"):
            vi, vj = T.axis.remap("SS", [i, j])  # not true, and not to be believed
            A[vi + 1, vj] = A[vi, vj + 1] + 1
