"""Keeping only the actions that a graph's outputs and checks need."""

from collections.abc import Iterable, Sequence

from tilewright.graph.actions import Action
from tilewright.graph.ir import Graph, Value, in_order, sizes_in
from tilewright.ops.sizes import Check
from tilewright.tir.expr import Expr, Var


def finished_graph(
    inputs: Sequence[Value],
    outputs: Sequence[tuple[str, Value]],
    checks: Iterable[Check],
    actions: Sequence[Action],
) -> Graph:
    """The graph of these parts, with each check once and no idle action."""
    messages: dict[Expr, str] = {}
    for condition, message in checks:
        messages.setdefault(condition, message)
    sizes = dict.fromkeys(e for value in inputs for e in value.shape if isinstance(e, Var))
    graph = Graph(list(inputs), list(outputs), list(sizes), list(messages.items()), list(actions))
    if actions:
        graph.actions = _Needs().actions_of(graph)
    return graph


class _Needs:
    """The values and sizes that are read after some point, as that point moves backwards."""

    def __init__(self) -> None:
        self.values: set[Value] = set()
        self.sizes: set[Var] = set()

    def add(self, values: Iterable[Value], formulas: Iterable[Expr]) -> None:
        for value in in_order(values, within=lambda value: value not in self.values):
            self.values.add(value)
            self.sizes |= sizes_in(value)
        self.sizes.update(*(formula.vars for formula in formulas))

    def actions_of(self, graph: Graph) -> list[Action]:
        self.add((x for _, x in graph.outputs), (condition for condition, _ in graph.checks))
        kept = []
        for action in reversed(graph.actions):
            if self.values.isdisjoint(action.results) and self.sizes.isdisjoint(action.sizes):
                continue
            self.add([*action.operands, *action.results], action.formulas)
            for body in action.bodies:
                body.actions = self.actions_of(body)
            kept.append(action)
        return kept[::-1]
