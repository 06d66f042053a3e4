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

MAX_DRIFT = 1.08
MIN_TURNS, MAX_TURNS = 3, 15


@dataclass
class Timekeeper:
    bench: Bench
    database: Database
    _pace: float = 1  # the leader's latest time, over its recorded one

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

        If the pace has just changed, the times may be from either side of that, and are taken
        again. The best of many times is partly luck, so a challenger must beat the leader twice.
        """

        def pace() -> float:
            return (self._time(leader, None, deadline) or math.nan) / leader.seconds

        before, self._pace = self._pace, pace()
        if not 1 / MAX_DRIFT < self._pace / before < MAX_DRIFT:
            for trial in trials:
                trial.record.seconds = self._time(trial, leader, deadline)
            self._pace = pace()
        if math.isnan(self._pace):  # the leader has failed
            self._pace = 1
            return
        for trial in trials:
            trial.record.seconds = trial.record.seconds and trial.seconds / self._pace
        for trial in (trial for trial in trials if trial.seconds < leader.seconds):
            again = self._time(trial, None, deadline)
            trial.record.seconds = again and max(trial.seconds, again / pace())

    def _time(self, trial: Trial, leader: Trial | None, deadline: float) -> float | None:
        """The seconds of a call. A failure is noted in the record, even one that worked before."""
        if trial.binary is None or trial.record.cause:
            return None
        result = self.bench.measure(
            trial.binary, leader.seconds * self._pace if leader else None, deadline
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
