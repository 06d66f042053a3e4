"""Tuning a model, or one function."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, overload

from tilewright.driver.examples import example_workload
from tilewright.driver.finals import Finals
from tilewright.driver.workload import Shapes, Source, Workload, load_workload
from tilewright.errors import ArgumentError
from tilewright.ops import random
from tilewright.rpc import Pool, open_pool
from tilewright.runtime.threads import thread_count
from tilewright.schedule import Schedule
from tilewright.target import Target
from tilewright.tir import IRModule, PrimFunc
from tilewright.tuner.builders import Builders, open_builders
from tilewright.tuner.cost_model import CostModel
from tilewright.tuner.database import Database, Location
from tilewright.tuner.functions import function_task
from tilewright.tuner.progress import live_progress
from tilewright.tuner.records import Run
from tilewright.tuner.search import Search
from tilewright.tuner.selection import recorded_selection, select
from tilewright.tuner.session import Method, Session
from tilewright.tuner.space import Rule
from tilewright.tuner.task import Task

DEFAULT_BUDGET, MAX_BUDGET = 120, 366 * 86400
CLOSING_SHARE, MAX_CLOSING_SECONDS = 0.05, 0.3  # for stopping the processes
FINALISTS = 4  # of a function, besides its default
FINALS_SHARE, MAX_FINALS_SECONDS = 0.07, 5


@dataclass(frozen=True)
class TuningResult:
    """What tuning a model did. The times are sums over its kernels, measured in the model."""

    kernels: int
    trials: int
    seconds: float
    untuned_ms: float | None
    tuned_ms: float | None
    problems: tuple[str, ...]
    target: Target  # what `compile` must be given to use the records of another machine
    threads: int

    def __str__(self) -> str:
        line = f"measured {self.trials} schedules of {self.kernels} kernels in {self.seconds:.0f} s"
        if self.tuned_ms is not None:
            line += f": {self.untuned_ms:.4g} ms untuned, {self.tuned_ms:.4g} ms tuned"
        return "\n".join([line, *self.problems])


class TuningInterrupted(KeyboardInterrupt):
    """Ctrl-C during `tune`. `result` is what it would have returned, had its time ended then."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result


@overload
def tune(model: PrimFunc | IRModule, *args: Any, **options: Any) -> Schedule: ...
@overload
def tune(model: Source, *args: Any, **options: Any) -> TuningResult: ...
def tune(
    model: Source | PrimFunc | IRModule,
    shapes: Shapes | None = None,
    budget: float = DEFAULT_BUDGET,
    database: Location = None,
    threads: int | None = None,
    *,
    typical: Mapping[str, Any] | None = None,
    inputs: Mapping[str, object] | None = None,
    state: Mapping[str, str] | None = None,
    target: Target | str | None = None,
    device: str | None = None,
    cluster: str | Executor | None = None,
    space: Callable[[Schedule], object] | None = None,
    rules: Sequence[Rule] | None = None,
    cost_model: CostModel | None = None,
    search: Search | None = None,
    trials: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Schedule | TuningResult:
    """Search for fast schedules for at most `budget` seconds, and keep them in `database`.

    For an ONNX model, `compile` then finds them there. For a function, the best is returned.
    Ctrl-C keeps the best so far, and raises a `KeyboardInterrupt` with it as its `result`.

    typical: where symbolic sizes are measured: shapes by input, or a function's sizes by name.
    inputs: real inputs in place of `typical`, which also give the sizes that depend on data.
    state: as for `compile`, whose kernels it changes.
    target: "vulkan" or "cuda" for the GPU of the machine that measures, or a CPU that it can be.
    device: the key of a tracker's devices to measure on, in place of this machine.
    cluster: where to build candidates: a Dask scheduler's address, or any `Executor`.
    space: a function that schedules and calls the samplers, in place of our rules.
    rules, cost_model, search: replacements for those in `tilewright.tuner`.
    trials: how many candidates to measure at most.
    progress: whether to show a live table, if there is a terminal.
    """
    if not isinstance(budget, Real) or not 0 < (budget := float(budget)) <= MAX_BUDGET:
        raise ArgumentError(
            f"budget must be a positive number of seconds, up to a year, not {budget!r}"
        )
    method = Method(search, cost_model, trials, seed)
    if isinstance(model, PrimFunc | IRModule) and shapes is not None:
        raise ArgumentError("a function takes `typical` instead of `shapes`")
    if isinstance(model, PrimFunc | IRModule) and state is not None:
        raise ArgumentError("only a model has state")
    if inputs is not None and (typical or isinstance(model, PrimFunc | IRModule)):
        raise ArgumentError("`inputs` are for a model, and take the place of `typical`")
    rules, started = _rules(space, rules), time.monotonic()
    with ExitStack() as stack, ExitStack() as building:
        records = stack.enter_context(Database(database, create=True, deadline=started + budget))
        builders = building.enter_context(open_builders(cluster))
        devices = stack.enter_context(open_pool(device))
        there = devices.target(target, started + budget)
        threads = thread_count(devices.description.threads if threads is None else threads)
        threads = 1 if there.gpu else threads
        run = Run(device=there.identity, threads=threads, name="", budget=budget, tasks=[])
        run.at -= time.monotonic() - started
        tuning = _Tuning(run, started, devices, builders, building.close, records, method, progress)
        if isinstance(model, PrimFunc | IRModule):
            task = function_task(model, there, threads, typical)
            task.kernels[0].rules, run.name = rules, task.name
            return tuning.of_function(task)
        with random.repeatable():  # or no build would give the untuned one's outputs
            if inputs is None:
                workload = load_workload(model, shapes, there, threads, typical, state)
            else:
                workload = example_workload(model, shapes, there, threads, inputs, state)
        for kernel in (kernel for task in workload.tasks for kernel in task.kernels):
            kernel.rules = rules
        run.name = _name_of(model)
        return tuning.of_model(workload)


def _rules(
    space: Callable[[Schedule], object] | None, rules: Sequence[Rule] | None
) -> Sequence[Rule] | None:
    if space is not None and rules is not None:
        raise ArgumentError("give `space` or `rules`, not both")
    if not isinstance(given := rules or (), Sequence) or not all(map(callable, given)):
        raise ArgumentError("rules must be a list of functions of a schedule and a context")
    if space is None:
        return rules
    if not callable(space):
        raise ArgumentError("space must be a function of a schedule")
    return [lambda sch, _: space(sch)]


def _name_of(model: Source) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fsencode(Path(model).name).decode(errors="replace")
    return str(model.graph.name)


@dataclass
class _Tuning:
    run: Run
    started: float
    devices: Pool
    builders: Builders
    stop_builders: Callable[[], None]
    database: Database
    method: Method
    progress: bool

    @property
    def _deadline(self) -> float:
        budget = self.run.budget
        return self.started + budget - min(budget * CLOSING_SHARE, MAX_CLOSING_SECONDS)

    def _session(self, tasks: Sequence[Task], cold_bytes: int = 0) -> Session:
        return Session(
            self.run, tasks, self.devices, self.builders, self.database, self.method, cold_bytes
        )

    def _search(self, session: Session, reserve: float) -> None:
        with live_progress(session.standings, self.started, self.run.budget, self.progress) as draw:
            session.run(self._deadline - reserve, draw)
        self.stop_builders()  # some may still be at work, on the cores that the finals need

    @contextmanager
    def _keeping(self, session: Session, result: Callable[[], object]) -> Iterator[None]:
        """However the run ends, its summary is stored. Ctrl-C crowns the leaders."""
        try:
            yield
        except KeyboardInterrupt:
            self.database.hurry()
            session.crown_leaders()
            raise TuningInterrupted(result()) from None
        finally:
            self.run.seconds = time.monotonic() - self.started
            self.database.add([self.run])

    def of_function(self, task: Task) -> Schedule:
        session = self._session([task])
        ((arm,),), (summary,) = (each.arms for each in session.standings), self.run.tasks

        def best() -> Schedule:
            won = [trial.record for trial in (arm.default, *arm.space.leaders) if trial]
            if winner := next((record for record in won if record.won), None):
                return recorded_selection(task, winner).schedule
            return select(task, self.database).schedule

        with self._keeping(session, best):
            reserve = min(self.run.budget * FINALS_SHARE, MAX_FINALS_SECONDS)
            self._search(session, reserve)
            finalists = dict.fromkeys(t for t in (arm.default, *arm.space.leaders[:FINALISTS]) if t)
            deadline = min(self._deadline, time.monotonic() + reserve)
            if times := arm.timekeeper.in_turn(list(finalists), deadline):
                self.database.crown([(winner := min(times, key=times.__getitem__)).record])
                summary.tuned = times[winner]
                summary.untuned = times.get(arm.default) if arm.default else None
            if not times or self.devices.loss:
                warnings.warn("\n".join(session.problems()), stacklevel=3)
        return best()

    def of_model(self, workload: Workload) -> TuningResult:
        finals = Finals(workload, self.devices, self.run.budget)
        session = self._session(workload.tasks, finals.weight_bytes)

        def result(*problems: str) -> TuningResult:
            def total(times: Sequence[float | None]) -> float | None:
                pairs = zip(self.run.tasks, times, strict=True)
                return sum(task.calls * (each or 0) for task, each in pairs) * 1e3 or None

            return TuningResult(
                kernels=len(workload.tasks),
                trials=sum(each.trials for each in session.standings),
                seconds=time.monotonic() - self.started,
                untuned_ms=total([task.untuned for task in self.run.tasks]),
                tuned_ms=total([task.tuned for task in self.run.tasks]),
                problems=(*session.problems(), *problems),
                target=workload.context.target,
                threads=self.run.threads,
            )

        with self._keeping(session, lambda: result("interrupted: the best so far is kept")):
            # Without a search there would be no finalists, so it gets half of the time at least.
            left = max(self._deadline - time.monotonic(), 0)
            self._search(session, min(finals.seconds(left), left / 2))
            now = time.monotonic()
            deadline = min(self._deadline, now + finals.seconds(now - self.started))
            return result(*finals.run(session, self.run, self.database, deadline))
