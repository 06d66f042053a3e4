"""Replacing the inner loops of a matrix product by a micro-kernel of your own.

    python tutorials/04_tensorize.py

An intrinsic is two functions of the same buffers: a description in plain loops, which `tensorize`
compares with your program, and the implementation that takes their place.
"""

import inspect

import numpy as np

import tilewright as tw
from tilewright import te
from tilewright.script import tir as T

SIZE = 128
ROWS, COLUMNS, DEPTH = 4, 8, 16


@T.prim_func
def description(
    A: T.Buffer((ROWS, DEPTH)), B: T.Buffer((DEPTH, COLUMNS)), C: T.Buffer((ROWS, COLUMNS))
):
    for i, j, k in T.grid(ROWS, COLUMNS, DEPTH):
        with T.block("update"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]


@T.prim_func
def implementation(
    A: T.Buffer((ROWS, DEPTH)), B: T.Buffer((DEPTH, COLUMNS)), C: T.Buffer((ROWS, COLUMNS))
):
    # Each buffer stands for a window of a real one. A slice is a vector, and any LLVM intrinsic
    # can be called on it; this one exists on every CPU.
    for k in range(DEPTH):
        for i in T.unroll(ROWS):
            a, b = T.broadcast(A[i, k], COLUMNS), B[k, 0:COLUMNS]
            C[i, 0:COLUMNS] = T.call_llvm_intrin(b.dtype, "llvm.fmuladd", a, b, C[i, 0:COLUMNS])


# Tilewright checks the description against your loops. That the implementation does what the
# description says is for you to check, as `main` does.
tw.schedule.TensorIntrin.register("micro_kernel", description, implementation)


def matmul():
    A, B = te.placeholder((SIZE, SIZE), name="A"), te.placeholder((SIZE, SIZE), name="B")
    k = te.reduce_axis((0, SIZE), "k")
    C = te.compute((SIZE, SIZE), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    return te.create_prim_func([A, B, C])


def expose_a_tile(sch):
    """Make the inner loops those of the description, which has no init."""
    i, j, k = sch.get_loops("C")
    i_tile, row = sch.split(i, [None, ROWS])
    j_tile, column = sch.split(j, [None, COLUMNS])
    k_tile, term = sch.split(k, [None, DEPTH])
    sch.reorder(i_tile, j_tile, k_tile, row, column, term)
    sch.decompose_reduction("C", k_tile)


def swap_in_the_kernel(sch):
    """The three inner loops become one block, whose body is the implementation."""
    sch.tensorize(sch.get_loops("C_update")[-3], "micro_kernel")


def main():
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, SIZE, SIZE)).astype("float32")
    sch = tw.Schedule(matmul())
    for step in (expose_a_tile, swap_in_the_kernel):
        step(sch)
        print(inspect.getsource(step), sch.mod["main"].script(), sep="\n")

        built, c = tw.build(sch.mod), np.empty_like(a)
        built(a, b, c)
        np.testing.assert_allclose(c, a @ b, atol=1e-4)
        seconds = built.time_evaluator(number=3, repeat=5)(a, b, c).min
        print(f"==> {step.__name__}: {2 * SIZE**3 / seconds / 1e9:.1f} GFLOP/s\n")


if __name__ == "__main__":
    main()
