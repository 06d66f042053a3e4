"""What a search space needs to know about a kernel's blocks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from tilewright.codegen.memory import SHORT_STRIDES
from tilewright.lower.nests import nests
from tilewright.schedule.primitives.lookup import operands
from tilewright.target import Target
from tilewright.tir import (
    AxisKind,
    Binary,
    Block,
    Buffer,
    Call,
    Const,
    Expr,
    For,
    Load,
    LoopKind,
    PrimFunc,
    Select,
    Stmt,
    Store,
    Var,
    dtypes,
)
from tilewright.tir.expr import ZERO
from tilewright.tir.facts import is_index
from tilewright.tir.intrinsics import flat_index, product
from tilewright.tir.linear import stride_along
from tilewright.tir.visit import (
    expressions,
    find_all,
    is_straight,
    subexpressions,
    substitute,
    walk,
)

TRANSPOSE_CYCLES = 5  # for each vector
TYPICAL_SIZE = 128  # for a symbolic size of which nothing is known
FUSED_OPERATIONS = (
    6  # of a product's step, with its casts: they make one instruction, or are shared
)
CALL_OPERATIONS = 14  # what an `exp` or `erf` costs, counted in additions


@dataclass(frozen=True)
class Context:
    """Where a kernel will run, and on what."""

    target: Target
    threads: int
    sizes: Mapping[Var, int] = field(default_factory=dict)  # typical values

    def typical(self, extent: Expr) -> int:
        """The value of `extent` at the typical sizes."""
        extent = self._at_sizes(extent)
        return max(extent.value, 1) if isinstance(extent, Const) else TYPICAL_SIZE

    def _at_sizes(self, extent: Expr) -> Expr:
        values = {var: Const(self.sizes.get(var, TYPICAL_SIZE)) for var in extent.vars}
        return substitute(extent, values) if values else extent

    def shape_at(self, shape: Sequence[Expr]) -> tuple[int, ...]:
        """Of an array at the typical sizes. Unlike an estimate, it may be empty."""
        return tuple(0 if self._at_sizes(n) is ZERO else self.typical(n) for n in shape)

    def bytes_of(self, buffer: Buffer) -> int:
        return math.prod(map(self.typical, buffer.shape)) * dtypes.itemsize(buffer.dtype)


class Stage:
    """A block of straight-line code. Its first store stands for any others."""

    def __init__(self, block: Block, loops: Sequence[For], context: Context) -> None:
        self.name, self.block, self.context = block.name, block, context
        inside: Stmt = block
        depth, bound = len(loops), {var for axis in block.axes for var in axis.value.vars}
        while depth and (loop := loops[depth - 1]).body is inside:
            if loop.extent.buffers and loop.var not in bound:  # data bound it, so it stays put
                break
            inside, depth = loop, depth - 1
        self.outer_loops, self.own_loops = loops[:depth], loops[depth:]
        driven = {loop.var for loop in self.own_loops}
        axes = [axis for axis in block.axes if not driven.isdisjoint(axis.value.vars)]
        self.extents = dict.fromkeys((axis.var for axis in block.axes), 1)
        self.extents |= {axis.var: context.typical(axis.extent) for axis in axes}
        self.spatial = [axis.var for axis in block.axes if axis.kind is AxisKind.SPATIAL]
        self.reduced = [axis.var for axis in axes if axis.kind is AxisKind.REDUCE]
        self.ordered = [a.var for a in axes if a.kind in (AxisKind.SCAN, AxisKind.OPAQUE)]
        self.stores = find_all(block.body, Store)
        self.store, self.written = self.stores[0], [store.buffer for store in self.stores]
        self.cell = Load(self.store.buffer, self.store.indices)
        self._parts = _parts_of(block.body)
        self.loads = [
            x for x in self._parts if isinstance(x, Load) and x.buffer not in self.written
        ]
        self.cells = [*self.loads, *(store.cell for store in self.stores)]
        self.lanes = context.target.vector_bytes // dtypes.itemsize(self.store.buffer.dtype)

    @property
    def is_free(self) -> bool:
        """Whether nobody has marked its loops, or bound them to threads, or made it a vector."""
        in_vector = any(loop.kind is LoopKind.VECTORIZED for loop in self.outer_loops)
        return not in_vector and all(loop.kind is LoopKind.SERIAL for loop in self.own_loops)

    def reads(self, producer: "Stage") -> list[Load]:
        return [load for load in self.loads if load.buffer in producer.written]

    def read_index(self, load: Load) -> int:
        """The number by which schedule primitives name the buffer of one of `loads`."""
        return operands(self.block, "read").index(load.buffer)

    def axes_for(self, producer: "Stage", axes: Sequence[Var]) -> set[Var]:
        """Our axes that decide which values of these axes of `producer` are read."""
        places = (x for x in self.indices_of(producer) if not x[0].vars.isdisjoint(axes))
        return {axis for _, read in places for index in read for axis in index.vars}

    def indices_of(self, producer: "Stage") -> Iterator[tuple[Expr, list[Expr]]]:
        """Each index at which `producer` stores, with those at which we read along that axis."""
        for store in producer.stores:
            cells = [load.indices for load in self.loads if load.buffer is store.buffer]
            for written, *read in zip(store.indices, *cells, strict=True) if cells else ():
                yield written, read

    def knob(self, what: str) -> str:
        """The name of a choice about this stage."""
        return f"{self.name}.{what}"

    def count(self, axes: Sequence[Var]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def bytes_read(self, load: Load) -> int:
        cells = self.count([axis for axis in self.extents if axis in load.vars])
        return min(cells * dtypes.itemsize(load.dtype), self.context.bytes_of(load.buffer))

    @cached_property
    def repeats(self) -> Expr:
        """How often the loops around it that drive none of its axes run it, as far as sizes say."""
        driving = {var for axis in self.block.axes for var in axis.value.vars}
        extents = [loop.extent for loop in self.outer_loops if loop.var not in driving]
        return product(x for x in extents if not x.buffers and x.vars <= self.context.sizes.keys())

    @cached_property
    def last_axis(self) -> Var | None:
        """The spatial axis along which the stored cells are neighbours."""
        long = [axis for axis in self.spatial if self.extents[axis] > 1]
        return next((axis for axis in reversed(long) if self.stride(self.cell, axis) == 1), None)

    def stride(self, load: Load, axis: Var) -> int | None:
        """The cells between two steps of `axis`, or None if that is not one constant."""
        return _stride(load, axis) if axis in load.vars else 0

    def strided_along(self, axis: Var) -> list[Load]:
        """The loads that a vector along `axis` would have to gather."""
        return [load for load in self.loads if self.stride(load, axis) not in (-1, 0, 1, 2)]

    def interleaves(self, axis: Var) -> bool:
        """Whether vectors along `axis` need at most shuffles, as those of pixels' channels do."""
        return all(self.stride(cell, axis) in (0, 1, *SHORT_STRIDES) for cell in self.cells)

    @property
    def is_product(self) -> bool:
        """Whether some cells that it reads serve a whole row of a reduction's results."""
        return bool(self.reduced) and any(self.last_axis not in load.vars for load in self.loads)

    @cached_property
    def tests(self) -> list[Expr]:
        """The conditions of its choices."""
        return [part.condition for part in self._parts if isinstance(part, Select)]

    @cached_property
    def selectors(self) -> list[Var]:
        """Short axes that choose among formulas. Unrolling them leaves straight-line code."""
        chosen = {test.a for test in self.tests if isinstance(test, Binary) and test.op == "=="}
        return [axis for axis in self.spatial if axis in chosen and self.extents[axis] <= 8]

    @cached_property
    def operations(self) -> float:
        """Roughly how many instructions one step takes."""
        work = [
            part for part in self._parts if part.operands and part.buffers and not is_index(part)
        ]
        total = sum(CALL_OPERATIONS if isinstance(part, Call) else 1 for part in work)
        return max(total / self.count(self.selectors), 1)

    @property
    def flops(self) -> Expr:
        """Arithmetic on floats, where a function such as `exp` counts as one."""
        arithmetic = (x for x in self._parts if isinstance(x, Binary | Call) and x.buffers)
        each = sum(dtypes.is_float(part.dtype) for part in arithmetic)
        return product(axis.extent for axis in self.block.axes) * each // self.count(self.selectors)

    @cached_property
    def cycles(self) -> float:
        """Roughly how long one core takes over the whole stage, with everything in its caches."""
        steps: float = math.prod(self.extents.values())
        fused = FUSED_OPERATIONS if self.reduced and len(self.loads) > 1 else 0
        each = 0.5 + max(self.operations - fused, 0) / 3
        if self.last_axis is None or (self.reduced and len(self.loads) == 1):
            return steps / self.lanes * each
        width = self.extents[self.last_axis]
        strides = [self.stride(load, self.last_axis) for load in self.loads]
        if scattered := [stride for stride in strides if stride not in (0, 1)]:
            if self.reduced:
                each *= 1.3 if scattered == [2] else 4
            else:
                each += TRANSPOSE_CYCLES if width >= self.lanes // 2 else width
        sliding = (x.indices[-1].vars for x in self.loads if self.last_axis in x.vars)
        if self.is_product and any(used.intersection(self.reduced) for used in sliding):
            each *= 1.12  # its vectors straddle cache lines
        return steps / width * -(-width // self.lanes) * each


@lru_cache(maxsize=256)  # each rule makes its own stages, mostly of the same bodies
def _parts_of(body: Stmt) -> tuple[Expr, ...]:
    values = (expr for stmt in walk(body) for expr in expressions(stmt)[-1:])
    return tuple(dict.fromkeys(part for value in values for part in subexpressions(value)))


@lru_cache(maxsize=1024)
def _stride(load: Load, axis: Var) -> int | None:
    stride = stride_along(flat_index(load.indices, load.buffer.shape), axis)
    return None if stride is None or stride.terms else stride.const


def stages_of(func: PrimFunc, context: Context) -> list[Stage]:
    """The blocks of `func` that a space can schedule, in order."""
    return [
        Stage(block, loops, context)
        for block, loops in nests(func.body, Block)
        if is_straight(block.body)
    ]


def separable_axes(stages: Sequence[Stage]) -> set[Var]:
    """The first stage's axes along which a tile of the others needs only a tile of it."""
    separable: dict[Stage, set[Var]] = {}
    for stage in reversed(stages):
        axes = set(stage.spatial)
        for consumer, its_axes in separable.items():
            for written, read in consumer.indices_of(stage):
                pointwise = all(i is read[0] and is_index(i) and i.vars for i in read)
                if not (pointwise and read[0].vars <= its_axes):
                    axes -= written.vars
        separable[stage] = axes
    return separable[stages[0]]
