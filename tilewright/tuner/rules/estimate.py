"""A pencil-and-paper model of a core, which ranks tilings before anything is measured.

Costs are in cycles. A core starts two multiply-adds and two loads in each.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.target import Target
from tilewright.tir import PrimFunc
from tilewright.tir.keys import LAYOUT_FREE
from tilewright.tuner.stages import Context, Stage

LATENCY = 4  # of a multiply-add
L2_BYTES_PER_CYCLE = 48
FAR_BYTES_PER_CYCLE = 10  # from the shared cache or memory
COLD_BYTES_PER_CYCLE = 8  # from memory, while the other cores read too
STREAM_BYTES_PER_CYCLE = 16  # the same, where much of the wait hides behind arithmetic
UNCACHED_BYTES_PER_CYCLE = 4  # the same, for the many rows of a tile, which nothing fetches ahead
TRADED_BYTES_PER_CYCLE = 6  # from another core's cache
FRESH_BYTES_PER_CYCLE = 0.5  # of pages that the system has to supply
HEAP_BYTES = 30 << 20  # a larger temporary is given back to the system after each call
USABLE_CACHE = 0.6
SHARED_CACHE = 6  # what a core can keep in it, over the size of its own
TASK_CYCLES = 150
BARRIER_CYCLES = 3000
L1_WAYS, L1_WAY_BYTES = 8, 4096


@dataclass(frozen=True)
class Product:
    """A reduction as its tiler sees it: rows by vectors of accumulators, over `depth` steps."""

    rows: Sequence[int]  # extents; the last is the one that a register tile spans
    vectors: int
    depth: int
    batch: int  # independent products that can go to different threads
    held: int  # those that cannot
    loads: Sequence[tuple[bool, bool]]  # whether each varies with the row, and with the vector
    taps: int  # unrolled steps of a window that slides along the rows, which share their loads
    row_stride: int | None  # in bytes, of the operand that is broadcast; None if it is symbolic
    rows_bytes: int  # of all operands that vary with the row
    columns_bytes: int  # of all the others
    result_bytes: int
    temporaries: int = 0  # registers that an update needs besides its operands


def _pieces(extent: int, size: int) -> Iterator[tuple[int, int]]:
    """The sizes of the tiles that cover `extent`, each with how many there are."""
    yield size, extent // size
    if extent % size:
        yield extent % size, 1


def register_tiles(product: Product, target: Target) -> dict[tuple[int, int], float]:
    """The cycles of the whole product for each (rows, vectors) that fits the registers."""

    def step(rows: int, vectors: int) -> float:
        windows = (rows + product.taps - 1) / product.taps
        loads = sum(
            (windows if by_row else 1) * (vectors if wide else 1) for by_row, wide in product.loads
        )
        streamed = vectors * target.vector_bytes / L2_BYTES_PER_CYCLE
        cycles = max(rows * vectors / 2, loads / 2, LATENCY, streamed) + 0.04 * (
            loads + 2 * streamed
        )
        if product.row_stride is None:
            return cycles * (1 if rows <= 8 else 1.2)  # each row's address takes a register
        sets = L1_WAY_BYTES // math.gcd(product.row_stride, L1_WAY_BYTES)
        return cycles * (1.3 if product.row_stride and rows > sets * L1_WAYS else 1)

    height = product.rows[-1] if product.rows else 1
    steps = product.depth * product.batch * product.held * math.prod(product.rows[:-1])
    shared = any(wide and not by_row for by_row, wide in product.loads)
    costs = {}
    for vectors in range(1, min(product.vectors, 8) + 1):
        for rows in range(1, min(height, 16) + 1):
            operands = (vectors if shared and rows > 1 else 1) + product.temporaries
            if product.taps > 1:
                operands = (shared + 1) * product.taps * vectors
            if rows * vectors + operands + 1 > target.vector_registers and (rows, vectors) != (
                1,
                1,
            ):
                continue
            tiles = [
                (r, v, m * n)
                for r, m in _pieces(height, rows)
                for v, n in _pieces(product.vectors, vectors)
            ]
            cycles = sum(
                n * steps * (step(r, v) + (10 + r * v) / product.depth) for r, v, n in tiles
            )
            if not shared and product.taps == 1:  # later stages read these rows again
                reread = rows * product.vectors * product.depth * target.vector_bytes
                cycles *= 1 + 4 * max(reread / target.l1_bytes - 0.3, 0)
            costs[rows, vectors] = cycles * (
                1 + 0.015 * len(tiles)
            )  # each kind of tile is more code
    return costs


def block_sizes(extents: Sequence[int]) -> list[int]:
    """Numbers of tiles that make a box: part of the last axis, or all of it by part of the next."""
    sizes, inner = {1}, 1
    for extent in reversed(extents):
        parts = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
        sizes |= {inner * size for n in parts for size in (-(-extent // n), min(n, extent))}
        inner *= extent
    return sorted(sizes)


def block_shape(extents: Sequence[int], size: int) -> list[int]:
    """The box that has one of `block_sizes`."""
    shape = []
    for extent in reversed(extents):
        shape.append(min(size, extent))
        size = max(size // extent, 1)
    return shape[::-1]


@dataclass(frozen=True)
class Staging:
    """The stages that prepare the operands. Inside a task they may be computed more than once."""

    rows_cycles: float
    columns_cycles: float
    halo: int  # extra lines that a block of rows needs
    rows_bytes: int
    columns_bytes: int


@dataclass(frozen=True)
class _Cut:
    """A product cut into tasks: boxes of `box` row tiles by `width` panels."""

    product: Product
    grid: Sequence[int]  # the row tiles along each axis
    box: Sequence[int]
    panels: int
    width: int
    context: Context

    @cached_property
    def row_blocks(self) -> int:
        return math.prod(
            -(-extent // size) for extent, size in zip(self.grid, self.box, strict=True)
        )

    @property
    def column_blocks(self) -> int:
        return -(-self.panels // self.width)

    @property
    def tasks(self) -> int:
        return self.product.batch * self.row_blocks * self.column_blocks

    @property
    def busiest(self) -> float:
        """The busiest thread's part of the work. Cores are uneven, so a part of a task is added."""
        largest = (
            math.prod(self.box)
            * self.width
            / (math.prod(self.grid) * self.panels * self.product.batch)
        )
        return min(1.0, (-(-self.tasks // self.context.threads) + 0.25) * largest)

    def traffic(self, by_rows: bool) -> float:
        """The cycles spent on data from beyond a core's own caches."""
        product, cache = self.product, self.context.target.l2_bytes * USABLE_CACHE
        rows, columns = product.rows_bytes / product.batch, product.columns_bytes / product.batch
        block, strip = rows / self.row_blocks, columns / self.column_blocks
        threads = max(self.context.threads / product.batch, 1)
        if by_rows:
            across = min(threads / min(threads, self.row_blocks), self.column_blocks)
            row_reads, columns_stay = across, columns / across + block < cache
        else:
            across = min(threads, self.column_blocks)
            row_reads, columns_stay = (
                across if rows + strip < cache else self.column_blocks,
                strip < cache,
            )
        row_reads = self.panels if block > cache else row_reads
        if block > SHARED_CACHE * self.context.target.l2_bytes:
            row_reads *= STREAM_BYTES_PER_CYCLE / UNCACHED_BYTES_PER_CYCLE
        column_reads = min(threads / across, self.row_blocks) if columns_stay else self.row_blocks
        # The kernels before and after go by rows. Threads that go across take each other's lines.
        traded = rows * (across - 1) + product.result_bytes / product.batch * (1 - 1 / across)
        streamed = (rows * row_reads + columns * column_reads) / STREAM_BYTES_PER_CYCLE
        if product.result_bytes > self.context.target.l2_bytes * self.context.threads:
            # Hardware prefetching follows whole rows, but not a strip of them.
            streamed += (
                product.result_bytes
                / product.batch
                * (1 - self.width / self.panels)
                / FAR_BYTES_PER_CYCLE
            )
        return product.batch * (streamed + traded / TRADED_BYTES_PER_CYCLE)

    def staging_inside(self, staging: Staging, tile_rows: int) -> float:
        """The cycles of staging the operands in each task."""
        cycles = staging.rows_cycles * self.column_blocks + staging.columns_cycles * self.row_blocks
        lines = self.box[-2] if len(self.box) > 1 else tile_rows * math.prod(self.box)
        held = staging.rows_bytes / self.row_blocks + staging.columns_bytes / self.column_blocks
        held /= self.product.batch
        cache = self.context.target.l2_bytes * USABLE_CACHE
        if staging.columns_bytes > cache * self.product.batch:  # no arithmetic hides these reads
            cycles += staging.columns_bytes * (self.row_blocks - 1) / FAR_BYTES_PER_CYCLE
        spills = held > cache
        return (
            cycles * (1 + staging.halo / lines)
            + spills * 2 * held * self.tasks / FAR_BYTES_PER_CYCLE
        )


def task_shapes(
    product: Product,
    tile: tuple[int, int],
    staging: Staging,
    splits_columns: bool,
    context: Context,
) -> dict[tuple[str, str, int, int], float]:
    """The cycles for each way to cut a product into tasks.

    A way is: where its operands are staged, whether tasks go by rows or by columns, the panels of
    columns in a task, and the register tiles of rows in a task.
    """
    compute = register_tiles(product, context.target)[tile]
    grid = [*product.rows[:-1], -(-product.rows[-1] // tile[0])] if product.rows else []
    panels = -(-product.vectors // tile[1])
    staged = staging.rows_cycles + staging.columns_cycles
    whole = staging.rows_bytes + staging.columns_bytes
    spilled = 2 * whole / FAR_BYTES_PER_CYCLE
    spilled += whole / FRESH_BYTES_PER_CYCLE if whole > HEAP_BYTES else 0
    apart = (staged + spilled) / context.threads + BARRIER_CYCLES
    costs = {}
    for height in block_sizes(grid):
        for width in block_sizes([panels]) if splits_columns else [panels]:
            cut = _Cut(product, grid, block_shape(grid, height), panels, width, context)
            inside = cut.staging_inside(staging, tile[0])
            for order in ["rows", "columns"] if cut.column_blocks > 1 else ["rows"]:
                work = compute + cut.tasks * TASK_CYCLES + cut.traffic(order == "rows")
                costs["task", order, width, height] = (work + inside) * cut.busiest
                if staged:
                    costs["apart", order, width, height] = work * cut.busiest + apart
    return costs


def kernel_cycles(func: PrimFunc, stages: Sequence[Stage], context: Context) -> float:
    """A rough cost by which to choose among algorithms: arithmetic, or reading cold weights."""
    arithmetic = sum(stage.cycles for stage in stages)
    weights = sum(context.bytes_of(func.buffers[i]) for i in func.attrs.get(LAYOUT_FREE, ()))
    reading = weights / COLD_BYTES_PER_CYCLE
    return max(arithmetic, reading) + 0.5 * min(arithmetic, reading)
