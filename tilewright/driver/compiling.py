"""From a model to machine code."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast, overload

from tilewright.build import BuiltModule, build, named_shape
from tilewright.codegen import NativeCode, emit_module
from tilewright.codegen.objects import ObjectWriter
from tilewright.driver.host import RunWriter, output_sizes, plan_function
from tilewright.driver.specializing import SpecializingModel
from tilewright.driver.state import with_globals, with_initializers
from tilewright.driver.stored_ir import StoredKernel, encode_ir
from tilewright.driver.weights import Weights
from tilewright.driver.workload import (
    Shapes,
    Source,
    Workload,
    input_parameters,
    load_workload,
    size_names,
    typical_context,
    workload_of,
)
from tilewright.errors import ArgumentError, ModelError, UndecidedError
from tilewright.graph import Graph, MemoryPlan, Step, plan_memory
from tilewright.graph.state import Pairs, checked_pairs, declare_globals, with_state
from tilewright.lower import lower_func
from tilewright.relay_import import import_model
from tilewright.relay_import.replaying import FrozenModel
from tilewright.runtime.abi import Parameter
from tilewright.runtime.arrays import Array
from tilewright.runtime.call import PLAN, RUN
from tilewright.runtime.machine import support_object
from tilewright.runtime.manifest import FORMAT, MAIN, FunctionInfo, GlobalInfo, Manifest, StepInfo
from tilewright.runtime.model import Model
from tilewright.runtime.module import Module
from tilewright.runtime.module_file import add_piece
from tilewright.runtime.threads import thread_count
from tilewright.target import GPU_APIS, Target, means_own_gpu, resolve
from tilewright.tir import IRModule, PrimFunc
from tilewright.tir.headroom import headroom
from tilewright.tuner.database import Database, Location
from tilewright.tuner.selection import Selection, select
from tilewright.tuner.task import Task

if TYPE_CHECKING:
    from tilewright.codegen.gpu.host import GpuCode


@overload
def compile(model: Source | Mapping[str, Source], *args: Any, **options: Any) -> Model: ...
@overload
def compile(model: PrimFunc | IRModule, *args: Any, **options: Any) -> BuiltModule: ...
def compile(
    model: Source | Mapping[str, Source] | PrimFunc | IRModule,
    shapes: Shapes | Mapping[str, Shapes] | None = None,
    database: Location = None,
    threads: int | None = None,
    target: Target | str | None = None,
    *,
    device: str | None = None,
    state: Pairs | None = None,
    initial_state: Mapping[str, object] | None = None,
) -> Model | BuiltModule:
    """Compile an ONNX model, with the schedules that `tune` left in `database`.

    A kernel with no record there gets its default schedule. Sizes that `shapes` does not fix stay
    symbolic: the result serves them all. Where the values of inputs decide the loop structure, as a
    reduction's axes do, the result compiles on first use for each.

    Several models, by name, become the functions of one module. `shapes` is then by function too.
    A TIR function or module goes to `build`, as in TVM, where the target comes second.

    device: the key of a tracker's devices, whose CPU and cores stand for `target` and `threads`.
        With the target "vulkan" or "cuda", their GPU does.
    state: for each input that is to be a global, the output that is stored in it.
    initial_state: arrays that the globals start from.
    """
    if isinstance(model, PrimFunc | IRModule):
        if any(option is not None for option in (database, device, state, initial_state)):
            raise ArgumentError("a function is built as it is scheduled; see `tuner.best_schedule`")
        return build(model, cast(str | None, shapes) or target, threads)
    if device is not None:
        target, threads = _on_device(device, target, threads)
    pairs, cpu, count = checked_pairs(state), resolve(target), thread_count(threads)
    threads = None if threads is None else count

    def compiled(graphs: dict[str, Graph]) -> Model:
        return _compile_graphs(graphs, database, threads, cpu, pairs, initial_state)

    try:
        graphs = _import_functions(model, shapes, pairs)
    except UndecidedError as error:
        if isinstance(model, Mapping) or pairs:
            raise UndecidedError(f"{error}, which state and several functions rule out") from None
        source = FrozenModel(model, cast(Shapes | None, shapes))
        return SpecializingModel(source, lambda graph: compiled({MAIN: graph}), count, str(error))
    return compiled(graphs)


def _on_device(
    device: str, target: Target | str | None, threads: int | None
) -> tuple[Target | str, int | None]:
    """The target and the threads that a device's key stands for."""
    from tilewright.rpc import describe_device, open_pool  # slow to import, and seldom needed

    if target is None:
        there = describe_device(device)
        return there.target, there.threads if threads is None else threads
    if not (isinstance(target, str) and target.startswith(GPU_APIS)):
        raise ArgumentError("give `target` or `device`, not both")
    if not means_own_gpu(target):
        return target, threads
    with open_pool(device) as devices:
        return devices.target(target), threads


@headroom
def _compile_graphs(
    graphs: dict[str, Graph],
    database: Location,
    threads: int | None,
    cpu: Target,
    pairs: Pairs,
    initial_state: Mapping[str, object] | None,
) -> Model:
    with Database(database, create=False) as records:
        pieces: dict[str, Array] = {}
        globals_ = declare_globals(graphs.values(), pairs)
        globals_ = with_initializers(globals_, graphs.values(), initial_state, pieces)
        functions = {}
        for name, graph in graphs.items():
            context = typical_context(graph, cpu, thread_count(threads))
            workload = workload_of(
                with_state(graph, pairs, globals_, in_place=not context.target.gpu), context
            )
            info = _selected(workload, records).function(pieces, keep_ir=True)
            functions[name] = with_globals(info, workload.graph)
    return _model(cpu, threads, functions, globals_, pieces)


def _import_functions(model: Any, shapes: Any, pairs: Pairs) -> dict[str, Graph]:
    if not isinstance(model, Mapping):
        return {MAIN: import_model(model, shapes, state=pairs)}
    if not model or not all(isinstance(name, str) for name in model):
        raise ArgumentError("a module needs at least one function, and a name for each")
    if unknown := [name for name in shapes or {} if name not in model]:
        raise ArgumentError(f"shapes go by function here, and {unknown[0]!r} is not one")
    graphs = {}
    for name, source in model.items():
        try:
            graphs[name] = import_model(source, (shapes or {}).get(name), state=pairs)
        except (ArgumentError, ModelError) as error:
            raise type(error)(f"the function {name!r}: {error}") from None
    return graphs


def prepare(
    model: Source,
    shapes: Shapes | None = None,
    database: Location = None,
    threads: int | None = None,
    target: Target | str | None = None,
    state: Pairs | None = None,
) -> "Compilation":
    """What `compile` does, with every stage open to view."""
    with Database(database, create=False) as records:
        workload = load_workload(model, shapes, resolve(target), thread_count(threads), state=state)
        return _selected(workload, records)


def _selected(workload: Workload, records: Database) -> "Compilation":
    return Compilation(workload, {task: select(task, records) for task in workload.tasks})


class Compilation:
    """A workload with a schedule for each task. Later stages are made when they are asked for.

    Compilations that are given one dict as `shared` lower each selection once between them.
    """

    def __init__(
        self,
        workload: Workload,
        selections: Mapping[Task, Selection],
        shared: dict[Selection, PrimFunc] | None = None,
    ) -> None:
        self.workload, self.selections = workload, selections
        self._lowered = {} if shared is None else shared
        self._target = workload.context.target
        self._weights = Weights(workload.context)

    @property
    def lowered(self) -> dict[str, PrimFunc]:
        """The kernels by name."""
        return {task.name: self._lower(task) for task in self.selections}

    def _lower(self, task: Task) -> PrimFunc:
        if (chosen := self.selections[task]) not in self._lowered:
            with self.workload.blaming(task):
                self._lowered[chosen] = lower_func(chosen.schedule.func, self._target)
        return self._lowered[chosen]

    @cached_property
    def _memory(self) -> MemoryPlan:
        return plan_memory(self.workload.program)

    @cached_property
    def native(self) -> "NativeCode | GpuCode":
        if self._target.gpu:
            from tilewright.driver.gpu import model_code

            return model_code(self.workload, self.selections, self.lowered, self._weights)
        called: dict[str, PrimFunc] = {}
        entries = self._entries(called.__setitem__)
        return NativeCode(emit_module(called | entries, self._target, entries), self._target)

    def _entries(self, define: Callable[[str, PrimFunc], object]) -> dict[str, PrimFunc]:
        """The entry points. The functions that they call go to `define`, as each is lowered."""
        workload, memory = self.workload, self._memory
        run = RunWriter(workload, self.selections, memory, self._weights, self._lower, define)
        return {RUN: run.write(), PLAN: plan_function(workload.program, memory)}

    def _object_file(self, other: Executor) -> Future[bytes]:
        if self._target.gpu:
            return other.submit(self.native.object_file)
        writer = ObjectWriter(self._target, other)
        return writer.finish(self._entries(writer.add))

    def model(self, threads: int | None = None) -> Model:
        """A module of this function alone, without its IR. Loads are inputs, and stores outputs."""
        pieces: dict[str, Array] = {}
        functions = {MAIN: self.function(pieces, keep_ir=False)}
        return _model(self._target, threads, functions, {}, pieces)

    @headroom
    def function(self, pieces: dict[str, Array], keep_ir: bool) -> FunctionInfo:
        """This function's entry in a manifest. What it names is added to `pieces`."""
        other = ThreadPoolExecutor(1, "tilewright-llvm")
        try:
            object_file = self._object_file(other)
            constants = self._weights.pack(pieces)
            ir = add_piece(pieces, "ir", self._ir()) if keep_ir else None
            code = add_piece(pieces, "code", object_file.result())
        finally:
            other.shutdown(cancel_futures=True)  # an error or Ctrl-C waits for one batch at most
        program = self.workload.program
        derived = {e: f"({e})#{i}" for i, e in enumerate(output_sizes(program, planned=True))}
        found = {e: f"data#{i}" for i, e in enumerate(output_sizes(program, planned=False))}
        names = size_names(program) | derived | found
        outputs = tuple(
            Parameter(name, x.dtype, named_shape(x.shape, names), written=True)
            for name, x in program.outputs
        )
        return FunctionInfo(
            inputs=input_parameters(program),
            outputs=outputs,
            sizes=tuple(size_names(program).values()),
            derived_sizes=tuple(derived.values()),
            data_sizes=tuple(found.values()),
            blocks=self._memory.block_count,
            containers=tuple(self.workload.graph.containers),
            broadcasts=tuple(self.workload.graph.broadcasts),
            steps=tuple(map(self._step_info, program.steps)),
            code=code,
            constants=constants,
            ir=ir,
        )

    def _step_info(self, step: Step) -> StepInfo:
        task = self.workload.task_of[step]
        chosen = self.selections[task]
        return StepInfo(
            task.name, chosen.kernel.variant, chosen.origin, tuple(step.sources), chosen.skipped
        )

    def _ir(self) -> bytes:
        kernels = {
            task.name: StoredKernel(chosen.kernel.func, chosen.schedule.trace)
            for task, chosen in self.selections.items()
        }
        return encode_ir(self.workload.graph, kernels)


def _model(
    target: Target,
    threads: int | None,
    functions: dict[str, FunctionInfo],
    globals_: dict[str, GlobalInfo],
    pieces: dict[str, Array],
) -> Model:
    support = add_piece(pieces, "code", b"" if target.gpu else support_object(target))
    return Model(Module(Manifest(FORMAT, target, threads, support, functions, globals_), pieces))
