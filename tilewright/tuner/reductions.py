"""Tiling a reduction so that a block of accumulators stays in vector registers.

Products, convolutions, pools and row sums all get this nest. Parts with one step are left out.

    for task in parallel(batch, row blocks, column blocks):      # producers join here
        for panel, held axes, depth block, row tile:             # consumers join here
            for depth:
                for row in unroll(rows): for column in vectorized(vectors * lanes): ...
"""

import math
from collections.abc import Sequence

from tilewright.schedule import BlockRV, Schedule
from tilewright.tir import Expr, Load, Var, dtypes
from tilewright.tir.linear import linear
from tilewright.tuner.estimate import Product, Staging, block_shape, register_tiles, task_shapes
from tilewright.tuner.nest import Loop, Nest, choose, choose_each, cut, handles
from tilewright.tuner.stages import Stage

MAX_UNROLLED_UPDATES = 100
BUSY_STEP = 32  # with this many updates, a loop's own instructions cost nothing


def shared_operand(stage: Stage) -> Load | None:
    """The load whose vectors serve several rows of the result, or the only row."""
    long = [axis for axis in stage.spatial if stage.extents[axis] > 1]
    wide = [load for load in stage.loads if stage.last_axis in load.vars]
    shared = [load for load in wide if len(long) == 1 or not load.vars.issuperset(long)]
    return shared[-1] if shared and len(stage.loads) > 1 else None


def weight_index(sch: Schedule, load: Load) -> int | None:
    """The place of the loaded buffer among the parameters, if its layout is ours to choose."""
    free = sch.func.attrs.get("layout_free_buffers", ())
    return next((int(place) for place in free if sch.func.buffers[place] is load.buffer), None)


class ReductionTiler:
    """Sorts a stage's loops by their roles, then cuts and orders them."""

    def __init__(
        self,
        sch: Schedule,
        block: BlockRV,
        stage: Stage,
        loops: Sequence[Loop],
        separable: set[Var],
    ) -> None:
        self.sch, self.block, self.stage, self.separable = sch, block, stage, separable
        self.shared = shared_operand(stage)
        self.depth = [loop for loop in loops if not loop.axes.isdisjoint(stage.reduced)]
        spatial = [loop for loop in loops if loop not in self.depth]
        self.columns = next(loop for loop in reversed(spatial) if stage.last_axis in loop.axes)
        spatial.remove(self.columns)
        self.rows = [x for x in spatial if self.shared is None or not x.axes & self.shared.vars]
        self.batch = [x for x in spatial if x not in self.rows and x.axes <= separable]
        self.held = [x for x in spatial if x not in self.rows and x not in self.batch]
        self.product = self._describe()

    def _describe(self) -> Product:
        stage = self.stage
        row_axes = self.rows[-1].axes if self.rows else frozenset()
        broadcast = [x for x in stage.loads if x.vars & row_axes and stage.last_axis not in x.vars]
        stride: int | None = 0
        if broadcast and broadcast[0].buffer in self.sch.func.buffers:  # others get padded rows
            stride = stage.stride(broadcast[0], next(iter(row_axes & broadcast[0].vars)))
        return Product(
            rows=[loop.extent for loop in self.rows],
            vectors=-(-self.columns.extent // stage.lanes),
            depth=_steps(self.depth),
            batch=_steps(self.batch),
            held=_steps(self.held),
            loads=[(bool(x.vars & row_axes), stage.last_axis in x.vars) for x in stage.loads],
            row_stride=stride and stride * dtypes.itemsize(stage.store.buffer.dtype),
            rows_bytes=sum(self._bytes(load) for load in stage.loads if load is not self.shared),
            columns_bytes=0 if self.shared is None else self._bytes(self.shared),
        )

    def _bytes(self, load: Load) -> int:
        cells = self.stage.count([axis for axis in self.stage.extents if axis in load.vars])
        return min(cells * dtypes.itemsize(load.dtype), self.stage.context.bytes_of(load.buffer))

    def _halo(self) -> int:
        """How far the windows of neighbouring rows overlap."""
        stage = self.stage
        windows = [i.vars for x in stage.loads for i in x.indices]
        rows = {axis for loop in self.rows for axis in loop.axes}
        taps = [axis for axis in stage.reduced for used in windows if axis in used and used & rows]
        return max((stage.extents[axis] - 1 for axis in taps), default=0)

    def tile(self, producers: Sequence[Sequence[Stage]] | None) -> Nest:
        """Make the nest. `producers` has a chain for each staged operand; None inside a task."""
        sch, product, lanes = self.sch, self.product, self.stage.lanes
        tile = choose(sch, register_tiles(product, self.stage.context.target))
        panels, tile_columns = cut(sch, self.columns, tile[1] * lanes)
        grid, tile_rows = list(self.rows), None
        if grid:
            row_tiles, tile_rows = cut(sch, grid.pop(), tile[0])
            grid += [row_tiles] if row_tiles else []
        splits_columns = self.columns.axes <= self.separable

        tasks: list[Loop | None] = list(self.batch)
        staged_apart = False
        if producers is not None:
            shapes = task_shapes(
                product, tile, self._staging(producers), splits_columns, self.stage.context
            )
            place, order, width, height = choose_each(sch, shapes)
            staged_apart = place == "apart"
            box = block_shape([loop.extent for loop in grid], height)
            pieces = [cut(sch, loop, size) for loop, size in zip(grid, box, strict=True)]
            row_blocks, grid = (
                [outer for outer, _ in pieces],
                [inner for _, inner in pieces if inner],
            )
            column_blocks, panels = (
                cut(sch, panels, width) if panels and splits_columns else (None, panels)
            )
            tasks += (
                [*row_blocks, column_blocks] if order == "rows" else [column_blocks, *row_blocks]
            )

        blocks, depth = (
            self._block_depth(tile[1], _steps(grid)) if splits_columns else ([], self.depth)
        )
        depth, unrolled = self._unroll_depth(depth, tile[0] * tile[1])
        middle = (
            [panels, *self.held, *blocks, *grid] if splits_columns else [*self.held, *grid, panels]
        )
        outer = [loop for loop in (*tasks, *middle) if loop]
        order = handles(*outer, *depth, *unrolled, tile_rows, tile_columns)
        if len(order) > 1:
            sch.reorder(*order)

        joinable = next(
            (i for i, x in enumerate(outer) if not x.axes <= self.separable), len(outer)
        )
        nest = Nest(unrolled=handles(*unrolled, tile_rows), vectorized=handles(tile_columns)[0])
        nest.first_reduction = handles(*blocks, *depth, *unrolled)[0]
        nest.for_consumers = outer[joinable - 1].handle if joinable else None
        if producers is not None:
            nest.parallel = handles(*tasks)[:joinable]
            in_step = self.shared is None and not (
                self._halo() or panels
            )  # no cell would be made twice
            last_task = nest.parallel[-1] if nest.parallel else None
            nest.for_producers = (
                None if staged_apart else nest.for_consumers if in_step else last_task
            )
        if self.shared is not None and (weights := weight_index(sch, self.shared)) is not None:
            reused_over = handles(*tasks, panels, *self.held, *blocks)
            packed = self._pack(self.shared, weights, tile[1] * lanes)
            if packed and reused_over and grid and choose(sch, {True: 1, False: 1.05}):
                nest.prefetches.append((reused_over[-1], weights))
        return nest

    def _staging(self, producers: Sequence[Sequence[Stage]]) -> Staging:
        cycles = {True: 0.0, False: 0.0}
        for chain in producers:
            for_columns = self.shared is not None and self.shared.buffer is chain[-1].store.buffer
            cycles[for_columns] += sum(stage.cycles for stage in chain)
        size = sum(self.stage.context.bytes_of(chain[-1].store.buffer) for chain in producers)
        return Staging(cycles[False], cycles[True], self._halo(), size)

    def _block_depth(self, vectors: int, row_tiles: int) -> tuple[list[Loop], list[Loop]]:
        """Maybe cut the reduction, so that a piece of a panel stays in a cache for all its rows."""
        target = self.stage.context.target
        step_bytes = vectors * target.vector_bytes
        if (
            self.shared is None
            or row_tiles == 1
            or self.product.depth * step_bytes <= target.l1_bytes
        ):
            return [], self.depth
        fits = self.product.depth * step_bytes <= target.l2_bytes / 3
        costs = {0: 1 if fits else 1.1, target.l1_bytes // 2: 1.05, target.l2_bytes // 8: 1.04}
        if not (room := choose(self.sch, costs) // step_bytes):
            return [], self.depth
        for place, loop in reversed(list(enumerate(self.depth))):
            if loop.extent > room:
                outer, inner = cut(self.sch, loop, -(-loop.extent // -(-loop.extent // room)))
                inside = [inner] if inner else []
                return [*self.depth[:place], *([outer] if outer else [])], [
                    *inside,
                    *self.depth[place + 1 :],
                ]
            room //= loop.extent
        return [], self.depth

    def _unroll_depth(self, depth: list[Loop], accumulators: int) -> tuple[list[Loop], list[Loop]]:
        """The reduction's loops that stay, and those that are unrolled."""
        *outer, last = depth
        if not last.static:
            return depth, []
        if last.extent * accumulators <= MAX_UNROLLED_UPDATES:
            return (outer, [last]) if choose(self.sch, {True: 1, False: 1.05}) else (depth, [])
        factors = [f for f in (1, 2, 4) if f * accumulators <= BUSY_STEP and last.extent % f == 0]
        costs = {f: 1 + 0.25 / (f * accumulators) + 0.01 * f for f in factors or [1]}
        steps, unrolled = cut(self.sch, last, choose(self.sch, costs))
        return [*outer, *([steps] if steps else [])], [unrolled] if unrolled else []

    def _pack(self, load: Load, weights: int, width: int) -> bool:
        """Lay the weights out in the order in which the nest reads them, if that is plain."""
        axis = self.stage.last_axis
        places = [place for place, index in enumerate(load.indices) if axis in index.vars]
        assert axis is not None
        form, group = linear(load.indices[places[0]]), self.columns.extent
        if len(places) > 1 or form.const or not self.columns.static or form.terms.get(axis) != 1:
            return False
        if any(stride % group for atom, stride in form.terms.items() if atom is not axis):
            return False
        width = min(width, group)

        def layout(*cell: Expr) -> list[Expr]:
            others = [index for place, index in enumerate(cell) if place != places[0]]
            column = cell[places[0]]
            if len(form.terms) == 1:
                return [column // width, *others, column % width]
            return [column // group, column % group // width, *others, column % group % width]

        reads = list(dict.fromkeys(x.buffer for x in self.stage.loads))
        self.sch.transform_layout(self.block, ("read", reads.index(load.buffer)), layout)
        return True


def _steps(loops: Sequence[Loop]) -> int:
    return math.prod(loop.extent for loop in loops)
