"""Writing LLVM functions as text, which is many times quicker than building `llvmlite.ir`."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.codegen.spelling import quoted
from tilewright.target import Target


@dataclass(slots=True)
class Value:
    """An LLVM value, and the depth of the outermost scope in which it can be used."""

    type: str
    name: str
    depth: int = 0

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass(slots=True)
class BasicBlock:
    label: str
    lines: list[str] = field(default_factory=list)
    end: str = ""


@dataclass(slots=True)
class _Scope:
    block: BasicBlock  # where its code goes; for an outer scope, just before the inner one starts
    keys: list[Hashable] = field(default_factory=list)


class ModuleText:
    """The parts of one LLVM module."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.definitions: list[str] = []
        self.declarations: dict[str, str] = {}
        self.metadata: list[str] = []
        self._messages: dict[str, str] = {}

    def message(self, text: str) -> Value:
        """The address of a C string."""
        return Value("ptr", self._messages.setdefault(text, f"@message.{len(self._messages)}"))

    def node(self, contents: str) -> str:
        """A new metadata node, in which `{self}` stands for its own name."""
        name = f"!{len(self.metadata)}"
        self.metadata.append(f"{name} = {contents.replace('{self}', name, 1)}")
        return name

    def __str__(self) -> str:
        strings = []
        for text, name in self._messages.items():
            size = len(text.encode(errors="backslashreplace")) + 1
            strings.append(f"{name} = private constant [{size} x i8] c{quoted(text + chr(0))}")
        width = self.target.vector_bytes * 8
        attributes = (
            f'attributes #0 = {{ nounwind "tune-cpu"={quoted(self.target.cpu)} '
            f'"prefer-vector-width"="{width}" }}'
        )
        header = f"target triple = {quoted(self.target.triple)}"
        parts = [header, *strings, *filter(None, self.declarations.values()), *self.definitions]
        return "\n".join([*parts, attributes, *self.metadata, ""])


class Builder:
    """One function that returns a status: null, or the address of a message.

    An instruction with no effects goes to the outermost scope where its operands exist, and is
    written once. So loops come out with their invariants hoisted, without LLVM's optimizer.
    """

    def __init__(self, module: ModuleText) -> None:
        self.module = module
        self.known: dict[Hashable, Value] = {}
        self._numbers = itertools.count()
        self._entry = BasicBlock("entry")
        self._exit = BasicBlock("exit")
        self._blocks = [self._entry]
        self._scopes = [_Scope(self._entry)]
        self._statuses: list[str] = []

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def block(self) -> BasicBlock:
        return self._scopes[-1].block

    def fresh(self, type: str) -> Value:
        return Value(type, f"%v{next(self._numbers)}", self.depth)

    def remember(self, key: Hashable, value: Value) -> Value:
        """Keep `value` in `known` until its scope ends."""
        self.known[key] = value
        self._scopes[value.depth].keys.append(key)
        return value

    def pure(self, type: str, instruction: str, *operands: Value) -> Value:
        """The result of an instruction that neither touches memory nor can trap."""
        if (found := self.known.get(instruction)) is not None:
            return found
        depth = max([operand.depth for operand in operands], default=0)
        result = Value(type, f"%v{next(self._numbers)}", depth)
        self._scopes[depth].block.lines.append(f"{result.name} = {instruction}")
        return self.remember(instruction, result)

    def binary(self, opcode: str, a: Value, b: Value, type: str = "") -> Value:
        return self.pure(type or a.type, f"{opcode} {a.type} {a.name}, {b.name}", a, b)

    def convert(self, opcode: str, value: Value, type: str) -> Value:
        return (
            value if value.type == type else self.pure(type, f"{opcode} {value} to {type}", value)
        )

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        operands = condition, then, otherwise
        return self.pure(then.type, f"select {condition}, {then}, {otherwise}", *operands)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """As many lanes as `a` has, picked from those of `a` and then `b`."""
        order = ", ".join(f"i32 {pick}" for pick in picks)
        mixed = self.pure(a.type, f"shufflevector {a}, {b}, <{len(picks)} x i32> <{order}>", a, b)
        if "float" not in a.type or self.module.target.architecture == "s390x":  # LLVM would abort
            return mixed
        return self.intrinsic(a.type, "arithmetic.fence", mixed)

    def intrinsic(self, type: str, name: str, *operands: Value) -> Value:
        return self.pure(type, f"call {type} @llvm.{name}({_listed(operands)})", *operands)

    def here(self, type: str, instruction: str) -> Value:
        """The result of an instruction that must stay in its place."""
        result = self.fresh(type)
        self.effect(instruction if type == "void" else f"{result.name} = {instruction}")
        return result

    def pinned(self, value: Value) -> Value:
        """`value` under a new name, so that nothing computed from it outlives this scope."""
        return self.here(value.type, f"bitcast {value} to {value.type}")

    def effect(self, instruction: str) -> None:
        self._scopes[-1].block.lines.append(instruction)

    def call(self, type: str, symbol: str, operands: Sequence[Value]) -> Value:
        """Call a function by its symbol, which is declared unless this module defines it."""
        if not symbol.startswith("llvm."):  # LLVM declares its own
            types = ", ".join(operand.type for operand in operands)
            self.module.declarations.setdefault(
                symbol, f"declare {type} @{quoted(symbol)}({types})"
            )
        return self.here(type, f"call {type} @{quoted(symbol)}({_listed(operands)})")

    def call_sibling(self, symbol: str, operands: Sequence[Value]) -> None:
        """Call another function that returns a status, and fail if it does."""
        self.pass_on_failure(self.call("ptr", symbol, operands))

    def stack_slot(self, type: str, align: int = 8, initial: str = "") -> Value:
        slot = Value("ptr", self.fresh("ptr").name)
        setup = [f"store {type} {initial}, {slot}"] if initial else []
        self._entry.lines[:0] = [f"{slot.name} = alloca {type}, align {align}", *setup]
        return slot

    def free_on_exit(self, slot: Value) -> None:
        """However the function ends, free the memory whose address is then in `slot`."""
        self._scopes.append(_Scope(self._exit))
        self.call("void", "free", [self.here("ptr", f"load ptr, {slot}")])
        self._scopes.pop()

    def new_block(self) -> BasicBlock:
        return BasicBlock(f"b{next(self._numbers)}")

    def continue_in(self, block: BasicBlock) -> None:
        self._blocks.append(block)
        self._scopes[-1].block = block

    @contextmanager
    def scope(self, block: BasicBlock | None = None) -> Iterator[None]:
        """Code whose values are not available afterwards. It starts in `block`, if one is given."""
        self._scopes.append(_Scope(self.block))
        if block:
            self.continue_in(block)
        yield
        inner = self._scopes.pop()
        for key in inner.keys:
            self.known.pop(key, None)
        if not block:
            self._scopes[-1].block = inner.block

    def branch(
        self, condition: Value, then: BasicBlock, otherwise: BasicBlock, extra: str = ""
    ) -> None:
        self.block.end = f"br {condition}, label %{then.label}, label %{otherwise.label}{extra}"

    def jump(self, block: BasicBlock) -> None:
        self.block.end = f"br label %{block.label}"

    def fail_if(self, condition: Value, status: Value) -> None:
        self._statuses.append(f"[{status.name}, %{self.block.label}]")
        self.branch(condition, self._exit, after := self.new_block())
        self.continue_in(after)

    def pass_on_failure(self, status: Value) -> None:
        self.fail_if(self.binary("icmp ne", status, Value("ptr", "null"), "i1"), status)

    def finish(self, symbol: str, parameters: Sequence[Value], linkage: str = "") -> None:
        """Add the function to its module."""
        self._statuses.append(f"[null, %{self.block.label}]")
        self.jump(self._exit)
        self._exit.lines.insert(0, f"%status = phi ptr {', '.join(self._statuses)}")
        self._exit.end = "ret ptr %status"
        body = "\n".join(
            "\n  ".join([f"{block.label}:", *block.lines, block.end])
            for block in (*self._blocks, self._exit)
        )
        head = f"define {linkage} ptr @{quoted(symbol)}({_listed(parameters)}) #0"
        self.module.declarations[symbol] = ""
        self.module.definitions.append(f"{head} {{\n{body}\n}}")


def loop_metadata(module: ModuleText, hints: Mapping[str, int | None]) -> str:
    """What to append to a loop's back edge to give it `llvm.loop.*` hints."""
    nodes = []
    for key, value in hints.items():
        operand = "" if value is None else f", {'i1' if key.endswith('.enable') else 'i32'} {value}"
        nodes.append(module.node("!{!" + quoted(key) + operand + "}"))
    if not nodes:
        return ""
    return ", !llvm.loop " + module.node("distinct !{{self}, " + _listed(nodes) + "}")


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
