"""Turning the statements of a function's syntax tree into TIR."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilewright.errors import ScriptError
from tilewright.script import forms
from tilewright.script.evaluator import Evaluator
from tilewright.script.signature import Signature
from tilewright.script.source import LocatedError
from tilewright.script.views import View
from tilewright.script.words import ScalarType
from tilewright.tir.dtypes import BOOL
from tilewright.tir.expr import TRUE, ZERO, Call, Const, Expr, Var, as_expr, binary, cast
from tilewright.tir.printer import needs_root
from tilewright.tir.stmt import (
    Allocate,
    Attr,
    Axis,
    Block,
    Evaluate,
    For,
    If,
    Let,
    PrimFunc,
    Stmt,
    While,
    seq,
)
from tilewright.tir.verify import MalformedError, verify
from tilewright.tir.visit import substitute


@dataclass(frozen=True, slots=True)
class Options:
    """The arguments of `@T.prim_func(...)`. `private` and `s_tir` make no difference here."""

    name: str | None = None  # for a name that Python cannot spell
    root: bool = True  # whether blocks get a root block around them
    check_well_formed: bool = True
    private: bool = False
    s_tir: bool = True


@dataclass(slots=True)
class _Header:
    """What the lines directly inside a block say about the block itself."""

    axes: list[Axis] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    values: dict[Var, Expr] = field(default_factory=dict)  # of its axes and bindings

    def outside(self, expr: Expr) -> Expr:
        """`expr` in terms of what is defined before the block starts."""
        return substitute(expr, self.values)


@dataclass(slots=True)
class _Suite:
    """An indented run of lines. A binding among them is a function that wraps the rest."""

    header: _Header | None
    items: list[tuple[ast.stmt, Stmt | Callable[[Stmt], Stmt]]] = field(default_factory=list)


def parse_function(node: ast.FunctionDef, evaluator: Evaluator, options: Options) -> PrimFunc:
    with evaluator.scope():
        return _Parser(evaluator).function(node, options)


class _Parser:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._evaluate = evaluator, evaluator.evaluate
        self._signature = Signature(evaluator)
        self._attrs: dict[str, Any] = {}
        self._loops: dict[Expr, tuple[Var, forms.Span]] = {}  # by the value that the script sees
        self._lines: dict[Stmt | None, ast.stmt] = {}
        self._suite = _Suite(None)
        self._line: ast.stmt

    def function(self, node: ast.FunctionDef, options: Options) -> PrimFunc:
        try:
            self._signature.read(node)
            header = _Header()
            body = self._body(node.body, header)
            if header.axes or header.fields or (options.root and needs_root(body)):
                body = Block("root", tuple(header.axes), body, **header.fields)
            name = node.name if options.name is None else str(options.name)
            func = PrimFunc(tuple(self._signature.params), body, self._attrs, name)
            if options.check_well_formed:
                verify(func)
        except MalformedError as error:
            raise self._evaluator.located(self._lines.get(error.stmt, node), error) from None
        except (ScriptError, RecursionError) as error:
            raise self._evaluator.located(node, error) from error.__cause__
        return func

    def _body(self, nodes: Sequence[ast.stmt], header: _Header | None = None) -> Stmt:
        outer, line, self._suite = self._suite, getattr(self, "_line", nodes[0]), _Suite(header)
        with self._evaluator.scope():
            self._statements(nodes)
        items, self._suite, self._line = self._suite.items, outer, line
        rest: list[Stmt] = []  # backwards
        for node, item in reversed(items):
            rest = [*rest, item] if isinstance(item, Stmt) else [item(seq(reversed(rest)))]
            self._lines[rest[-1]] = node
        return seq(reversed(rest))

    def _statements(self, nodes: Sequence[ast.stmt]) -> None:
        for self._line in nodes:
            node = self._line
            try:
                self._statement(node)
            except LocatedError:
                raise
            except Exception as error:
                raise self._evaluator.located(node, error) from None

    def _emit(self, item: Stmt | Callable[[Stmt], Stmt]) -> None:
        self._suite.items.append((self._line, item))

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=[target], value=value):
                self._assign(target, self._evaluate(value))
            case ast.AugAssign(target, op, value):
                old, operand = self._evaluate(target), self._evaluate(value)
                self._assign(target, self._evaluator.operate(op, old, operand))
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                if not isinstance(kind := self._evaluate(annotation), ScalarType):
                    raise ScriptError("the type of a binding must be a dtype, such as T.float32")
                self._assign(target, forms.Binding(cast(self._evaluate(value), kind.dtype)))
            case ast.For(orelse=[]):
                self._for(node)
            case ast.With():
                self._with(node.items, node.body)
            case ast.If():
                self._if(node)
            case ast.While(test, body, orelse=[]):
                self._emit(While(cast(self._evaluate(test), BOOL), self._body(body)))
            case ast.Assert(test, message):
                text = str(self._evaluate(message)) if message else ast.unparse(test)
                if (condition := self._evaluate(test)) is not True:
                    check = Call("require", (ZERO, cast(condition, BOOL)), ZERO.dtype, text)
                    self._emit(Evaluate(check))
            case ast.Pass() | ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(value):
                self._effect(self._evaluate(value))
            case _:
                raise ScriptError("a script cannot contain this kind of statement")

    def _effect(self, value: Any) -> None:
        match value:
            case Stmt():
                self._emit(value)
            case Expr():
                self._emit(Evaluate(value))
            case forms.AttrHeader():
                self._emit(partial(Attr, value.key, value.value))
            case forms.Declaration("attrs", attrs):
                self._attrs.update(attrs)
            case forms.Declaration("annotations", annotations):
                self._header().fields.setdefault("annotations", {}).update(annotations)
            case forms.Declaration("predicate", condition):
                header = self._header()
                condition, before = header.outside(condition), header.fields.get("predicate", TRUE)
                both = condition if before is TRUE else binary("and", before, condition)
                header.fields["predicate"] = both
            case forms.Declaration(name, regions):
                self._set(name, regions)
            case _:
                raise ScriptError("this line does nothing; is a `with`, `for` or `name =` missing?")

    def _header(self) -> _Header:
        if self._suite.header is None:
            raise ScriptError("this belongs directly inside a `with T.block(...)`")
        return self._suite.header

    def _set(self, name: str, value: Any) -> None:
        if name in self._header().fields:
            raise ScriptError(f"the block already has a T.{name}")
        self._header().fields[name] = value

    def _assign(self, targets: ast.expr, values: Any) -> None:
        pairs = list(self._evaluator.unpack(targets, values))
        stores = [target for target, _ in pairs if isinstance(target, ast.Subscript)]
        if stores and len(pairs) > 1:  # as in Python, every value is read before any is stored
            pairs = [(target, self._let("value", as_expr(value))) for target, value in pairs]
        for target, value in pairs:
            if isinstance(target, ast.Subscript):
                if not isinstance(view := self._evaluate(target.value), View):
                    raise ScriptError("only the cells of a buffer can be assigned")
                self._emit(view.store(self._evaluate(target.slice), value))
            else:
                name = self._evaluator.name_of(target)
                self._evaluator.names[name] = self._define(name, value)

    def _define(self, name: str, value: Any) -> Any:
        """Act on `name = value`, and return what the name then means."""
        match value:
            case forms.NewAxis():
                return self._axis(name, value)
            case forms.Match():
                return self._signature.match(name, value)
            case forms.Allocation():
                view = self._signature.declare(name, value.type)
                self._emit(partial(Allocate, view.buffer))
                return view
            case Var(name=""):
                return self._signature.size_variable(name, value)
            case list() | tuple() if any(isinstance(item, forms.NewAxis) for item in value):
                return [self._define(f"{name}{at}", item) for at, item in enumerate(value)]
        self._check_not_mutated(name)
        match value:
            case forms.Constant():
                return value.value
            case forms.Binding():
                return self._let(name, as_expr(value.value))
            case Expr() if not isinstance(value, Var | Const):
                return self._let(name, value)
        return value

    def _check_not_mutated(self, name: str) -> None:
        own, *outer = self._evaluator.names.maps
        if name not in own and any(name in names for names in outer):
            raise ScriptError(
                f"`{name}` is bound outside this suite, and a binding cannot change; "
                "use another name, or keep the value in a buffer"
            )

    def _let(self, name: str, value: Expr) -> Var:
        var = Var(name, value.dtype)
        self._emit(partial(Let, var, value))
        if header := self._suite.header:
            header.values[var] = header.outside(value)
        return var

    def _axis(self, name: str, axis: forms.NewAxis) -> Expr:
        header, var = self._header(), Var(name)
        if span := axis.span:
            value = axis.value - span.start
        elif axis.value in self._loops:
            value, span = self._loops[axis.value]
        else:
            raise ScriptError(f"T.axis.remap takes loop variables, and `{axis.value}` is not one")
        value = header.values[var] = header.outside(value)
        header.axes.append(Axis(var, header.outside(span.extent), axis.kind, value))
        return span.at(var)

    def _for(self, node: ast.For) -> None:
        if not isinstance(loops := self._evaluator.loops(node.iter), forms.Loops):
            raise self._evaluator.source.error(
                node.iter, "a loop runs over range(...), T.grid(...), T.serial(...) or the like"
            )
        outer, nest = dict(self._loops), []

        def bind(name: str, span: forms.Span) -> Expr:
            nest.append((var := Var(name), span.extent))
            self._loops[span.at(var)] = var, span
            return span.at(var)

        with self._evaluator.scope():
            spans = loops.spans[0] if len(loops.spans) == 1 else loops.spans
            for target, part in self._evaluator.unpack(node.target, spans):
                name = self._evaluator.name_of(target)
                self._evaluator.names[name] = (
                    [bind(f"{name}{at}", span) for at, span in enumerate(part)]
                    if isinstance(part, list)
                    else bind(name, part)
                )
            body = self._body(node.body)
        self._loops = outer
        for var, extent in reversed(nest):
            body = For(var, extent, body, loops.kind, loops.annotations, loops.thread)
        self._emit(body)

    def _if(self, node: ast.If) -> None:
        if not isinstance(condition := self._evaluate(node.test), Expr):
            self._statements(node.body if condition else node.orelse)
            return
        body = self._body(node.body)
        self._emit(
            If(cast(condition, BOOL), body, self._body(node.orelse) if node.orelse else None)
        )

    def _with(self, items: Sequence[ast.withitem], nodes: list[ast.stmt]) -> None:
        if len(items) > 1:
            nodes = [ast.copy_location(ast.With(list(items[1:]), nodes), self._line)]
        value, target = self._evaluate(items[0].context_expr), items[0].optional_vars
        match value:
            case forms.BlockHeader() if not target:
                header = _Header()
                body = self._body(nodes, header)
                self._emit(Block(value.name, tuple(header.axes), body, **header.fields))
            case forms.InitHeader() if not target:
                self._set("init", self._body(nodes))
            case forms.AttrHeader() if not target:
                self._emit(Attr(value.key, value.value, self._body(nodes)))
            case forms.Allocation() | forms.Binding() if target:  # as if it began the suite
                binding = ast.copy_location(ast.Assign([target], ast.Constant(value)), self._line)  # type: ignore[arg-type]
                self._emit(self._body([binding, *nodes]))
            case _:
                raise ScriptError(
                    "`with` takes T.block(name), T.init(), T.attr(...), "
                    "T.alloc_buffer(...) as a name, or T.LetStmt(value) as a name"
                )
