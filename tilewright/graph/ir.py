"""The graph: values, and the operators that make them. Constants are folded as it is built."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import lru_cache
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy as np

from tilewright import te
from tilewright.errors import ModelError
from tilewright.graph.actions import Action
from tilewright.graph.evaluate import evaluate, evaluate_cells
from tilewright.graph.region import loose_sizes
from tilewright.ops import dynamic, movement
from tilewright.ops.operator import Kind, Operator
from tilewright.ops.sizes import (
    Check,
    Shape,
    collecting_checks,
    describe,
    pass_on,
    simplify,
    static,
)
from tilewright.runtime.arrays import Array
from tilewright.runtime.broadcasts import Broadcast
from tilewright.runtime.containers import Container
from tilewright.te.tensors import in_order as in_order
from tilewright.tir.expr import ONE, TRUE, Const, Expr, Var
from tilewright.tir.folding import select

SMALL = 64  # tensors of up to this many cells, such as shapes, are folded at once
LARGEST = 1 << 36  # the cells of any tensor whose shape is fixed


@dataclass(slots=True, eq=False)
class Node:
    """`op(*inputs, **attrs)`. `attrs` are hashable; `sources` name the model's nodes behind it."""

    op: Operator
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    sources: tuple[str, ...] = ()


@dataclass(slots=True, eq=False, repr=False)
class Value:
    """A tensor: the result of `node`, a constant that `load` computes, or else an input.

    An action's result counts as an input.
    """

    name: str
    shape: Shape
    dtype: str
    node: Node | None = None
    load: Callable[[], Array] | None = None
    needs: tuple[Value, ...] = ()  # the constants that `load` reads
    serial: int = field(default_factory=itertools.count().__next__, init=False)
    _held: Callable[[], Array | None] = field(default=lambda: None, init=False)

    def __post_init__(self) -> None:
        if LARGEST < cell_total(self) < math.inf:
            raise ModelError(f"the tensor {self} has over {LARGEST:,} cells")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.load is not None

    @property
    def array(self) -> Array:
        """A constant's cells, maybe as a strided, read-only view.

        They are computed on demand and remembered only while the caller holds them, so a chain
        of folded operators keeps no copies of its weights.
        """
        if self.load is None:
            raise ModelError(f"{self.name} is not a constant")
        if (array := self._held()) is None:
            array = self._folded()
        return array

    def _folded(self) -> Array:
        """Compute each constant on the way once, and drop it after its last reader."""
        order = in_order([self], lambda x: x._held() is None, attrgetter("needs"))
        readers = Counter(needed for value in order for needed in value.needs)
        held = {value: array for value in order if (array := value._held()) is not None}
        for value in order:
            if value not in held and value.load:
                held[value] = value.load()
                value._held = weakref.ref(held[value])
            for needed in value.needs:
                readers[needed] -= 1
                if not readers[needed]:
                    held.pop(needed, None)
        return held[self]

    @property
    def op(self) -> Operator | None:
        return self.node.op if self.node else None

    @property
    def kind(self) -> Kind | None:
        return self.node.op.kind if self.node else None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.node.attrs if self.node else {}

    @property
    def sources(self) -> tuple[str, ...]:
        return self.node.sources if self.node else ()

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{describe(self.shape)}"


@dataclass(slots=True, eq=False)
class Graph:
    """What `outputs` need, given `inputs` whose `sizes` pass the `checks`.

    The `actions` run in order, each once its operands are computed. A check on a size that one of
    them gives is made right after it.
    """

    inputs: list[Value]
    outputs: list[tuple[str, Value]]
    sizes: list[Var]
    checks: list[Check]
    actions: list[Action] = field(default_factory=list)
    containers: list[Container] = field(default_factory=list)  # as the caller sees the tensors
    # The inputs that are loaded from the globals of their names, with any initial values.
    loads: dict[str, Value | None] = field(default_factory=dict)
    stores: dict[str, str] = field(default_factory=dict)  # the globals that outputs go to
    broadcasts: list[Broadcast] = field(default_factory=list)  # inputs' axes that may be 1

    def values(self) -> list[Value]:
        operands = (operand for action in self.actions for operand in action.operands)
        return in_order([*operands, *(value for _, value in self.outputs)])

    def with_bodies(self) -> list[Graph]:
        """This graph, and every body within it, however deep."""
        bodies = (body for action in self.actions for body in action.bodies)
        return [self, *(inner for body in bodies for inner in body.with_bodies())]

    def __str__(self) -> str:
        from tilewright.graph.printer import graph_text

        return graph_text(self)


def sizes_in(value: Value) -> set[Var]:
    """The sizes that a value's shape and attributes mention."""
    return sizes_among([*value.shape, *value.attrs.values()])


def sizes_among(parts: Iterable[object]) -> set[Var]:
    found: set[Var] = set()
    pending = list(parts)
    while pending:
        if isinstance(part := pending.pop(), Expr):
            found |= part.vars
        elif isinstance(part, tuple | list):
            pending += part
        elif is_dataclass(part):
            pending += (getattr(part, member.name) for member in fields(part))
    return found


def constant(cells: Any, dtype: str | None = None, name: str = "constant") -> Value:
    array = np.asarray(cells, dtype)
    return Value(name, tuple(map(Const, array.shape)), array.dtype.name, load=lambda: array)


def literal(cells: Sequence[Expr], shape: Shape, dtype: str = "int64") -> Value:
    """A small tensor whose cells are expressions over sizes."""
    if (numbers := static(cells)) is not None:
        return constant(np.array(numbers, dtype).reshape(static(shape) or ()))
    attrs = {"cells": tuple(cells), "shape": shape}
    return Value("literal", shape, dtype, Node(movement.literal, (), attrs))


def cell_total(value: Value) -> float:
    """How many cells a value has; infinitely many if that depends on a size."""
    return math.inf if (extents := static(value.shape)) is None else math.prod(extents)


def known_cells(value: Value) -> Sequence[Expr] | None:
    """The cells of a constant or a literal, in row-major order."""
    if value.is_constant:
        return [Const(cell, value.dtype) for cell in value.array.ravel().tolist()]
    return value.attrs["cells"] if value.op is movement.literal else None


def scalar(value: Value) -> Any:
    """The number that a constant of one cell holds, or None for any other value."""
    return value.array.item() if value.is_constant and cell_total(value) == 1 else None


class Attributes:
    """A node's attributes as a key. Python alone would equate 1 with 1.0, and 0.0 with -0.0."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        self.given = attrs
        self._key = [(name, x, isinstance(x, Real) and repr(x)) for name, x in attrs.items()]

    def __hash__(self) -> int:
        return hash(tuple(self._key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attributes) and self._key == other._key


@lru_cache(maxsize=1024)  # layers repeat
def _definition(
    op: Operator, types: tuple[tuple[Shape, str], ...], attrs: Attributes
) -> tuple[list[te.Tensor], te.Tensor, list[Check]]:
    """Placeholders of these shapes and dtypes, `op` of them, and what it demands of the sizes."""
    tensors = [te.placeholder(*each) for each in types]
    with collecting_checks() as checks:
        return tensors, op(*tensors, **attrs.given), checks


def apply(op: Operator, *operands: Value | float, **attrs: Any) -> Value:
    """The result of an operator. A number as an operand takes the dtype of the last value."""
    dtype = next((x.dtype for x in reversed(operands) if isinstance(x, Value)), None)
    inputs = tuple(x if isinstance(x, Value) else constant(x, dtype) for x in operands)
    if op.kind is Kind.ELEMENTWISE and any(_is_loose(n) for x in inputs for n in x.shape):
        common = loose_broadcast(*(x.shape for x in inputs))
        inputs = tuple(stretched(x, common) for x in inputs)
    types = tuple((x.shape, x.dtype) for x in inputs)
    tensors, result, checks = _definition(op, types, Attributes(attrs))
    pass_on(checks)
    value = Value(op.name, result.shape, result.dtype, Node(op, inputs, attrs))
    if (total := cell_total(value)) == math.inf:
        return value
    if total == 0:
        return constant(np.empty(static(value.shape) or (), value.dtype))
    small = all(cell_total(x) <= SMALL for x in (value, *inputs))
    uses_sizes = any(_size_count(tensor) for tensor in te.in_order([result]))
    if op.varies:
        return value
    if not uses_sizes and all(x.is_constant for x in inputs):

        def load() -> Array:
            return evaluate(result, {t: x.array for t, x in zip(tensors, inputs, strict=True)})

        if small:
            return constant(load(), name=op.name)
        return Value(op.name, value.shape, value.dtype, load=load, needs=inputs)
    if small and all(x.is_constant or x.op is movement.literal for x in inputs):
        given = {t: known_cells(x) or () for t, x in zip(tensors, inputs, strict=True)}
        if (cells := evaluate_cells(result, given)) is not None:
            return literal(cells, value.shape, value.dtype)
    return value


def _is_loose(extent: Expr) -> bool:
    """Whether an extent comes from data, or is 1 unless it is 0, as that of `x[-1:]` is."""
    return not extent.vars.isdisjoint(loose_sizes()) or _is_at_most_one(extent)


@lru_cache(maxsize=1024)
def _is_at_most_one(extent: Expr) -> bool:
    return bool(extent.operands) and simplify(extent <= 1) is TRUE


def loose_broadcast(*shapes: Shape) -> Shape:
    """Where shapes meet, when a loose size may turn out to be 1. `stretched` checks it."""
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=ONE):
        others = [extent for extent in dict.fromkeys(extents) if extent is not ONE]
        firm = [extent for extent in others if not _is_loose(extent)]
        common, *rest = firm[:1] or others or [ONE]
        for extent in rest:
            common = simplify(select(common == 1, extent, common))
        result.append(common)
    return tuple(reversed(result))


def stretched(x: Value, common: Shape) -> Value:
    """`x`, with each loose size of its shape broadcast to the extent that `common` has there."""
    pairs = zip(x.shape, common[len(common) - x.ndim :], strict=True)
    shape = tuple(wanted if _is_loose(own) else own for own, wanted in pairs)
    return x if shape == x.shape else apply(dynamic.stretch, x, shape=shape)


def _size_count(tensor: te.Tensor) -> int:
    stage = tensor.stage
    return len(stage.value.vars.difference(stage.axes, stage.reduce_axes)) if stage else 0


def credit(value: Value, sources: Iterable[str]) -> Value:
    """Give `sources` to the nodes under `value` that have none, which are those just built."""
    names = tuple(dict.fromkeys(sources))
    for part in in_order([value], within=lambda part: not part.sources):
        if part.node and not part.node.sources:
            part.node.sources = names
    return value


def with_inputs(value: Value, inputs: Sequence[Value]) -> Value:
    """The same operation on other values of the same shapes."""
    if value.node is None or tuple(inputs) == value.inputs:
        return value
    return Value(value.name, value.shape, value.dtype, replace(value.node, inputs=tuple(inputs)))


def use_counts(graph: Graph) -> Counter[Value]:
    """How many nodes read each value. An output counts as a reader."""
    counts = Counter(operand for value in graph.values() for operand in set(value.inputs))
    counts.update(value for _, value in graph.outputs)
    return counts


def rewrite(
    graph: Graph,
    rule: Callable[[Value, Counter[Value]], Value | None],
    spared: Collection[Value] = (),
) -> Graph:
    """Offer each node but the `spared` to `rule`, inputs first. Its result replaces the node."""
    uses = use_counts(graph)
    new: dict[Value, Value] = {}
    for old in graph.values():
        value = with_inputs(old, [new[operand] for operand in old.inputs])
        count = uses.pop(old, 0)
        if value.node and old not in spared and (better := rule(value, uses)) is not None:
            value = credit(better, value.sources)
        uses[value] += count
        new[old] = value
    return replace(graph, outputs=[(name, new[value]) for name, value in graph.outputs])
