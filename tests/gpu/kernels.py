"""Small functions and schedules that the GPU tests share."""

import tilewright as tw
from tilewright import te
from tilewright.target import resolve
from tilewright.tuner.space import generate, likeliest
from tilewright.tuner.stages import Context


def matmul(m, n, k, dtype="float32"):
    """Its sums are float32, whatever its factors are."""
    a, b = te.placeholder((m, k), dtype, "A"), te.placeholder((k, n), dtype, "B")
    r = te.reduce_axis((0, k), "k")

    def cell(i, j):
        return te.sum(a[i, r].astype("float32") * b[r, j].astype("float32"), r)

    return te.create_prim_func([a, b, te.compute((m, n), cell, "C")])


def tiled(func, tile=4, depth=4):
    """A thread for each cell, and cooperative fetches. Also gives the loop over the depth."""
    sch = tw.Schedule(func)
    i, j, k = sch.get_loops(block := sch.get_block("C"))
    (i0, i1), (j0, j1) = sch.split(i, [None, tile]), sch.split(j, [None, tile])
    k0, _ = sch.split(k, [None, depth])
    sch.reorder(i0, j0, i1, j1)
    for loop, axis in zip(
        (i0, j0, i1, j1), ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"), strict=True
    ):
        sch.bind(loop, axis)
    for operand in (0, 1):
        sch.compute_at(copy := sch.cache_read(block, operand, "shared"), k0)
        _, y, x = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [None, tile, tile])
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")
    sch.decompose_reduction(block, k0)
    return sch, k0


def by_default(func, target, decide=likeliest):
    return generate(func, Context(resolve(target), 1), decide).func
