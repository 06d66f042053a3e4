"""A whole model's entry points, `plan`, `work` and `run`, as `runtime/model.py` calls them."""

import time
from collections.abc import Iterator, Mapping, Sequence

from tilewright.driver.weights import Weights
from tilewright.driver.workload import Workload
from tilewright.graph import MemoryPlan, Program, Value, Variant
from tilewright.tir import (
    Address,
    Buffer,
    Const,
    Evaluate,
    Expr,
    If,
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
    for task, chosen, variant in _calls(workload, selections):
        own = (variant.size_values[var] for var in _variables(variant.func))
        sizes = dict(zip(_variables(chosen.kernel.func), own, strict=True))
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


def _variables(func: PrimFunc) -> list[Var]:
    return [param for param in (*func.params, *func.sizes) if isinstance(param, Var)]


def _calls(
    workload: Workload, selections: Mapping[Task, Selection]
) -> Iterator[tuple[Task, Selection, Variant]]:
    for step in workload.program.steps:
        task = workload.task_of[step]
        yield task, selections[task], step.variants[task.kernels.index(selections[task].kernel)]


def run_function(
    workload: Workload, selections: Mapping[Task, Selection], memory: MemoryPlan, weights: Weights
) -> PrimFunc:
    """One call for each step, with the clock read between them when profiling."""
    program = workload.program
    arrays = [*program.inputs, *(value for _, value in program.outputs)]
    own: dict[Value, Buffer] = {value: Buffer(value.name, [0], "uint8") for value in arrays}
    constants, arena = Buffer("weights", [0], "uint8"), Buffer("arena", [0], "uint8")
    clock, profiling = Buffer("clock", [len(program.steps) + 1, 2], "int64"), Var("profiling")

    def tick(place: int) -> Stmt:
        now = Const(time.CLOCK_MONOTONIC, "int32"), Address(clock, [Const(place), ZERO])
        return If(profiling != 0, Evaluate(call_extern("int32", "clock_gettime", *now)))

    body = [tick(0)]
    for number, (task, chosen, variant) in enumerate(_calls(workload, selections), start=1):
        values, layouts = iter(variant.arguments), chosen.schedule.parameter_layouts
        arguments = []
        for place, param in enumerate((*variant.func.params, *variant.func.sizes)):
            if isinstance(param, Var):
                arguments.append(variant.size_values[param])
            elif (value := next(values)) in own:
                arguments.append(Address(own[value], [ZERO]))
            elif value.is_constant:
                after = chosen.schedule.func.buffers[place]
                offset = weights.place(value, param, after, layouts.get(place, ()))
                arguments.append(Address(constants, [Const(offset)], writable=False))
            else:
                arguments.append(Address(arena, [memory.offsets[value]]))
        body += [Evaluate(call_kernel(task.name, *arguments)), tick(number)]
    params: tuple[Buffer | Var, ...] = (
        *own.values(),
        *program.sizes,
        constants,
        arena,
        clock,
        profiling,
    )
    return PrimFunc(params, seq(body))
