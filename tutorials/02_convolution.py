"""A padded 3 x 3 convolution and its ReLU: three stages, fused into one loop nest.

python tutorials/02_convolution.py [SIZE]
"""

import inspect
import sys

import numpy as np

import tilewright as tw
from tilewright import te

CHANNELS = 64
CPU = tw.target.host()
PIXELS, FILTERS = 6, CPU.vector_registers // 8 * CPU.vector_bytes // 4  # tutorial 01's tile


def convolution(size):
    """`te` says what each cell is, and writes the loops and blocks for us. Channels come last."""
    X = te.placeholder((size, size, CHANNELS), name="X")
    W = te.placeholder((3, 3, CHANNELS, CHANNELS), name="W")

    def padded(y, x, c):
        inside = te.all(y >= 1, y <= size, x >= 1, x <= size)
        return te.if_then_else(inside, X[y - 1, x - 1, c], 0.0)

    pad = te.compute((size + 2, size + 2, CHANNELS), padded, name="pad")
    dy, dx = te.reduce_axis((0, 3), "dy"), te.reduce_axis((0, 3), "dx")
    c = te.reduce_axis((0, CHANNELS), "c")
    conv = te.compute(
        X.shape,
        lambda y, x, f: te.sum(pad[y + dy, x + dx, c] * W[dy, dx, c, f], axis=[dy, dx, c]),
        name="conv",
    )
    relu = te.compute(X.shape, lambda y, x, f: te.max(conv[y, x, f], 0.0), name="relu")
    return te.create_prim_func([X, W, relu])


def tile_the_sum(sch):
    """A convolution is a matrix product of pixels by filters, so it takes the same tile."""
    y, x, f, dy, dx, c = sch.get_loops("conv")
    x_tile, pixel = sch.split(x, [None, PIXELS])
    f_tile, lane = sch.split(f, [None, FILTERS])
    sch.reorder(y, x_tile, f_tile, dy, dx, c, pixel, lane)
    sch.unroll(pixel)
    sch.vectorize(lane)


def fuse_the_relu(sch):
    """Clip each tile as soon as it is summed. The buffer `conv` shrinks to a tile of registers."""
    f_tile, dy = sch.get_loops("conv")[2:4]
    sch.reverse_compute_at("relu", f_tile, preserve_unit_loops=True)
    *_, pixel, lane = sch.get_loops("relu")
    sch.unroll(pixel)
    sch.vectorize(lane)
    sch.decompose_reduction("conv", dy)


def pad_by_rows(sch):
    """Each row pads the three rows that it reads. Rows then share nothing, so threads can run them.

    Every row is padded three times, which costs little, and is still in the cache when it is read.
    """
    y = sch.get_loops("conv_update")[0]
    sch.compute_at("pad", y)
    sch.vectorize(sch.get_loops("pad")[-1])
    sch.parallel(y)


def main(size=48):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (size, size, CHANNELS)).astype("float32")
    w = rng.uniform(-1, 1, (3, 3, CHANNELS, CHANNELS)).astype("float32")
    padded = np.pad(x, ((1, 1), (1, 1), (0, 0)))
    taps = [padded[dy : dy + size, dx : dx + size] @ w[dy, dx] for dy, dx in np.ndindex(3, 3)]
    expected = np.maximum(sum(taps), 0)

    sch = tw.Schedule(convolution(size))
    sch.mod["main"].show()
    for step in (tile_the_sum, fuse_the_relu, pad_by_rows):  # each builds on the one before
        step(sch)
        print(inspect.getsource(step), sch.mod["main"].script(), sep="\n")

        built, y = tw.build(sch.mod), np.empty_like(x)
        built(x, w, y)
        np.testing.assert_allclose(y, expected, atol=1e-3)
        seconds = built.time_evaluator(number=3, repeat=5)(x, w, y).min
        print(f"==> {step.__name__}: {2 * size**2 * w.size / seconds / 1e9:.1f} GFLOP/s\n")

    # A step that would change the result is refused, and leaves the schedule as it was.
    try:
        sch.parallel(sch.get_loops("conv_update")[3])
    except tw.ScheduleError as refusal:
        print(refusal)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
