"""How the search of one task stands, and which of its kernels deserves the next round."""

import math
from collections import Counter
from dataclasses import dataclass, field

from tilewright.tuner.exploration import Exploration, Trial
from tilewright.tuner.records import Record
from tilewright.tuner.rounds import Timekeeper
from tilewright.tuner.search import GAIN, Batches
from tilewright.tuner.task import Task

RUNNER_UP = 1.15  # a variant this close to the best is a finalist before the best's second


@dataclass(eq=False)
class Arm:
    """One kernel of a task."""

    space: Exploration
    timekeeper: Timekeeper
    batches: Batches | None = None  # from its start until its search returns
    started: bool = False
    default: Trial | None = None
    seconds_spent: float = 0
    idle_rounds: int = 0

    @property
    def is_finished(self) -> bool:
        return self.started and self.batches is None

    def observe(self, trials: list[Trial]) -> None:
        before = self.space.best_seconds
        self.space.observe(trials)
        self.idle_rounds = 0 if self.space.best_seconds < before * GAIN else self.idle_rounds + 1


@dataclass(eq=False)
class Standing:
    task: Task
    arms: list[Arm] = field(default_factory=list)  # the default variant first
    failures: Counter[str] = field(default_factory=Counter)  # by cause
    examples: dict[str, str] = field(default_factory=dict)

    @property
    def trials(self) -> int:
        return sum(arm.space.trials for arm in self.arms)

    @property
    def best_seconds(self) -> float:
        return min(arm.space.best_seconds for arm in self.arms)

    @property
    def default(self) -> Record | None:
        """The record of the schedule that the task would have without tuning."""
        return trial.record if (trial := self.arms[0].default) else None

    def note(self, record: Record) -> None:
        if record.cause:
            self.failures[record.cause] += 1
            self.examples.setdefault(record.cause, (record.message or "").partition("\n")[0])

    def problems(self) -> list[str]:
        """A line for each cause of failure, with an example."""
        name = self.task.name
        lines = [
            f"{name}: {count} failed ({cause}: {self.examples[cause]})"
            for cause, count in self.failures.items()
        ]
        if self.failures and math.isinf(self.best_seconds):
            lines.append(f"{name}: no schedule worked, so it keeps the one that it had")
        return lines

    def finalists(self, count: int) -> list[Record]:
        """The fastest records, with the best of each variant that is close put first."""
        entries = [
            (trial.seconds * (RUNNER_UP if rank else 1), trial.record)
            for arm in self.arms
            for rank, trial in enumerate(arm.space.leaders)
        ]
        return [record for _, record in sorted(entries, key=lambda entry: entry[0])[:count]]

    def priority(self, arm: Arm) -> tuple[int, float]:
        """First every default, then every variant once, then the likeliest gain for each second."""
        calls = self.task.calls
        if not arm.started:
            cycles, own = (each.space.kernel.estimate for each in (self.arms[0], arm))
            if arm is self.arms[0]:
                return 2, calls * cycles
            return (1 if own < 2 * cycles else -1), calls * cycles
        best, own = self.best_seconds, arm.space.best_seconds
        if math.isinf(own):
            return 0, 0
        effort = (1 + arm.seconds_spent) * (1 + arm.idle_rounds / 4)
        return 0, calls * best * (best / own) ** 6 / effort
