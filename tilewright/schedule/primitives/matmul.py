"""Putting a sum of products in the form of a batched matrix product."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from tilewright.schedule.excerpt import namer
from tilewright.schedule.handles import BlockRV
from tilewright.schedule.nests import block_over, serial
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.stages import as_stage
from tilewright.schedule.state import State, local_primitive
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.contraction import Contraction, contraction
from tilewright.tir.expr import Buffer, Const, Expr, Var
from tilewright.tir.folding import cast, select
from tilewright.tir.intrinsics import all_of, ceildiv, cell_at, product
from tilewright.tir.stmt import Axis, AxisKind, Block, Stmt, Store, seq
from tilewright.tir.visit import substitute


@local_primitive
def as_matmul(
    sch: State, block: BlockRV | str, tile: Sequence[int], parts: int = 1
) -> list[BlockRV]:
    """Rewrite a sum of products, such as a convolution, as a batch of matrix products.

                                           A[b, m, k] = X[m // w + k // 3, m % w + k % 3]
        Y[y, x, o] +=                      B[b, k, n] = W[k // 3, k % 3, n]
            X[y + i, x + j]           ->   C[b, m, n] += A[b, m, k] * B[b, k, n]
            * W[i, j, o]                   Y[m // w, m % w, n] = C[0, m, n]

    Returns the blocks that write A, B and Y. The block itself becomes the product. Its extents
    along m, n and k are padded with zeros to multiples of the three numbers in `tile`. With
    `parts`, the sum is cut into that many, which join the batch and are added up in Y.

    A term that a condition leaves out becomes a zero in A or B, so an infinity or a NaN in the
    other factor then reaches the sum.
    """
    stage = as_stage(sch.block(block))
    old, top = stage.block, stage.site.own_nest()
    if (found := contraction(old)) is None or not stage.is_plain_nest():
        raise Refusal(
            "{block} is not a sum of products of two factors, in loops of its own",
            hint="apply as_matmul before other steps, to a block with an init of zero",
            block=old,
        )
    sizes = [sch.integer(size, "a tile's size", least=1) for size in sch.value(tile)]
    if len(sizes) != 3:
        raise Refusal("{tile} is not three sizes", hint="give those of m, n and k", tile=sizes)
    writer = _Writer(found, top.analyzer(), sizes, sch.integer(parts, "parts", least=1))
    name = namer(sch.excerpt)
    a, b, c = (
        Buffer(name(f"{old.name}_{role}"), shape, dtype) for role, shape, dtype in writer.buffers()
    )
    last = name(f"{old.name}_out")
    nests = [
        writer.operand(a, found.left, found.rows, depth_last=True),
        writer.operand(b, found.right, found.columns, depth_last=False),
        writer.product(old, a, b, c),
        writer.result(last, c),
    ]
    sch.commit(top.replaced(seq(nests), allocating=[a, b, c]))
    return [sch.block_handle(each) for each in (a.name, b.name, last)]


def _count(axes: Sequence[Axis]) -> Expr:
    return product(axis.extent for axis in axes)


def _digits(axes: Sequence[Axis], position: Expr) -> dict[Var, Expr]:
    """The axes' values at a position in their row-major order."""
    cell = cell_at(position, [axis.extent for axis in axes])
    return {axis.var: index for axis, index in zip(axes, cell, strict=True)}


def _nest(name: str, axes: dict[Var, Expr], body: Stmt) -> Stmt:
    block = block_over(name, axes, body)
    loops = {Var(var.name): extent for var, extent in axes.items()}
    bound = zip(block.axes, loops, strict=True)
    return serial(
        loops, Block(name, (*(Axis(x.var, x.extent, x.kind, at) for x, at in bound),), block.body)
    )


class _Writer:
    def __init__(self, found: Contraction, analyzer: Analyzer, tile: list[int], parts: int) -> None:
        self.found, self.analyzer, self.parts = found, analyzer, parts
        self.batch = analyzer.simplify(_count(found.batch) * parts)
        counts = _count(found.rows), _count(found.columns), ceildiv(_count(found.depth), parts)
        self.m, self.n, self.k = (
            analyzer.simplify(ceildiv(count, size) * size)
            for count, size in zip(counts, tile, strict=True)
        )

    def buffers(self) -> list[tuple[str, list[Expr], str]]:
        found = self.found
        return [
            ("A", [self.batch, self.m, self.k], found.left.dtype),
            ("B", [self.batch, self.k, self.n], found.right.dtype),
            ("C", [self.batch, self.m, self.n], found.cell.dtype),
        ]

    def operand(self, buffer: Buffer, factor: Expr, own: list[Axis], depth_last: bool) -> Stmt:
        found, (b, i, k) = self.found, map(Var, "bik")
        axes = dict(zip((b, i, k) if depth_last else (b, k, i), buffer.shape, strict=True))
        along = b % self.parts * self.k + k
        values = (
            _digits(found.batch, b // self.parts) | _digits(own, i) | _digits(found.depth, along)
        )
        inside = all_of([i < _count(own), along < _count(found.depth)])
        value = select(inside, substitute(factor, values), Const(0, buffer.dtype))
        value = self.analyzer.bind_all(axes.items()).simplify(value)
        return _nest(buffer.name, axes, Store(buffer, tuple(axes), value))

    def product(self, old: Block, a: Buffer, b: Buffer, c: Buffer) -> Stmt:
        loops = dict(zip(map(Var, "bmnk"), (*c.shape, self.k), strict=True))
        kinds = [AxisKind.SPATIAL] * 3 + [AxisKind.REDUCE]
        axes = [
            Axis(Var(f"v{x.name}"), loops[x], kind, x) for x, kind in zip(loops, kinds, strict=True)
        ]
        batch, m, n, k = (axis.var for axis in axes)
        cell = c[batch, m, n]
        term = cast(a[batch, m, k], c.dtype) * cast(b[batch, k, n], c.dtype)
        init, step = (Store(c, cell.indices, value) for value in (Const(0, c.dtype), cell + term))
        return serial(loops, Block(old.name, tuple(axes), step, init, annotations=old.annotations))

    def result(self, name: str, c: Buffer) -> Stmt:
        found, (b, m, n) = self.found, map(Var, "bmn")
        groups = {b: found.batch, m: found.rows, n: found.columns}
        values = {k: v for at, axes in groups.items() for k, v in _digits(axes, at).items()}
        total = reduce(add, (c[b * self.parts + part, m, n] for part in range(self.parts)))
        value = select(found.kept, total, Const(0, c.dtype))
        store = substitute(Store(found.cell.buffer, found.cell.indices, value), values)
        counts = {at: self.analyzer.simplify(_count(axes)) for at, axes in groups.items()}
        return _nest(name, counts, store)
