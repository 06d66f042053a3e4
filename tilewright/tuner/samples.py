"""Made-up arguments for a kernel, as like real ones as its structure can tell."""

from collections.abc import Iterator

import numpy as np

from tilewright.runtime.arrays import Array, numpy_dtype, sample_array
from tilewright.tir import Buffer, Load, Store, dtypes, expressions, subexpressions, walk
from tilewright.tuner.task import Kernel

SMALL = 100  # for integers that are not indices: their products do not overflow


def sample_inputs(kernel: Kernel) -> Iterator[dict[int, Array]]:
    """Arrays by parameter: varied ones, and then tamer ones for a kernel that those upset."""
    rng, limits = np.random.default_rng(0), _index_limits(kernel)

    def varied(buffer: Buffer, shape: tuple[int, ...]) -> Array:
        dtype = numpy_dtype(buffer.dtype)
        if dtype.kind not in "iub":
            return sample_array(rng, shape, buffer.dtype)
        if buffer in limits:
            return rng.integers(0, limits[buffer], shape).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.9)
        low, high = (-128, 256) if dtype.itemsize == 1 else (1, SMALL)
        return rng.integers(low, high, shape).astype(dtype)

    def tame(buffer: Buffer, shape: tuple[int, ...], whole: int) -> Array:
        cells = rng.uniform(0.25, 1, shape) if dtypes.is_float(buffer.dtype) else whole
        return np.broadcast_to(cells, shape).astype(numpy_dtype(buffer.dtype))

    for whole in (None, 1, 0):
        arrays = {}
        for place, param in enumerate(kernel.func.params):
            if isinstance(param, Buffer):
                shape = tuple(map(kernel.context.typical, param.shape))
                if given := kernel.constants.get(place):
                    arrays[place] = given().reshape(shape)
                else:
                    made = varied(param, shape) if whole is None else tame(param, shape, whole)
                    arrays[place] = made
        yield arrays


def _index_limits(kernel: Kernel) -> dict[Buffer, int]:
    """For each buffer whose cells are used as indices, the shortest axis that they index."""
    limits: dict[Buffer, int] = {}
    for stmt in walk(kernel.func.body):
        parts = (part for expr in expressions(stmt) for part in subexpressions(expr))
        for access in (x for x in (stmt, *parts) if isinstance(x, Load | Store)):
            for index, extent in zip(access.indices, access.buffer.shape, strict=True):
                for source in index.buffers:
                    length = kernel.context.typical(extent)
                    limits[source] = min(length, limits.get(source, length))
    return limits
