"""The table of converters, and what they share.

A converter's signature is its operator's schema: inputs by position, attributes by keyword. An
omitted input arrives as None. One that takes `outputs` is told how many the node has.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from tilewright.errors import ModelError
from tilewright.graph.ir import Value, known_cells
from tilewright.ops.sizes import Shape, static
from tilewright.tir.expr import Expr, as_index

Converter: TypeAlias = Callable[..., Value | Sequence[Value]]
_Converter = TypeVar("_Converter", bound=Converter)

_converters: defaultdict[str, dict[int, Converter]] = defaultdict(dict)


def converts(op_type: str, since: int = 1) -> Callable[[_Converter], _Converter]:
    """Use the function for an operator, from opset `since` until another takes over."""

    def register(converter: _Converter) -> _Converter:
        _converters[op_type][since] = converter
        return converter

    return register


def find_converter(op_type: str, opset: int) -> Converter | None:
    versions = _converters.get(op_type, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def supported_operators() -> list[str]:
    return sorted(_converters)


def cells_of(value: Value, what: str) -> Sequence[Expr]:
    if (cells := known_cells(value)) is None:
        raise ModelError(f"{what} may depend on constants and on shapes, but not on input data")
    return cells


def sizes_of(value: Value, what: str) -> Shape:
    """The cells of a tensor of extents."""
    return tuple(map(as_index, cells_of(value, what)))


def integers_of(value: Value, what: str) -> list[int]:
    if (numbers := static(sizes_of(value, what))) is None:
        raise ModelError(f"{what} must be constant")
    return list(numbers)


def axis_in(rank: int, axis: int) -> int:
    """An axis that may count from the end."""
    if not -rank <= axis < rank:
        raise ModelError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def axes_in(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted({axis_in(rank, axis) for axis in axes}))
