"""The memory of a very long tuning run: `python -m benchmarks.endurance [TRIALS]`."""

import math
import sys
import tempfile
import time
from pathlib import Path

import psutil

import tilewright as tw
from benchmarks.tables import print_table
from tilewright.script import from_source

KERNEL = """
@T.prim_func
def scale(A: T.Buffer((360, 360)), B: T.Buffer((360, 360))):
    for i, j in T.grid(360, 360):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vi, vj] * 2.0
"""
READINGS = 5


def space(sch):
    """A hundred thousand points, each of which builds quickly."""
    loops = sch.get_loops(sch.get_block("B"))
    rows, columns = (sch.split(x, sch.sample_perfect_tile(x, n=4)) for x in loops)
    sch.reorder(*(loop for pair in zip(rows, columns, strict=True) for loop in pair))
    sch.vectorize(columns[-1])


def main(trials=20_000):
    started, rows, own = time.perf_counter(), {}, psutil.Process()

    def watched(space):
        for batch in tw.tuner.evolve(space, patience=math.inf):
            if space.trials + len(batch) >= (len(rows) + 1) * trials / READINGS:
                children = sum(child.memory_info().rss for child in own.children(recursive=True))
                rows[f"{space.trials + len(batch)} trials"] = {
                    "seconds": round(time.perf_counter() - started),
                    "tuner, MB": own.memory_info().rss >> 20,
                    "builders and device, MB": children >> 20,
                }
            yield batch

    with tempfile.TemporaryDirectory() as folder:
        options = {"space": space, "search": watched, "trials": trials, "threads": 1}
        tw.tune(from_source(KERNEL), budget=86400, database=Path(folder) / "records.db", **options)
    print_table(rows.items())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
