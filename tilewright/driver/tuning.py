"""Tuning a model, or one function."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, overload

from tilewright.driver.finals import MAX_CHALLENGERS, Finals
from tilewright.driver.workload import Shapes, Source, Workload, load_workload
from tilewright.errors import ArgumentError
from tilewright.rpc import Device, private_device
from tilewright.rpc.messages import Failed
from tilewright.runtime.threads import thread_count
from tilewright.schedule import Schedule
from tilewright.tir import IRModule, PrimFunc, Var, verify
from tilewright.tuner.candidates import start_builder
from tilewright.tuner.database import Database
from tilewright.tuner.progress import live_progress
from tilewright.tuner.selection import select
from tilewright.tuner.session import Session
from tilewright.tuner.stages import Context
from tilewright.tuner.task import Kernel, Task

DEFAULT_BUDGET = 120
FINALS_SHARE = 0.2  # of the budget, at most
PROFILE_SHARE = 0.04


@dataclass(frozen=True)
class TuningResult:
    """What tuning a model did. The times are sums over its kernels, measured in the model."""

    kernels: int
    trials: int
    seconds: float
    untuned_ms: float | None
    tuned_ms: float | None
    problems: tuple[str, ...]

    def __str__(self) -> str:
        line = f"measured {self.trials} schedules of {self.kernels} kernels in {self.seconds:.0f} s"
        if self.tuned_ms is not None:
            line += f": {self.untuned_ms:.3f} ms untuned, {self.tuned_ms:.3f} ms tuned"
        return "\n".join([line, *self.problems])


_Path = str | os.PathLike[str] | None


@overload
def tune(
    model: PrimFunc | IRModule,
    shapes: None = None,
    budget: float = ...,
    database: _Path = ...,
    threads: int | None = ...,
    *,
    typical: Mapping[str, int] | None = ...,
    progress: bool = ...,
) -> Schedule: ...
@overload
def tune(
    model: Source,
    shapes: Shapes | None = ...,
    budget: float = ...,
    database: _Path = ...,
    threads: int | None = ...,
    *,
    typical: Shapes | None = ...,
    progress: bool = ...,
) -> TuningResult: ...
def tune(
    model: Source | PrimFunc | IRModule,
    shapes: Shapes | None = None,
    budget: float = DEFAULT_BUDGET,
    database: _Path = None,
    threads: int | None = None,
    *,
    typical: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Schedule | TuningResult:
    """Search for fast schedules for at most `budget` seconds, and keep them in `database`.

    For an ONNX model, `compile` then finds them there. For a function, the best is returned.
    Symbolic sizes are measured at `typical`: shapes by input for a model, and values by the name
    of the size for a function. `progress` shows a live table if there is a terminal.
    """
    if not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise ArgumentError(f"budget must be a positive number of seconds, not {budget!r}")
    started = time.monotonic()
    with ExitStack() as stack:
        records = stack.enter_context(Database(database, create=True))
        device = stack.enter_context(private_device())
        threads = thread_count(device.description.threads if threads is None else threads)
        run = _Run(device, stack.enter_context(_builders()), records, started, budget, progress)
        if isinstance(model, PrimFunc | IRModule):
            return run.tune_function(_function_task(model, shapes, typical or {}, device, threads))
        return run.tune_model(
            load_workload(model, shapes, device.description.target, threads, typical)
        )


def _function_task(
    program: PrimFunc | IRModule,
    shapes: object,
    typical: Mapping[str, int],
    device: Device,
    threads: int,
) -> Task:
    functions = list(IRModule.from_expr(program).values())
    if len(functions) != 1 or shapes is not None:
        raise ArgumentError("tune takes one function, and for it `typical` instead of `shapes`")
    verify(func := functions[0])
    variables = {v.name: v for v in (*func.params, *func.sizes) if isinstance(v, Var)}
    if unknown := [name for name in typical if name not in variables]:
        raise ArgumentError(f"{func.name} has no size {unknown[0]!r}, only {list(variables)}")
    sizes = {variables[name]: value for name, value in typical.items()}
    return Task(
        func.name, [Kernel("direct", func, Context(device.description.target, threads, sizes))]
    )


@contextmanager
def _builders() -> Iterator[Executor]:
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        thread_count(), initializer=start_builder, env={"OPENBLAS_NUM_THREADS": "1"}
    )
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


@dataclass
class _Run:
    device: Device
    builders: Executor
    database: Database
    started: float
    budget: float
    progress: bool

    def _search(self, tasks: list[Task], reserve: float, cold_bytes: int = 0) -> Session:
        session = Session(tasks, self.device, self.builders, self.database, cold_bytes)
        with live_progress(session.tasks, self.started, self.budget, self.progress) as refresh:
            session.run(self.started + self.budget - reserve, refresh)
        return session

    def tune_function(self, task: Task) -> Schedule:
        self._search([task], reserve=0)
        return select(task, self.database).schedule

    def tune_model(self, workload: Workload) -> TuningResult:
        finals = Finals(workload, self.device)
        each, profiling = finals.build_seconds * 1.3, self.budget * PROFILE_SHARE
        challengers = int((self.budget * FINALS_SHARE - profiling) / each) - 1
        challengers = max(1, min(challengers, MAX_CHALLENGERS))
        reserve = (challengers + 1) * each + profiling + 1
        tasks = self._search(workload.tasks, reserve, finals.weight_bytes).tasks
        deadline = min(self.started + self.budget - 0.5, time.monotonic() + reserve)
        outcome = finals.run(tasks, self.database, challengers, deadline)
        problems = [
            f"{each.task.name}: {count} failed ({cause})"
            for each in tasks
            for cause, count in each.failures.items()
        ]
        problems += [
            f"{each.task.name} keeps its default schedule"
            for each in tasks
            if math.isinf(each.best_seconds)
        ]
        untuned = tuned = None
        if isinstance(outcome, Failed):
            problems.append(
                f"the model failed on made-up inputs, so the defaults stay: {outcome.message}"
            )
        else:
            untuned, tuned = (seconds * 1e3 for seconds in outcome)
        trials, seconds = sum(each.trials for each in tasks), time.monotonic() - self.started
        return TuningResult(len(tasks), trials, seconds, untuned, tuned, tuple(problems))
