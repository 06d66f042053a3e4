"""One kernel's space, and what has been found in it: all that a search may ask."""

import json
import math
import random
import reprlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.rpc.messages import Failed
from tilewright.tuner.builders import Builders
from tilewright.tuner.candidates import Binary, Candidate, derive, recall
from tilewright.tuner.cost_model import CostModel
from tilewright.tuner.database import Database
from tilewright.tuner.records import Decisions, Record
from tilewright.tuner.task import Kernel, text_hash

LEADERS = 10
RECALLED = 3
HINTS = 3
MAX_SPENT = 10_000
YARDSTICKS = 48  # recent trials, by which a score is turned into a time

_Derivation = tuple[Decisions, Callable[[], Candidate]]


@dataclass(eq=False)
class Trial:
    """A candidate that was measured. Its binary is there if it built."""

    candidate: Candidate
    record: Record
    binary: Binary | None

    @property
    def seconds(self) -> float:
        """The time of one call, or infinity for a failure."""
        return self.record.seconds or math.inf


def _distinct(candidates: Iterable[Candidate | None]) -> list[Candidate]:
    return list({each.point: each for each in candidates if each}.values())


def _hash_of(decisions: Decisions) -> str:
    with suppress(TypeError):
        if isinstance(decisions, dict):
            return text_hash(json.dumps(decisions, sort_keys=True))
    raise ArgumentError(f"`derive` takes a list of dicts of JSON values, but one is {decisions!r}")


class Exploration:
    """A search reads `leaders`, `trials`, `batch` and `random`, and makes candidates here."""

    def __init__(
        self,
        kernel: Kernel,
        builders: Builders,
        database: Database,
        model: CostModel,
        rng: random.Random,
        refused: Callable[[Decisions, Failed], None],
    ) -> None:
        self.kernel, self.random = kernel, rng
        self.leaders: list[Trial] = []  # the fastest so far, fastest first
        self.trials = 0
        self.batch = 1  # how many candidates keep the builders and the devices busy
        self._builders, self._database, self._model = builders, database, model
        self._refused = refused
        self._seen = database.points(kernel)
        self._spent: set[str] = set()  # hashes of decisions that give no new point
        self._recent: deque[Trial] = deque(maxlen=YARDSTICKS)

    @property
    def best_seconds(self) -> float:
        return self.leaders[0].seconds if self.leaders else math.inf

    def derive(self, decisions: Iterable[Decisions]) -> list[Candidate]:
        """The points with these decisions that have never been measured."""
        distinct = {_hash_of(each): each for each in decisions}
        wanted = {key: each for key, each in distinct.items() if key not in self._spent}
        made = self._made([(each, partial(derive, self.kernel, each)) for each in wanted.values()])
        if len(self._spent) > MAX_SPENT:
            self._spent.clear()
        self._spent.update(k for k, c in zip(wanted, made, strict=True) if not self.unseen([c]))
        return self.unseen(made)

    def sample(self, count: int) -> list[Candidate]:
        """The new points among `count` that are drawn by the samplers' weights."""
        seeds = [self.random.getrandbits(32) for _ in range(count)]
        return self.unseen(self._made([({}, partial(derive, self.kernel, {}, s)) for s in seeds]))

    def ranked(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Those that are still new, in the order of the cost model's hopes."""
        new = self.unseen(candidates)
        return [new[i] for i in np.argsort(np.negative(self._scores(new)), kind="stable")]

    def _scores(self, candidates: Sequence[Candidate]) -> list[float]:
        """A user's model may give anything, and a NaN would reach the records."""
        given = self._model.scores(candidates) if candidates else []
        with suppress(TypeError, ValueError):
            scores = [float(score) for score in given]
            if len(scores) == len(candidates) and all(map(math.isfinite, scores)):
                return scores
        raise ArgumentError(
            f"the cost model must give a finite score for each of {len(candidates)} candidates,"
            f" not {reprlib.repr(given)}"
        )

    def hints(self) -> list[Decisions]:
        """The best decisions for the most similar kernels, of this run and earlier ones."""
        relatives = self._database.relatives(self.kernel)
        return [record.decisions for record in relatives if record.decisions][:HINTS]

    def unseen(self, candidates: Iterable[Candidate | None]) -> list[Candidate]:
        return [each for each in _distinct(candidates) if each.point not in self._seen]

    def founders(self) -> list[Candidate]:
        """The default, and the best of earlier runs, whose times may be of a busier machine."""
        kernel = self.kernel
        calls: list[_Derivation] = [({}, partial(derive, kernel, {}))]
        for record in islice(self._database.best([kernel]), RECALLED):
            if kernel.rules is None:
                calls += [({}, partial(recall, kernel, record.decisions, record.trace))]
            else:  # a user's space gives only points of its own
                calls += [({}, partial(derive, kernel, record.decisions))]
        return _distinct(self._made(calls))

    def _made(self, calls: Sequence[_Derivation]) -> list[Candidate | None]:
        results = self._builders.run([call for _, call in calls])
        for (decisions, _), result in zip(calls, results, strict=True):
            if isinstance(result, Failed):
                self._refused(decisions, result)
        return [result if isinstance(result, Candidate) else None for result in results]

    def enter(self, candidates: Sequence[Candidate]) -> list[float | None]:
        """Take note that these will be measured, and give the seconds that the model expects."""
        self._seen.update(candidate.point for candidate in candidates)
        known = [trial for trial in self._recent if trial.record.seconds]
        if len(known) < 2 * RECALLED:
            return [None] * len(candidates)
        scores = self._scores([*candidates, *(trial.candidate for trial in known)])
        times = sorted((trial.seconds for trial in known), reverse=True)
        wanted, yardsticks = scores[: len(candidates)], sorted(scores[len(candidates) :])
        return list(map(float, np.interp(wanted, yardsticks, times)))

    def observe(self, trials: Sequence[Trial]) -> None:
        self.trials += len(trials)
        self._recent += trials
        worked = (trial for trial in (*self.leaders, *trials) if trial.record.seconds)
        self.leaders = sorted(worked, key=lambda trial: trial.seconds)[:LEADERS]
        for trial in trials:
            self._model.learn(trial.record)
