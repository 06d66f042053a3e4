"""A whole model's entry points, `plan` and `run`, as `runtime/call.py` calls them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

from tilewright.driver.routines import Routines
from tilewright.driver.waves import PARTS_PER_THREAD, in_parts
from tilewright.driver.weights import Weights
from tilewright.driver.workload import Workload
from tilewright.graph import Act, Demand, MemoryPlan, Program, Step, Value, Variant
from tilewright.graph.actions import Branch, Control, Define, Loop, Read
from tilewright.graph.memory import bytes_of
from tilewright.runtime.call import TALLIES
from tilewright.tir import (
    Address,
    Allocate,
    Buffer,
    Const,
    Evaluate,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    PrimFunc,
    Stmt,
    Store,
    Var,
    While,
    dtypes,
)
from tilewright.tir.expr import ONE, ZERO
from tilewright.tir.intrinsics import call_kernel
from tilewright.tir.linear import linear
from tilewright.tir.stmt import demand, seq
from tilewright.tir.visit import expr_rewriter, map_expressions, rewrite, substitute
from tilewright.tuner.selection import Selection
from tilewright.tuner.task import Task


def output_sizes(program: Program, planned: bool) -> list[Expr]:
    """The extents of outputs that no input has: those that `plan` gives, or the others."""
    extents = dict.fromkeys(extent for _, value in program.outputs for extent in value.shape)
    own = (e for e in extents if not isinstance(e, Const) and e not in program.given_sizes)
    return [extent for extent in own if program.is_planned(extent) is planned]


def plan_function(program: Program, memory: MemoryPlan) -> PrimFunc:
    values = [memory.total, *output_sizes(program, planned=True)]
    results = Buffer("results", [len(values)], "int64")
    stores = [Store(results, (Const(place),), value) for place, value in enumerate(values)]
    checks = [demand(*check) for check in program.checks]
    return PrimFunc((results, *program.sizes), seq([*checks, *stores]))


def _variant(workload: Workload, selections: Mapping[Task, Selection], step: Step) -> Variant:
    task = workload.task_of[step]
    return step.variants[task.kernels.index(selections[task].kernel)]


class RunWriter:
    """Writes `run`: a call for each step, with the actions and checks between them.

    A kernel is `lowered` when it is first called. Whatever `run` calls goes to `define` at once.
    A size that an action gives lives in a row of the `frame`, beside a cell for its next value.
    """

    def __init__(
        self,
        workload: Workload,
        selections: Mapping[Task, Selection],
        memory: MemoryPlan,
        weights: Weights,
        lowered: Callable[[Task], PrimFunc],
        define: Callable[[str, PrimFunc], object],
    ) -> None:
        self._workload, self._selections = workload, selections
        self._memory, self._weights = memory, weights
        self._lowered, self._define = lowered, define
        program = workload.program
        arrays = [*program.inputs, *(value for _, value in program.outputs)]
        self._own = {x: Buffer(x.name, [0], "int64") for x in arrays}
        self._arena = Buffer("arena", [0], "uint8")
        self._blocks = Buffer("blocks", [memory.block_count, 2], dtypes.HANDLE)
        self._tallies = Buffer("tallies", [len(program.steps) + 2, TALLIES], "int64")
        self._profiling = Var("profiling")
        self._numbers = {step: number for number, step in enumerate(program.steps)}
        self._routines = Routines()
        self._defined: set[str] = set()
        self._outer: dict[Value, Value] = {}  # what the inputs of bodies stand for
        actions = [part.action for part in program.all_parts() if isinstance(part, Act)]
        self._frame = Buffer("frame", [sum(len(action.sizes) for action in actions), 2], "int64")
        self._cells: dict[Expr, Load] = {}
        varying = dict.fromkeys(offset for offset in memory.offsets.values() if offset.vars)
        self._starts = Buffer("starts", [len(varying)], "int64")
        self._start_of = {offset: self._starts[place] for place, offset in enumerate(varying)}

    def write(self) -> PrimFunc:
        program = self._workload.program
        body = seq([self._lap(None), self._program(program), *self._reports(program)])
        if self._start_of:
            body = Allocate(self._starts, seq([*self._find_starts(), body]))
        if self._cells:
            load = expr_rewriter(lambda e: self._cells.get(e, e), within=lambda e: e.vars)
            body = Allocate(self._frame, rewrite(body, lambda stmt: map_expressions(stmt, load)))
        buffers = [self._weights.table, self._arena, self._blocks, self._tallies]
        params: list[Buffer | Var] = [*self._own.values(), *program.sizes, *buffers]
        for name, routine in self._routines.functions.items():
            self._define(name, routine)
        return PrimFunc((*params, self._profiling), body)

    def _program(self, program: Program) -> Stmt:
        body: list[Stmt] = []
        for wave in program.waves():
            if isinstance(wave, list):
                body += self._wave(wave)
            elif isinstance(wave, Demand):
                body.append(demand(wave.condition, wave.message))
            else:
                body += self._act(wave)
        return seq(body)

    def _reports(self, program: Program) -> Iterator[Stmt]:
        """Tell the caller the address and the shape of each output that is in a block."""
        for _, value in program.outputs:
            if value in self._memory.blocks:
                record = self._own[value]
                yield self._routines.copy(
                    Address(record, [ZERO]), ZERO, self._block(value), Const(8)
                )
                for place, extent in enumerate(value.shape, start=1):
                    yield Store(record, (Const(place),), extent)

    # Memory

    def _find_starts(self) -> Iterator[Stmt]:
        """Each offset in the arena from the one before: written out, it sums all earlier slots."""
        for (last, known), (offset, cell) in pairwise([(ZERO, ZERO), *self._start_of.items()]):
            yield Store(self._starts, cell.operands, known + (linear(offset) - linear(last)).expr())

    def _block(self, value: Value | None) -> Expr:
        """The entry in the table of a value's block, or of the spare one."""
        number = self._memory.block_count - 1 if value is None else self._memory.blocks[value]
        return Address(self._blocks, [Const(number), ZERO])

    def _address(self, value: Value) -> Expr:
        while value in self._outer:
            value = self._outer[value]
        if value in self._memory.blocks:
            return self._blocks[self._memory.blocks[value], 0]
        if value in self._own:
            return Address(self._own[value], [ZERO])
        if value.is_constant:
            plain = Buffer(value.name, value.shape, value.dtype)
            return self._weights.address(value, plain, plain, ())
        offset = self._memory.offsets[value]
        return Address(self._arena, [self._start_of.get(offset, offset)])

    # Steps

    def _wave(self, wave: Sequence[Step]) -> Iterator[Stmt]:
        for step in wave:
            if step.result in self._memory.blocks:
                yield self._routines.reserve(self._block(step.result), bytes_of(step.result))
        names = {step: self._workload.task_of[step].name for step in wave}
        kernels = {step: self._lowered(self._workload.task_of[step]) for step in wave}
        parts = {step: form for step, kernel in kernels.items() if (form := in_parts(kernel))}
        if len(parts) < 2:
            parts = {}
        timed = []
        for step, name in names.items():
            if step in parts:
                self._define_once(f"{name}.part", parts[step])
                timed += [self._side_by_side([step]), self._lap(step)]
            else:
                self._define_once(name, kernels[step])
                timed += [self._call(step, name), self._lap(step)]
        if parts:
            alone = [self._call(step, name) for step, name in names.items() if step not in parts]
            yield If(self._profiling != 0, seq(timed), seq([*alone, self._side_by_side([*parts])]))
        else:
            yield from timed

    def _define_once(self, name: str, func: PrimFunc) -> None:
        if name not in self._defined:
            self._defined.add(name)
            self._define(name, func)

    def _lap(self, step: Step | None) -> Stmt:
        """When profiling, add the time since the last lap to a step's tallies, and its work."""
        spare, clock = len(self._numbers), len(self._numbers) + 1
        work: Sequence[Expr] = ZERO, ZERO
        if step is not None:
            task = self._workload.task_of[step]
            variant = _variant(self._workload, self._selections, step)
            own = (variant.size_values[var] for var in variant.func.variables)
            kernel = self._selections[task].kernel
            sizes = dict(zip(kernel.func.variables, own, strict=True))
            work = [substitute(amount, sizes) for amount in kernel.work]
        row = spare if step is None else self._numbers[step]
        rows = (Address(self._tallies, [Const(number), ZERO]) for number in (row, clock))
        return If(self._profiling != 0, self._routines.lap(*rows, *work))

    def _side_by_side(self, steps: Sequence[Step]) -> Stmt:
        part, parts = Var("part"), Const(PARTS_PER_THREAD * self._workload.context.threads)
        calls = (
            self._call(s, f"{self._workload.task_of[s].name}.part", part, parts) for s in steps
        )
        return For(part, parts, seq(calls), LoopKind.PARALLEL)

    def _call(self, step: Step, name: str, *extra: Expr) -> Stmt:
        variant = _variant(self._workload, self._selections, step)
        sch = self._selections[self._workload.task_of[step]].schedule
        values, arguments = iter(variant.arguments), []
        for place, param in enumerate(variant.func.params):
            if isinstance(param, Var):
                arguments.append(variant.size_values[param])
            elif (value := next(values)).is_constant:
                layouts = sch.parameter_layouts.get(place, ())
                packed = sch.func.buffers[place]
                arguments.append(self._weights.address(value, param, packed, layouts))
            else:
                arguments.append(self._address(value))
        sizes = (variant.size_values[size] for size in variant.func.sizes)
        return Evaluate(call_kernel(name, *arguments, *extra, *sizes))

    # Actions

    def _act(self, act: Act) -> Iterator[Stmt]:
        action, first = act.action, len(self._cells)
        for place, size in enumerate(action.sizes):
            at = (first + place // 2, place % 2) if isinstance(action, Read) else (first + place, 0)
            self._cells[size] = self._frame[at]
        for body in act.bodies:
            inputs = [x for x in body.inputs if x not in action.results]
            self._outer.update(zip(reversed(inputs), reversed(act.operands), strict=False))
        match action:
            case Read():
                (value,), sizes = act.operands, Address(self._frame, [Const(first), ZERO])
                count = Const(len(action.sizes) // 2)
                yield self._routines.read(value.dtype, self._address(value), sizes, count)
            case Define():
                yield from self._assign(action.sizes, action.formulas)
            case Branch():
                sides = (self._side(action, body, which) for which, body in enumerate(act.bodies))
                yield If(action.condition, *sides)
            case Loop():
                yield from self._loop(action, act)

    def _assign(self, sizes: Sequence[Var], values: Sequence[Expr]) -> Iterator[Stmt]:
        """Set sizes all at once, since the values may mention them."""
        rows = [self._cells[size].indices[0] for size in sizes]
        for row, value in zip(rows, values, strict=True):
            yield Store(self._frame, (row, ONE), value)
        for row in rows:
            yield Store(self._frame, (row, ZERO), self._frame[row, 1])

    def _side(self, action: Control, body: Program, which: int) -> Stmt:
        """A body, after which the action's results and sizes are what it gave."""
        code = [self._program(body)]
        for place, (result, (_, output)) in enumerate(
            zip(action.results, body.outputs, strict=True)
        ):
            block = self._block(result)
            if isinstance(action, Loop) and action.grows[place]:
                used, more = bytes_of(result), bytes_of(output)
                start, added = self._address(result), self._address(output)
                code.append(self._routines.grow(block, self._block(None), start, used, more))
                code.append(self._routines.copy(start, used, added, more))
            else:
                code.append(self._routines.trade(block, self._block(output)))
        return seq([*code, *self._assign(action.sizes, action.values_of_sizes(which))])

    def _loop(self, loop: Loop, act: Act) -> Iterator[Stmt]:
        yield from self._assign(loop.sizes, loop.values_of_sizes(0))
        for result, first in zip(loop.results, act.operands, strict=False):
            yield self._routines.reserve(self._block(result), size := bytes_of(result))
            yield self._routines.copy(self._address(result), ZERO, self._address(first), size)
        yield While(
            loop.condition, seq([self._routines.poll(), self._side(loop, act.bodies[0], 1)])
        )
