"""A whole model's entry points, `plan`, `work` and `run`, as `runtime/call.py` calls them."""

import itertools
import time
from collections.abc import Mapping, Sequence

from tilewright.driver.waves import PARTS_PER_THREAD, in_parts
from tilewright.driver.weights import Weights
from tilewright.driver.workload import Workload
from tilewright.graph import MemoryPlan, Program, Step, Variant
from tilewright.runtime.call import RUN
from tilewright.tir import (
    Address,
    Buffer,
    Const,
    Evaluate,
    Expr,
    For,
    If,
    LoopKind,
    PrimFunc,
    Stmt,
    Store,
    Var,
    dtypes,
)
from tilewright.tir.expr import ZERO
from tilewright.tir.intrinsics import call_extern, call_kernel, minimum, product, require
from tilewright.tir.stmt import seq
from tilewright.tir.visit import substitute
from tilewright.tuner.selection import Selection
from tilewright.tuner.stages import stages_of
from tilewright.tuner.task import Kernel, Task


def derived_sizes(program: Program) -> list[Expr]:
    """The extents of outputs that no input has."""
    extents = (extent for _, value in program.outputs for extent in value.shape)
    return list(dict.fromkeys(e for e in extents if not isinstance(e, Const | Var)))


def _evaluating(program: Program, values: Sequence[Expr], checks: Sequence[Stmt] = ()) -> PrimFunc:
    results = Buffer("results", [len(values)], "int64")
    stores = [Store(results, (Const(place),), value) for place, value in enumerate(values)]
    return PrimFunc((results, *program.sizes), seq([*checks, *stores]))


def plan_function(program: Program, memory: MemoryPlan) -> PrimFunc:
    checks = [Evaluate(require(ZERO, condition, message)) for condition, message in program.checks]
    return _evaluating(program, [memory.total, *derived_sizes(program)], checks)


def work_function(workload: Workload, selections: Mapping[Task, Selection]) -> PrimFunc:
    work = {task: _work(chosen.kernel) for task, chosen in selections.items()}
    values = []
    for step in workload.program.steps:
        task, variant = workload.task_of[step], _variant(workload, selections, step)
        own = (variant.size_values[var] for var in variant.func.variables)
        sizes = dict(zip(selections[task].kernel.func.variables, own, strict=True))
        values += [substitute(amount, sizes) for amount in work[task]]
    return _evaluating(workload.program, values)


def _work(kernel: Kernel) -> tuple[Expr, Expr]:
    """Operations and bytes. Of a table that is looked up, only the cells that are read count."""
    stages = stages_of(kernel.func, kernel.context)
    size: Expr = ZERO
    for buffer in kernel.func.buffers:
        users = [
            stage for stage in stages if buffer in stage.store.value.buffers | {stage.store.buffer}
        ]
        touches = sum((product(axis.extent for axis in stage.block.axes) for stage in users), ZERO)
        size += minimum(product(buffer.shape), touches) * dtypes.itemsize(buffer.dtype)
    return sum((stage.flops for stage in stages), ZERO), size


def _variant(workload: Workload, selections: Mapping[Task, Selection], step: Step) -> Variant:
    task = workload.task_of[step]
    return step.variants[task.kernels.index(selections[task].kernel)]


class RunWriter:
    """Writes `run`: a call for each step, with the clock read between them when profiling."""

    def __init__(
        self,
        workload: Workload,
        selections: Mapping[Task, Selection],
        memory: MemoryPlan,
        weights: Weights,
    ) -> None:
        self._workload, self._selections, self._memory, self._weights = (
            workload,
            selections,
            memory,
            weights,
        )
        program = workload.program
        arrays = [*program.inputs, *(value for _, value in program.outputs)]
        self._own = {value: Buffer(value.name, [0], "uint8") for value in arrays}
        self._arena = Buffer("arena", [0], "uint8")
        self._clock = Buffer("clock", [len(program.steps) + 1, 2], "int64")
        self._profiling = Var("profiling")
        self._ticks = itertools.count()

    def functions(self, kernels: Mapping[str, PrimFunc]) -> dict[str, PrimFunc]:
        """`run`, and the forms of the lowered `kernels` that it calls."""
        program, called, body = self._workload.program, {}, [self._tick()]
        for wave in program.waves():
            names = [self._workload.task_of[step].name for step in wave]
            parts = {name: form for name in names if (form := in_parts(kernels[name]))}
            if sum(name in parts for name in names) < 2:
                parts = {}
            together, timed = [], []
            for step, name in zip(wave, names, strict=True):
                if name in parts:
                    called[f"{name}.part"] = parts[name]
                    together.append(step)
                    timed += [self._side_by_side([step]), self._tick()]
                else:
                    called[name] = kernels[name]
                    timed += [self._call(step, name), self._tick()]
            if together:
                alone = [
                    self._call(s, n) for s, n in zip(wave, names, strict=True) if n not in parts
                ]
                timed = [
                    If(
                        self._profiling != 0,
                        seq(timed),
                        seq([*alone, self._side_by_side(together)]),
                    )
                ]
            body += timed
        buffers: list[Buffer | Var] = [self._weights.table, self._arena, self._clock]
        params = (*self._own.values(), *program.sizes, *buffers, self._profiling)
        return called | {RUN: PrimFunc(params, seq(body))}

    def _tick(self) -> Stmt:
        cell = Address(self._clock, [Const(next(self._ticks)), ZERO])
        now = call_extern("int32", "clock_gettime", Const(time.CLOCK_MONOTONIC, "int32"), cell)
        return If(self._profiling != 0, Evaluate(now))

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
            elif (value := next(values)) in self._own:
                arguments.append(Address(self._own[value], [ZERO]))
            elif value.is_constant:
                layouts = sch.parameter_layouts.get(place, ())
                packed = sch.func.buffers[place]
                arguments.append(self._weights.address(value, param, packed, layouts))
            else:
                arguments.append(Address(self._arena, [self._memory.offsets[value]]))
        sizes = (variant.size_values[size] for size in variant.func.sizes)
        return Evaluate(call_kernel(name, *arguments, *extra, *sizes))
