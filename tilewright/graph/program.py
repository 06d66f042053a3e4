"""A model as a list of unscheduled kernels: what the graph hands to the driver."""

from dataclasses import dataclass

from tilewright.graph.ir import Value
from tilewright.tir.expr import Expr, Var
from tilewright.tir.stmt import PrimFunc


@dataclass(slots=True, eq=False)
class Variant:
    """One algorithm for a step.

    `arguments` are for `func`'s buffer parameters, inputs and then outputs. They are passed by
    address: a parameter has the cells of its argument in row-major order, but maybe another shape.
    `size_values` gives `func`'s scalar parameters and sizes in terms of the program's sizes.
    """

    name: str
    func: PrimFunc
    arguments: list[Value]
    size_values: dict[Var, Expr]


@dataclass(slots=True, eq=False)
class Step:
    """One kernel call. Its variants differ only in their functions and constant arguments."""

    name: str  # the kind of work, such as "conv_add_relu"
    sources: list[str]  # the model's nodes that it came from
    variants: list[Variant]


@dataclass(slots=True, eq=False)
class Program:
    """Steps to run in order, once every one of `checks` is seen to hold of the sizes.

    An input's extent is a constant or one of `sizes`. Each output is a value of its own, which
    one step writes and later steps may read.
    """

    inputs: list[Value]
    outputs: list[tuple[str, Value]]
    sizes: list[Var]
    checks: list[tuple[Expr, str]]
    steps: list[Step]

    def waves(self) -> list[list[Step]]:
        """The steps in runs, within which none reads what another writes."""
        waves: list[list[Step]] = []
        written: set[Value] = set()
        for step in self.steps:
            *inputs, output = step.variants[0].arguments
            if not waves or not written.isdisjoint(inputs):
                waves.append([])
                written = set()
            waves[-1].append(step)
            written.add(output)
        return waves


@dataclass(slots=True, eq=False)
class MemoryPlan:
    """Where in one arena of `total` bytes each intermediate value lives."""

    offsets: dict[Value, Expr]  # in bytes
    total: Expr
