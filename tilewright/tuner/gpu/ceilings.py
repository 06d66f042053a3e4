"""The most arithmetic and the most memory traffic that a GPU can do, measured."""

import numpy as np

from tilewright.build import build
from tilewright.rpc import Session
from tilewright.script import from_source
from tilewright.target import Target

THREADS, CHAINS = 256, 16
STEPS = 2000
ROWS = 64

_LOOP = """
@T.prim_func
def main(x: T.Buffer(({rows}, {cells})), y: T.Buffer(({cells},))):
    for b in T.thread_binding({blocks}, thread="blockIdx.x"):
        for t in T.thread_binding({threads}, thread="threadIdx.x"):
            for k in range({steps}):
                for i in T.unroll({vectors}):
                    for v in T.vectorized(4):
                        y[{cell}] = {update}
"""


def ceilings(target: Target, device: Session | None) -> tuple[float, float]:
    """Float32 operations in a second without tensor cores, and bytes read in a second."""
    assert target.gpu is not None
    blocks = 4 * target.gpu.multiprocessors
    cells, cell = blocks * THREADS * CHAINS, f"((i * {blocks} + b) * {THREADS} + t) * 4 + v"

    def seconds(rows: int, steps: int, update: str) -> float:
        sizes = {"blocks": blocks, "threads": THREADS, "vectors": CHAINS // 4, "cells": cells}
        text = _LOOP.format(rows=rows, steps=steps, cell=cell, update=update, **sizes)
        built = build(from_source(text), target)
        timer = (device.load_module(built) if device else built).time_evaluator(number=2, repeat=3)
        return timer(np.zeros((rows, cells), np.float32), np.zeros(cells, np.float32)).min

    flops = 2 * cells * STEPS / seconds(1, STEPS, f"y[{cell}] * 0.5 + 1.0")
    return flops, 4 * ROWS * cells / seconds(ROWS, ROWS, f"y[{cell}] + x[k, {cell}]")
