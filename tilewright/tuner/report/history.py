"""All the runs of one model or function on one device, reduced to what a report shows."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tilewright.errors import Error
from tilewright.schedule import Trace
from tilewright.tuner.database import Database
from tilewright.tuner.records import Record, Run, TaskSummary


@dataclass(eq=False)
class TaskHistory:
    summary: TaskSummary  # from the latest run
    trials: int = 0
    first: float | None = None  # the first time that was measured alone, which is the default's
    fastest: float = math.inf
    winner: Record | None = None

    @property
    def before(self) -> float | None:
        return self.summary.untuned or self.first

    @property
    def after(self) -> float | None:
        return self.summary.tuned or (self.winner.seconds if self.winner else None)

    @property
    def variant(self) -> str:
        return self.summary.variants[self.winner.digest] if self.winner else ""

    @property
    def schedule(self) -> str:
        try:
            return Trace.from_json(self.winner.trace).as_python() if self.winner else ""
        except Error as error:
            return f"# this record no longer replays: {error}"


@dataclass
class History:
    runs: Sequence[Run]  # the oldest first
    tasks: list[TaskHistory]
    seconds: float = 0  # of tuning
    gains: list[tuple[float, float]] = field(default_factory=list)  # when, and the seconds saved
    predictions: list[tuple[float, float]] = field(default_factory=list)  # predicted, measured
    failures: Counter[tuple[str, str]] = field(default_factory=Counter)  # by task and cause
    examples: dict[tuple[str, str], str] = field(default_factory=dict)

    @property
    def latest(self) -> Run:
        return self.runs[-1]

    @property
    def date(self) -> str:
        return f"{datetime.fromtimestamp(self.latest.at, UTC):%Y-%m-%d %H:%M} UTC"

    @property
    def timed(self) -> list[tuple[TaskHistory, float, float]]:
        """The tasks that have times, costliest first, each with its seconds before and after."""
        found = [
            (task, task.summary.calls * task.before, task.summary.calls * task.after)
            for task in self.tasks
            if task.before and task.after
        ]
        return sorted(found, key=lambda entry: -entry[1])

    def note(self, task: TaskHistory, record: Record, when: float) -> None:
        task.trials += bool(record.point)  # as `tune` counts them: not what its space refused
        if record.seconds is None:
            self.failures[key := (task.summary.name, record.cause or "unknown")] += 1
            self.examples.setdefault(key, record.message or "")
            return
        if record.predicted:
            self.predictions.append((record.predicted, record.seconds))
        if task.first and record.seconds < task.fastest:
            self.gains.append((when, task.summary.calls * (task.fastest - record.seconds)))
        task.first, task.fastest = task.first or record.seconds, min(task.fastest, record.seconds)
        if task.winner is None or _rank(record) > _rank(task.winner):
            task.winner = record


def _rank(record: Record) -> tuple[float, float]:
    return record.won or 0, -(record.seconds or math.inf)


def histories(runs: Sequence[Run], database: Database, most: int) -> tuple[list[History], int]:
    """Those that were tuned last, and how many there are in all."""
    subjects: dict[object, list[Run]] = {}
    for run in runs:
        digests = frozenset(digest for task in run.tasks for digest in task.variants)
        subjects.setdefault((run.name, run.device, run.threads, digests), []).append(run)
    latest = sorted(subjects.values(), key=lambda own: -own[-1].at)[:most]
    return [_history(own, database) for own in latest], len(subjects)


def _history(runs: Sequence[Run], database: Database) -> History:
    history = History(runs, list(map(TaskHistory, runs[-1].tasks)))
    tasks = {digest: task for task in history.tasks for digest in task.summary.variants}
    for run in runs:
        elapsed = 0.0
        for record in database.records(run):
            if record.digest in tasks:
                elapsed = max(record.at - run.at, 0)
                history.note(tasks[record.digest], record, history.seconds + elapsed)
        history.seconds += run.seconds or elapsed
    return history
