"""Operators that users define."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar, overload

from tilewright import te
from tilewright.errors import ArgumentError, ModelError
from tilewright.graph.ir import Value, apply
from tilewright.ops import custom
from tilewright.ops.operator import Kind, Operator
from tilewright.relay_import.registry import Results, overrides
from tilewright.te import Tensor
from tilewright.tir import IRModule, PrimFunc, verify

Definition: TypeAlias = PrimFunc | IRModule | Callable[..., Any]
_Definition = TypeVar("_Definition", bound=Definition)


@overload
def register_operator(name: str) -> Callable[[_Definition], _Definition]: ...
@overload
def register_operator(name: str, definition: _Definition) -> _Definition: ...
def register_operator(name: str, definition: Any = None) -> Any:
    """Define an ONNX operator for the models that are compiled from now on. It also decorates.

    `name` is such as "Relu" or "com.example.Scale". It takes the place of a built-in operator or a
    model's local function of that name. `definition` is one of:

    - a TIR function, whose buffers are the node's inputs and then its outputs, and whose scalar
      parameters are the node's attributes of the same names;
    - a Python function of a `te` tensor for each input, and of the attributes by keyword, that
      returns such a TIR function, a `te` tensor, or a list of `te` tensors.
    """
    if definition is None:
        return partial(register_operator, name)
    if not (isinstance(name, str) and name):
        raise ArgumentError(
            f"an operator's name is a string such as 'com.example.Scale', not {name!r}"
        )
    if not callable(definition):
        _function(definition)

    def convert(*operands: Value | None, used: list[bool], **attrs: Any) -> Results:
        plain = {key: x.array if isinstance(x, Value) else x for key, x in attrs.items()}
        omitted = [place for place, x in enumerate(operands) if x is None]
        define = partial(_result, definition, omitted, plain)
        op = Operator(re.sub(r"\W", "_", name.rpartition(".")[2]), Kind.PROCEDURE, define)
        given = [x for x in operands if x]
        return [apply(op, *given, output=i) if wanted else None for i, wanted in enumerate(used)]

    overrides[name] = convert
    return definition


def unregister_operator(name: str) -> None:
    """Forget what `register_operator` was given for `name`."""
    if overrides.pop(name, None) is None:
        raise ArgumentError(f"no operator {name!r} has been registered")


def _function(program: Any) -> PrimFunc:
    module = IRModule.from_expr(program)
    if len(module) != 1:
        raise ArgumentError(f"an operator is one function, but this module has {len(module)}")
    verify(module)
    return next(iter(module.values()))


def _result(
    definition: Definition,
    omitted: Sequence[int],
    attrs: Mapping[str, Any],
    *operands: Tensor,
    output: int,
) -> Tensor:
    if not callable(definition):
        if omitted:
            raise ModelError(f"its input {omitted[0]} is omitted, but its function needs them all")
        return custom.call(_function(definition), operands, attrs, output)
    symbolic = dict.fromkeys(extent for x in operands for extent in x.shape if extent.vars)
    sizes = {extent: te.var(f"n{place}") for place, extent in enumerate(symbolic)}
    inputs = [
        te.placeholder([sizes.get(extent, extent) for extent in x.shape], x.dtype, f"x{place}")
        for place, x in enumerate(operands)
    ]
    listed: list[Tensor | None] = [*inputs]
    for place in omitted:
        listed.insert(place, None)
    made = definition(*listed, **attrs)
    if isinstance(made, PrimFunc | IRModule):
        return custom.call(_function(made), operands, {}, output)
    results = made if isinstance(made, list | tuple) else [made]
    if output >= len(results) or not isinstance(result := results[output], Tensor):
        raise ModelError(f"its definition gave no tensor for output {output}, but {made!r}")
    if result in inputs:
        result = te.compute(result.shape, result, "copy", varargs_names=["i"] * result.ndim)
    return custom.call(te.create_prim_func([*inputs, result]), operands, {}, 0)
