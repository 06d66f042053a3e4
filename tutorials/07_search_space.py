"""Writing a search space, a rule and a search of your own.

python tutorials/07_search_space.py [TRIALS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.script import tir as T


@T.prim_func
def matmul(A: T.Buffer((96, 128)), B: T.Buffer((128, 192)), C: T.Buffer((96, 192))):
    for i, j, k in T.grid(96, 192, 128):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = T.float32(0)
            C[vi, vj] += A[vi, vk] * B[vk, vj]


def tiles(sch):
    """A space is a scheduling script that asks a sampler wherever you are unsure.

    The option with the most weight is tried first, and the others less often. A point that a
    primitive refuses is recorded as failed, and the search goes on.
    """
    block = sch.get_block("C")
    i, j, k = sch.get_loops(block)
    rows = sch.sample_categorical([2, 4, 6, 8], [0.1, 0.5, 0.2, 0.2], name="rows")
    i0, i1 = sch.split(i, factors=[None, rows])
    j0, j1 = sch.split(j, factors=sch.sample_perfect_tile(j, n=2, max_innermost_factor=64))
    sch.reorder(i0, j0, k, i1, j1)
    sch.unroll(i1)
    sch.vectorize(j1)
    if sch.get(sch.sample_categorical([False, True], [0.5, 0.5], name="threads")):
        sch.parallel(i0)
    sch.decompose_reduction(block, k)


def maybe_copy_left(sch, context):
    """A rule is a space that is also told where the kernel will run. It can join Tilewright's."""
    small = context.target.l1_bytes < 48 * 1024
    if sch.get(sch.sample_categorical([False, True], [1, 0.9 if small else 0.3], name="copy_left")):
        sch.cache_read(sch.get_block("C"), 0, "global")


def widest_first(space):
    """A search yields batches of candidates. Each is measured before the search goes on."""
    yield space.derive({"j.tiles": [192 // width, width]} for width in (64, 48, 32, 16))
    yield from tw.tuner.descend(space)


def report(label, sch):
    a, b = (np.random.default_rng(0).random(shape, "float32") for shape in ((96, 128), (128, 192)))
    timing = tw.build(sch.mod).time_evaluator(repeat=5)(a, b, c := np.empty((96, 192), "float32"))
    np.testing.assert_allclose(c, a @ b, rtol=1e-4)
    print(f"==> {label}: {timing.median * 1e6:.0f} us")


def main(folder, trials=40):
    def tune(name, **parts):
        report(name, tw.tune(matmul, budget=60, trials=trials, database=folder / name, **parts))

    tune("our space", space=tiles)
    tune("our space and our search", space=tiles, search=widest_first)
    tune("one more rule", rules=[maybe_copy_left, *tw.tuner.RULES])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
