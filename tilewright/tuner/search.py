"""The evolutionary search of one kernel's space."""

import json
import math
import random
from collections.abc import Iterable
from concurrent.futures import Executor
from functools import partial
from typing import Any

from tilewright.tuner.candidates import Candidate, derive
from tilewright.tuner.cost_model import CostModel
from tilewright.tuner.database import Record
from tilewright.tuner.task import Kernel

PARENTS = 6
CHILDREN_PER_PICK = 2.5
MUTATIONS = (1, 1, 1, 2, 2, 3)  # how many decisions a child changes


class Search:
    """Breeds from the fastest schedules so far, and lets the cost model pick among the children."""

    def __init__(self, kernel: Kernel, known: Iterable[Record], rng: random.Random) -> None:
        self.kernel, self._rng = kernel, rng
        self.records = list(known)
        self._seen = {json.dumps(record.decisions) for record in self.records}
        self._unmeasured: list[Candidate] = []

    @property
    def ranked(self) -> list[Record]:
        """The records that worked, fastest first."""
        return sorted((r for r in self.records if r.seconds), key=lambda r: r.seconds or 0)

    @property
    def best_seconds(self) -> float:
        return min((record.seconds or math.inf for record in self.records), default=math.inf)

    def default(self) -> Candidate:
        candidate = derive(self.kernel, [], [], 0)
        self._seen.add(candidate.key)
        return candidate

    def propose(self, count: int, model: CostModel, workers: Executor) -> list[Candidate]:
        """Up to `count` new candidates: those that score best, and one taken by chance."""
        parents = [record.decisions for record in self.ranked[:PARENTS] or self.records[:PARENTS]]
        if not any(parents):
            return []
        plans = [self._mutation(parents) for _ in range(round(count * CHILDREN_PER_PICK))]
        for child in workers.map(partial(derive, self.kernel), *zip(*plans, strict=True)):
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
