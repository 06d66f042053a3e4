"""A model as tuning tasks."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tilewright import graph, tir
from tilewright.build import named_shape
from tilewright.driver.typical import with_typical_sizes
from tilewright.errors import ModelError, ProgramError
from tilewright.graph import Graph, Program, Step, Variant
from tilewright.graph.state import Pairs, checked_pairs, declare_globals, with_state
from tilewright.relay_import import import_model
from tilewright.relay_import.files import ModelLike
from tilewright.relay_import.interface import Shapes as Shapes
from tilewright.runtime.abi import Parameter
from tilewright.runtime.arrays import Array, bind_shapes, checked_shapes, sample_array
from tilewright.target import Target
from tilewright.tir import Var
from tilewright.tir.headroom import headroom
from tilewright.tuner.stages import Context
from tilewright.tuner.task import Kernel, Task

Source: TypeAlias = ModelLike


@dataclass
class Workload:
    """A program, and for each of its steps the task that finds its kernel."""

    graph: Graph
    program: Program
    context: Context  # with typical values of the program's sizes
    task_of: dict[Step, Task]
    examples: Mapping[str, Array] = field(default_factory=dict)  # real inputs, if any were given

    @property
    def tasks(self) -> list[Task]:
        return list(dict.fromkeys(self.task_of.values()))

    @contextmanager
    def blaming(self, task: Task) -> Iterator[None]:
        """Name the model's nodes in an error about one of its kernels."""
        try:
            yield
        except ProgramError as error:
            step = next(step for step, its in self.task_of.items() if its is task)
            raise ModelError(f"cannot compile {step.name}, of {step.sources}: {error}") from error

    def sample_inputs(self) -> dict[str, Array]:
        """The examples, and made-up inputs of the typical sizes for the rest."""
        rng = np.random.default_rng(0)
        return {
            x.name: sample_array(rng, self.context.shape_at(x.shape), x.dtype)
            for x in self.program.inputs
        } | {**self.examples}


def load_workload(
    model: Source,
    shapes: Shapes | None,
    target: Target,
    threads: int,
    typical: Shapes | None = None,
    state: Pairs | None = None,
) -> Workload:
    imported = import_model(model, shapes, state=(pairs := checked_pairs(state)))
    return stateful_workload(imported, pairs, typical_context(imported, target, threads, typical))


def stateful_workload(imported: Graph, pairs: Pairs, context: Context) -> Workload:
    """Of a module's only function."""
    globals_, in_place = declare_globals([imported], pairs), not context.target.gpu
    return workload_of(with_state(imported, pairs, globals_, in_place=in_place), context)


@headroom
def workload_of(unoptimized: Graph, context: Context) -> Workload:
    optimized = graph.optimize(unoptimized)
    program = graph.partition(optimized)
    if context.target.gpu:
        context = replace(context, threads=1)  # so that records do not depend on the host's cores
        for step in program.steps:
            del step.variants[1:]  # the others are made for CPUs
    by_digests: dict[tuple[str, ...], Task] = {}
    kernel_of: dict[tir.PrimFunc, Kernel] = {}  # steps share functions, so each is digested once
    task_of = {}
    for step in program.steps:
        kernels = [kernel_of.setdefault(x.func, _kernel(x, context)) for x in step.variants]
        # Of all variants: one may keep apart the axes that another merges or drops.
        digests = tuple(kernel.digest for kernel in kernels)
        if digests not in by_digests:
            by_digests[digests] = Task(f"{step.name}_{len(by_digests)}", kernels, calls=0)
        task_of[step] = by_digests[digests]
        task_of[step].calls += 1
    return Workload(optimized, program, context, task_of)


def _kernel(variant: Variant, model: Context) -> Kernel:
    sizes = {var: model.typical(value) for var, value in variant.size_values.items()}
    constants = {
        place: lambda value=value: value.array
        for place, value in enumerate(variant.arguments)
        if value.is_constant
    }
    return Kernel(
        variant.name, variant.func, Context(model.target, model.threads, sizes), constants
    )


def size_names(program: Program | Graph) -> dict[Var, str]:
    """A name for each size, even where a file gave unrelated sizes the same one."""
    counts = Counter(size.name for size in program.sizes)
    return {
        size: size.name if counts[size.name] == 1 else f"{size.name}#{place}"
        for place, size in enumerate(program.sizes)
    }


def input_parameters(program: Program | Graph) -> tuple[Parameter, ...]:
    names = size_names(program)
    return tuple(Parameter(x.name, x.dtype, named_shape(x.shape, names)) for x in program.inputs)


def typical_context(
    imported: Graph, target: Target, threads: int, typical: Shapes | None = None
) -> Context:
    """With the sizes in `typical`, and guesses for the others."""
    given = bind_shapes(input_parameters(imported), checked_shapes(typical))
    sizes = {size: given[name] for size, name in size_names(imported).items() if name in given}
    return with_typical_sizes(imported, Context(target, threads, sizes))
