"""From a model's nodes to a graph."""

import graphlib
import inspect
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from tilewright.errors import ArgumentError, ModelError, ProgramError
from tilewright.graph.ir import Graph, Value, credit
from tilewright.ops.sizes import Check, collecting_checks, describe
from tilewright.relay_import.files import ModelLike, dtype_of, read_model, tensor_value
from tilewright.relay_import.registry import Converter, find_converter
from tilewright.tir.expr import Binary, Const, Expr, Var
from tilewright.tir.visit import substitute

Shapes: TypeAlias = Mapping[str, Sequence[int]]
OLDEST_OPSET = 7
DEFAULT_DOMAIN = ("", "ai.onnx")

_signature = cache(inspect.signature)


def import_model(model: ModelLike, shapes: Shapes | None = None) -> Graph:
    """The graph of an ONNX model. Dimensions that `shapes` does not fix stay symbolic.

    Exporters give one name to unrelated dimensions, and several to the same. So each starts as a
    size of its own, and those that an operator needs to be equal then become one.
    """
    proto, folder = read_model(model)
    importer = _Importer(proto, folder)
    inputs = _inputs(proto.graph, shapes or {})
    while True:
        graph = importer.convert(inputs)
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


class _Importer:
    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        self.graph, self.folder = model.graph, folder
        opsets = [entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAIN]
        opset, newest = opsets[-1] if opsets else 0, onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= opset <= newest:
            raise ModelError(f"the model has opset {opset}; {OLDEST_OPSET} to {newest} are read")
        self.nodes: list[tuple[onnx.NodeProto, Converter]] = []
        missing: Counter[str] = Counter()
        for node in _in_order(self.graph.node):
            standard = node.domain in DEFAULT_DOMAIN
            if standard and (converter := find_converter(node.op_type, opset)):
                self.nodes.append((node, converter))
            else:
                missing[node.op_type if standard else f"{node.domain}.{node.op_type}"] += 1
        if missing:
            listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
            raise ModelError(f"unsupported operators, with their node counts: {listed}")
        self.constants = {t.name: tensor_value(t, folder) for t in self.graph.initializer}

    def convert(self, inputs: list[Value]) -> Graph:
        values = self.constants | {value.name: value for value in inputs}
        checks: dict[Expr, str] = {}

        def find(name: str) -> Value:
            if name not in values:
                raise ModelError(f"{name!r} is read, but is not an input or a supported output")
            return values[name]

        for node, converter in self.nodes:
            name = node.name or next(filter(None, node.output), "")
            about = f"{node.op_type} node {name!r}"
            try:
                operands = [find(operand) if operand else None for operand in node.input]
                results, conditions = self.convert_node(node, converter, operands)
            except (ModelError, ProgramError) as error:
                raise ModelError(f"{about}: {error}") from None
            except (AttributeError, IndexError, TypeError, ValueError, ArithmeticError) as error:
                raise ModelError(
                    f"{about} has inputs or attributes that do not fit: {error}"
                ) from error
            for condition, message in conditions:
                checks.setdefault(condition, f"{about}: {message}")
            for output, value in zip(node.output, results, strict=False):
                if output:
                    values[output] = credit(value, [name])
        sizes = dict.fromkeys(e for value in inputs for e in value.shape if isinstance(e, Var))
        outputs = [(info.name, find(info.name)) for info in self.graph.output]
        return Graph(inputs, outputs, list(sizes), list(checks.items()))

    def convert_node(
        self, node: onnx.NodeProto, converter: Converter, operands: list[Value | None]
    ) -> tuple[Sequence[Value], list[Check]]:
        parameters = _signature(converter).parameters
        attrs = {attribute.name: self.attribute(attribute) for attribute in node.attribute}
        for name in attrs:
            if name not in parameters or parameters[name].kind != inspect.Parameter.KEYWORD_ONLY:
                raise ModelError(f"the attribute {name!r} is not supported")
        if "outputs" in parameters:
            attrs["outputs"] = len(node.output)
        while operands and operands[-1] is None:
            operands.pop()
        with collecting_checks() as checks:
            results = converter(*operands, **attrs)
        return [results] if isinstance(results, Value) else results, checks

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return tensor_value(value, self.folder)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes, each after those that it reads."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    needs = {
        place: [makers[name] for name in node.input if name in makers]
        for place, node in enumerate(nodes)
    }
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        raise ModelError(f"the graph has a cycle through {node.name or node.output[0]!r}") from None
