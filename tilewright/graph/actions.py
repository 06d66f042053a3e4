"""What the host function does between kernels: learn sizes, branch and loop.

An action reads `operands`, and gives `results` and `sizes`. To the nodes around it, its operands
are outputs and its results are inputs, so no pass needs to know about it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.tir.expr import Expr, Var

if TYPE_CHECKING:
    from tilewright.graph.ir import Graph, Value

READ_LIMIT = 2**60  # so that a sum of a few sizes cannot overflow


@dataclass(slots=True, eq=False, kw_only=True)
class Action:
    operands: tuple[Value, ...] = ()
    results: tuple[Value, ...] = ()
    sizes: tuple[Var, ...] = ()
    formulas: tuple[Expr, ...] = ()  # what it evaluates
    bodies: tuple[Graph, ...] = ()


@dataclass(slots=True, eq=False, kw_only=True)
class Read(Action):
    """Take the cells of a small tensor of integers as sizes.

    No size is negative, so a cell gives two: how far it is above zero, and how far below.
    Both stop at `READ_LIMIT`.
    """


@dataclass(slots=True, eq=False, kw_only=True)
class Define(Action):
    """Give a formula's value to a size, so that later shapes stay short."""


@dataclass(slots=True, eq=False, kw_only=True)
class Control(Action):
    """Run graphs within a graph. Their last inputs stand for the last operands.

    The formulas are a condition, then a first value for each size, then a second value for each.
    """

    @property
    def condition(self) -> Expr:
        return self.formulas[0]

    def values_of_sizes(self, which: int) -> tuple[Expr, ...]:
        return self.formulas[1 + which * len(self.sizes) :][: len(self.sizes)]


@dataclass(slots=True, eq=False, kw_only=True)
class Branch(Control):
    """Run the first body if the condition holds, and else the second.

    Its outputs become the results, and the sizes take their first or their second values.
    """


@dataclass(slots=True, eq=False, kw_only=True)
class Loop(Control):
    """Run the body while the condition holds.

    The results start as the first operands, and the sizes with their first values. The body takes
    the results as its first inputs. After it, each output replaces its result, or is added to its
    end if the result `grows`, and the sizes take their second values.
    """

    grows: tuple[bool, ...]
