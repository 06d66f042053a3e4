"""The most arithmetic and the most memory traffic that a machine can do, measured."""

import math

import numpy as np

from tilewright.build import build
from tilewright.rpc import Session
from tilewright.runtime.arrays import Array, on_huge_pages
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


def _vector_bytes(device: Session | None) -> int:
    return (device.target if device else host()).vector_bytes


def _seconds(threads: int, rows: int, steps: int, update: str, device: Session | None) -> float:
    lanes = _vector_bytes(device) // 4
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
    built = build(from_source(text), device.target if device else None, threads)
    shapes = (threads, rows, CHAINS * lanes), (threads, CHAINS * lanes)
    module = device.load_module(built, threads) if device else built
    timer = module.time_evaluator(number=1, repeat=25, min_repeat_ms=4)
    return timer(*map(device.zeros if device else _zeros, shapes)).min


def _zeros(shape: tuple[int, ...]) -> Array:
    array = on_huge_pages(math.prod(shape) * 4).view(np.float32).reshape(shape)
    array.fill(0)  # pages that were never written are all one page
    return array


def peak_flops(threads: int, device: Session | None = None) -> float:
    """Float32 operations in a second, on multiply-adds that never leave the registers."""
    flops = 2 * threads * STEPS * CHAINS * _vector_bytes(device) // 4
    return flops / _seconds(threads, 1, STEPS, "{y} * 0.5 + 1.0", device)


def read_bandwidth(threads: int, working_set: int, device: Session | None = None) -> float:
    """Bytes read in a second, from whichever level of memory holds `working_set` bytes."""
    row = CHAINS * _vector_bytes(device)
    rows = min(max(working_set, MIN_BYTES), MAX_BYTES) // (threads * row)
    return threads * rows * row / _seconds(threads, rows, rows, "{y} + x[t, k, {cell}]", device)
