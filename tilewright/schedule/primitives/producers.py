"""Moving a producer under a loop of its consumers."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.moves import (
    insertion_point,
    moved_under,
    require_same_scope,
    require_served,
    siblings,
)
from tilewright.schedule.nests import enclosing_box, over, reach
from tilewright.schedule.primitives.inline import compute_inline
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site, find_allocation, find_block, position
from tilewright.schedule.stages import (
    Stage,
    as_stage,
    constraints,
    may_stop,
    other_user,
    require_final_inputs,
    require_private_outputs,
    unbound,
    with_axes,
)
from tilewright.schedule.state import UNBOUND, State, primitive
from tilewright.tir.access import Access, accesses
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.coverage import is_covered
from tilewright.tir.dependence import buffers_within, known_accesses
from tilewright.tir.expr import Expr, Var
from tilewright.tir.footprint import Footprint, extents_of
from tilewright.tir.regions import Span
from tilewright.tir.solve import solve, solved_vars
from tilewright.tir.stmt import AxisKind, Block, For, PrimFunc, unpack
from tilewright.tir.threads import SHARED, THREAD, is_bound
from tilewright.tir.visit import walk

ROOT, INLINE = "stay where it is", "be inlined"  # what a sampled location may be, besides a loop


@primitive
def compute_at(
    sch: State,
    block: BlockRV | str,
    loop: LoopRV,
    preserve_unit_loops: bool = False,
    index: int = -1,
) -> None:
    """Compute, in each iteration of `loop`, just the part of a block that the iteration reads.

        for i in range(8): B[i] = f(i)          for o in range(2):
        for o in range(2):                 ->       for x in range(4): B[o * 4 + x] = f(o * 4 + x)
            for j in range(4): use(B[o*4+j])        for j in range(4): use(B[o * 4 + j])

    Every consumer must be under `loop`. The buffer's allocation moves into the loop, so tiles that
    overlap are private to their iterations. `index` is the place among the loop's statements: -1
    for the last that is legal, -2 for the first.

    For a buffer of the scope "shared", the part is what all the threads around `loop` read.
    """
    location = sch.targets.get(loop, UNBOUND)[1] if isinstance(loop, LoopRV) else None
    if isinstance(location, str):
        return compute_inline(sch, block) if location == INLINE else None
    stage, target = as_stage(sch.block(block)), sch.loop(loop)
    require_same_scope(stage.site, target)
    require_private_outputs(stage)
    place = _place(stage, target, sch.integer(index, "index", least=-2))
    depth = stage.site.common_depth(target) + 1
    require_served(stage, depth)

    inside = target.child(target.node.body).analyzer()
    needed, before = _needed(stage, target, inside), stage.instances(depth)
    extents = [axis.extent for axis in stage.block.axes]
    limits = [] if before.is_whole(extents, inside) else constraints(before, needed.indices)
    if limits:
        conditions = inside.bind_all(needed.loops.items()).undecided([*needed.conditions, *limits])
        needed = Footprint(needed.loops, needed.indices, tuple(conditions))
    nest = over(needed, stage.block, preserve_unit_loops)
    func = moved_under(stage, target, nest, place, allocating=stage.outputs)
    if limits is None:
        _require_harmless(stage, func)
    sch.commit(func, suspects=stage.inputs)
    return None


def _place(stage: Stage, target: Site[For], index: int) -> int:
    """Where among the statements of `target` the block goes. It must read the same values there."""
    block = stage.block
    inner = set(walk(block))
    _, stmts = unpack(target.node.body)
    readers = [at for at, stmt in enumerate(stmts) if other_user(stmt, block, stage.outputs)]
    for buffer in stage.outputs:
        allocation = find_allocation(target.func, buffer)
        assert allocation is not None
        everywhere = accesses(allocation.node.body, buffer)
        own = len(accesses(block, buffer))
        under = len(accesses(target.node.body, buffer)) + own * (not target.encloses(stage.site))
        if not readers or under < len(everywhere) or everywhere[0].stmt not in inner:
            raise Refusal(
                "the consumers of {block} must all come after it, under {loop}",
                hint="choose a loop around every block that reads {buffer}",
                block=block,
                loop=target.node,
                buffer=buffer,
            )
    writers = [
        at
        for at, stmt in enumerate(stmts[: readers[0] + 1])
        if any(buffer in buffers_within(stmt)[1] for buffer in stage.inputs)
    ]
    place = insertion_point(index, max(writers, default=-1) + 1, readers[0], block, target.node)
    if target.encloses(stage.site):
        old = position(stmts, stage.site)
        around, passed = target.child(target.node.body), stmts[old:place]
    else:
        around, passed = siblings(stage.site, target)
    require_final_inputs(around, passed, block, stage.inputs)
    return place


def _needed(stage: Stage, target: Site[For], analyzer: Analyzer) -> Footprint:
    """A box around the instances whose cells one iteration of `target` reads."""
    block, loop = stage.block, target.node
    threads = [stmt for stmt in target.path[target.scope_depth + 1 :] if is_bound(stmt, THREAD)]
    own = set(walk(block))
    spans: list[list[Span | None]] = [[] for _ in block.axes]
    for buffer in stage.outputs:
        writes = [access for access in accesses(unbound(block), buffer) if access.writes]
        distinct = {(write.indices, write.loops): write for write in writes}.values()
        for read in known_accesses(loop.body, buffer):
            if buffer.scope == SHARED:
                read = replace(read, loops=(*threads, *read.loops))
            for write in distinct if read.stmt not in own else ():
                values = _writer_of(stage, write, read, analyzer)
                for axis, along in zip(block.axes, spans, strict=True):
                    value = values.get(axis.var) if axis.kind is AxisKind.SPATIAL else None
                    along.append(reach(value, read, analyzer))
    return enclosing_box(spans, [axis.extent for axis in block.axes], analyzer)


def _writer_of(stage: Stage, write: Access, read: Access, analyzer: Analyzer) -> dict[Var, Expr]:
    """What is known about the axes of the instance in which `write` stores what `read` loads."""
    if write.indices is None or read.indices is None:
        return {}
    pairs = list(zip(write.indices, read.indices, strict=True))
    if all(isinstance(index, Var) for index in write.indices):
        return {index: value for index, value in pairs if isinstance(index, Var)}
    unknowns = [*(axis.var for axis in stage.block.axes), *extents_of(write.loops)]
    left = write.inside(with_axes(analyzer, stage.block))
    right = analyzer.inside(read.loops)
    return solved_vars(solve(pairs, unknowns, left, right) or {}, unknowns, left)


def _require_harmless(stage: Stage, func: PrimFunc) -> None:
    """The block may now run instances that it did not run before. None of them may fail."""
    site = find_block(func, stage.block.name)
    own, analyzer = set(walk(site.node)), site.scope.analyzer()
    scope = site.scope.node
    if isinstance(scope, Block):
        analyzer, scope = with_axes(analyzer, scope), unbound(scope)

    def is_safe(found: Sequence[Access], access: Access) -> bool:
        facts, shape = access.inside(analyzer), access.buffer.shape
        cell = zip(access.indices or (), shape, strict=False)
        return all(facts.within(facts.form(at), facts.form(extent)) for at, extent in cell) and (
            access.buffer not in stage.inputs
            or access.buffer in func.buffers
            or is_covered(found, access, analyzer)
        )

    every = (accesses(scope, buffer) for buffer in (*stage.inputs, *stage.outputs))
    if may_stop(site.node) or not all(
        is_safe(found, access) for found in every for access in found if access.stmt in own
    ):
        raise Refusal(
            "{block} runs for only some values of its axes, and the others may not be safe to run",
            hint="move the block before changing its own loops",
            block=stage.block,
        )
