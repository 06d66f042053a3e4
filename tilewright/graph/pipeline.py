"""The way from an imported graph to a program."""

from tilewright.graph import algebra, layout, narrow, qdq, transformer
from tilewright.graph.fusion import stored_values
from tilewright.graph.ir import Graph, Node, Value
from tilewright.graph.kernel import build_step
from tilewright.graph.program import Program
from tilewright.ops import elementwise

PASSES = [
    qdq.use_integers,
    qdq.fold_weights,
    algebra.drop_idle_nodes,
    algebra.share_equal_nodes,
    transformer.fuse_attention,
    narrow.narrow_to_picks,
    transformer.merge_sibling_products,
    layout.sink_transposes,
    algebra.fold_pads,
    algebra.drop_idle_taps,
    algebra.fold_channel_arithmetic,
    algebra.avoid_divisions,
    layout.merge_reshapes,
]


def optimize(graph: Graph) -> Graph:
    for graph_pass in PASSES:
        graph = graph_pass(graph)
    return graph


def partition(graph: Graph) -> Program:
    """Group the graph's nodes into kernels."""
    outputs: dict[Value, str] = {}
    for name, value in graph.outputs:
        if value.node is None or value in outputs:
            value = Value(name, value.shape, value.dtype, Node(elementwise.copy, (value,), {}))
        outputs[value] = name
    stored = dict.fromkeys(stored_values(list(outputs)))
    steps = [build_step(value, stored) for value in stored]
    named = [(name, value) for value, name in outputs.items()]
    return Program(graph.inputs, named, graph.sizes, graph.checks, steps)
