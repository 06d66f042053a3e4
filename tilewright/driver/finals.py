"""The last word on each kernel: its finalists, timed inside the whole model.

A kernel timed alone finds its inputs in other caches than it will in the model, and the best of
hundreds of noisy times is partly luck.
"""

import json
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from tilewright.driver.compiling import Compilation
from tilewright.driver.workload import Workload
from tilewright.errors import RPCError
from tilewright.ops.quantize import quantize
from tilewright.rpc import NoDevice, Pool, Upload
from tilewright.rpc.jobs import KEPT_BYTES, MIN_MODEL_RUNS
from tilewright.rpc.messages import Failed, ModelParts, ProfileModels, Profiles
from tilewright.runtime.arrays import Array
from tilewright.tir import PrimFunc
from tilewright.tuner.database import Database
from tilewright.tuner.records import Record, Run
from tilewright.tuner.selection import Selection, default_selection, recorded_selection, select
from tilewright.tuner.session import Session, new_record
from tilewright.tuner.standing import Standing
from tilewright.tuner.task import Task

MAX_CHALLENGERS = 6
SHARE = 0.22  # of the budget, at most
PROFILE_SHARE = 0.05
MIN_SEARCH_SECONDS = 10  # finals are as careful after a shorter search as after this
MARGIN = 0.99  # a default is replaced only by what takes this share of its time, or less
TIMEOUT_SECONDS = 600  # beyond the time that was asked for
DEVICE_PATIENCE_SECONDS = 20  # for a busy one, even past the deadline: the finals are worth that

_Lineup = dict[Task, Record | None]  # None stands for the default
_Times = dict[Task, dict[Record | None, float]]  # of one call


@dataclass(frozen=True)
class _Build:
    lineup: _Lineup
    parts: ModelParts


def _winner(times: dict[Record | None, float]) -> Record | None:
    return min(times, key=lambda record: times[record] * (1 if record else MARGIN))


class Finals:
    """Builds of one model, each of which must give the outputs of the untuned one."""

    def __init__(self, workload: Workload, devices: Pool, budget: float) -> None:
        self._workload, self._devices = workload, devices
        started = time.monotonic()
        self._selections: dict[tuple[Task, Record | None], Selection] = {
            (task, None): default_selection(task) for task in workload.tasks
        }
        self._lowered: dict[Selection, PrimFunc] = {}
        self._uploads: dict[str, Upload] = {}
        self._untuned = self._build(dict.fromkeys(workload.tasks))
        self._build_seconds = time.monotonic() - started
        self.weight_bytes = sum(len(upload.data) for upload in self._uploads.values())
        room = KEPT_BYTES // (2 * self.weight_bytes + 1)  # for all builds' weights on the device
        each, profiling = self._build_seconds * 1.2, budget * PROFILE_SHARE
        affordable = int((budget * SHARE - profiling) / each) - 1
        self._challengers = max(1, min(affordable, room, MAX_CHALLENGERS))
        self._building = (self._challengers + 1) * each

    def seconds(self, searching: float) -> float:
        """What the finals should get, after a search that took so long."""
        return self._building + max(searching, MIN_SEARCH_SECONDS) * PROFILE_SHARE

    def run(self, session: Session, run: Run, database: Database, deadline: float) -> list[str]:
        """Crown the winners, put their times in `run`, and say what went wrong."""
        fields = {each.task: self._field(each, database) for each in session.standings}
        if not any(fields.values()):
            session.crown_leaders()
            return []
        times: _Times = {}
        winners, problems = self._untuned.lineup, list[str]()
        try:
            outcome = self._contest(fields, session.standings, problems, deadline)
            if not isinstance(outcome, Failed):
                winners, times = outcome
            elif isinstance(self._profile([self._untuned], 0, deadline), Failed):
                session.crown_leaders()
                problem = "the model fails on made-up inputs, so each kernel was checked only alone"
                return [f"{problem}: {outcome.message}"]
            else:
                problem = "a tuned build of the model failed, so the defaults stay"
                problems.append(f"{problem}: {outcome.message}")
        except NoDevice as error:
            session.crown_leaders()
            return [f"each kernel was checked only alone, and not in the model: {error}"]
        crowned = []
        for standing, summary in zip(session.standings, run.tasks, strict=True):
            own, winner = times.get(standing.task, {}), winners[standing.task]
            summary.untuned, summary.tuned = own.get(None), own.get(winner)
            if field := fields[standing.task]:
                crowned.append(winner or self._default_record(standing, field[0], run))
            elif standing.default and standing.default.seconds:
                crowned.append(standing.default)
        database.crown(crowned)
        return problems

    def _contest(
        self,
        fields: dict[Task, list[Record]],
        standings: Sequence[Standing],
        problems: list[str],
        deadline: float,
    ) -> tuple[_Lineup, _Times] | Failed:
        """Pick each task's winner. Together, they must then beat the untuned model afresh."""
        known = (each for each in standings if math.isfinite(each.best_seconds))
        profiling = MIN_MODEL_RUNS * sum(each.task.calls * each.best_seconds for each in known)
        builds = self._build_challengers(fields, profiling, deadline)
        left = deadline - time.monotonic() - self._build_seconds - 2 * profiling
        if isinstance(times := self._time(builds, left / 2, problems, deadline), Failed):
            return times
        winners = self._untuned.lineup | {task: _winner(own) for task, own in times.items()}
        if not any(winners.values()):
            return winners, times
        champion = next((b for b in builds if b.lineup == winners), None) or self._build(winners)
        left = deadline - time.monotonic() - profiling / 2
        if isinstance(
            times := self._time([self._untuned, champion], left, problems, deadline), Failed
        ):
            return times
        gain = sum(
            task.calls * (own[None] - own.get(winners[task], math.inf))
            for task, own in times.items()
        )
        return winners if gain > 0 else self._untuned.lineup, times

    def _field(self, standing: Standing, database: Database) -> list[Record]:
        """The default's rivals: this run's best, the one that `compile` would use, and the rest."""
        task, finalists = standing.task, standing.finalists(self._challengers + 2)
        holder = select(task, database).record if any(database.best(task.kernels)) else None
        default = self._selections[task, None]
        rivals: dict[str, Record] = {}
        for record in filter(None, [*finalists[:1], holder, *finalists[1:]]):
            rivals.setdefault(json.dumps([record.digest, record.trace]), record)
        rivals.pop(json.dumps([default.kernel.digest, default.schedule.trace.as_json()]), None)
        return list(rivals.values())[: self._challengers]

    def _default_record(self, standing: Standing, rival: Record, run: Run) -> Record:
        """A record of the default schedule, even if this run never measured it alone."""
        default = self._selections[standing.task, None]
        trace, record = default.schedule.trace.as_json(), standing.default
        if record and record.seconds and json.dumps(record.trace) == json.dumps(trace):
            return record
        return new_record(run, default.kernel, trace=trace, seconds=rival.seconds)

    def _build_challengers(
        self, fields: dict[Task, list[Record]], profiling: float, deadline: float
    ) -> list[_Build]:
        """A build with every task's first finalist, then with its second, while there is time."""
        builds, each = [self._untuned], self._build_seconds
        for rank in range(max(map(len, fields.values()))):
            started = time.monotonic()
            if rank and started + 2 * each + (rank + 4) * profiling > deadline:
                break
            rivals = {task: field[rank % len(field)] for task, field in fields.items() if field}
            builds.append(self._build(self._untuned.lineup | rivals))
            each = time.monotonic() - started
        return builds

    def _build(self, lineup: _Lineup) -> _Build:
        """A schedule is replayed and lowered once, however many builds have it."""
        for task, record in lineup.items():
            if record and (task, record) not in self._selections:
                self._selections[task, record] = recorded_selection(task, record)
        selections = {task: self._selections[task, record] for task, record in lineup.items()}
        model = Compilation(self._workload, selections, self._lowered).model()
        new = {  # builds share most of their weights
            key: self._devices.offer(piece)
            for key, piece in model.module.pieces.items()
            if key not in self._uploads
        }
        self._uploads |= new
        if not self._devices.loss:
            with suppress(NoDevice):  # as part of the build's time, if a device is free
                self._devices.send(*new.values(), deadline=time.monotonic())
        pieces = {key: self._uploads[key].stored for key in model.module.pieces}
        return _Build(lineup, ModelParts(model.manifest, pieces))

    def _time(
        self, builds: Sequence[_Build], seconds: float, problems: list[str], deadline: float
    ) -> _Times | Failed:
        """Each task's time by schedule, in those of `builds` that give the first one's outputs."""
        if isinstance(profiles := self._profile(builds, seconds, deadline), Failed):
            return profiles
        if wrong := profiles.steps.count(None):
            problems.append(f"{wrong} tuned builds gave other outputs, and were dropped")
        samples: dict[tuple[Task, Record | None], list[float]] = defaultdict(list)
        tasks = [self._workload.task_of[step] for step in self._workload.program.steps]
        for build, steps in zip(builds, profiles.steps, strict=True):
            for task, taken in zip(tasks, steps, strict=True) if steps else ():
                samples[task, build.lineup[task]].append(taken)
        times: _Times = defaultdict(dict)
        for (task, record), each_call in samples.items():
            times[task][record] = max(fmean(each_call), 1e-9)  # a branch may never be taken
        return times

    def _profile(
        self, builds: Sequence[_Build], seconds: float, deadline: float
    ) -> Profiles | Failed:
        """If the model refuses made-up integers of 1, they become 0."""
        inputs = self._workload.sample_inputs()
        reply = self._profile_on(inputs, builds, seconds, deadline)
        zeros = {name: np.zeros_like(x) for name, x in inputs.items() if x.dtype.kind in "iu"}
        if zeros and isinstance(reply, Failed) and reply.cause == "error":
            return self._profile_on(inputs | zeros, builds, seconds, deadline)
        return reply

    def _profile_on(
        self, inputs: dict[str, Array], builds: Sequence[_Build], seconds: float, deadline: float
    ) -> Profiles | Failed:
        uploads = {name: self._devices.offer(x) for name, x in inputs.items()}
        seconds = min(max(seconds, 0), TIMEOUT_SECONDS)
        job = ProfileModels(
            tuple(build.parts for build in builds),
            {name: upload.stored for name, upload in uploads.items()},
            self._workload.context.threads,
            seconds,
            quantized=any(value.op is quantize for value in self._workload.graph.values()),
        )
        reply = self._devices.run(job, seconds + TIMEOUT_SECONDS, deadline, DEVICE_PATIENCE_SECONDS)
        if not isinstance(reply, Profiles | Failed):
            raise RPCError(f"the device answered a profile with {type(reply).__name__}")
        return reply
