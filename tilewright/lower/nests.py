"""Finding statements together with the loops around them."""

from collections.abc import Iterator
from typing import TypeVar

from tilewright.tir import For, Stmt
from tilewright.tir.visit import children

_Stmt = TypeVar("_Stmt", bound=Stmt)


def nests(
    stmt: Stmt, kind: type[_Stmt], loops: tuple[For, ...] = ()
) -> Iterator[tuple[_Stmt, tuple[For, ...]]]:
    """Each statement of one kind in `stmt`, with its loops from the outermost."""
    if isinstance(stmt, kind):
        yield stmt, loops
    for child in children(stmt):
        yield from nests(child, kind, (*loops, stmt) if isinstance(stmt, For) else loops)
