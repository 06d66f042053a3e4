"""Maps from one way of indexing a buffer to another."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import ArgumentError
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.division import by_constant
from tilewright.tir.expr import Binary, Const, Expr, ExprLike, Var
from tilewright.tir.folding import as_index, binary
from tilewright.tir.intrinsics import all_of, flat_index, maximum
from tilewright.tir.linear import linear
from tilewright.tir.regions import span
from tilewright.tir.solve import is_one_to_one, solve, solved_vars
from tilewright.tir.visit import substitute

SLAB_CELLS = 1 << 22
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv,
    "%": operator.mod, "&": operator.and_, "|": operator.or_, "^": operator.xor,
    "<<": operator.lshift, ">>": operator.rshift,
}  # fmt: skip


def index_to_json(expr: Expr, names: Mapping[Var, str]) -> Any:
    """Index arithmetic as an integer, a variable's name, or `[operator, a, b]`."""
    if isinstance(expr, Const):
        return expr.value
    if isinstance(expr, Var) and expr in names:
        return names[expr]
    if isinstance(expr, Binary) and expr.op in _OPERATORS:
        return [expr.op, index_to_json(expr.a, names), index_to_json(expr.b, names)]
    raise ArgumentError(f"`{expr}` is not arithmetic on {', '.join(names.values())} and integers")


def index_from_json(data: Any, variables: Mapping[str, Var]) -> Expr:
    match data:
        case int():
            return Const(data)
        case str() if data in variables:
            return variables[data]
        case [str(op), a, b] if op in _OPERATORS:
            return binary(op, index_from_json(a, variables), index_from_json(b, variables))
    raise ArgumentError(f"{data!r} is not an index expression")


@dataclass(slots=True, eq=False)
class IndexMap:
    """Sends the cell `inputs` to the cell `outputs`. Cells that none goes to hold `pad_value`."""

    inputs: tuple[Var, ...]
    outputs: tuple[Expr, ...]
    pad_value: float | None = None

    AXIS_SEPARATOR = "axis_separator"  # accepted in a function's result, and ignored

    @staticmethod
    def from_func(
        mapping: Callable[..., Any], ndim: int | None = None, inverse_index_map: object = None
    ) -> IndexMap:
        """The map that a function such as `lambda i, j: (j // 8, i, j % 8)` describes.

        An inverse is worked out where one is needed, so that which TVM's traces give is ignored.
        """
        parameters = inspect.signature(mapping).parameters.values()
        names = [
            p.name for p in parameters if p.kind is not p.VAR_POSITIONAL and p.default is p.empty
        ]
        named = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        leading = [name for name in names if name not in named]
        if ndim is not None and any(p.kind is p.VAR_POSITIONAL for p in parameters):
            leading += [
                f"i{axis}" for axis in range(len(leading), ndim - len(names) + len(leading))
            ]
        positional = [Var(name) for name in leading]
        keywords = {name: Var(name) for name in names if name in named}
        result = mapping(*positional, **keywords)
        listed = result if isinstance(result, Sequence) else [result]
        outputs = tuple(as_index(part) for part in listed if part is not IndexMap.AXIS_SEPARATOR)
        return IndexMap((*positional, *keywords.values()), outputs)

    def as_json(self) -> dict[str, Any]:
        names = {var: var.name for var in self.inputs}
        if len(set(names.values())) < len(names):
            names = {var: f"i{axis}" for axis, var in enumerate(self.inputs)}
        outputs = [index_to_json(output, names) for output in self.outputs]
        padding = {} if self.pad_value is None else {"pad_value": self.pad_value}
        return {"inputs": list(names.values()), "outputs": outputs, **padding}

    @staticmethod
    def from_json(data: Any) -> IndexMap:
        match data:
            case {"inputs": list(names), "outputs": list(outputs)} if all(
                isinstance(name, str) for name in names
            ) and isinstance(data.get("pad_value"), int | float | None):
                inputs = {name: Var(name) for name in names}
                indices = tuple(index_from_json(output, inputs) for output in outputs)
                return IndexMap(tuple(inputs.values()), indices, data.get("pad_value"))
        raise ArgumentError(f"{data!r} is not an index map")

    def map_indices(self, indices: Sequence[ExprLike]) -> tuple[Expr, ...]:
        values = self._bound_to(indices)
        return tuple(substitute(output, values) for output in self.outputs)

    def _bound_to(self, values: Sequence[ExprLike]) -> dict[Var, Expr]:
        if len(values) != len(self.inputs):
            raise ArgumentError(
                f"the index map takes {len(self.inputs)} indices, not {len(values)}"
            )
        return dict(zip(self.inputs, map(as_index, values), strict=True))

    def _facts(self, shape: Sequence[ExprLike]) -> tuple[dict[Var, Expr], Analyzer]:
        extents = self._bound_to(shape)
        return extents, _on_sizes(extents.values()).bind_all(extents.items())

    def map_shape(self, shape: Sequence[ExprLike]) -> tuple[Expr, ...]:
        """The shape that holds every mapped cell. `i % 8` always takes 8 cells."""
        extents, facts = self._facts(shape)
        # Working with sizes in general makes a symbolic shape agree with each concrete one.
        sizes = {Var("size"): extent for extent in extents.values()}
        loops, general = self._facts(list(sizes))
        mapped, outside = [], _on_sizes(extents.values())
        for output in self.outputs:
            ends = span(output, loops, general)
            if ends is None or not facts.nonnegative(facts.form(output)):
                raise ArgumentError(f"the index `{output}` may be negative, or has no bound")
            extent = maximum(substitute((ends[1] + 1).expr(), sizes), 0)
            mapped.append(outside.simplify(extent))
        return tuple(mapped)

    def is_one_to_one(self, shape: Sequence[ExprLike]) -> bool:
        """Whether different cells of `shape` provably go to different cells."""
        return is_one_to_one(self.outputs, self.inputs, self._facts(shape)[1])

    def inverse(self, shape: Sequence[ExprLike]) -> tuple[IndexMap, list[Expr]]:
        """The map back, and the conditions on its inputs under which a cell is not padding."""
        extents, facts = self._facts(shape)
        cell = tuple(Var(f"ax{axis}") for axis in range(len(self.outputs)))
        there = facts.bind_all(zip(cell, self.map_shape(shape), strict=True))
        values = solve(zip(self.outputs, cell, strict=True), self.inputs, facts, there)
        found = solved_vars(values or {}, self.inputs, facts)
        if len(found) < len(self.inputs):
            raise ArgumentError(f"found no inverse of the index map {self.outputs}")
        back = [found[var] for var in self.inputs]
        in_range = [(found[var] >= 0) & (found[var] < extent) for var, extent in extents.items()]
        returns = [binary("==", a, b) for a, b in zip(self.map_indices(back), cell, strict=True)]
        return IndexMap(cell, tuple(back)), there.undecided([*in_range, *returns])

    def pack(self, array: NDArray[Any], room: NDArray[Any] | None = None) -> NDArray[Any]:
        """`array` laid out by this map, with `pad_value`, or else zero, in the padding.

        The result takes the first bytes of `room`, if that is given.
        """
        shape = [int(extent) for extent in self.map_shape(array.shape)]
        packed: NDArray[Any] = np.ndarray(shape, array.dtype, room)
        fill = self.pad_value or 0
        finer, extents = self._unmerged(shape, array.shape)
        if array.size and (digits := finer._digits(extents, array.shape)):
            # Slabs follow the array's memory, even if it is a transposed view.
            axes = sorted(range(array.ndim), key=lambda a: -array.strides[a] * (array.shape[a] > 1))
            order = [output for axis in axes for output in digits[axis]]
            sizes = [[extents[output] for output in digits[axis]] for axis in axes]
            if all(sizes):
                split = packed.reshape(extents).transpose(order)
                _fill_by_slabs(split, array.transpose(axes), sizes, fill)
                return packed
        steps: Sequence[NDArray[Any]] = np.indices(array.shape, sparse=True)
        grid = dict(zip(self.inputs, steps, strict=True))
        cells = [np.broadcast_to(_evaluate(output, grid), array.shape) for output in self.outputs]
        packed[...] = fill
        packed[tuple(cells)] = array
        return packed

    def _unmerged(self, mapped: list[int], shape: Sequence[int]) -> tuple[IndexMap, list[int]]:
        """A map to the same memory, and its shape, with `i * 4 + j % 4` as two outputs."""
        terms = [sorted(linear(x).terms.items(), key=lambda term: -term[1]) for x in self.outputs]
        parts = tuple(atom for output in terms for atom, _ in output)
        facts = self._facts(shape)[1]
        if len(parts) <= len(mapped) or not all(facts.nonnegative(linear(x)) for x in parts):
            return self, mapped
        finer = IndexMap(self.inputs, parts)
        extents = [int(extent) for extent in finer.map_shape(shape)]
        same = linear(flat_index(parts, list(map(Const, extents)))).same(
            linear(flat_index(self.outputs, list(map(Const, mapped))))
        )
        return (
            (finer, extents) if same and math.prod(extents) == math.prod(mapped) else (self, mapped)
        )

    def _digits(self, mapped: Sequence[int], shape: Sequence[int]) -> list[list[int]] | None:
        """If the map only splits and permutes axes: each input's outputs, the coarsest first."""
        digits: dict[Var, list[tuple[int, int]]] = {var: [] for var in self.inputs}
        for position, output in enumerate(self.outputs):
            if len(output.vars) != 1:
                return None
            (var,) = output.vars
            atom = Analyzer().with_sizes([var]).simplify(output)
            atom = wrapped[0].expr() if (wrapped := by_constant(atom, "%")) else atom
            source, step = by_constant(atom, "//") or (linear(atom), 1)
            if not source.same(linear(var)):
                return None
            digits[var].append((step, position))
        for var, extent in zip(self.inputs, shape, strict=True):
            reach = 1
            for step, position in sorted(digits[var]):
                reach = reach * mapped[position] if step == reach else 0
            if reach < max(extent, 1):
                return None
        return [[position for _, position in sorted(found)[::-1]] for found in digits.values()]


def _fill_by_slabs(
    split: NDArray[Any], array: NDArray[Any], digits: list[list[int]], fill: float
) -> None:
    """Copy `array` to where each of its axes is split in `digits`, padding a little at a time."""
    count = max(SLAB_CELLS * len(split) // split.size, 1)
    rows = math.prod(digits[0][1:])  # of `array`, for each of `split`
    for start in range(0, len(split), count):
        target, slab = split[start : start + count], array[start * rows : (start + count) * rows]
        whole = [len(target) * rows, *map(math.prod, digits[1:])]
        growth = [(0, extent - n) for extent, n in zip(whole, slab.shape, strict=True)]
        if any(after for _, after in growth):
            slab = np.pad(slab, growth, constant_values=fill)
        target[...] = slab.reshape(target.shape)


def _on_sizes(shape: Iterable[Expr]) -> Analyzer:
    """What follows from extents not being negative."""
    return Analyzer().assume(all_of(extent >= 0 for extent in shape))


def _evaluate(expr: Expr, values: Mapping[Var, NDArray[Any]]) -> Any:
    if isinstance(expr, Binary):
        return _OPERATORS[expr.op](_evaluate(expr.a, values), _evaluate(expr.b, values))
    return values[expr] if isinstance(expr, Var) else int(expr)
