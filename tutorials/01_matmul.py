"""A matrix product, from three plain loops to near the peak of one core.

    python tutorials/01_matmul.py [SIZE]

Each step prints its schedule and the loops that it means, checks the result, and times it.
"""

import inspect
import sys

import numpy as np

import tilewright as tw
from tilewright.script import tir as T

# The register tile. Its accumulators take three quarters of the vector registers, which leaves
# room for one row of B and one cell of A: 6 x 64 with AVX-512, 6 x 16 with AVX2 or NEON.
CPU = tw.target.host()
LANES = CPU.vector_bytes // 4
ROWS = 6
COLUMNS = CPU.vector_registers // 8 * LANES


def matmul(size):
    """What to compute. A block names the work, and says which axis is summed over."""

    @T.prim_func
    def main(A: T.Buffer((size, size)), B: T.Buffer((size, size)), C: T.Buffer((size, size))):
        for i, j, k in T.grid(size, size, size):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = 0.0
                C[vi, vj] += A[vi, vk] * B[vk, vj]

    return main


def naive(sch):
    """As written. Each addition waits for the one before, and B is read down its columns."""


def vectorized(sch):
    """With j innermost, B and C are read along their rows, a vector at a time."""
    _, j, k = sch.get_loops(sch.get_block("C"))
    sch.reorder(k, j)
    sch.vectorize(j)
    sch.decompose_reduction("C", k)


def tiled(sch):
    """A tile of C stays in registers for the whole sum, so that each load feeds several products.

    The tile need not divide the matrix: lowering gives full tiles a copy that has no guards.
    """
    i, j, k = sch.get_loops(sch.get_block("C"))
    i_tile, row = sch.split(i, [None, ROWS])
    j_tile, column = sch.split(j, [None, COLUMNS])
    sch.reorder(j_tile, i_tile, k, row, column)
    sch.unroll(row)
    sch.vectorize(column)
    sch.decompose_reduction("C", k)


def packed(sch):
    """All the tiles of a column read one panel of B, whose rows lie far apart and collide in the
    cache. Copy the panel first: lowering shrinks the copy to one panel, which makes it dense.
    """
    tiled(sch)
    j_tile = sch.get_loops("C_update")[0]
    panel = sch.cache_read("C_update", 2, "global")  # the block reads C, A and B, in that order
    sch.compute_at(panel, j_tile)
    sch.vectorize(sch.get_loops(panel)[-1])


def main(size=512):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, size, size)).astype("float32")
    for step in (naive, vectorized, tiled, packed):
        sch = tw.Schedule(matmul(size))
        step(sch)
        print(inspect.getsource(step), sch.mod["main"].script(), sep="\n")

        built, c = tw.build(sch.mod), np.empty_like(a)
        built(a, b, c)
        np.testing.assert_allclose(c, a @ b, atol=1e-3)
        seconds = built.time_evaluator(number=1, repeat=3)(a, b, c).min
        print(f"==> {step.__name__}: {2 * size**3 / seconds / 1e9:.1f} GFLOP/s\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
