"""Made-up arguments for a kernel, as like real ones as its structure can tell."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from tilewright.runtime.arrays import Array, numpy_dtype, sample_array
from tilewright.tir import (
    Buffer,
    Expr,
    Let,
    Load,
    Store,
    Var,
    dtypes,
    expressions,
    find_all,
    subexpressions,
    walk,
)
from tilewright.tuner.task import Kernel

SMALL = 100  # for integers that are not indices: their products do not overflow


def sample_inputs(kernel: Kernel) -> Iterator[dict[int, Array]]:
    """Arrays by parameter: varied ones, and then tamer ones for a kernel that those upset."""
    rng, limits = np.random.default_rng(0), _index_limits(kernel)

    def varied(buffer: Buffer, shape: tuple[int, ...]) -> Array:
        dtype = numpy_dtype(buffer.dtype)
        if buffer in limits and dtypes.is_float(buffer.dtype):  # a fraction, to be scaled to bins
            return rng.uniform(0, 0.99, shape).astype(dtype)
        if dtype.kind not in "iub":
            return sample_array(rng, shape, buffer.dtype)
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.9)
        if buffer in limits:
            return rng.integers(0, min(limits[buffer], np.iinfo(dtype).max + 1), shape).astype(
                dtype
            )
        low, high = (-128, 256) if dtype.itemsize == 1 else (1, SMALL)
        return rng.integers(low, high, shape).astype(dtype)

    def tame(buffer: Buffer, shape: tuple[int, ...], whole: int) -> Array:
        cells = rng.uniform(0.25, 1, shape) if dtypes.is_float(buffer.dtype) else whole
        return np.broadcast_to(cells, shape).astype(numpy_dtype(buffer.dtype))

    for whole in (None, 1, 0):
        arrays = {}
        for place, param in enumerate(kernel.func.params):
            if isinstance(param, Buffer):
                shape = kernel.context.shape_at(param.shape)
                if given := kernel.constants.get(place):
                    arrays[place] = given().reshape(shape)
                else:
                    made = varied(param, shape) if whole is None else tame(param, shape, whole)
                    arrays[place] = made
        yield arrays


def sample_scalar(kernel: Kernel, param: Var) -> int:
    """A scalar parameter's typical value. Only a wide integer is guessed to be a size."""
    if param.dtype == dtypes.BOOL:
        return True
    if param in kernel.context.sizes or param.dtype in ("int32", "int64"):
        return kernel.context.typical(param)
    return 1


def _index_limits(kernel: Kernel) -> dict[Buffer, int]:
    """For each buffer whose cells are used as indices, the shortest axis that they index."""
    limits: dict[Buffer, int] = {}
    body = kernel.func.body
    named = {let.var: let.value for let in find_all(body, Let)}

    @cache
    def sources(expr: Expr) -> frozenset[Buffer]:
        return expr.buffers.union(*(sources(named[var]) for var in expr.vars if var in named))

    for stmt in walk(body):
        parts = (part for expr in expressions(stmt) for part in subexpressions(expr))
        for access in (x for x in (stmt, *parts) if isinstance(x, Load | Store)):
            for index, extent in zip(access.indices, access.buffer.shape, strict=True):
                for source in sources(index):
                    length = kernel.context.typical(extent)
                    limits[source] = min(length, limits.get(source, length))
    return limits
