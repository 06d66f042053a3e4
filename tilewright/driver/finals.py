"""The last word on each kernel: its finalists, timed inside the whole model.

A kernel timed alone finds its inputs in other caches than it will in the model, and the best of
hundreds of noisy times is partly luck.
"""

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tilewright.driver.compiling import Compilation
from tilewright.driver.workload import Workload
from tilewright.errors import RPCError
from tilewright.rpc.client import Device, Upload
from tilewright.rpc.messages import Failed, ModelParts, ProfileModels, Profiles
from tilewright.tuner.database import Database, Record
from tilewright.tuner.selection import Selection, default_selection
from tilewright.tuner.session import TaskProgress
from tilewright.tuner.task import Task

MAX_CHALLENGERS = 6
TIMEOUT_SECONDS = 1800


class Finals:
    """Builds of one model. The first is untuned, and the others must give its outputs."""

    def __init__(self, workload: Workload, device: Device) -> None:
        self._workload, self._device = workload, device
        self._builds: list[tuple[ModelParts, Upload]] = []
        started = time.monotonic()
        self._defaults = {task: default_selection(task) for task in workload.tasks}
        self._enter(self._defaults)
        self.build_seconds = time.monotonic() - started
        self.weight_bytes = len(self._builds[0][1].data)

    def _enter(self, selections: dict[Task, Selection]) -> None:
        model = Compilation(self._workload, selections).model()
        weights = self._device.offer(model.weights)
        self._builds.append((ModelParts(model.manifest, model.code, weights.stored), weights))

    def run(
        self, tasks: Sequence[TaskProgress], database: Database, challengers: int, deadline: float
    ) -> tuple[float, float] | Failed:
        """Crown the winners. Returns the model's seconds with the defaults, and with them."""
        fields = {each.task: _field(each, database, challengers) for each in tasks}
        lineups = [{each.task: each.default for each in tasks}]
        for rank in range(max(map(len, fields.values()), default=0)):
            if rank and time.monotonic() + 3 * self.build_seconds > deadline:
                break
            lineup = {
                task: field[rank % len(field)] if field else None for task, field in fields.items()
            }
            self._enter({task: self._selection(task, record) for task, record in lineup.items()})
            lineups.append(lineup)
        profiles = self._profile(max(deadline - time.monotonic() - self.build_seconds, 0))
        if isinstance(profiles, Failed):
            for default in filter(None, lineups[0].values()):
                database.crown(default)  # nothing that could not be checked is ever used
            return profiles
        totals = [self._by_task(steps) if steps else {} for steps in profiles.steps]
        tuned = 0.0
        for task in fields:
            times: dict[Record | None, list[float]] = defaultdict(list)
            for lineup, total in zip(lineups, totals, strict=True):
                if total:
                    times[lineup[task]].append(total[task])
            winner = min(times, key=lambda record: np.mean(times[record]))
            tuned += float(np.mean(times[winner]))
            if winner:
                database.crown(winner)
        return sum(totals[0].values()), tuned

    def _selection(self, task: Task, record: Record | None) -> Selection:
        if record is None:
            return self._defaults[task]
        return Selection(record.kernel, record.kernel.replay(record.trace), tuned=True)

    def _profile(self, seconds: float) -> Profiles | Failed:
        inputs = {name: self._device.offer(x) for name, x in self._workload.sample_inputs().items()}
        context = self._workload.context
        stored = {name: upload.stored for name, upload in inputs.items()}
        job = ProfileModels(
            tuple(parts for parts, _ in self._builds), stored, context.threads, seconds
        )
        reply = self._device.run(job, TIMEOUT_SECONDS)
        if not isinstance(reply, Profiles | Failed):
            raise RPCError(f"the device answered a profile with {type(reply).__name__}")
        return reply

    def _by_task(self, steps: Sequence[float]) -> dict[Task, float]:
        totals: dict[Task, float] = defaultdict(float)
        for step, seconds in zip(self._workload.program.steps, steps, strict=True):
            totals[self._workload.task_of[step]] += seconds
        return totals


def _field(progress: TaskProgress, database: Database, count: int) -> list[Record]:
    """The finalists of a task, after the winner of an earlier run if there is one."""
    best = next(database.records(progress.task.kernels), None)
    holder = [best] if best and best.won else []
    return [
        *holder,
        *(r for r in progress.finalists(count) if not (holder and r.id == holder[0].id)),
    ][:count]
