"""What an assignment in a script does: a store, a binding, a variable, a buffer or an axis."""

import ast
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilewright.errors import ScriptError
from tilewright.script import forms
from tilewright.script.evaluator import Evaluator
from tilewright.script.signature import Signature
from tilewright.script.suite import Suite
from tilewright.script.views import Variable, View
from tilewright.script.words import LetType, ScalarType
from tilewright.tir.expr import Buffer, Const, Expr, Var
from tilewright.tir.folding import as_expr, cast
from tilewright.tir.printer_expr import extent_between
from tilewright.tir.stmt import Allocate, Axis, Let, Region

OpenLoops = dict[Expr, tuple[Var, forms.Span]]  # by the value that the script sees


@dataclass(slots=True)
class Binder:
    """Reads the assignments of one suite, which is inside `_loops`."""

    _evaluator: Evaluator
    _signature: Signature
    _suite: Suite
    _loops: OpenLoops

    def annotated(self, target: ast.expr, kind: Any, value: Any) -> None:
        """`name: kind = value` always starts a new binding."""
        if not isinstance(kind, ScalarType | LetType):
            raise ScriptError("the type of a binding must be a dtype, such as T.float32")
        name = self._evaluator.name_of(target)
        value = cast(value, kind.dtype) if isinstance(kind, ScalarType) else value
        self._evaluator.names[name] = self._local(name, forms.Binding(value))

    def declared(self, name: str, kind: Any) -> None:
        """`name: kind` alone makes a variable that has no value yet."""
        if not isinstance(kind, ScalarType):
            raise ScriptError("the type of a variable must be a dtype, such as T.float32")
        self._evaluator.names[name] = self._variable(name, kind.dtype)

    def assign(self, targets: ast.expr, values: Any) -> None:
        """`targets = values` stores to cells and variables, and defines any other name."""
        names, pairs = self._evaluator.names, list(self._evaluator.unpack(targets, values))
        if len(pairs) > 1 and any(self._is_stored(target) for target, _ in pairs):
            pairs = [(target, self._read_now("value", value)) for target, value in pairs]
        for target, value in pairs:
            if isinstance(target, ast.Subscript):
                if not isinstance(view := self._evaluator.evaluate(target.value), View):
                    raise ScriptError("only the cells of a buffer can be assigned")
                self._suite.emit(view.store(self._evaluator.evaluate(target.slice), value))
                continue
            name = self._evaluator.name_of(target)
            if self._is_stored(target) and isinstance(value, Expr | int | float):
                self._suite.emit(names[name].cell.store((), value))
            else:
                names[name] = self._define(name, value)

    def _is_stored(self, target: ast.expr) -> bool:
        if isinstance(target, ast.Name):
            return isinstance(self._evaluator.names.get(target.id), Variable)
        return True

    def _define(self, name: str, value: Any) -> Any:
        """Act on `name = value`, and return what the name then means."""
        match value:
            case forms.NewAxis():
                return self._axis(name, value)
            case forms.Match(Region() as region):
                fixed = replace(region, starts=self._read_now(f"{name}_start", region.starts))
                return self._signature.match(name, replace(value, source=fixed))
            case forms.Match():
                return self._signature.match(name, value)
            case forms.Allocation(kind) | (forms.BufferType() as kind) if kind.data is not None:
                return self._signature.alias(name, kind)
            case forms.Allocation():
                view = self._signature.declare(name, value.type)
                self._suite.emit(partial(Allocate, view.buffer))
                return view
            case Var(name=""):
                return self._signature.size_variable(name, value)
            case list() | tuple() if any(isinstance(item, forms.NewAxis) for item in value):
                return [self._define(f"{name}{at}", item) for at, item in enumerate(value)]
        names = self._evaluator.names
        if name in names and name not in names.maps[0]:
            raise ScriptError(f"`{name}` is defined further out, and cannot change; use a new name")
        return self._local(name, value)

    def _local(self, name: str, value: Any) -> Any:
        if isinstance(value, forms.Constant):
            return value.value
        forced = isinstance(value, forms.Binding)
        value = as_expr(value.value) if forced else value
        if isinstance(value, Expr | int | float):
            line, in_loop = self._suite.nested_assignments.get(name, (0, False))
            if line > self._suite.line.lineno and (in_loop or isinstance(value, Expr)):
                variable = self._variable(name, as_expr(value).dtype)
                self._suite.emit(variable.cell.store((), value))
                return variable
        if forced or (isinstance(value, Expr) and not isinstance(value, Var | Const)):
            return self._let(name, value)
        return self._read_now(name, value)

    def _read_now(self, name: str, value: Any) -> Any:
        """`value` with its loads bound to variables, so that later stores do not change it."""
        if isinstance(value, Expr):
            return self._let(name, value) if value.buffers else value
        if type(value) in (list, tuple):
            return type(value)(self._read_now(name, item) for item in value)
        return value

    def _let(self, name: str, value: Expr) -> Var:
        var = Var(name, value.dtype)
        self._suite.emit(partial(Let, var, value))
        if header := self._suite.header:
            header.values[var] = header.outside(value)
        return var

    def _variable(self, name: str, dtype: str) -> Variable:
        cell = View.whole(Buffer(name, (), dtype, "local"))
        self._suite.emit(partial(Allocate, cell.buffer))
        return Variable(cell)

    def _axis(self, name: str, axis: forms.NewAxis) -> Expr:
        header, var = self._suite.block_header(), Var(name)
        if span := axis.span:
            value = extent_between(span.start, axis.value)
        elif axis.value in self._loops:
            value, span = self._loops[axis.value]
        else:
            raise ScriptError(f"T.axis.remap takes loop variables, and `{axis.value}` is not one")
        value = header.values[var] = header.outside(value)
        header.axes.append(Axis(var, header.outside(span.extent), axis.kind, value))
        return span.at(var)
