"""The list of passes, and the loop that runs it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

from tilewright.errors import ProgramError
from tilewright.lower.blocks import bind_block_axes, lower_opaque_block
from tilewright.lower.bounds import check_bounds
from tilewright.lower.context import PassContext, UserPass
from tilewright.lower.fusing import collapse_parallel, unfuse_loops
from tilewright.lower.guards import hoist_guards
from tilewright.lower.lanes import fold_lanes
from tilewright.lower.overflow import guard_overflow
from tilewright.lower.prefetch import insert_prefetches
from tilewright.lower.registers import promote_accumulators
from tilewright.lower.simplify import simplify
from tilewright.lower.storage import compact_buffers, sink_allocations
from tilewright.lower.tiles import separate_tiles
from tilewright.lower.transpose import transpose_tiles
from tilewright.lower.unroll import mark_small_loops, unroll_loops
from tilewright.lower.vectorize import fit_vectors, vectorize_loops
from tilewright.lower.wrapping import unwrap_loads
from tilewright.lower.zeros import skip_zero_terms
from tilewright.target import Target, resolve
from tilewright.tir import IRModule, PrimFunc, Stmt
from tilewright.tir.headroom import headroom
from tilewright.tir.keys import HAND_WRITTEN
from tilewright.tir.verify import verify


@dataclass(frozen=True)
class Pass:
    """One step of lowering. Users' passes of a phase run after ours of that phase."""

    phase: int
    name: str
    new_body: Callable[[PrimFunc, Target], Stmt]

    def __call__(self, func: PrimFunc, target: Target | str | None = None) -> PrimFunc:
        return replace(func, body=self.new_body(func, resolve(target)))


PASSES = [
    Pass(1, "BindBlockAxes", bind_block_axes),
    Pass(1, "GuardOverflow", guard_overflow),
    Pass(1, "Simplify", simplify),
    Pass(1, "UnfuseLoops", unfuse_loops),
    Pass(1, "CheckBounds", check_bounds),
    Pass(1, "SinkAllocations", sink_allocations),
    Pass(1, "CompactBuffers", compact_buffers),
    Pass(1, "LowerOpaqueBlock", lower_opaque_block),
    Pass(2, "MarkSmallLoops", mark_small_loops),
    Pass(2, "SkipZeroTerms", skip_zero_terms),
    Pass(2, "UnwrapLoads", unwrap_loads),
    Pass(2, "FitVectors", fit_vectors),
    Pass(2, "TransposeTiles", transpose_tiles),
    Pass(2, "PromoteAccumulators", promote_accumulators),
    Pass(2, "HoistGuards", hoist_guards),
    Pass(2, "InsertPrefetches", insert_prefetches),
    Pass(2, "SeparateTiles", separate_tiles),
    Pass(2, "FoldLanes", fold_lanes),
    Pass(2, "VectorizeLoops", vectorize_loops),
    Pass(2, "UnrollLoops", unroll_loops),
    Pass(2, "CollapseParallel", collapse_parallel),
]


def lower(program: PrimFunc | IRModule, target: Target | str | None = None) -> IRModule:
    """The program as the code generator sees it: no blocks, explicit vectors, loops unrolled."""
    module = IRModule.from_expr(program)
    for func in module.values():
        verify(func)
    return IRModule(
        {
            name: lower_func(func, resolve(target), hand_written=True)
            for name, func in module.items()
        }
    )


@headroom
def lower_func(func: PrimFunc, target: Target, *, hand_written: bool = False) -> PrimFunc:
    """Lower one function that is known to be well formed.

    Our own operators limit their sizes and indices themselves, so they skip `GuardOverflow`.
    """
    context = PassContext.current()
    for name, run in _steps(context, target, hand_written or HAND_WRITTEN in func.attrs):
        for instrument in context.instruments:
            instrument.run_before_pass(func, name)
        func = run(func)
        for instrument in context.instruments:
            instrument.run_after_pass(func, name)
    return func


def _steps(context: PassContext, target: Target, guarded: bool) -> Iterator[tuple[str, UserPass]]:
    passes = import_module("tilewright.lower.gpu").PASSES if target.gpu else PASSES
    passes = [step for step in passes if guarded or step.new_body is not guard_overflow]
    steps = [(step.phase, step.name, partial(step, target=target)) for step in passes]
    for phase, function in context.user_passes:
        name = getattr(function, "__name__", type(function).__name__)
        steps.append((phase, name, partial(_run_user_pass, function, name)))
    for _, name, run in sorted(steps, key=lambda step: step[0]):
        yield name, run


def _run_user_pass(function: UserPass, name: str, func: PrimFunc) -> PrimFunc:
    result = function(func)
    if not isinstance(result, PrimFunc):
        raise ProgramError(f"the pass {name} must return a PrimFunc, not {type(result).__name__}")
    try:
        verify(result)
    except ProgramError as error:
        raise ProgramError(f"the pass {name} returned a malformed function: {error}") from error
    return result
