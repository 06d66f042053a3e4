"""Appending to a tensor, without copying it if the result can have its memory."""

from tilewright import te
from tilewright.ops.operator import Kind, operator
from tilewright.ops.sizes import cell_count, simplify
from tilewright.runtime.abi import COPY
from tilewright.runtime.arrays import numpy_dtype
from tilewright.te import Tensor
from tilewright.tir.expr import ZERO, Address, Expr
from tilewright.tir.intrinsics import call_extern
from tilewright.tir.stmt import Evaluate, Stmt, seq


@operator(Kind.PROCEDURE)
def append(past: Tensor, rows: Tensor) -> Tensor:
    """`concat(past, rows, axis=0)`. The result may start where `past` does."""
    corner = [ZERO] * past.ndim

    def copy(source: Tensor, result: Tensor, row: Expr) -> Stmt:
        size = cell_count([*source.shape, numpy_dtype(source.dtype).itemsize])
        ends = Address(result, [row, *corner[1:]]), Address(source, corner, writable=False)
        return Evaluate(call_extern("handle", COPY, *ends, size))

    def write(_: list[Tensor], results: list[Tensor]) -> Stmt:
        return seq([copy(past, results[0], ZERO), copy(rows, results[0], past.shape[0])])

    shape = simplify(past.shape[0] + rows.shape[0]), *past.shape[1:]
    return te.extern(shape, [past, rows], write, "append")
