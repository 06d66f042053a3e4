"""From a stored value to the kernel that computes it, in each of its variants."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright import te
from tilewright.graph.collapse import collapse
from tilewright.graph.extents import name_extents
from tilewright.graph.fusion import is_anchor, is_view, unreshaped
from tilewright.graph.inline import inline
from tilewright.graph.ir import Attributes, Value, in_order, scalar
from tilewright.graph.program import Step, Variant
from tilewright.graph.variants import rivals
from tilewright.ops import movement, product, window, winograd
from tilewright.ops.operator import KEEP, Kind, Operator, stage
from tilewright.ops.sizes import Shape, static
from tilewright.te import Tensor
from tilewright.tir.expr import ONE, Const, Expr, Load, Var
from tilewright.tir.intrinsics import flat_index
from tilewright.tir.keys import LAYOUT_FREE
from tilewright.tir.linear import stride_along
from tilewright.tir.stmt import PrimFunc

NAME_PARTS = 5
PRODUCTS = (product.matmul, product.attention)
WEIGHT = "w"  # the name of a constant parameter


class _Call(NamedTuple):
    """One line of a kernel's recipe, which says all that the kernel depends on."""

    define: Callable[..., Tensor]
    operands: tuple[int, ...]  # the places of earlier lines
    attrs: Attributes


# Those that are made already, by recipe, since layers repeat.
Kernels: TypeAlias = dict[tuple[_Call, ...], tuple[PrimFunc, dict[Var, Expr]]]


def build_step(root: Value, stored: Container[Value], kernels: Kernels) -> Step:
    """The step that writes `root`, reading other stored values, inputs and constants."""

    def inside(value: Value) -> bool:
        source = unreshaped(value)
        return value is root or not (value in stored or source.node is None or source in stored)

    nodes = list(filter(inside, in_order([root], inside)))
    variants = [_variant("direct", nodes, stored, {}, kernels)]
    variants += (_variant(name, nodes, stored, swaps, kernels) for name, swaps in rivals(nodes))
    sources = list(dict.fromkeys(name for value in nodes for name in value.sources))
    return Step(_step_name(nodes), sources, variants)


def _step_name(nodes: list[Value]) -> str:
    working = [value for value in nodes if not is_view(value)] or nodes
    ordered = [*filter(is_anchor, reversed(working)), *working]
    return "_".join(list(dict.fromkeys(v.op.name for v in ordered if v.op))[:NAME_PARTS])


def _variant(
    name: str,
    nodes: list[Value],
    stored: Container[Value],
    swaps: Mapping[Value, Value],
    kernels: Kernels,
) -> Variant:
    """The kernel with some nodes swapped for others."""
    calls: list[_Call] = []
    parameters: dict[tuple[Value, Shape], int] = {}
    places: dict[Value, int] = {}

    def call(define: Callable[..., Tensor], /, *operands: int, **attrs: object) -> int:
        calls.append(_Call(define, operands, Attributes(attrs)))
        return len(calls) - 1

    def operand(value: Value, reader: Value) -> int:
        if value in places:
            return places[value]
        in_memory = is_anchor(reader) or reader.kind is Kind.PROCEDURE
        if (number := scalar(value)) is not None and not in_memory:
            return call(_scalar, cell=Const(number, value.dtype), shape=value.shape)
        key = (value if value in stored else unreshaped(value), value.shape)
        if key[0].is_constant and static(value.shape) is None:  # packing needs a fixed shape
            return call(movement.reshape, operand(key[0], reader), shape=value.shape)
        if key not in parameters:
            role = WEIGHT if key[0].is_constant else "x"
            parameters[key] = call(te.placeholder, shape=value.shape, dtype=value.dtype, name=role)
        return parameters[key]

    for value in nodes:
        node = swaps.get(value, value).node
        assert node is not None
        operands = [operand(x, value) for x in node.inputs]
        if node.op is window.conv or (node.op in PRODUCTS and value.shape[-2] is not ONE):
            operands[1] = call(_contiguous, operands[1])  # many rows load it, a vector at a time
        places[value] = call(node.op, *operands, **node.attrs)
    if (recipe := tuple(calls)) not in kernels:
        kernels[recipe] = _kernel(recipe)
    func, sizes = kernels[recipe]
    return Variant(name, func, [*(value for value, _ in parameters), nodes[-1]], sizes)


def _kernel(recipe: Sequence[_Call]) -> tuple[PrimFunc, dict[Var, Expr]]:
    """The function, and what its sizes stand for. Winograd's keeps the axes that it defines."""
    tensors: list[Tensor] = []
    for define, operands, attrs in recipe:
        tensors.append(define(*(tensors[place] for place in operands), **attrs.given))
    made = [(call.define, tensor) for call, tensor in zip(recipe, tensors, strict=True)]
    inputs = [tensor for define, tensor in made if define is te.placeholder]
    constants = [place for place, tensor in enumerate(inputs) if tensor.name == WEIGHT]
    procedures = [x for op, x in made if isinstance(op, Operator) and op.kind is Kind.PROCEDURE]
    if procedures:  # it keeps its blocks and axes, and only a reshape follows
        (output,) = procedures
    else:
        output = inline(tensors[-1])
        output.name = "out"
        if not any(call.define is winograd.winograd_conv for call in recipe):
            output, inputs = collapse(output, inputs)
    buffers, sizes = name_extents([*inputs, output])
    bare = {extent for buffer in buffers for extent in buffer.shape}
    params: list[te.Tensor | Var] = [*buffers, *(size for size in sizes if size not in bare)]
    func = te.create_prim_func(params, checked=False)  # operators define their empty reductions
    return func.with_attr(LAYOUT_FREE, constants), sizes


def _scalar(cell: Const, shape: Shape) -> Tensor:
    return stage("scalar", shape, lambda *_: cell)


def _contiguous(x: Tensor) -> Tensor:
    """`x`, as a block of its own if it is a view whose last axis strides through memory."""
    view = inline(x).stage if x.stage and x.shape[-1] is not ONE else None
    if view is None or not isinstance(cell := view.value, Load):
        return x
    stride = stride_along(flat_index(cell.indices, cell.buffer.shape), view.axes[-1])
    if stride is not None and stride.expr() is ONE:
        return x
    return stage("copy", x.shape, x.__call__, tag=KEEP)
