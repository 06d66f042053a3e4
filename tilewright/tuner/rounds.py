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
    _pace: float = 1  # how many times slower the machine is now than for the first round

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
        if not leader:  # these set the scale, and a worker's first calls are often slow
            with suppress(OutOfTime):
                for trial in done:
                    again = self._time(trial, None, deadline)
                    trial.record.seconds = again and min(trial.seconds, again)
            self.database.correct(trial.record for trial in done)
        elif worked := [trial for trial in done if trial.record.seconds]:
            with suppress(OutOfTime):
                self._compare(worked, leader, deadline)
            self.database.correct(trial.record for trial in (leader, *worked))
        return done

    def _compare(self, trials: Sequence[Trial], leader: Trial, deadline: float) -> None:
        """Put new times on the scale of the old ones, by timing the leader again.

        If the machine's pace has changed, the new times may be from either side of that, and are
        taken again. Otherwise the leader's time is refined, so that its luck wears off.
        """
        now = self._time(leader, None, deadline)
        if now and not 1 / MAX_DRIFT < now / leader.seconds < MAX_DRIFT:
            self._pace *= now / leader.seconds
            for trial in trials:
                trial.record.seconds = self._time(trial, leader, deadline)
            if now := self._time(leader, None, deadline):
                self._pace *= (change := now / leader.seconds)
                for trial in trials:
                    trial.record.seconds = trial.record.seconds and trial.seconds / change
        elif now:
            leader.record.seconds = (leader.seconds + now) / 2
        for trial in (trial for trial in trials if trial.seconds < leader.seconds):
            again = self._time(trial, None, deadline)  # the best of many times is partly luck
            trial.record.seconds = again and max(trial.seconds, again)

    def _time(self, trial: Trial, leader: Trial | None, deadline: float) -> float | None:
        """The seconds of a call. A failure is noted in the record, even one that worked before."""
        if trial.binary is None or trial.record.cause:
            return None
        best = leader.seconds * self._pace if leader else None
        if isinstance(result := self.bench.measure(trial.binary, best, deadline), Failed):
            record = trial.record
            record.seconds, record.cause, record.message = None, result.cause, result.message
            return None
        return result.seconds / self._pace

    def in_turn(self, trials: Sequence[Trial], deadline: float) -> dict[Trial, float]:
        """The median times of those that still work, over as many turns as the deadline allows."""
        turns: list[list[float]] = []
        self._pace = 1
        with suppress(OutOfTime):
            while len(turns) < MAX_TURNS:
                turns.append([self._time(trial, None, deadline) or math.inf for trial in trials])
        self.database.correct(trial.record for trial in trials)
        if len(turns) < MIN_TURNS:
            turns.append([trial.seconds for trial in trials])
        medians = map(statistics.median, zip(*turns, strict=True))
        return {t: s for t, s in zip(trials, medians, strict=True) if t.record.seconds}
