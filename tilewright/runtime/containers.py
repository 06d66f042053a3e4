"""Sequences and optionals at a model's edge. Its machine code sees only tensors.

A sequence `x` is two tensors. `x` holds the cells of all its tensors, one after another. `x[index]`
has a row of int64 for each tensor: where its cells start, its rank, and its extents.

An optional `x` is its content, and a tensor `x[present]` of one cell or of none.
"""

import msgspec

MOST_AXES = 8
COLUMNS = 2 + MOST_AXES


class Container(msgspec.Struct, frozen=True):
    """An input or an output that a caller sees as a list of arrays, or that may be None."""

    name: str
    dtype: str
    sequence: bool
    optional: bool
    written: bool
    shape: tuple[int | None, ...] | None = None  # of an input's tensors; None leaves a part open

    @property
    def index(self) -> str:
        return f"{self.name}[index]"

    @property
    def present(self) -> str:
        return f"{self.name}[present]"

    @property
    def helpers(self) -> list[str]:
        """The names of its other tensors."""
        return [self.index] * self.sequence + [self.present] * self.optional
