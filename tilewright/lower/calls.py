"""Calls between a module's functions. A callee is compiled for buffers that do not overlap."""

from itertools import permutations

from tilewright.errors import ProgramError
from tilewright.tir import Address, Analyzer, Buffer, Call, Expr, IRModule, PrimFunc, Var, dtypes
from tilewright.tir.access import written_buffers
from tilewright.tir.expr import FALSE
from tilewright.tir.folding import cast
from tilewright.tir.intrinsics import flat_index, maximum, minimum, product, require
from tilewright.tir.verify import verify
from tilewright.tir.visit import rewrite_expressions, substitute


def check_calls(module: IRModule) -> IRModule:
    """f(&A[i], &A[j])  ->  f(&A[require(i, the two are apart)], &A[j]), if f writes the first."""

    def change(expr: Expr) -> Expr:
        if isinstance(expr, Call) and expr.op == "kernel":
            return _checked(expr, module[expr.text])
        return expr

    verify(module)
    return IRModule(
        {name: f.with_body(rewrite_expressions(f.body, change)) for name, f in module.items()}
    )


def _checked(call: Call, callee: PrimFunc) -> Expr:
    given = dict(zip((*callee.params, *callee.sizes), call.operands, strict=True))
    sizes = {var: x for var, x in given.items() if isinstance(var, Var)}
    written, operands = written_buffers(callee.body), dict(given)

    def span(param: Buffer, start: Address) -> tuple[Expr, Expr]:
        first = flat_index(start.indices, start.buffer.shape) * dtypes.itemsize(start.buffer.dtype)
        cells = product(param.shape)
        cells = substitute(cells, {var: cast(sizes[var], var.dtype) for var in cells.vars})
        return first, first + cells * dtypes.itemsize(param.dtype)

    for a, b in permutations(callee.buffers, 2):
        if a not in written:
            continue
        x, y = given[a], given[b]
        problem = f"{call.text} writes {a.name}, so {b.name} must not overlap it"
        if _cell(x) is _cell(y):
            raise ProgramError(problem)
        if isinstance(x, Address) and isinstance(y, Address) and x.buffer is y.buffer:
            starts, ends = zip(span(a, x), span(b, y), strict=True)
            if (apart := Analyzer().simplify(minimum(*ends) <= maximum(*starts))) is FALSE:
                raise ProgramError(problem)
            index, *others = operands[a].operands
            operands[a] = x.rebuild([require(index, apart, problem), *others])
    return call.rebuild(list(operands.values()))


def _cell(handle: Expr) -> Expr:
    return handle.buffer[handle.indices] if isinstance(handle, Address) else handle
