"""Reading the operands that decide a result's shape: extents, axes and bounds."""

from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.graph.ir import Value, known_cells
from tilewright.ops.sizes import Shape, static
from tilewright.tir.expr import Expr, as_index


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
