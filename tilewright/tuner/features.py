"""A scheduled kernel as a fixed number of numbers, read from its loops with no lowering."""

import math

from tilewright.lower.nests import nests
from tilewright.lower.prefetch import PREFETCH
from tilewright.tir import Block, For, LoopKind, PrimFunc, Store, dtypes
from tilewright.tir.access import accesses
from tilewright.tuner.stages import Context

LEVELS = 8  # loops around the busiest store, from the innermost
OPERANDS = 3
_KINDS = list(LoopKind)
WIDTH = 7 + LEVELS * (4 + OPERANDS)


def features(func: PrimFunc, context: Context) -> list[float]:
    """Totals for the kernel, then for each loop its shape and the bytes touched inside it."""

    def steps(loops: tuple[For, ...], *kinds: LoopKind) -> int:
        return math.prod(context.typical(x.extent) for x in loops if not kinds or x.kind in kinds)

    found = [nest for nest in nests(func.body, Block) if isinstance(nest[0].body, Store)]
    if not found:
        return [0.0] * WIDTH
    block, loops = max(found, key=lambda nest: steps(nest[1]))
    tasks = steps(loops, LoopKind.PARALLEL)
    row = [
        math.log2(steps(loops) + 1),
        sum(steps(others) for _, others in found) / steps(loops),
        len({others[0].var for _, others in found if others}),
        math.log2(tasks),
        -(-tasks // context.threads) * context.threads / tasks,
        steps(loops, LoopKind.UNROLLED),
        steps(loops, LoopKind.VECTORIZED) / context.target.vector_bytes,
    ]
    touches = {access.buffer: access for access in reversed(accesses(block))}
    moving = [{v for i in a.indices or () for v in i.vars} for a in touches.values()][:OPERANDS]
    touched = [dtypes.itemsize(buffer.dtype) for buffer in touches][:OPERANDS]
    for loop in [x for x in reversed(loops) if context.typical(x.extent) > 1][:LEVELS]:
        extent = context.typical(loop.extent)
        touched = [
            n * (extent if loop.var in used else 1) for n, used in zip(touched, moving, strict=True)
        ]
        reduces = loop.var not in moving[0]
        row += [math.log2(extent), _KINDS.index(loop.kind), reduces, PREFETCH in loop.annotations]
        row += [*map(math.log2, touched), *[0.0] * (OPERANDS - len(touched))]
    return row + [0.0] * (WIDTH - len(row))
