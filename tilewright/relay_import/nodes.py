"""The order of a graph's nodes, and the names that they read."""

import graphlib
from collections.abc import Iterable, Iterator, Sequence

import onnx

from tilewright.errors import ModelError

MOST_NESTING = 30  # subgraphs and local functions within each other


def label(node: onnx.NodeProto) -> str:
    """What messages and profiles call a node."""
    return node.name or next(filter(None, node.output), "")


def about(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {label(node)!r}"


def check_nesting(node: onnx.NodeProto, depth: int) -> None:
    if depth > MOST_NESTING:
        raise ModelError(f"{about(node)}: graphs and functions nest over {MOST_NESTING} deep")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def reads(node: onnx.NodeProto, depth: int = 0) -> list[str]:
    """A node's inputs, and what its subgraphs take from the scope around them."""
    check_nesting(node, depth)
    captured = (name for graph in subgraphs(node) for name in _captures(graph, depth + 1))
    return [*filter(None, node.input), *captured]


def _captures(graph: onnx.GraphProto, depth: int) -> list[str]:
    """The names that a graph reads, but does not define."""
    own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    read = [
        *(name for node in graph.node for name in reads(node, depth)),
        *(x.name for x in graph.output),
    ]
    return [name for name in dict.fromkeys(read) if name not in own]


def needed_in_order(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that `outputs` need, each after those that it reads; and all names read."""
    makers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, place) != place:
                raise ModelError(f"{name!r} is written twice, the second time by {label(node)!r}")
    read = set(outputs)
    needs: dict[int, list[int]] = {}
    pending = [makers[name] for name in read if name in makers]
    while pending:
        if (place := pending.pop()) not in needs:
            read.update(names := reads(nodes[place]))
            needs[place] = [makers[name] for name in names if name in makers]
            pending += needs[place]
    try:
        order = graphlib.TopologicalSorter(dict(sorted(needs.items()))).static_order()
        return [nodes[place] for place in order], read
    except graphlib.CycleError as error:
        first = nodes[error.args[1][0]]
        raise ModelError(f"the graph has a cycle through {label(first)!r}") from None
