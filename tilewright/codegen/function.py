"""Statements and whole functions as LLVM IR."""

from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any

from tilewright.codegen.arithmetic import from_memory, number
from tilewright.codegen.builder import Builder, ModuleText, Value, loop_metadata
from tilewright.codegen.expressions import THREADS, ExprEmitter
from tilewright.codegen.foreign import call_intrinsic
from tilewright.codegen.spelling import quoted, stored_as, type_of
from tilewright.errors import ProgramError
from tilewright.runtime.abi import PARALLEL_FOR, entry_symbol, function_symbol
from tilewright.target import Target
from tilewright.tir import (
    Address,
    Allocate,
    Analyzer,
    Attr,
    Buffer,
    Call,
    Const,
    Evaluate,
    For,
    If,
    Let,
    LoopKind,
    PrimFunc,
    Seq,
    Stmt,
    Store,
    Var,
    While,
    dtypes,
)
from tilewright.tir.dependence import buffers_within
from tilewright.tir.dtypes import INDEX
from tilewright.tir.expr import OUTSIDE_WORLD
from tilewright.tir.facts import is_index
from tilewright.tir.folding import cast
from tilewright.tir.visit import (
    expressions,
    find_all,
    is_straight,
    subexpressions,
    used_buffers,
    used_vars,
    walk,
)

LOOP_HINT = "llvm.loop."
_FLAG_HINTS = ("disable", "full", "unroll.enable", "mustprogress", "disable_nonforced")


def emit_module(
    functions: Mapping[str, PrimFunc], target: Target, entries: Iterable[str], apart: bool = False
) -> str:
    """LLVM IR for lowered functions. Those in `entries` can be called as `runtime/abi.py` says.

    With `apart`, LLVM is told that buffers do not overlap, which its own vectorizers need to know.
    """
    module = ModuleText(target)
    apart = apart and not any(map(_may_share_a_buffer, sibling_calls(functions)))
    for name, func in functions.items():
        emit_function(module, name, func, "internal", apart)
    for name in entries:
        emit_entry(module, name, functions[name])
    return str(module)


def emit_function(
    module: ModuleText, name: str, func: PrimFunc, linkage: str, apart: bool = False
) -> None:
    emitter = FunctionEmitter(module, function_symbol(name), Analyzer.of(func), apart)
    parameters = [emitter.out.fresh(_type(item)) for item in (*func.params, *func.sizes)]
    for item, value in zip((*func.params, *func.sizes), parameters, strict=True):
        emitter.out.remember(item, value)
    emitter.assume_apart(func.body)
    emitter.emit(func.body)
    emitter.out.finish(emitter.symbol, [THREADS, *parameters], linkage)


def sibling_calls(functions: Mapping[str, PrimFunc]) -> list[Call]:
    return [
        part
        for func in functions.values()
        for stmt in walk(func.body)
        for expr in expressions(stmt)
        if OUTSIDE_WORLD in expr.buffers
        for part in subexpressions(expr)
        if isinstance(part, Call) and part.op == "kernel"
    ]


def _may_share_a_buffer(call: Call) -> bool:
    """Even in separate halves: once the callee is inlined, its promise covers whole buffers."""
    handles = [operand for operand in call.operands if operand.dtype == dtypes.HANDLE]
    return len({x.buffer for x in handles if isinstance(x, Address)}) < len(handles)


def _type(item: Buffer | Var) -> str:
    return "ptr" if isinstance(item, Buffer) else type_of(item.dtype)


def emit_entry(module: ModuleText, name: str, func: PrimFunc) -> None:
    out, slots = Builder(module), Value("ptr", "%slots")
    arguments = [THREADS]
    for place, item in enumerate((*func.params, *func.sizes)):
        dtype = dtypes.HANDLE if isinstance(item, Buffer) else item.dtype
        slot = out.pure("ptr", f"getelementptr i64, {slots}, i64 {place}")
        type = type_of(stored_as(dtype))
        arguments.append(from_memory(out, out.here(type, f"load {type}, {slot}"), dtype))
    out.call_sibling(function_symbol(name), arguments)
    out.finish(entry_symbol(name), [THREADS, slots])


class FunctionEmitter(ExprEmitter):
    def __init__(
        self, module: ModuleText, symbol: str, analyzer: Analyzer, apart: bool = False
    ) -> None:
        super().__init__(Builder(module), analyzer)
        self.symbol = symbol
        self._tasks, self._apart = 0, apart

    def assume_apart(self, body: Stmt) -> None:
        """Of the buffers that have memory by now, and that meet in an innermost loop."""
        loops = (x for x in find_all(body, For) if is_straight(x.body)) if self._apart else ()
        known, pairs = self.out.known, dict[str, None]()
        for loop in loops:
            reads, writes = buffers_within(loop)
            for a, b in product(writes, reads | writes):
                if a is not b and a in known and b in known:
                    pairs[f'"separate_storage"({known[a]}, {known[b]})'] = None
        for pair in pairs:
            self.out.effect(f"call void @llvm.assume(i1 true) [{pair}]")

    def emit(self, stmt: Stmt) -> None:
        self.forget_memory(OUTSIDE_WORLD)  # each statement makes its own calls
        _HANDLERS[type(stmt)](self, stmt)

    def _sequence(self, stmt: Seq) -> None:
        for part in stmt.stmts:
            self.emit(part)

    def _store(self, stmt: Store) -> None:
        cell = stmt.cell
        self.memory.store(cell, self.value(cast(stmt.value, cell.dtype)), self.mask(cell.dtype))
        self.forget_memory(stmt.buffer)

    def _let(self, stmt: Let) -> None:
        value, outside = self.value(stmt.value), self.analyzer
        if is_index(stmt.value) and outside.bounds(stmt.value)[0] >= 0:
            self.analyzer = outside.with_sizes([stmt.var])
        with self.out.scope():  # the copies of an unrolled loop give one variable many values
            self.out.remember(stmt.var, self.out.pinned(value))
            self.emit(stmt.body)
        self.analyzer = outside

    def _allocate(self, stmt: Allocate) -> None:
        with self.out.scope():
            self.memory.allocate(stmt.buffer)
            self.emit(stmt.body)
        self.forget_memory(stmt.buffer)

    def _evaluate(self, stmt: Evaluate) -> None:
        call = stmt.value
        if not (isinstance(call, Call) and call.op == "llvm"):
            self.value(call)
            return
        # An intrinsic that is called for its effect returns nothing.
        call_intrinsic(self.out, call, [self.value(operand) for operand in call.operands], "void")
        handles = [operand for operand in call.operands if operand.dtype == dtypes.HANDLE]
        if not all(isinstance(handle, Address) and not handle.writable for handle in handles):
            self.forget_memory()

    def _if(self, stmt: If) -> None:
        out, condition = self.out, self.value(stmt.condition)
        sides = [stmt.body, stmt.otherwise] if stmt.otherwise else [stmt.body]
        if condition.type != "i1":
            for place, side in enumerate(sides):
                with self.masked(condition, inverted=place == 1):
                    self.emit(side)
            return
        starts, after = [out.new_block() for _ in sides], out.new_block()
        out.branch(condition, starts[0], starts[1] if stmt.otherwise else after)
        for start, side in zip(starts, sides, strict=True):
            with out.scope(start):
                self.emit(side)
                out.jump(after)
        out.continue_in(after)

    def _while(self, stmt: While) -> None:
        out = self.out
        test, body, after = out.new_block(), out.new_block(), out.new_block()
        self.forget_memory()
        out.jump(test)
        with out.scope(test):
            out.branch(self.value(stmt.condition), body, after)
            out.continue_in(body)
            self.emit(stmt.body)
            out.jump(test)
        out.continue_in(after)

    def _for(self, loop: For) -> None:
        if loop.kind is LoopKind.PARALLEL:
            self._parallel(loop)
        else:
            self._loop(loop, number(0, INDEX), self.value(loop.extent))

    def _loop(self, loop: For, begin: Value, end: Value) -> None:
        out, outside = self.out, self.analyzer
        before, start, after = out.block, out.new_block(), out.new_block()
        if loop.kind is LoopKind.PARALLEL or outside.bounds(loop.extent)[0] > 0:
            out.jump(start)
        else:
            out.branch(out.binary("icmp slt", begin, end, "i1"), start, after)
        self.forget_memory()
        self.analyzer = outside.bind(loop.var, loop.extent)
        with out.scope(start):
            counter = out.remember(loop.var, out.fresh("i64"))
            self.emit(loop.body)
            following = out.here("i64", f"add nuw nsw {counter}, 1")
            incoming = f"[{begin.name}, %{before.label}], [{following.name}, %{out.block.label}]"
            start.lines.insert(0, f"{counter.name} = phi i64 {incoming}")
            more = out.here("i1", f"icmp ne {following}, {end.name}")
            out.branch(more, start, after, loop_metadata(out.module, _hints(loop)))
        self.analyzer = outside
        out.continue_in(after)

    def _parallel(self, loop: For) -> None:
        """Move the loop into a task function, which the pool calls on ranges of its iterations."""
        out, buffers = self.out, used_buffers(loop.body)
        shapes = {var for buffer in buffers for extent in buffer.shape for var in extent.vars}
        needed = buffers | shapes | used_vars(loop.body)
        captured = [item for item in needed if item in out.known]
        captured.sort(key=lambda item: int(out.known[item].name.removeprefix("%v")))  # by age
        layout = "{" + ", ".join(["i64", *map(_type, captured)]) + "}"

        self._tasks += 1
        task = FunctionEmitter(
            out.module, f"{self.symbol}.task{self._tasks}", self.analyzer, self._apart
        )
        shared, begin, end = Value("ptr", "%closure"), Value("i64", "%begin"), Value("i64", "%end")
        closure = out.stack_slot(layout)
        out.effect(f"store {THREADS}, {closure}")
        task.out.effect(f"{THREADS.name} = load i64, {shared}")
        for place, item in enumerate(captured, start=1):
            out.effect(f"store {out.known[item]}, {_field(out, layout, closure, place)}")
            source = _field(task.out, layout, shared, place)
            task.out.remember(item, task.out.here(_type(item), f"load {_type(item)}, {source}"))
        task.assume_apart(loop)
        task._loop(loop, begin, end)
        task.out.finish(task.symbol, [shared, begin, end], "internal")

        function = Value("ptr", f"@{quoted(task.symbol)}")
        operands = [THREADS, function, closure, self.value(loop.extent)]
        out.pass_on_failure(out.call("ptr", PARALLEL_FOR, operands))
        self.forget_memory()


def _field(out: Builder, layout: str, record: Value, place: int) -> Value:
    return out.pure("ptr", f"getelementptr {layout}, {record}, i32 0, i32 {place}")


def _hints(loop: For) -> dict[str, int | None]:
    """The loop's `llvm.loop.*` annotations. A flag that is set has no value."""
    hints: dict[str, int | None] = {}
    for key, value in loop.annotations.items():
        if key.startswith(LOOP_HINT):
            if not isinstance(value, int | Const):
                raise ProgramError(f"the annotation {key} must be an integer or a bool")
            if not key.endswith(_FLAG_HINTS):
                hints[key] = int(value)
            elif value:
                hints[key] = None
    return hints


_HANDLERS: dict[type, Callable[[FunctionEmitter, Any], object]] = {
    Seq: FunctionEmitter._sequence,
    Store: FunctionEmitter._store,
    Let: FunctionEmitter._let,
    Allocate: FunctionEmitter._allocate,
    Evaluate: FunctionEmitter._evaluate,
    Attr: lambda emitter, stmt: emitter.emit(stmt.body),
    If: FunctionEmitter._if,
    While: FunctionEmitter._while,
    For: FunctionEmitter._for,
}
