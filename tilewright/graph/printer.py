"""A graph as text, which `graph/parser.py` reads back. Weights appear by name, without cells."""

import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import import_module
from typing import Any

import msgspec

from tilewright import ops
from tilewright.graph.actions import Action, Loop
from tilewright.graph.ir import Graph, Value, cell_total, in_order
from tilewright.ops.operator import Operator
from tilewright.tir.expr import Expr
from tilewright.tir.printer_expr import ExprPrinter, quote

SHOWN_CELLS = 16  # a larger constant is a weight


def _is_record(entry: object) -> bool:
    return isinstance(entry, type) and is_dataclass(entry) and entry is not Operator


@cache
def catalog() -> dict[Any, str]:
    """The built-in operators, and the classes of their attributes, with their names in the text."""
    names: dict[Any, str] = {}
    for found in pkgutil.iter_modules(ops.__path__):
        module = import_module(f"{ops.__name__}.{found.name}")
        for name, item in vars(module).items():
            for key, entry in item.items() if isinstance(item, dict) else [(name, item)]:
                if isinstance(entry, Operator):
                    home = getattr(entry.define, "__module__", "")
                    if entry not in names or home == module.__name__:
                        names[entry] = f"{found.name}.{key}"
                elif _is_record(entry) and entry.__module__ == module.__name__:
                    names[entry] = f"{found.name}.{key}"
    return names


class _Printer(ExprPrinter):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Value, str] = {}
        self.weights: dict[str, Value] = {}

    def graph(self, graph: Graph) -> Iterator[str]:
        for value in graph.inputs:
            if value not in self.values:  # else it is a result of the loop, or in both branches
                source = "load" if value.name in graph.loads else "input"
                yield self.declared(value, f"{source}({quote(value.name)})")
            else:
                yield f"input({self.values[value]})"
        for container in graph.containers:
            yield f"container{self.attribute(msgspec.structs.astuple(container))}"
        for action in graph.actions:
            yield from self.nodes(action.operands)
            yield from self.action(action)
        for condition, message in graph.checks:
            yield f"check({self.expr(condition)}, {quote(message)})"
        yield from self.nodes(value for _, value in graph.outputs)
        for name, value in graph.outputs:
            if name in graph.stores:
                yield f"store({quote(graph.stores[name])}, {self.values[value]}, {quote(name)})"
            else:
                yield f"output({quote(name)}, {self.values[value]})"

    def declared(self, value: Value, source: str) -> str:
        name = self.values[value] = self.names.define(value, f"v{len(self.values)}")
        return f"{name}: {value.dtype}[{self.exprs(value.shape) or '()'}] = {source}"

    def nodes(self, wanted: Iterable[Value]) -> Iterator[str]:
        for value in in_order(wanted, within=lambda value: value not in self.values):
            if value in self.values:
                continue
            if value.op:
                arguments = [self.values[operand] for operand in value.inputs]
                arguments += (f"{key}={self.attribute(x)}" for key, x in value.attrs.items())
                name = catalog().get(value.op) or f"custom[{quote(value.op.name)}]"
                yield self.declared(value, f"{name}({', '.join(arguments)})")
            elif cell_total(value) <= SHOWN_CELLS:
                cells = value.array.ravel()
                plain = cells if cells.dtype.kind in "biu" else cells.astype(float)
                yield self.declared(value, f"constant{self.attribute((*plain.tolist(),))}")
            else:
                yield self.declared(value, "weight()")
                self.weights[self.values[value]] = value

    def action(self, action: Action) -> Iterator[str]:
        for value in action.results:
            yield self.declared(value, "result()")
        parts = {
            "operands": ", ".join(self.values[value] for value in action.operands),
            "results": ", ".join(self.values[value] for value in action.results),
            "sizes": self.exprs(action.sizes),
            "formulas": self.exprs(action.formulas),
        }
        arguments = [f"{key}=[{text}]" for key, text in parts.items() if text]
        if isinstance(action, Loop):
            arguments.append(f"grows={self.attribute(action.grows)}")
        call = f"{type(action).__name__.lower()}({', '.join(arguments)})"
        yield f"with {call}:" if action.bodies else call
        for body in action.bodies:
            yield "    with body():"
            yield from (f"        {line}" for line in [*self.graph(body)] or ["pass"])

    def attribute(self, item: Any) -> str:
        """A list holds expressions, in which a number is a constant. A tuple holds anything."""
        if isinstance(item, tuple | list):
            if item and all(isinstance(part, Expr) for part in item):
                return f"[{self.exprs(item)}]"
            return f"({', '.join(map(self.attribute, item))}{',' * (len(item) == 1)})"
        if is_dataclass(item) and type(item) in catalog():
            members = (f"{f.name}={self.attribute(getattr(item, f.name))}" for f in fields(item))
            return f"{catalog()[type(item)]}({', '.join(members)})"
        return catalog()[item] if isinstance(item, Operator) else self.value(item)


def graph_text(graph: Graph) -> str:
    return "\n".join(_Printer().graph(graph))


def weights_of(graph: Graph) -> dict[str, Value]:
    """The constants whose cells the graph's text leaves out, by their names there."""
    list((printer := _Printer()).graph(graph))
    return printer.weights
