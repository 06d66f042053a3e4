"""One tuning run: it shares its time among tasks by what they cost."""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilewright.rpc import Pool
from tilewright.rpc.messages import Failed, Measured
from tilewright.tuner.builders import Builders, OutOfTime
from tilewright.tuner.candidates import Candidate, compile_candidate
from tilewright.tuner.cost_model import CostModel
from tilewright.tuner.database import Database, Record
from tilewright.tuner.measure import Bench, compile_reference
from tilewright.tuner.search import Search
from tilewright.tuner.task import Kernel, Task

BATCH = 6
PATIENCE = 12  # rounds without a gain, after which a kernel is left alone
GAIN = 0.99
STARTING_SHARE = 0.3  # of the time; past it, starting on kernels takes turns with searching


@dataclass(eq=False)
class _Arm:
    """One kernel of a task, and how its search is going."""

    search: Search
    bench: Bench
    started: bool = False
    seconds_spent: float = 0
    idle_rounds: int = 0


@dataclass(eq=False)
class TaskProgress:
    """How one task stands."""

    task: Task
    arms: list[_Arm]  # the default variant first
    trials: int = 0
    failures: list[Failed] = field(default_factory=list)

    @property
    def best_seconds(self) -> float:
        return min(arm.search.best_seconds for arm in self.arms)

    @property
    def default(self) -> Record | None:
        """The record of the schedule that the task would have without tuning."""
        return next(iter(self.arms[0].search.records), None)

    def problems(self) -> list[str]:
        """A line for each cause of failure, with an example."""
        lines = []
        for cause in dict.fromkeys(failure.cause for failure in self.failures):
            messages = [failure.message for failure in self.failures if failure.cause == cause]
            example = messages[0].partition("\n")[0]
            lines.append(f"{self.task.name}: {len(messages)} failed ({cause}: {example})")
        if self.failures and math.isinf(self.best_seconds):
            lines.append(f"{self.task.name}: no schedule worked, so it keeps the one that it had")
        return lines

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
        device: Pool,
        builders: Builders,
        database: Database,
        cold_bytes: int = 0,
    ) -> None:
        self._builders, self._database = builders, database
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
        allowance = (deadline - time.monotonic()) * STARTING_SHARE
        starting = searching = 0.0
        everything = [(progress, arm) for progress in self.tasks for arm in progress.arms]
        with suppress(OutOfTime):
            while (now := time.monotonic()) < deadline:
                pairs = [pair for pair in everything if pair[1].idle_rounds < PATIENCE]
                if not pairs:
                    break
                if starting > max(allowance, searching):
                    pairs = [pair for pair in pairs if pair[1].started] or pairs
                progress, arm = max(pairs, key=lambda pair: _priority(*pair))
                if arm.started:
                    self._search(progress, arm)
                    searching += time.monotonic() - now
                else:
                    self._start(progress, arm)
                    starting += time.monotonic() - now
                report()
        report()

    def _start(self, progress: TaskProgress, arm: _Arm) -> None:
        """Run the reference, then measure the default and the best of earlier runs."""
        search, arm.started = arm.search, True
        calls: list[Callable[[], Any]] = [partial(compile_reference, search.kernel)]
        made: list[Any] = self._builders.run(calls + search.founders(), self._deadline)
        reference, default, *recalled = made
        failure = next((each for each in (reference, default) if isinstance(each, Failed)), None)
        if failure := failure or arm.bench.run_reference(reference, self._deadline):
            progress.failures.append(failure)
            arm.idle_rounds = PATIENCE
            return
        others = [c for c in recalled if isinstance(c, Candidate) and c.key != default.key]
        self._measure(progress, arm, [default, *others])

    def _search(self, progress: TaskProgress, arm: _Arm) -> None:
        search, started, before = arm.search, time.monotonic(), arm.search.best_seconds
        made = self._builders.run(search.breed(BATCH), self._deadline)
        progress.failures += [child for child in made if isinstance(child, Failed)]
        children = [child for child in made if isinstance(child, Candidate)]
        candidates = search.pick(BATCH, children, self._model)
        self._measure(progress, arm, candidates)
        arm.seconds_spent += time.monotonic() - started
        gained = search.best_seconds < before * GAIN
        arm.idle_rounds = 0 if gained else arm.idle_rounds + (1 if candidates else PATIENCE // 3)

    def _measure(self, progress: TaskProgress, arm: _Arm, candidates: list[Candidate]) -> None:
        kernel, deadline = arm.search.kernel, self._deadline
        calls = [partial(compile_candidate, kernel, candidate.trace) for candidate in candidates]
        for candidate, built in zip(candidates, self._builders.run(calls, deadline), strict=True):
            best = progress.best_seconds if math.isfinite(progress.best_seconds) else None
            result = (
                built if isinstance(built, Failed) else arm.bench.measure(built, best, deadline)
            )
            record = _record(kernel, candidate, result)
            self._database.add(record)
            arm.search.records.append(record)
            self._model.learn(kernel.digest, candidate.features, record.seconds)
            progress.trials += 1
            if isinstance(result, Failed):
                progress.failures.append(result)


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
