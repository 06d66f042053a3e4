"""An operator that a TIR function defines."""

from collections.abc import Mapping, Sequence

from tilewright.errors import ModelError
from tilewright.ops.procedure import allocating
from tilewright.ops.sizes import agree, describe, expect, simplify
from tilewright.te import Extern, Tensor
from tilewright.tir.expr import Buffer, Const, Expr, Var
from tilewright.tir.keys import HAND_WRITTEN, SCHEDULED
from tilewright.tir.stmt import Block, For, LoopKind, PrimFunc, Stmt
from tilewright.tir.visit import find_all, redirect, substitute


def _values(
    func: PrimFunc, operands: Sequence[Tensor], numbers: Mapping[str, float]
) -> dict[Var, Expr]:
    """What each size and scalar parameter is: an operand's extent, or the number of its name."""
    values: dict[Var, Expr] = {}
    for param, operand in zip(func.buffers, operands, strict=False):
        if (param.dtype, len(param.shape)) != (operand.dtype, operand.ndim):
            raise ModelError(
                f"{param.name} is {param.dtype}{describe(param.shape)}, "
                f"but is given {operand.dtype}{describe(operand.shape)}"
            )
        for extent, actual in zip(param.shape, operand.shape, strict=True):
            if isinstance(extent, Var):
                values.setdefault(extent, actual)
    unknown = {var.name: var for var in func.variables if var not in values}
    for name in sorted(unknown.keys() ^ numbers.keys()):
        wanted = f"{func.name} needs the attribute {name!r}"
        raise ModelError(wanted if name in unknown else f"the attribute {name!r} is not supported")
    values |= {var: Const(numbers[name], var.dtype) for name, var in unknown.items()}
    for param, operand in zip(func.buffers, operands, strict=False):
        for extent, actual in zip(param.shape, operand.shape, strict=True):
            agree(simplify(substitute(extent, values)), actual, f"{param.name} does not fit")
    return values


def call(
    func: PrimFunc, operands: Sequence[Tensor], numbers: Mapping[str, float], output: int
) -> Tensor:
    """One result of `func`, whose buffers are its operands and then its results."""
    values = _values(func, operands, numbers)
    results = [
        Buffer(x.name, [simplify(substitute(extent, values)) for extent in x.shape], x.dtype)
        for x in func.buffers[len(operands) :]
    ]
    if output >= len(results):
        raise ModelError(f"{func.name} has {len(func.buffers)} buffers, too few for this node")
    wanted = results[output]
    for extent in wanted.shape:
        expect(extent >= 0, f"{func.name} would give the shape {{}}", wanted.shape)

    def write(out: Tensor) -> Stmt:
        body = substitute(func.body, values)
        if isinstance(body, Block) and not (body.axes or body.annotations):
            body = body.body  # the kernel has a root block of its own
        given = [*operands, *(out if x is wanted else x for x in results)]
        for param, buffer in zip(func.buffers, given, strict=True):
            body = redirect(body, param, buffer)
        return allocating([x for x in results if x is not wanted], body)

    marked = any(loop.kind is not LoopKind.SERIAL for loop in find_all(func.body, For))
    attrs = {SCHEDULED: True} if marked or func.attrs.get(SCHEDULED) else {}
    return Extern(wanted.name, wanted.shape, wanted.dtype, write, attrs | {HAND_WRITTEN: True})
