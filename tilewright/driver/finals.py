"""The last word on each kernel: its finalists, timed inside the whole model.

A kernel timed alone finds its inputs in other caches than it will in the model, and the best of
hundreds of noisy times is partly luck.
"""

import json
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from tilewright.driver.compiling import Compilation
from tilewright.driver.workload import Workload
from tilewright.errors import RPCError
from tilewright.rpc import Pool, Upload
from tilewright.rpc.jobs import MIN_MODEL_RUNS
from tilewright.rpc.messages import Failed, ModelParts, ProfileModels, Profiles
from tilewright.runtime.arrays import Array
from tilewright.tir import PrimFunc
from tilewright.tuner.database import Database, Record
from tilewright.tuner.selection import (
    Selection,
    best_recorded,
    default_selection,
    recorded_selection,
)
from tilewright.tuner.session import TaskProgress
from tilewright.tuner.task import Task

MAX_CHALLENGERS = 6
TIMEOUT_SECONDS = 600  # beyond the time that was asked for


@dataclass(frozen=True)
class Verdict:
    """The model's seconds with the defaults and with the winners, if it could be timed."""

    untuned: float | None = None
    tuned: float | None = None
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Build:
    lineup: dict[Task, Record | None]  # None stands for the default
    parts: ModelParts


class Finals:
    """Builds of one model. The first is untuned, and the others must give its outputs."""

    def __init__(self, workload: Workload, device: Pool) -> None:
        self._workload, self._device = workload, device
        started = time.monotonic()
        self._selections: dict[tuple[Task, Record | None], Selection] = {
            (task, None): default_selection(task) for task in workload.tasks
        }
        self._lowered: dict[Selection, PrimFunc] = {}
        self._uploads: dict[str, Upload] = {}
        self._builds = [self._build(dict.fromkeys(workload.tasks))]
        self.build_seconds = time.monotonic() - started
        self.weight_bytes = sum(len(upload.data) for upload in self._uploads.values())

    def run(
        self, tasks: Sequence[TaskProgress], database: Database, challengers: int, deadline: float
    ) -> Verdict:
        """Crown the winners."""
        entered = [(each, best) for each in tasks if (best := best_recorded(each.task, database))]
        if not entered:
            return Verdict()
        fields = {each.task: self._field(each, best, challengers) for each, best in entered}
        one_run = sum(t.task.calls * t.best_seconds for t in tasks if math.isfinite(t.best_seconds))
        self._build_challengers(fields, one_run, deadline)
        profiles = self._profile(deadline)
        if isinstance(profiles, Failed):
            if isinstance(self._profile(time.monotonic(), builds=1), Failed):
                for finalists in (each.finalists(1) for each in tasks):
                    if finalists:
                        database.crown(finalists[0])
                problem = "the model fails on made-up inputs, so each kernel was checked only alone"
            else:
                for each, best in entered:
                    self._crown_default(each, best, database)
                problem = "a tuned build of the model failed, so the defaults stay"
            return Verdict(problems=(f"{problem}: {profiles.message}",))
        times = self._times(profiles)
        for each, best in entered:
            if winner := min(times[each.task], key=times[each.task].__getitem__):
                database.crown(winner)
            else:
                self._crown_default(each, best, database)
        wrong = profiles.steps.count(None)
        return Verdict(
            sum(own[None] for own in times.values()),
            sum(min(own.values()) for own in times.values()),
            (f"{wrong} tuned builds gave other outputs, and were dropped",) if wrong else (),
        )

    def _field(self, progress: TaskProgress, holder: Selection, count: int) -> list[Record]:
        """The default's rivals: this run's best, the one that `compile` would use, and the rest."""
        assert holder.record
        finalists = progress.finalists(count + 2)
        default = self._selections[progress.task, None]
        rivals: dict[str, Record] = {}
        for record in [*finalists[:1], holder.record, *finalists[1:]]:
            rivals.setdefault(json.dumps([record.kernel.digest, record.trace]), record)
        rivals.pop(json.dumps([default.kernel.digest, default.schedule.trace.as_json()]), None)
        return list(rivals.values())[:count]

    def _build_challengers(
        self, fields: dict[Task, list[Record]], run_seconds: float, deadline: float
    ) -> None:
        """A build with every task's first finalist, then with its second, while there is time."""
        build_seconds = self.build_seconds
        for rank in range(max(map(len, fields.values()))):
            started, profiling = time.monotonic(), (rank + 2) * MIN_MODEL_RUNS * run_seconds
            if rank and started + 2 * build_seconds + profiling > deadline:
                return
            rivals = {task: field[rank % len(field)] for task, field in fields.items() if field}
            self._builds.append(self._build(self._builds[0].lineup | rivals))
            build_seconds = time.monotonic() - started

    def _build(self, lineup: dict[Task, Record | None]) -> _Build:
        """A schedule is replayed and lowered once, however many builds have it."""
        for task, record in lineup.items():
            if record and (task, record) not in self._selections:
                self._selections[task, record] = recorded_selection(record)
        selections = {task: self._selections[task, record] for task, record in lineup.items()}
        new = {task: chosen for task, chosen in selections.items() if chosen not in self._lowered}
        lowered = Compilation(self._workload, new).lowered
        self._lowered |= {chosen: lowered[task.name] for task, chosen in new.items()}
        compilation = Compilation(self._workload, selections)
        compilation.lowered = {task.name: self._lowered[selections[task]] for task in selections}
        model = compilation.model()
        for key, piece in model.module.pieces.items():
            if key not in self._uploads:  # builds share most of their weights
                self._uploads[key] = self._device.offer(piece)
                self._device.send(self._uploads[key])  # as part of its time
        pieces = {key: self._uploads[key].stored for key in model.module.pieces}
        return _Build(lineup, ModelParts(model.manifest, pieces))

    def _crown_default(self, progress: TaskProgress, holder: Selection, database: Database) -> None:
        """Put the default ahead of `holder`, even if this run never measured it alone."""
        record, default = progress.default, self._selections[progress.task, None]
        if not (record and record.seconds):
            assert holder.record
            trace = default.schedule.trace.as_json()
            database.add(record := Record(default.kernel, trace, [], holder.record.seconds))
        database.crown(record)

    def _profile(self, deadline: float, builds: int | None = None) -> Profiles | Failed:
        """The times of the first `builds`. If the model refuses integers of 1, they become 0."""
        inputs = self._workload.sample_inputs()
        reply = self._profile_on(inputs, deadline, builds)
        zeros = {name: np.zeros_like(x) for name, x in inputs.items() if x.dtype.kind in "iu"}
        if zeros and isinstance(reply, Failed) and reply.cause == "error":
            return self._profile_on(inputs | zeros, deadline, builds)
        return reply

    def _profile_on(
        self, inputs: dict[str, Array], deadline: float, builds: int | None
    ) -> Profiles | Failed:
        uploads = {name: self._device.offer(x) for name, x in inputs.items()}
        seconds = min(max(deadline - time.monotonic() - self.build_seconds, 0), TIMEOUT_SECONDS)
        job = ProfileModels(
            tuple(build.parts for build in self._builds[:builds]),
            {name: upload.stored for name, upload in uploads.items()},
            self._workload.context.threads,
            seconds,
        )
        reply = self._device.run(job, seconds + TIMEOUT_SECONDS)
        if not isinstance(reply, Profiles | Failed):
            raise RPCError(f"the device answered a profile with {type(reply).__name__}")
        return reply

    def _times(self, profiles: Profiles) -> dict[Task, dict[Record | None, float]]:
        """The seconds that each task takes in a run, by schedule, in the right builds."""
        samples: dict[tuple[Task, Record | None], list[float]] = defaultdict(list)
        tasks = [self._workload.task_of[step] for step in self._workload.program.steps]
        for build, steps in zip(self._builds, profiles.steps, strict=True):
            for task, seconds in zip(tasks, steps, strict=True) if steps else ():
                samples[task, build.lineup[task]].append(seconds)
        times: dict[Task, dict[Record | None, float]] = defaultdict(dict)
        for (task, record), each_call in samples.items():
            times[task][record] = fmean(each_call) * task.calls
        return times
