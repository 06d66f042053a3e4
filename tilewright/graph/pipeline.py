"""The way from an imported graph to one that is ready to be cut into kernels."""

from dataclasses import replace

from tilewright.graph import algebra, dilation, groups, layout, narrow, qdq, transformer
from tilewright.graph.ir import Graph
from tilewright.graph.safety import ROUNDED_LATER, rounds_across_bodies

PASSES = [
    qdq.use_integers,
    qdq.fold_weights,
    algebra.drop_idle_nodes,
    algebra.share_equal_nodes,
    transformer.fuse_attention,
    narrow.narrow_to_picks,
    transformer.merge_sibling_products,
    groups.unflatten_groups,
    layout.sink_transposes,
    algebra.fold_pads,
    algebra.drop_idle_taps,
    algebra.fold_channel_arithmetic,
    dilation.split_phases,
    algebra.avoid_divisions,
    algebra.round_products,
    layout.merge_reshapes,
]


def optimize(graph: Graph) -> Graph:
    """Run the passes on the graph and on each body. To them, actions' operands are outputs."""
    return _optimized(graph, ROUNDED_LATER if rounds_across_bodies(graph) else "", is_body=False)


def _optimized(graph: Graph, crossing: str, is_body: bool) -> Graph:
    """The passes see what enters or leaves a body under the name `crossing`."""
    names = [name for name, _ in graph.outputs]
    operands = [(crossing, operand) for action in graph.actions for operand in action.operands]
    results = [(crossing if is_body else "", value) for _, value in graph.outputs]
    plain = replace(graph, outputs=[*operands, *results], actions=[])
    for graph_pass in PASSES:
        plain = graph_pass(plain)
    outputs = (value for _, value in plain.outputs)
    actions = [
        replace(
            action,
            operands=tuple(next(outputs) for _ in action.operands),
            bodies=tuple(_optimized(body, crossing, is_body=True) for body in action.bodies),
        )
        for action in graph.actions
    ]
    return replace(plain, outputs=list(zip(names, outputs, strict=True)), actions=actions)
