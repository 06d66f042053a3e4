"""Tuning a model, or one function."""

import math
import os
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, overload

from tilewright.driver.finals import MAX_CHALLENGERS, Finals
from tilewright.driver.workload import Shapes, Source, Workload, load_workload
from tilewright.errors import ArgumentError
from tilewright.rpc import Pool, open_pool
from tilewright.rpc.jobs import KEPT_BYTES
from tilewright.runtime.threads import thread_count
from tilewright.schedule import Schedule
from tilewright.tir import IRModule, PrimFunc, verify
from tilewright.tuner.builders import Builders
from tilewright.tuner.database import Database
from tilewright.tuner.progress import live_progress
from tilewright.tuner.selection import select
from tilewright.tuner.session import Session, TaskProgress
from tilewright.tuner.stages import Context
from tilewright.tuner.task import Kernel, Task

DEFAULT_BUDGET = 120
FINALS_SHARE = 0.2  # of the budget, at most
PROFILE_SHARE = 0.04
CLOSING_SHARE, MAX_CLOSING_SECONDS = 0.05, 0.5  # for stopping the processes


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
    device: str | None = ...,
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
    device: str | None = ...,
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
    device: str | None = None,
) -> Schedule | TuningResult:
    """Search for fast schedules for at most `budget` seconds, and keep them in `database`.

    For an ONNX model, `compile` then finds them there. For a function, the best is returned.
    Symbolic sizes are measured at `typical`: shapes by input for a model, and values by the name
    of the size for a function. `progress` shows a live table if there is a terminal. `device` is
    the key of a tracker's devices to measure on, in place of this machine.
    """
    if not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise ArgumentError(f"budget must be a positive number of seconds, not {budget!r}")
    started = time.monotonic()
    with ExitStack() as stack:
        records = stack.enter_context(Database(database, create=True))
        builders = stack.enter_context(Builders(thread_count()))
        pool = stack.enter_context(open_pool(device))
        threads = thread_count(pool.description.threads if threads is None else threads)
        run = _Run(pool, builders, records, started, budget, progress)
        if isinstance(model, PrimFunc | IRModule):
            return run.tune_function(_function_task(model, shapes, typical or {}, pool, threads))
        return run.tune_model(
            load_workload(model, shapes, pool.description.target, threads, typical)
        )


def _function_task(
    program: PrimFunc | IRModule,
    shapes: object,
    typical: Mapping[str, int],
    device: Pool,
    threads: int,
) -> Task:
    functions = list(IRModule.from_expr(program).values())
    if len(functions) != 1 or shapes is not None:
        raise ArgumentError("tune takes one function, and for it `typical` instead of `shapes`")
    verify(func := functions[0])
    variables = {var.name: var for var in func.variables}
    if unknown := [name for name in typical if name not in variables]:
        raise ArgumentError(f"{func.name} has no size {unknown[0]!r}, only {list(variables)}")
    if wrong := [name for name, value in typical.items() if not isinstance(value, int)]:
        raise ArgumentError(f"the typical value of {wrong[0]!r} must be a whole number")
    sizes = {variables[name]: value for name, value in typical.items()}
    return Task(
        func.name, [Kernel("direct", func, Context(device.description.target, threads, sizes))]
    )


@dataclass
class _Run:
    device: Pool
    builders: Builders
    database: Database
    started: float
    budget: float
    progress: bool

    @property
    def _deadline(self) -> float:
        return self.started + self.budget - min(self.budget * CLOSING_SHARE, MAX_CLOSING_SECONDS)

    def _search(self, tasks: list[Task], reserve: float, cold_bytes: int = 0) -> list[TaskProgress]:
        session = Session(tasks, self.device, self.builders, self.database, cold_bytes)
        with live_progress(session.tasks, self.started, self.budget, self.progress) as refresh:
            session.run(self._deadline - reserve, refresh)
        return session.tasks

    def tune_function(self, task: Task) -> Schedule:
        tasks = self._search([task], reserve=0)
        if finalists := tasks[0].finalists(1):
            self.database.crown(finalists[0])
        else:
            warnings.warn("\n".join(_problems(tasks)), stacklevel=3)
        return select(task, self.database).schedule

    def tune_model(self, workload: Workload) -> TuningResult:
        finals = Finals(workload, self.device)
        each, profiling = finals.build_seconds * 1.3, self.budget * PROFILE_SHARE
        challengers = int((self.budget * FINALS_SHARE - profiling) / each) - 1
        room = KEPT_BYTES // (2 * finals.weight_bytes + 1)  # for all builds' weights on the device
        challengers = max(1, min(challengers, room, MAX_CHALLENGERS))
        # Without a search there would be no finalists, so it gets half of what is left at least.
        reserve = min((challengers + 1) * each + profiling, (self._deadline - time.monotonic()) / 2)
        tasks = self._search(workload.tasks, max(reserve, 0), finals.weight_bytes)
        deadline = min(self._deadline, time.monotonic() + reserve)
        verdict = finals.run(tasks, self.database, challengers, deadline)
        return TuningResult(
            kernels=len(tasks),
            trials=sum(each.trials for each in tasks),
            seconds=time.monotonic() - self.started,
            untuned_ms=verdict.untuned and verdict.untuned * 1e3,
            tuned_ms=verdict.tuned and verdict.tuned * 1e3,
            problems=(*_problems(tasks), *verdict.problems),
        )


def _problems(tasks: list[TaskProgress]) -> list[str]:
    problems = [line for each in tasks for line in each.problems()]
    if unreached := sum(not each.trials and not each.failures for each in tasks):
        problems.append(f"time ran out before {unreached} of {len(tasks)} kernels were measured")
    return problems
