"""From a model to a graph: its inputs, and the sizes that they leave open."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TypeAlias

import onnx

from tilewright.errors import ArgumentError, ModelError
from tilewright.graph.ir import Graph, Value
from tilewright.ops.sizes import collecting_checks, describe
from tilewright.relay_import.files import ModelLike, dtype_of, read_model
from tilewright.relay_import.scope import Scope
from tilewright.relay_import.support import require_support
from tilewright.tir.expr import Binary, Const, Expr, Var
from tilewright.tir.visit import substitute

Shapes: TypeAlias = Mapping[str, Sequence[int]]


def import_model(model: ModelLike, shapes: Shapes | None = None) -> Graph:
    """The graph of an ONNX model. Dimensions that `shapes` does not fix stay symbolic.

    Exporters give one name to unrelated dimensions, and several to the same. So each starts as a
    size of its own, and those that an operator needs to be equal then become one.
    """
    proto, folder = read_model(model)
    require_support(proto)
    scope = Scope.of_model(proto, folder)
    inputs = _inputs(proto.graph, shapes or {})
    while True:
        graph = _convert(scope, proto.graph, inputs)
        if not (same := _equal_sizes(graph)):
            return graph
        inputs = [
            Value(x.name, tuple(substitute(extent, same) for extent in x.shape), x.dtype)
            for x in inputs
        ]


def _equal_sizes(graph: Graph) -> dict[Var, Expr]:
    """For each size that must equal an earlier one, or a number, that other."""
    same: dict[Var, Expr] = {}
    for condition, _ in graph.checks:
        match condition:
            case Binary("==", Var() as a, (Var() | Const()) as b):
                pair = {substitute(a, same), substitute(b, same)}
                kept, *rest = sorted(pair, key=lambda e: e.serial if isinstance(e, Var) else -1)
                if rest and isinstance(size := rest[0], Var):
                    same = {s: kept if e is size else e for s, e in same.items()} | {size: kept}
    return same


def _inputs(graph: onnx.GraphProto, shapes: Shapes) -> list[Value]:
    """The graph's inputs. One that has an initializer is a constant, unless `shapes` names it."""
    constants = {tensor.name for tensor in graph.initializer}.difference(shapes)
    declared = {info.name: info for info in graph.input if info.name not in constants}
    if unknown := [name for name in shapes if name not in declared]:
        raise ArgumentError(f"the model has no input {unknown[0]!r}; it has {list(declared)}")
    names: Counter[str] = Counter()

    def size(label: str) -> Var:
        name = re.sub(r"\W", "_", label, flags=re.ASCII) if label[:1].isalpha() else "size"
        names[name] += 1
        return Var(name if names[name] == 1 else f"{name}_{names[name]}")

    inputs = []
    for name, info in declared.items():
        if not info.type.HasField("tensor_type"):
            raise ModelError(f"the input {name!r} is not a tensor")
        tensor = info.type.tensor_type
        shape: list[Expr] = [
            Const(dim.dim_value)
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else size(dim.dim_param)
            for dim in tensor.shape.dim
        ]
        if name in shapes:
            shape = _given_shape(name, shapes[name], shape if tensor.HasField("shape") else None)
        elif not tensor.HasField("shape"):
            raise ModelError(f"the input {name!r} has no declared rank; give its shape")
        inputs.append(Value(name, tuple(shape), dtype_of(tensor.elem_type)))
    return inputs


def _given_shape(name: str, given: object, declared: list[Expr] | None) -> list[Expr]:
    if not isinstance(given, Sequence) or not all(
        isinstance(n, Integral) and int(n) >= 0 for n in given
    ):
        raise ArgumentError(f"the shape of {name!r} must list non-negative integers, not {given!r}")
    shape: list[Expr] = [Const(extent) for extent in given]
    if declared is not None and (
        len(shape) != len(declared)
        or any(isinstance(a, Const) and a is not b for a, b in zip(declared, shape, strict=True))
    ):
        raise ArgumentError(
            f"the input {name!r} has the shape {describe(declared)}, not {describe(shape)}"
        )
    return shape


def _convert(scope: Scope, graph: onnx.GraphProto, inputs: list[Value]) -> Graph:
    names = [info.name for info in graph.output]
    with collecting_checks() as checks:
        results = scope.inner({x.name: x for x in inputs}).convert(graph.node, names)
    messages: dict[Expr, str] = {}
    for condition, message in checks:
        messages.setdefault(condition, message)
    sizes = dict.fromkeys(e for value in inputs for e in value.shape if isinstance(e, Var))
    return Graph(
        inputs, list(zip(names, results, strict=True)), list(sizes), list(messages.items())
    )
