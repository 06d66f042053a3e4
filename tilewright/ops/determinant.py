"""Determinants, by elimination with partial pivoting."""

from functools import partial

from tilewright.ops.operator import Kind, operator
from tilewright.ops.procedure import Code, Script, each, procedure
from tilewright.ops.reduction import widened
from tilewright.ops.sizes import agree
from tilewright.script import tir as T
from tilewright.te import Tensor


@T.macro
def _eliminate(x: Script, out: Script, size: Script, item: Script) -> None:
    """Each step takes the largest cell of the last column, and leaves a smaller square."""
    rest = T.alloc_buffer((size, size), widened(x[item, 0, 0]).dtype)
    pivot_row = T.alloc_buffer((size,), rest.dtype)
    for i in range(size):
        for j in T.vectorized(size):
            rest[i, j] = x[item, i, j]
    total = T.float64(1)  # whose range outlasts a long product
    for step in range(size):
        last = size - 1 - step
        best = last
        for i in range(last):
            if abs(rest[i, last]) > abs(rest[best, last]) or T.isnan(rest[i, last]):
                best = i
        chosen = best
        for j in T.vectorized(last + 1):
            pivot_row[j] = rest[chosen, j]
            rest[chosen, j] = rest[last, j]
        pivot = pivot_row[last]
        total *= T.float64(pivot if chosen == last else -pivot)
        if pivot != 0:
            for i in range(last):
                factor = rest[i, last] / pivot
                for j in T.vectorized(last):
                    rest[i, j] -= factor * pivot_row[j]
    out[item] = total


@operator(Kind.PROCEDURE)
def determinant(x: Tensor) -> Tensor:
    """Of each of a line of square matrices."""
    count, rows, columns = x.shape
    size = agree(rows, columns, "only a square matrix has a determinant")

    def code(out: Tensor) -> Code:
        return each("matrix", [count], partial(_eliminate, x, out, size))

    return procedure("determinant", [count], x.dtype, code)
