"""One tuning run: it shares its time among tasks by what they cost."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

from tilewright.errors import Error
from tilewright.rpc.client import Device
from tilewright.rpc.messages import Failed, Measured
from tilewright.tuner.candidates import Candidate, compile_candidate
from tilewright.tuner.cost_model import CostModel
from tilewright.tuner.database import Database, Record
from tilewright.tuner.measure import Bench
from tilewright.tuner.search import Search
from tilewright.tuner.task import Kernel, Task

BATCH = 6
PATIENCE = 12  # rounds without a gain, after which a kernel is left alone
GAIN = 0.99


@dataclass(eq=False)
class _Arm:
    """One kernel of a task, and how its search is going."""

    search: Search
    bench: Bench
    default: Record | None = None
    started: bool = False
    seconds_spent: float = 0
    idle_rounds: int = 0


@dataclass(eq=False)
class TaskProgress:
    """How one task stands."""

    task: Task
    arms: list[_Arm]  # the default variant first
    trials: int = 0
    failures: Counter[str] = field(default_factory=Counter)

    @property
    def best_seconds(self) -> float:
        return min(arm.search.best_seconds for arm in self.arms)

    @property
    def default(self) -> Record | None:
        """The record of the schedule that the task would have without tuning."""
        return self.arms[0].default

    def finalists(self, count: int) -> list[Record]:
        """The fastest records, with the best of each variant that is close put first."""
        ranked = [arm.search.ranked[:count] for arm in self.arms]
        entries = [(record, rank) for records in ranked for rank, record in enumerate(records)]
        entries.sort(key=lambda entry: (entry[0].seconds or 0) * (1.15 if entry[1] else 1))
        return [record for record, _ in entries[:count]]


class Session:
    """Proposes, builds and measures in turn, so that nothing builds while a kernel is timed."""

    def __init__(
        self,
        tasks: Sequence[Task],
        device: Device,
        workers: Executor,
        database: Database,
        cold_bytes: int = 0,
    ) -> None:
        self._workers, self._database = workers, database
        self._model, rng = CostModel(), random.Random(0)

        def arms(task: Task) -> list[_Arm]:
            found = [
                _Arm(Search(k, database.records([k]), rng), Bench(k, device, cold_bytes))
                for k in task.kernels
            ]
            return sorted(found, key=lambda arm: arm.search.kernel.estimate)

        self.tasks = [TaskProgress(task, arms(task)) for task in tasks]

    def run(self, deadline: float, report: Callable[[], None] = lambda: None) -> None:
        """Search until `deadline` on the monotonic clock, or until the gains stop."""
        self._deadline = deadline
        while time.monotonic() < deadline:
            pairs = [(progress, arm) for progress in self.tasks for arm in progress.arms]
            pairs = [(progress, arm) for progress, arm in pairs if arm.idle_rounds < PATIENCE]
            if not pairs:
                return
            self._round(*max(pairs, key=lambda pair: _priority(*pair)))
            report()

    def _round(self, progress: TaskProgress, arm: _Arm) -> None:
        search, started, before = arm.search, time.monotonic(), arm.search.best_seconds
        if not arm.started:
            arm.started = True
            if failure := arm.bench.run_reference():
                progress.failures[f"reference: {failure.message}"] += 1
                arm.idle_rounds = PATIENCE
                return
            self._measure(progress, arm, [search.default()])
            arm.default = search.records[-1]
            return
        candidates = search.propose(BATCH, self._model, self._workers)
        self._measure(progress, arm, candidates)
        arm.seconds_spent += time.monotonic() - started
        gained = search.best_seconds < before * GAIN
        arm.idle_rounds = 0 if gained else arm.idle_rounds + (1 if candidates else PATIENCE // 3)

    def _measure(self, progress: TaskProgress, arm: _Arm, candidates: list[Candidate]) -> None:
        kernel = arm.search.kernel
        builds = [self._workers.submit(compile_candidate, kernel, c.trace) for c in candidates]
        errors = [build.exception() for build in builds]
        for candidate, build, error in zip(candidates, builds, errors, strict=True):
            if error and not isinstance(error, Error):
                raise error
            best = progress.best_seconds if math.isfinite(progress.best_seconds) else None
            result = (
                Failed("build", str(error)) if error else arm.bench.measure(build.result(), best)
            )
            record = _record(kernel, candidate, result)
            self._database.add(record)
            arm.search.records.append(record)
            self._model.learn(kernel.digest, candidate.features, record.seconds)
            progress.trials += 1
            if isinstance(result, Failed):
                progress.failures[result.cause] += 1
            if time.monotonic() > self._deadline:
                return


def _record(kernel: Kernel, candidate: Candidate, result: Measured | Failed) -> Record:
    if isinstance(result, Measured):
        return Record(kernel, candidate.trace, candidate.decisions, result.seconds)
    return Record(
        kernel, candidate.trace, candidate.decisions, None, f"{result.cause}: {result.message}"
    )


def _priority(progress: TaskProgress, arm: _Arm) -> tuple[int, float]:
    """First every default, then every variant once, then the likeliest gain for each second."""
    calls = progress.task.calls
    if not arm.started:
        cycles, own = (each.search.kernel.estimate for each in (progress.arms[0], arm))
        if arm is progress.arms[0]:
            return 2, calls * cycles
        return (1 if own < 2 * cycles else -1), calls * cycles
    best, own = progress.best_seconds, arm.search.best_seconds
    if math.isinf(own):
        return 0, 0
    return 0, calls * best * (best / own) ** 6 / (1 + arm.seconds_spent) / (1 + arm.idle_rounds / 4)
