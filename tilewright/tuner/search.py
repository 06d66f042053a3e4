"""The evolutionary search of one kernel's space."""

import json
import math
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tilewright.tuner.candidates import Candidate, derive, recall
from tilewright.tuner.cost_model import CostModel
from tilewright.tuner.database import Record
from tilewright.tuner.task import Kernel

PARENTS = 6
RECALLED = 3
CHILDREN_PER_PICK = 2.5
MUTATIONS = (1, 1, 1, 2, 2, 3)  # how many decisions a child changes


class Search:
    """Breeds from the fastest schedules so far, and lets the cost model pick among the children."""

    def __init__(self, kernel: Kernel, earlier: Iterable[Record], rng: random.Random) -> None:
        """`earlier` has the records of other runs, best first."""
        self.kernel, self._rng = kernel, rng
        self.records: list[Record] = []  # of this run
        self._earlier: dict[str, Record] = {}
        for record in earlier:
            self._earlier.setdefault(json.dumps(record.decisions), record)
        self._seen = set(self._earlier)
        self._unmeasured: list[Candidate] = []

    @property
    def ranked(self) -> list[Record]:
        """The records that worked, fastest first."""
        return sorted((r for r in self.records if r.seconds), key=lambda r: r.seconds or 0)

    @property
    def best_seconds(self) -> float:
        return min((record.seconds or math.inf for record in self.records), default=math.inf)

    def founders(self) -> list[Callable[[], Candidate]]:
        """Calls that make the default, and then the best of earlier runs.

        Those are measured again, since their times may be for other sizes or a busier machine.
        """
        best = [record for record in self._earlier.values() if record.seconds][:RECALLED]
        recalled = [partial(recall, self.kernel, r.decisions, r.trace) for r in best]
        return [partial(derive, self.kernel, [], [], 0), *recalled]

    def breed(self, count: int) -> list[Callable[[], Candidate]]:
        """Calls that make enough children to pick `count` from."""
        parents = [record.decisions for record in self.ranked[:PARENTS] or self.records[:PARENTS]]
        children = round(count * CHILDREN_PER_PICK) if any(parents) else 0
        return [partial(derive, self.kernel, *self._mutation(parents)) for _ in range(children)]

    def pick(self, count: int, children: Iterable[Candidate], model: CostModel) -> list[Candidate]:
        """Up to `count` new candidates: those that score best, and one taken by chance."""
        self._seen.update(json.dumps(record.decisions) for record in self.records)
        for child in children:
            if child.key not in self._seen:
                self._seen.add(child.key)
                self._unmeasured.append(child)
        pool = self._unmeasured
        scores = model.scores([candidate.features for candidate in pool])
        pool = [pool[i] for i in sorted(range(len(pool)), key=lambda i: -scores[i])]
        if len(pool) > count:
            pool.insert(0, pool.pop(self._rng.randrange(count - 1, len(pool))))
        self._unmeasured = pool[count:]
        return pool[:count]

    def _mutation(self, parents: list[list[Any]]) -> tuple[list[Any], list[int], int]:
        rng = self._rng
        (parent,) = rng.choices(parents, [1 / (1 + rank) for rank in range(len(parents))])
        changes = rng.sample(range(len(parent)), min(rng.choice(MUTATIONS), len(parent)))
        return parent, changes, rng.getrandbits(32)
