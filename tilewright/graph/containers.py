"""Sequences and optionals, made of plain tensors and sizes so that no later stage meets them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from tilewright.errors import ModelError
from tilewright.graph.ir import Value, apply, constant, literal
from tilewright.graph.layout import reshaped
from tilewright.ops import movement
from tilewright.ops.sizes import Shape, cell_count, simplify
from tilewright.runtime.containers import COLUMNS, MOST_AXES
from tilewright.tir.expr import ZERO, Const, Expr

# The extents that all tensors of a sequence share; None as a whole if their ranks may differ.
Pattern: TypeAlias = tuple[Expr | None, ...] | None


@dataclass(slots=True, eq=False)
class Listed:
    """A sequence whose length is known. It costs nothing at run time."""

    dtype: str
    tensors: tuple[Value, ...]

    @property
    def length(self) -> Expr:
        return Const(len(self.tensors))

    @property
    def pattern(self) -> Pattern:
        return common_pattern(x.shape for x in self.tensors)


@dataclass(slots=True, eq=False)
class Packed:
    """A sequence of any length, laid out as `runtime/containers.py` says."""

    cells: Value
    index: Value
    pattern: Pattern

    @property
    def dtype(self) -> str:
        return self.cells.dtype

    @property
    def length(self) -> Expr:
        return self.index.shape[0]


@dataclass(slots=True, eq=False)
class Maybe:
    """An optional. `count` is 0 or 1, and `content` means nothing while it is 0."""

    count: Expr
    content: Value | Tensors | None


Tensors: TypeAlias = Listed | Packed
Item: TypeAlias = Value | Tensors | Maybe


def common_pattern(patterns: Iterable[Pattern]) -> Pattern:
    listed = list(patterns)
    known = [pattern for pattern in listed if pattern is not None]
    if len(known) < len(listed) or len(set(map(len, known))) != 1:
        return None
    return tuple(a if all(a is b for b in rest) else None for a, *rest in zip(*known, strict=True))


def flattened(x: Value) -> Value:
    return reshaped(x, (cell_count(x.shape),))


def index_row(start: Expr, shape: Shape) -> Value:
    if len(shape) > MOST_AXES:
        raise ModelError(f"a tensor in a sequence of varying length has at most {MOST_AXES} axes")
    cells = [start, Const(len(shape)), *shape, *[ZERO] * (MOST_AXES - len(shape))]
    return literal(cells, (Const(1), Const(COLUMNS)))


def joined(*parts: Value) -> Value:
    """A concatenation along the first axis."""
    filled = [part for part in parts if part.shape[0] is not ZERO] or parts[:1]
    return apply(movement.concat, *filled, axis=0) if len(filled) > 1 else filled[0]


def packed(sequence: Tensors) -> Packed:
    if isinstance(sequence, Packed):
        return sequence
    parts = [constant(np.empty(0, sequence.dtype)), *map(flattened, sequence.tensors)]
    starts = accumulate((part.shape[0] for part in parts), lambda a, b: simplify(a + b))
    rows = [index_row(start, x.shape) for start, x in zip(starts, sequence.tensors, strict=False)]
    index = joined(constant(np.empty((0, COLUMNS), np.int64)), *rows)
    return Packed(joined(*parts), index, sequence.pattern)


def as_maybe(item: Item) -> Maybe:
    return item if isinstance(item, Maybe) else Maybe(Const(1), item)


def blank(like: Value | Tensors) -> Value | Tensors:
    """Something of the same kind that needs no size, as the content of an empty optional."""
    if isinstance(like, Packed):
        return Listed(like.dtype, ())
    if isinstance(like, Listed):
        return Listed(like.dtype, tuple(map(_zeros, like.tensors)))
    return _zeros(like)


def _zeros(like: Value) -> Value:
    shape = tuple(ZERO if extent.vars else extent for extent in like.shape)
    return apply(movement.expand, constant(0, like.dtype), shape=shape)
