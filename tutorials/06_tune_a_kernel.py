"""Tuning your own kernel: write plain loops, and let the tuner schedule them.

python tutorials/06_tune_a_kernel.py [SECONDS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.script import tir as T


# The distance from each of 200 points to each of 300. There is no block, and no hint.
@T.prim_func
def distances(X: T.Buffer((200, 64)), Y: T.Buffer((300, 64)), D: T.Buffer((200, 300))):
    for i, j in T.grid(200, 300):
        D[i, j] = T.float32(0)
        for k in range(64):
            difference = X[i, k] - Y[j, k]
            D[i, j] += difference * difference
        D[i, j] = T.sqrt(D[i, j])


def show_time(label, program):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((points, 64), "float32") for points in (200, 300))
    built, d = tw.build(program), np.empty((200, 300), "float32")
    timing = built.time_evaluator(repeat=5)(x, y, d)
    np.testing.assert_allclose(d, np.linalg.norm(x[:, None] - y, axis=2), rtol=1e-4)
    print(f"==> {label}: {timing.median * 1e3:.3f} ms")


def main(database, budget=10.0):
    show_time("as written", distances)

    # The space comes from the structure of the loops. Here it finds a sum with reuse, so it
    # transposes Y, keeps a tile of D in registers, and takes the root as the tile is stored.
    # The default is the point of that space which looks best on paper. It costs no measuring.
    show_time("default", tw.tuner.default_schedule(distances).mod)

    # Tuning measures other points, until the budget ends or the gains do. Each must give the
    # results of the loops as written. What comes back is an ordinary schedule, with its trace.
    best = tw.tune(distances, budget=budget, database=database)
    show_time("tuned", best.mod)
    print(best.trace)

    # Later, or in another process, the database gives it back at once.
    again = tw.tuner.best_schedule(distances, database)
    tw.tir.assert_structural_equal(again.mod, best.mod)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch) / "tuning.db", *map(float, sys.argv[1:]))
