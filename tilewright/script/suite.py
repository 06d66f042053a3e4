"""What the parser knows about the run of lines that it is reading."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilewright.errors import ScriptError
from tilewright.tir.expr import Expr, Var
from tilewright.tir.stmt import Axis, Stmt
from tilewright.tir.visit import substitute


@dataclass(slots=True)
class Header:
    """What the lines directly inside a block say about the block itself."""

    axes: list[Axis] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    values: dict[Var, Expr] = field(default_factory=dict)  # of its axes and bindings

    def outside(self, expr: Expr) -> Expr:
        """`expr` in terms of what is defined before the block starts."""
        return substitute(expr, self.values)


@dataclass
class Suite:
    """An indented run of lines. A binding among them is a function that wraps the rest."""

    nodes: Sequence[ast.stmt]
    header: Header | None
    line: ast.stmt  # the one being read
    items: list[tuple[ast.stmt, Stmt | Callable[[Stmt], Stmt]]] = field(default_factory=list)

    def emit(self, item: Stmt | Callable[[Stmt], Stmt]) -> None:
        self.items.append((self.line, item))

    def block_header(self) -> Header:
        if self.header is None:
            raise ScriptError("this belongs directly inside a `with T.block(...)`")
        return self.header

    def set_field(self, name: str, value: Any) -> None:
        if name in self.block_header().fields:
            raise ScriptError(f"the block already has a T.{name}")
        self.block_header().fields[name] = value

    @cached_property
    def nested_assignments(self) -> dict[str, tuple[int, bool]]:
        """Each name that a deeper suite assigns: its last line, and whether that is in a loop."""
        nested = (node for node in self.nodes if hasattr(node, "body"))
        return {name: place for node in nested for name, place in _assignments(node, False)}


def _assignments(node: ast.stmt, in_loop: bool) -> Iterator[tuple[str, tuple[int, bool]]]:
    if isinstance(node, ast.Assign | ast.AugAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        for part in getattr(target, "elts", [target]):
            if isinstance(part, ast.Name):
                yield part.id, (node.lineno, in_loop)
    for inner in (*getattr(node, "body", ()), *getattr(node, "orelse", ())):
        yield from _assignments(inner, in_loop or isinstance(node, ast.For | ast.While))
