"""`Schedule`: a function, and the steps that have been taken on it."""

import copy
from dataclasses import replace
from typing import Any

from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.primitives import (
    blocks,
    cache,
    consumers,
    inference,
    inline,
    intrinsics,
    layout,
    lookup,
    loops,
    marks,
    matmul,
    padding,
    pieces,
    producers,
    reduction,
    reindexing,
    sampling,
    storage,
)
from tilewright.schedule.state import Decide, State
from tilewright.tir.expr import Expr
from tilewright.tir.index_map import IndexMap
from tilewright.tir.regions import block_regions
from tilewright.tir.stmt import Block, IRModule, PrimFunc


class Schedule(State):
    """Rewrites a program one step at a time. A step keeps the program's meaning, or raises
    `ScheduleError` and changes nothing.

    `seed` seeds the samplers. If `decide(name, options, weights)` is given, it picks the position
    of each sampler's choice instead. `debug_mask`, `error_render_level` and `enable_check` are
    accepted so that scripts port unchanged: every step is checked, and every error is explained.
    """

    def __init__(
        self,
        mod: PrimFunc | IRModule,
        seed: int | None = None,
        decide: Decide | None = None,
        *,
        debug_mask: str | int = "none",
        error_render_level: str = "detail",
        enable_check: bool = True,
    ) -> None:
        super().__init__(mod, seed, decide)

    @property
    def mod(self) -> IRModule:
        """The program as it stands."""
        return IRModule({name: excerpt.whole for name, excerpt in self.excerpts.items()})

    @property
    def parameter_layouts(self) -> dict[int, list[IndexMap]]:
        """By a parameter's position, the maps that `transform_layout` applied to it, in order."""
        return {at: list(maps) for (name, at), maps in self.layouts.items() if name == self.working}

    def get(self, handle: BlockRV | LoopRV | Expr | str) -> Any:
        """The block or loop that a handle names now, or the value that a sampler chose.

        A block's `reads` and `writes` are filled in, in the order that buffer indices count.
        """
        if not isinstance(handle, BlockRV | LoopRV | str):
            return self.value(handle)
        view = copy.copy(self)
        if not isinstance(handle, str):
            view.working = self.targets.get(handle, (self.working, None))[0]
        view.focus([handle], local=True)
        node = view.block_or_loop(handle).node
        if not isinstance(node, Block):
            return node
        inferred = block_regions(replace(node, reads=None, writes=None))
        listed = []
        for kind, found, declared in zip(
            ("read", "write"), inferred, block_regions(node), strict=True
        ):
            regions = {region.buffer: region for region in (*found, *declared)}
            listed.append(tuple(regions[buffer] for buffer in lookup.operands(node, kind)))
        return replace(node, reads=listed[0], writes=listed[1])

    def seed(self, seed: int) -> None:
        """Restart the samplers' random numbers."""
        self.random.seed(seed)

    def fork_seed(self) -> int:
        """A seed for another schedule, drawn from this one's random numbers."""
        return self.random.randrange(1, 2**31)

    def show(self) -> None:
        """Print the program, and the trace that led to it."""
        self.mod.show()
        self.trace.show()

    work_on = lookup.work_on
    get_block = get_sblock = lookup.get_block
    get_loops = lookup.get_loops
    get_child_blocks = lookup.get_child_blocks
    get_producers = lookup.get_producers
    get_consumers = lookup.get_consumers
    get_output_blocks = lookup.get_output_blocks
    enter_postproc = lookup.enter_postproc

    sample_categorical = sampling.sample_categorical
    sample_perfect_tile = sampling.sample_perfect_tile
    sample_partitioned_tile = sampling.sample_partitioned_tile
    sample_compute_location = sampling.sample_compute_location

    split = loops.split
    fuse = loops.fuse
    reorder = loops.reorder
    add_unit_loop = loops.add_unit_loop
    loop_partition = pieces.loop_partition
    merge = pieces.merge

    parallel = marks.parallel
    vectorize = marks.vectorize
    unroll = marks.unroll
    bind = marks.bind
    annotate = marks.annotate
    unannotate = marks.unannotate

    compute_at = producers.compute_at
    reverse_compute_at = consumers.reverse_compute_at
    compute_inline = inline.compute_inline
    reverse_compute_inline = inline.reverse_compute_inline
    fuse_reduction_epilogue = inline.fuse_reduction_epilogue

    cache_read = cache.cache_read
    cache_write = cache.cache_write
    cache_inplace = cache.cache_inplace
    read_at = cache.read_at
    write_at = cache.write_at

    reindex = reindexing.reindex
    reindex_cache_read = reindexing.reindex_cache_read
    reindex_cache_write = reindexing.reindex_cache_write
    cache_index = reindexing.cache_index

    decompose_reduction = reduction.decompose_reduction
    rfactor = reduction.rfactor

    transform_layout = layout.transform_layout
    transform_block_layout = layout.transform_block_layout
    reorder_block_iter_var = layout.reorder_block_iter_var

    set_scope = storage.set_scope
    widen = storage.widen
    storage_align = storage.storage_align
    rolling_buffer = storage.rolling_buffer

    decompose_padding = padding.decompose_padding
    pad_einsum = padding.pad_einsum

    infer_blocks = inference.infer_blocks

    as_matmul = matmul.as_matmul
    blockize = blocks.blockize
    tensorize = intrinsics.tensorize
