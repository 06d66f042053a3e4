"""Timing a kernel's candidates so that they can be compared, and recording each at once."""

import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from tilewright.rpc.messages import Failed
from tilewright.tuner.builders import OutOfTime
from tilewright.tuner.database import Database
from tilewright.tuner.exploration import Trial
from tilewright.tuner.measure import Bench

MIN_TURNS, MAX_TURNS = 3, 15


@dataclass
class Timekeeper:
    bench: Bench
    database: Database

    def round(
        self, trials: Sequence[Trial], leader: Trial | None, width: int, deadline: float
    ) -> list[Trial]:
        """Time and record those of `trials` that fit before the deadline, `width` at once."""

        def first_time(trial: Trial) -> bool:
            try:
                trial.record.seconds = self._time(trial, leader, deadline)
            except OutOfTime as error:
                if error.args:
                    raise
                return False
            trial.record.at = time.time()
            self.database.add([trial.record])
            return True

        with ThreadPoolExecutor(width, "tilewright-measure") as threads:
            timed = list(threads.map(first_time, trials))
        done = [trial for trial, was_timed in zip(trials, timed, strict=True) if was_timed]
        if leader and (worked := [trial for trial in done if trial.record.seconds]):
            with suppress(OutOfTime):
                self._compare(worked, leader, deadline)
            self.database.correct(trial.record for trial in (leader, *worked))
        return done

    def _compare(self, trials: Sequence[Trial], leader: Trial, deadline: float) -> None:
        """Put new times on the scale of the leader's old one, since a machine's pace drifts.

        The best of many times is partly luck, so a challenger must beat the leader twice.
        """
        best = min(trials, key=lambda trial: trial.seconds)
        now = self._time(leader, None, deadline)
        if now and best.seconds < now:
            again = self._time(best, None, deadline)
            best.record.seconds = again and (best.seconds + again) / 2
            now = min(now, self._time(leader, None, deadline) or now)
        for trial in trials:
            if now and trial.record.seconds and leader.record.seconds:
                trial.record.seconds *= leader.record.seconds / now

    def _time(self, trial: Trial, leader: Trial | None, deadline: float) -> float | None:
        """The seconds of a call. A failure is noted in the record, even one that worked before."""
        if trial.binary is None or trial.record.cause:
            return None
        result = self.bench.measure(
            trial.binary, leader.record.seconds if leader else None, deadline
        )
        if isinstance(result, Failed):
            record = trial.record
            record.seconds, record.cause, record.message = None, result.cause, result.message
            return None
        return result.seconds

    def in_turn(self, trials: Sequence[Trial], deadline: float) -> dict[Trial, float]:
        """The median times of those that still work, over as many turns as the deadline allows."""
        turns: list[list[float]] = []
        with suppress(OutOfTime):
            while len(turns) < MAX_TURNS:
                turns.append([self._time(trial, None, deadline) or math.inf for trial in trials])
        self.database.correct(trial.record for trial in trials)
        if len(turns) < MIN_TURNS:
            turns.append([trial.seconds for trial in trials])
        medians = map(statistics.median, zip(*turns, strict=True))
        return {t: s for t, s in zip(trials, medians, strict=True) if t.record.seconds}
