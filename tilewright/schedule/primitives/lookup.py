"""Finding blocks and loops."""

from collections.abc import Sequence
from typing import Any

from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site, blocks_under, find_allocation
from tilewright.schedule.state import State, local_primitive, primitive
from tilewright.tir.access import accesses
from tilewright.tir.dependence import buffers_used
from tilewright.tir.expr import OUTSIDE_WORLD, Buffer
from tilewright.tir.stmt import Block

BufferRef = Sequence[Any] | str | Buffer  # ("read" or "write", index), a name, or the buffer


@local_primitive
def work_on(sch: State, func_name: str) -> None:
    """Choose the function in which later steps look blocks up."""
    sch.working = func_name
    sch.commit(sch.excerpt.func)
    sch.record(func_name=func_name)


@local_primitive
def get_block(sch: State, name: str, func_name: str | None = None) -> BlockRV:
    """The block of that name, in `func_name` or else the function being worked on.

    `get_sblock` is another name for this.
    """
    if func_name:
        sch.working = func_name
        sch.focus([name], local=True)
    return sch.block_handle(sch.block(name).node.name)


@local_primitive
def get_loops(sch: State, block: BlockRV | str) -> list[LoopRV]:
    """The loops around a block, outermost first, up to the block that encloses it."""
    return [sch.loop_handle(loop.node.var) for loop in sch.block(block).loops()]


@local_primitive
def get_child_blocks(sch: State, block_or_loop: BlockRV | LoopRV) -> list[BlockRV]:
    """The outermost blocks inside a block or a loop, in program order."""
    return _handles(sch, blocks_under(sch.block_or_loop(block_or_loop).node))


@primitive
def get_producers(sch: State, block: BlockRV | str) -> list[BlockRV]:
    """The earlier blocks of the same scope that write a buffer which this one uses."""
    return _handles(sch, producers(sch.block(block)))


@primitive
def get_consumers(sch: State, block: BlockRV | str) -> list[BlockRV]:
    """The later blocks of the same scope that use a buffer which this one writes."""
    return _handles(sch, consumers(sch.block(block)))


@local_primitive
def get_output_blocks(sch: State, scope_block: BlockRV | str) -> list[BlockRV]:
    """The blocks directly inside `scope_block` that write a buffer which outlives it."""
    scope = sch.block(scope_block).node
    outputs = buffers_used(scope)[1].keys()
    return _handles(sch, [b for b in blocks_under(scope) if outputs & buffers_used(b)[1].keys()])


@local_primitive
def enter_postproc(sch: State) -> None:
    """Mark the place in the trace at which a replay with `remove_postproc` stops."""


def _handles(sch: State, blocks: Sequence[Block]) -> list[BlockRV]:
    return [sch.block_handle(block.name) for block in blocks]


def _neighbours(site: Site[Block]) -> tuple[list[Block], list[Block]]:
    """The blocks of the same scope that come before this one, and those that come after."""
    blocks = blocks_under(site.scope.node) if site.depth else [site.node]
    place = blocks.index(site.node)
    return blocks[:place], blocks[place + 1 :]


def _feeds(first: Block, second: Block) -> bool:
    return any(buffers_used(first)[1].keys() & used.keys() for used in buffers_used(second))


def producers(site: Site[Block]) -> list[Block]:
    return [other for other in _neighbours(site)[0] if _feeds(other, site.node)]


def consumers(site: Site[Block]) -> list[Block]:
    return [other for other in _neighbours(site)[1] if _feeds(site.node, other)]


def operands(block: Block, kind: str) -> list[Buffer]:
    """The buffers that a block reads or writes, numbered as declared, or else by first use.

    A block with an init does not count as reading what it accumulates into.
    """
    reads, writes = buffers_used(block)
    declared = block.reads if kind == "read" else block.writes
    used = writes if kind == "write" else reads
    if kind == "read" and block.init:
        used = {buffer: None for buffer in reads if buffer not in writes}
    ordered = [*(region.buffer for region in declared or ()), *used]
    return [buffer for buffer in dict.fromkeys(ordered) if buffer is not OUTSIDE_WORLD]


def operand(sch: State, block: Block, kind: str, index: int | str) -> Buffer:
    """One of the buffers that a block reads or writes, by its position or its name."""
    buffers = operands(block, kind)
    names = [buffer.name for buffer in buffers]
    if isinstance(index, str):
        place = [*names, index].index(index)
    else:
        place = sch.integer(index, f"a {kind} buffer index", least=0)
    if place >= len(buffers) or not accesses(block, buffers[place]):
        raise Refusal(
            "{block} has no {kind} buffer {index}",
            hint="name one of {names}, or count them from 0",
            block=block,
            kind=kind,
            index=repr(index),
            names=names,
        )
    return buffers[place]


def operand_place(block: Block, buffer: BufferRef) -> tuple[str, int]:
    """A reference to one of a block's buffers, as `("read" or "write", index)`."""
    places = [(k, i, b) for k in ("read", "write") for i, b in enumerate(operands(block, k))]
    match buffer:
        case ["read" | "write" as kind, index]:
            return kind, index
        case str() | Buffer():
            for kind, index, candidate in places:
                if buffer in (candidate, candidate.name):
                    return kind, index
    raise Refusal(
        "{block} uses no buffer {given}",
        hint='pass ("read", index), ("write", index) or one of the names {names}',
        block=block,
        given=buffer,
        names=[candidate.name for _, _, candidate in places],
    )


def require_intermediate(site: Site[Block], buffer: Buffer) -> None:
    if find_allocation(site.func, buffer) is None:
        raise Refusal(
            "{buffer} is a parameter, so the caller decides how it is stored",
            hint="cache_read or cache_write it, and change the cache",
            block=site.node,
            buffer=buffer,
        )
