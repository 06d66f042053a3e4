"""Finding the axes of inputs that may be 1 at run time, and then broadcast.

Sizes that meet in a broadcast become one size, so that kernels need no test for it. A call may
still give 1 for such an axis if repeating the input along it changes no result. The runtime then
repeats it. That holds while each cell follows only from cells at its own place along the axis, up
to where the axis meets one that is full. Whatever enters or leaves a body must be full.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

from tilewright import te
from tilewright.graph.inline import analyzer_of
from tilewright.graph.ir import Graph, Value, in_order, sizes_among, sizes_in
from tilewright.ops import movement, product
from tilewright.ops.operator import Kind
from tilewright.ops.sizes import BROADCAST, Check
from tilewright.runtime.broadcasts import Broadcast
from tilewright.tir.expr import FALSE, ONE, Binary, Buffer, Const, Expr, Load, Var
from tilewright.tir.visit import expr_rewriter, substitute

# The sizes that were broadcast together along an axis. It is full if one of them is, or if empty.
Origins: TypeAlias = frozenset[Var]
FULL: Origins = frozenset()


def broadcasts_of(
    graph: Graph, checks: Sequence[Check], measured: Sequence[Value], fixed: Collection[str]
) -> list[Broadcast]:
    """For a graph in which each open extent of an input is still a size of its own.

    `checks` are all that were made, repeats included, and `measured` the values whose shapes were
    read. The inputs in `fixed` never broadcast.
    """
    graphs = graph.with_bodies()
    actions = [action for each in graphs for action in each.actions]
    axes = {
        size: (x.name, axis)
        for x in graph.inputs
        for axis, size in enumerate(x.shape)
        if isinstance(size, Var) and x.name not in fixed
    }
    meeting, firm = set[Var](), set[Var]()
    for condition, message in (*checks, *(check for body in graphs[1:] for check in body.checks)):
        if isinstance(condition, Binary) and condition.op == "==":
            plain = all(isinstance(side, Var | Const) for side in condition.operands)
            (meeting if plain and BROADCAST in message else firm).update(condition.vars)
        else:  # repeating would hide a 1 from it, as from the check that `Squeeze` drops no axis
            firm.update(x for x in condition.vars if substitute(condition, {x: ONE}) is FALSE)
    firm.update(*(formula.vars for action in actions for formula in action.formulas))
    shaping = sizes_among(value.shape for value in measured)
    tracer = _Tracer(graph.inputs, meeting.intersection(axes) - firm, shaping)
    leaving = [x for each in graphs for _, x in each.outputs]
    leaving += (x for action in actions for x in action.operands)
    for value in in_order([*measured, *leaving]) if tracer.open else ():
        tracer.follow(value)
    for value in measured:
        tracer.open -= tracer.borrowed_names(value)
    for value in leaving:
        tracer.need_full(*tracer.origins.get(value, ()))
    found = []
    for size in filter(tracer.open.__contains__, axes):
        needs = [need for need in tracer.needs if size in need and need <= tracer.open]
        beside = [axes[x] for x in axes if x is not size and all(x in need for need in needs)]
        if beside or not needs:
            found.append(Broadcast(*axes[size], beside=tuple(beside) if needs else ()))
    return found


def _joined(axes: Sequence[Origins]) -> Origins:
    return FULL.union(*axes) if all(axes) else FULL


def _broadcasts(value: Value) -> bool:
    return value.kind is Kind.ELEMENTWISE or value.op is product.matmul


class _Tracer:
    """Follows axes through the definitions of operators, and notes which must be full."""

    def __init__(self, inputs: Iterable[Value], sizes: set[Var], shaping: set[Var]) -> None:
        self.open = sizes  # those that may still be 1
        self.needs: set[Origins] = set()  # of each, one size must be full
        self.origins: dict[Value, list[Origins]] = {}
        self._inputs = set(inputs)
        self._shared: set[Expr] = set()  # all borrowed names
        # Sizes that a node may have been given. One that then changes no extent leaves no trace.
        self._shaping = shaping

    def need_full(self, *axes: Origins) -> None:
        self.needs.update(filter(None, axes))
        self.open.difference_update(*(origins for origins in axes if len(origins) == 1))

    def _own(self, extent: Expr) -> Origins:
        return extent.vars if extent in self.open else FULL

    def _undecided(self, axes: Iterable[Origins]) -> list[Origins]:
        return [origins if origins <= self.open else FULL for origins in axes]

    def borrowed_names(self, value: Value) -> set[Expr]:
        """The sizes that stand for an extent of `value` which may be full though they are 1."""
        pairs = zip(value.shape, self.origins.get(value, ()), strict=False)
        return {extent for extent, origins in pairs if origins != extent.vars}

    def follow(self, value: Value) -> None:
        if value in self._inputs:
            self.origins[value] = list(map(self._own, value.shape))
            return
        if value.node is None:
            self.origins[value] = [FULL] * value.ndim
            self._shared |= self.borrowed_names(value)
            self.open -= self._shaping & self._shared
            return
        given = [self._undecided(self.origins.get(x, ())) for x in value.inputs]
        if self.open.isdisjoint(sizes_in(value)) and not any(map(any, given)):
            return
        operands = [te.placeholder(x.shape, x.dtype) for x in value.inputs]
        known: dict[Buffer, list[Origins]] = dict(zip(operands, given, strict=True))
        for tensor in te.in_order([result := value.node.op(*operands, **value.attrs)]):
            if isinstance(tensor, te.Extern):
                self.open -= sizes_in(value)
                self.need_full(*(origins for axes in known.values() for origins in axes))
            elif tensor.stage:
                known[tensor] = self._through(tensor, tensor.stage, known, _broadcasts(value))
        self.origins[value] = axes = known.get(result, [])
        if value.op is movement.expand:
            for axis, extent in enumerate(wanted := value.attrs["shape"], -len(wanted)):
                if extent is not ONE:
                    axes[axis] = _joined([axes[axis], self._own(extent)])
        else:
            self._shaping |= sizes_among(value.attrs.values())
        self._shared |= self.borrowed_names(value)
        self.open -= self._shaping & self._shared  # which extent it was given is not known

    def _through(
        self, tensor: te.Tensor, stage: te.Stage, known: dict[Buffer, list[Origins]], joins: bool
    ) -> list[Origins]:
        met: dict[Expr, list[Origins]] = {axis: [] for axis in stage.axes}
        analyzer, used = analyzer_of(tensor), set[Var]()

        def read(expr: Expr) -> Expr:
            if not isinstance(expr, Load):
                return expr
            axes = known.get(expr.buffer) or [FULL] * len(expr.indices)
            for index, extent, origins in zip(expr.indices, expr.buffer.shape, axes, strict=True):
                if (index := analyzer.simplify(index)) in met and extent is not ONE:
                    met[index].append(origins)
                else:
                    used.update(index.vars)
                    self.need_full(origins)
            return Load(expr.buffer, [Const(0)] * len(expr.indices))

        used.update(expr_rewriter(read)(stage.value).vars)
        compound = (extent for extent in tensor.shape if extent.operands)
        self.open.difference_update(
            used, *(n.vars for n in (*compound, *stage.reduce_axes.values()))
        )
        result = []
        for axis, extent in zip(stage.axes, tensor.shape, strict=True):
            parts = met[axis] or [self._own(extent)]
            result.append(_joined(parts))
            if not joins and len(set(parts)) > 1:
                self.need_full(*parts)
            elif axis in used:
                self.need_full(result[-1])
        return self._undecided(result)
