"""Turning the statements of a function's syntax tree into TIR."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import ProgramError, ScriptError
from tilewright.script import forms
from tilewright.script.binder import Binder, OpenLoops
from tilewright.script.evaluator import Evaluator
from tilewright.script.macros import MacroCall
from tilewright.script.signature import Signature
from tilewright.script.source import LocatedError
from tilewright.script.suite import Header, Suite
from tilewright.script.views import View
from tilewright.tir.access import accesses
from tilewright.tir.dtypes import BOOL
from tilewright.tir.expr import TRUE, ZERO, Buffer, Call, Expr, Var
from tilewright.tir.folding import binary, cast
from tilewright.tir.headroom import headroom
from tilewright.tir.printer import needs_root
from tilewright.tir.stmt import (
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
class _Options:
    """The arguments of `@T.prim_func(...)`. `private` and `s_tir` make no difference here."""

    name: str | None = None  # for a name that Python cannot spell
    root: bool = True  # whether blocks get a root block around them
    check_well_formed: bool = True
    private: bool = False
    s_tir: bool = True


@headroom
def parse_function(
    node: ast.FunctionDef, evaluator: Evaluator, options: Mapping[str, Any]
) -> PrimFunc:
    if unknown := options.keys() - _Options.__match_args__:
        raise evaluator.source.error(node, f"T.prim_func has no option `{min(unknown)}`")
    evaluator.ended.clear()
    try:
        with evaluator.scope():
            return _Parser(node, evaluator).function(node, _Options(**options))
    except LocatedError as error:  # the parser's own frames would bury the message
        raise ScriptError(str(error)) from error.__cause__


def expand(call: MacroCall) -> Stmt:
    """The statements of a macro that Python has called, with buffers and expressions."""
    macro = call.macro
    evaluator = Evaluator(macro.source, macro.outside, trusted=True)
    for name, value in call.arguments.items():
        evaluator.names[name] = View.whole(value) if isinstance(value, Buffer) else value
    return _Parser(macro.body[0], evaluator).body(macro.body)


class _Parser:
    def __init__(self, node: ast.stmt, evaluator: Evaluator) -> None:
        self._evaluator, self._evaluate = evaluator, evaluator.evaluate
        self._signature = Signature(evaluator)
        self._attrs: dict[str, Any] = {}
        self._loops: OpenLoops = {}
        self._lines: dict[Stmt | None, ast.stmt] = {}
        self._suite = Suite((), None, node)

    @property
    def _binder(self) -> Binder:
        return Binder(self._evaluator, self._signature, self._suite, self._loops)

    def function(self, node: ast.FunctionDef, options: _Options) -> PrimFunc:
        try:
            self._signature.read(node)
            header = Header()
            body = self.body(node.body, header)
            if header.axes or header.fields or (options.root and needs_root(body)):
                body = Block("root", tuple(header.axes), body, **header.fields)
            name = node.name if options.name is None else str(options.name)
            func = PrimFunc(tuple(self._signature.params), body, self._attrs, name)
            if options.check_well_formed:
                verify(func)
        except MalformedError as error:
            raise self._evaluator.located(self._lines.get(error.stmt, node), error) from None
        except (ProgramError, RecursionError) as error:
            raise self._evaluator.located(node, error) from error.__cause__
        return func

    def body(self, nodes: Sequence[ast.stmt], header: Header | None = None) -> Stmt:
        outer, self._suite = self._suite, Suite(nodes, header, nodes[0])
        with self._evaluator.scope():
            self._statements(nodes)
        items, self._suite = self._suite.items, outer
        rest: list[Stmt] = []  # backwards
        for node, item in reversed(items):
            if isinstance(item, Stmt):
                rest.append(item)
            else:
                rest = [item(seq(reversed(rest)))]
            self._lines.setdefault(rest[-1], node)
        return seq(reversed(rest))

    def _statements(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            self._suite.line = self._signature.line = node
            try:
                self._statement(node)
            except LocatedError:
                raise
            except Exception as error:
                raise self._evaluator.located(node, error) from None

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([target], value):
                self._binder.assign(target, self._evaluate(value))
            case ast.AugAssign(target, op, value):
                old, operand = self._evaluate(target), self._evaluate(value)
                self._binder.assign(target, self._evaluator.operate(op, old, operand))
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                self._binder.annotated(target, self._evaluate(annotation), self._evaluate(value))
            case ast.AnnAssign(target, annotation):
                self._binder.declared(self._evaluator.name_of(target), self._evaluate(annotation))
            case ast.For(orelse=[]):
                self._for(node)
            case ast.With():
                self._with(node.items, node.body)
            case ast.If():
                self._if(node)
            case ast.While(test, body, orelse=[]):
                self._suite.emit(While(cast(self._evaluate(test), BOOL), self.body(body)))
            case ast.Assert():
                self._assert(node)
            case ast.Pass() | ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(value):
                self._effect(self._evaluate(value))
            case ast.Break() | ast.Continue() | ast.Return():
                raise ScriptError(
                    "a script cannot leave a suite early; use `if`, or a `while` loop"
                )
            case _:
                raise ScriptError("a script cannot contain this kind of statement")

    def _assert(self, node: ast.Assert) -> None:
        match self._evaluate(node.msg) if node.msg else ast.unparse(node.test):
            case (str(), list(parts)):  # an error's kind, and its message in pieces
                text = "".join(parts)
            case message:
                text = str(message)
        if (condition := self._evaluate(node.test)) is not True:
            self._suite.emit(
                Evaluate(Call("require", (ZERO, cast(condition, BOOL)), ZERO.dtype, text))
            )

    def _effect(self, value: Any) -> None:
        match value:
            case Stmt():
                self._suite.emit(value)
            case Expr():
                self._suite.emit(Evaluate(value))
            case MacroCall():
                self._expand(value)
            case forms.AttrHeader():
                self._suite.emit(value.around)
            case forms.Declaration("attrs", attrs):
                self._attrs.update(attrs)
            case forms.Declaration("annotations", annotations):
                self._suite.block_header().fields.setdefault("annotations", {}).update(annotations)
            case forms.Declaration("predicate", condition):
                header = self._suite.block_header()
                condition, before = header.outside(condition), header.fields.get("predicate", TRUE)
                both = condition if before is TRUE else binary("and", before, condition)
                header.fields["predicate"] = both
            case forms.Declaration(name, regions):
                self._suite.set_field(name, regions)
            case _:
                raise ScriptError("this line does nothing; is a `with`, `for` or `name =` missing?")

    def _expand(self, call: MacroCall) -> None:
        lines, self._lines = self._lines, {}  # the macro's lines belong to another text
        with call.entered(self._evaluator):
            self._suite.emit(self.body(call.macro.body))
        self._lines = lines

    def _for(self, node: ast.For) -> None:
        if not isinstance(loops := self._evaluator.loops(node.iter), forms.Loops):
            raise self._evaluator.source.error(
                node.iter, "a loop runs over range(...), T.grid(...), T.serial(...) or the like"
            )
        outer, nest = dict(self._loops), []
        loaded: dict[Var, Expr] = {}  # starts that come from memory, which the body might change

        def bind(name: str, span: forms.Span) -> Expr:
            if span.start.buffers:
                loaded[start := Var(f"{name}_start")] = span.start
                span = replace(span, start=start)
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
            body = self.body(node.body)
        self._loops = outer
        for var, extent in reversed(nest):
            body = For(var, extent, body, loops.kind, loops.annotations, loops.thread)
        for var, start in loaded.items():
            changes = any(each.writes and each.buffer in start.buffers for each in accesses(body))
            body = Let(var, start, body) if changes else substitute(body, {var: start})
        self._suite.emit(body)

    def _if(self, node: ast.If) -> None:
        if not isinstance(condition := self._evaluate(node.test), Expr):
            self._statements(node.body if condition else node.orelse)
            return
        body, otherwise = self.body(node.body), self.body(node.orelse) if node.orelse else None
        self._suite.emit(If(cast(condition, BOOL), body, otherwise))

    def _with(self, items: Sequence[ast.withitem], nodes: list[ast.stmt]) -> None:
        line = self._suite.line
        if len(items) > 1:
            nodes = [ast.copy_location(ast.With(list(items[1:]), nodes), line)]
        value, target = self._evaluate(items[0].context_expr), items[0].optional_vars
        match value:
            case forms.BlockHeader() if not target:
                header = Header()
                body = self.body(nodes, header)
                self._suite.emit(Block(value.name, tuple(header.axes), body, **header.fields))
            case forms.InitHeader() if not target:
                self._suite.set_field("init", self.body(nodes))
            case forms.AttrHeader() if not target:
                self._suite.emit(value.around(self.body(nodes)))
            case forms.Allocation() | forms.Binding() if target:  # as if it began the suite
                binding = ast.copy_location(ast.Assign([target], items[0].context_expr), line)
                self._suite.emit(self.body([binding, *nodes]))
            case _:
                raise ScriptError(
                    "`with` takes T.block(name), T.init(), T.attr(...), "
                    "T.alloc_buffer(...) as a name, or T.LetStmt(value) as a name"
                )
