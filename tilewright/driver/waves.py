"""Running independent kernels in one parallel loop, with no barrier between them."""

from tilewright.tir import For, Let, LoopKind, PrimFunc, Var
from tilewright.tir.intrinsics import maximum

PARTS_PER_THREAD = 8


def in_parts(kernel: PrimFunc) -> PrimFunc | None:
    """A lowered kernel as a function that runs one of several parts of its parallel loop.

    It takes the part and the number of parts after its own parameters. Only a kernel that is one
    parallel loop and nothing else has such a form.
    """
    loop = kernel.body
    if not (isinstance(loop, For) and loop.kind is LoopKind.PARALLEL):
        return None
    part, parts, step = Var("part"), Var("parts"), Var("step")
    begin, end = (maximum(loop.extent * at // parts, 0) for at in (part, part + 1))
    body = For(step, end - begin, Let(loop.var, begin + step, loop.body))
    return PrimFunc((*kernel.params, part, parts), body, kernel.attrs, kernel.name)
