"""From a graph to a program: its kernels, in order with its actions and checks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilewright.graph.fusion import stored_values, unreshaped
from tilewright.graph.ir import Graph, Node, Value
from tilewright.graph.kernel import Kernels, build_step
from tilewright.graph.program import Act, Demand, Program, Step
from tilewright.ops import elementwise
from tilewright.ops.sizes import Check
from tilewright.runtime.abi import MOST_EXTENT
from tilewright.tir.expr import Binary, Const, Expr
from tilewright.tir.folding import binary
from tilewright.tir.intrinsics import maximum


def partition(graph: Graph) -> Program:
    """Group the graph's nodes into kernels."""
    return _program(graph, {}, is_body=False)


def _program(graph: Graph, kernels: Kernels, is_body: bool) -> Program:
    outputs: dict[Value, str] = {}
    for name, value in graph.outputs:
        if value.node is None or value in outputs:
            value = Value(name, value.shape, value.dtype, Node(elementwise.copy, (value,), {}))
        outputs[value] = name
    operands = [list(map(unreshaped, action.operands)) for action in graph.actions]
    # They come out in the order of the actions that first need them.
    stored = dict.fromkeys(stored_values([*(x for listed in operands for x in listed), *outputs]))
    steps: Iterator[Step] = (build_step(value, stored, kernels) for value in stored)

    givers = {size: place for place, action in enumerate(graph.actions) for size in action.sizes}
    waiting: defaultdict[int, list[Check]] = defaultdict(list)  # by the action that they follow
    for check in (*graph.checks, *_no_overflow(graph)):
        waiting[max((givers.get(size, -1) for size in check[0].vars), default=-1)].append(check)

    parts: list[Step | Demand | Act] = [Demand(*check) for check in waiting[-1] if is_body]
    done: set[Value] = set()
    for place, (action, listed) in enumerate(zip(graph.actions, operands, strict=True)):
        for operand in listed:
            while operand.node and operand not in done:
                parts.append(step := next(steps))
                done.add(step.result)
        bodies = [_program(body, kernels, is_body=True) for body in action.bodies]
        parts.append(Act(action, listed, bodies))
        parts += (Demand(*check) for check in waiting[place])
    named = [(name, value) for value, name in outputs.items()]
    return Program(
        graph.inputs, named, graph.sizes, [] if is_body else waiting[-1], [*parts, *steps]
    )


def _no_overflow(graph: Graph) -> Iterator[Check]:
    """No array vouches for data, or for a product of sizes, so count cells in floating point."""
    shapes = dict.fromkeys(value.shape for value in graph.values())
    for count in dict.fromkeys(map(_rough_count, shapes)):
        if count.vars:
            yield count <= float(MOST_EXTENT), "a tensor would be too large at these sizes"


def _rough_count(shape: Sequence[Expr]) -> Expr:
    def rough(extent: Expr) -> Expr:
        if isinstance(extent, Binary) and extent.op in ("+", "-", "*"):
            return binary(extent.op, rough(extent.a), rough(extent.b))
        return extent.astype("float64")

    count: Expr = Const(
        math.prod(max(n.value, 1) for n in shape if isinstance(n, Const)), "float64"
    )
    for extent in (extent for extent in shape if extent.vars):
        count = count * maximum(rough(extent), 1)
    return count
