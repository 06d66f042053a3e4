"""From a model to machine code."""

import os
from collections.abc import Mapping
from functools import cached_property

from tilewright.build import named_shape
from tilewright.codegen import NativeCode, emit_module
from tilewright.driver.host import RunWriter, derived_sizes, plan_function, work_function
from tilewright.driver.weights import Weights
from tilewright.driver.workload import (
    Shapes,
    Source,
    Workload,
    input_parameters,
    load_workload,
    size_names,
)
from tilewright.graph import Step, plan_memory
from tilewright.lower import lower_func
from tilewright.runtime.abi import Parameter
from tilewright.runtime.model import PLAN, RUN, WORK, Model
from tilewright.runtime.module_file import FORMAT, Manifest, StepInfo
from tilewright.runtime.threads import thread_count
from tilewright.target import Target, resolve
from tilewright.tir import PrimFunc
from tilewright.tuner.database import Database
from tilewright.tuner.selection import Selection, select
from tilewright.tuner.task import Task


def compile(
    model: Source,
    shapes: Shapes | None = None,
    database: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    target: Target | str | None = None,
) -> Model:
    """Compile an ONNX model, with the schedules that `tune` left in `database`.

    A kernel with no record there gets its default schedule. Sizes that `shapes` does not fix stay
    symbolic: the result serves them all.
    """
    return prepare(model, shapes, database, threads, target).model(threads)


def prepare(
    model: Source,
    shapes: Shapes | None = None,
    database: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    target: Target | str | None = None,
) -> "Compilation":
    """What `compile` does, with every stage open to view."""
    with Database(database, create=False) as records:
        workload = load_workload(model, shapes, resolve(target), thread_count(threads))
        return Compilation(workload, {task: select(task, records) for task in workload.tasks})


class Compilation:
    """A workload with a schedule for each task. Later stages are made when they are asked for."""

    def __init__(self, workload: Workload, selections: Mapping[Task, Selection]) -> None:
        self.workload, self.selections = workload, selections
        self._target = workload.context.target
        self._weights = Weights(workload.context)

    @cached_property
    def lowered(self) -> dict[str, PrimFunc]:
        """The kernels by name."""
        return {
            task.name: lower_func(chosen.schedule.func, self._target)
            for task, chosen in self.selections.items()
        }

    @cached_property
    def native(self) -> NativeCode:
        program = self.workload.program
        memory = plan_memory(program)
        run = RunWriter(self.workload, self.selections, memory, self._weights)
        functions = run.functions(self.lowered) | {
            PLAN: plan_function(program, memory),
            WORK: work_function(self.workload, self.selections),
        }
        return NativeCode(emit_module(functions, self._target, [PLAN, WORK, RUN]), self._target)

    def model(self, threads: int | None = None) -> Model:
        code = self.native.object_file()
        return Model(self._manifest(threads), code, self._weights.pack())

    def _manifest(self, threads: int | None) -> Manifest:
        program = self.workload.program
        derived = {extent: f"({extent})#{i}" for i, extent in enumerate(derived_sizes(program))}
        names = size_names(program) | derived
        outputs = tuple(
            Parameter(name, x.dtype, named_shape(x.shape, names), written=True)
            for name, x in program.outputs
        )
        return Manifest(
            format=FORMAT,
            target=self._target,
            threads=threads,
            inputs=input_parameters(program),
            outputs=outputs,
            sizes=tuple(size_names(program).values()),
            derived_sizes=tuple(derived.values()),
            steps=tuple(map(self._step_info, program.steps)),
        )

    def _step_info(self, step: Step) -> StepInfo:
        task = self.workload.task_of[step]
        chosen = self.selections[task]
        return StepInfo(task.name, chosen.kernel.variant, chosen.tuned, tuple(step.sources))
