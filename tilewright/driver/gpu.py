"""A whole model's routines for a GPU, as `runtime/gpu/call.py` runs them."""

from collections.abc import Mapping

from tilewright.codegen.gpu.host import Formulas, GpuCode
from tilewright.driver.host import output_sizes
from tilewright.driver.weights import Weights
from tilewright.driver.workload import Workload
from tilewright.graph import Demand, Step, Value
from tilewright.graph.memory import bytes_of
from tilewright.runtime.gpu import bundle
from tilewright.runtime.gpu.bundle import Check, Invoke, Report, Reserve
from tilewright.runtime.gpu.call import PLAN, RUN, WORK
from tilewright.tir import Const, PrimFunc, Var
from tilewright.tir.visit import substitute
from tilewright.tuner.selection import Selection
from tilewright.tuner.task import Task


def model_code(
    workload: Workload,
    selections: Mapping[Task, Selection],
    kernels: Mapping[str, PrimFunc],
    weights: Weights,
) -> GpuCode:
    """`run` takes the inputs, the outputs and then the constants. Each routine takes the sizes."""
    program, code = workload.program, GpuCode({}, workload.context.target)
    formula = Formulas(program.sizes)
    for task in workload.tasks:
        with workload.blaming(task):
            code.add(task.name, kernels[task.name])

    arrays = [*program.inputs, *(value for _, value in program.outputs)]
    places: dict[Value, int] = {value: place for place, value in enumerate(arrays)}
    run: list[bundle.Step] = []
    work: list[bundle.Step] = []
    for part in program.parts:
        if isinstance(part, Demand):
            run.append(Check(formula(part.condition), part.message))
            continue
        assert isinstance(part, Step)
        task, (variant, *_) = workload.task_of[part], part.variants
        chosen, buffers = selections[task], []
        if part.result not in places:
            places[part.result] = -len(places) - 1  # which no argument has
            run.append(Reserve(places[part.result], formula(bytes_of(part.result))))
        params = [(i, x) for i, x in enumerate(variant.func.params) if not isinstance(x, Var)]
        for (place, param), value in zip(params, variant.arguments, strict=True):
            if value.is_constant:
                layouts = chosen.schedule.parameter_layouts.get(place, ())
                packed = chosen.schedule.func.buffers[place]
                (row,) = weights.address(value, param, packed, layouts).operands
                assert isinstance(row, Const)
                buffers.append(len(arrays) + row.value)
            else:
                buffers.append(places[value])
        sizes = [variant.size_values[var] for var in variant.func.variables]
        run.append(Invoke(task.name, tuple(buffers), tuple(map(formula, sizes))))
        own = dict(zip(chosen.kernel.func.variables, sizes, strict=True))
        work += [Report(formula(substitute(amount, own))) for amount in chosen.kernel.work]
    code.bundle[RUN], code.bundle[WORK] = tuple(run), tuple(work)
    code.bundle[PLAN] = (
        *(Check(formula(condition), message) for condition, message in program.checks),
        *(Report(formula(extent)) for extent in output_sizes(program, planned=True)),
    )
    return code
