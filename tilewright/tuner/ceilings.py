"""The most arithmetic and the most memory traffic that this machine can do, measured."""

import numpy as np

from tilewright.build import build
from tilewright.runtime.arrays import on_huge_pages
from tilewright.script import from_source
from tilewright.target import host

CHAINS = 12  # enough independent sums to fill any core's pipelines
STEPS = 200_000
MIN_BYTES, MAX_BYTES = 1 << 20, 1 << 29

# Each thread updates its own accumulators at every step, with `update`.
_LOOP = """
@T.prim_func
def main(x: T.Buffer(({threads}, {rows}, {width})), y: T.Buffer(({threads}, {width}))):
    for t in T.parallel({threads}):
        for k in range({steps}):
            for i in T.unroll({chains}):
                for v in T.vectorized({lanes}):
                    y[t, i * {lanes} + v] = {update}
"""


def _seconds(threads: int, rows: int, steps: int, update: str) -> float:
    lanes = host().vector_bytes // 4
    cell = f"i * {lanes} + v"
    update = update.format(y=f"y[t, {cell}]", cell=cell)
    text = _LOOP.format(
        threads=threads,
        rows=rows,
        width=CHAINS * lanes,
        steps=steps,
        chains=CHAINS,
        lanes=lanes,
        update=update,
    )
    x = (
        on_huge_pages(threads * rows * CHAINS * lanes * 4)
        .view(np.float32)
        .reshape(threads, rows, -1)
    )
    x[...] = 0.5
    timer = build(from_source(text), threads=threads).time_evaluator(
        number=1, repeat=25, min_repeat_ms=4
    )
    return timer(x, np.ones_like(x[:, 0])).min


def peak_flops(threads: int) -> float:
    """Float32 operations in a second, on multiply-adds that never leave the registers."""
    flops = 2 * threads * STEPS * CHAINS * host().vector_bytes // 4
    return flops / _seconds(threads, 1, STEPS, "{y} * 0.5 + 1.0")


def read_bandwidth(threads: int, working_set: int) -> float:
    """Bytes read in a second, from whichever level of memory holds `working_set` bytes."""
    row = CHAINS * host().vector_bytes
    rows = min(max(working_set, MIN_BYTES), MAX_BYTES) // (threads * row)
    return threads * rows * row / _seconds(threads, rows, rows, "{y} + x[t, k, {cell}]")
