"""Searches. Each yields batches of candidates, which are measured before it goes on."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol

from tilewright.tuner.candidates import Candidate
from tilewright.tuner.exploration import Exploration
from tilewright.tuner.records import Decisions

PATIENCE = 60  # trials without a gain, or as many as the last gain took if that is more
GAIN = 0.99
PARENTS = 6
CHILDREN_PER_PICK = 2
YOUTH = 16  # trials
NOVELTY = 0.6  # the share of the ranking that a decision climbs by being new
MAX_WAITING = 48  # children that were not picked, and may be later
MUTATIONS = (1, 1, 1, 2, 2, 3)  # how many decisions a child changes
CROSSING = 0.2  # the share of children that have two parents
NEIGHBOURS = 4  # on one axis of the descent
MAX_BARREN = 4  # rounds in a row with no new candidate, after which a space counts as used up

Batches = Iterator[Sequence[Candidate]]


class Search(Protocol):
    """Proposes candidates for one kernel, and returns when it has no hope of a gain."""

    def __call__(self, space: Exploration, /) -> Batches: ...


def guided_search(space: Exploration) -> Batches:
    """What worked for similar kernels, then evolution, then coordinate descent."""
    yield space.derive(space.hints())
    yield from evolve(space)
    yield space.derive(space.hints())
    yield from descend(space)


def random_search(space: Exploration) -> Batches:
    """Draw every choice by its sampler's weights."""
    barren = 0
    while barren < MAX_BARREN:
        yield (batch := space.sample(space.batch))
        barren = 0 if batch else barren + 1


def evolve(space: Exploration, patience: float | None = None) -> Batches:
    """Breed from the fastest so far, and measure the children that are promising or novel."""
    waiting: list[Candidate] = []
    tried: Counter[str] = Counter()
    best, gained_at, barren = math.inf, 0, 0
    while barren < MAX_BARREN and space.trials - gained_at < max(patience or PATIENCE, gained_at):
        parents = [trial.candidate for trial in space.leaders[:PARENTS]]
        if parents:
            parents += waiting[:1]  # so that the model can lead further than one step
            children = (_child(parents, space) for _ in range(space.batch * CHILDREN_PER_PICK))
            born = [candidate.decisions for candidate in waiting]
            waiting += space.derive(child for child in children if child not in born)
        # Strangers change many choices at once, which teaches the model most while it knows little.
        young = space.trials < YOUTH or len(waiting) < space.batch
        waiting += space.sample(space.batch * (3 if young else 1) // 2)
        waiting = space.ranked(waiting)
        yield (batch := _picked(waiting, space.batch, tried))
        waiting = [candidate for candidate in waiting if candidate not in batch][:MAX_WAITING]
        barren = 0 if batch else barren + 1
        if space.best_seconds < best * GAIN:
            best, gained_at = space.best_seconds, space.trials


def _picked(ranked: Sequence[Candidate], count: int, tried: Counter[str]) -> list[Candidate]:
    """A model knows nothing of a choice or an option that was never tried: each earns a bonus."""
    parts = {x: [*x.decisions, *map(repr, x.decisions.items())] for x in ranked}
    hopes = {each: -place / len(ranked) for place, each in enumerate(ranked)}

    def worth(candidate: Candidate) -> float:
        novelty = sum(1 / (1 + tried[part]) ** 2 for part in parts[candidate])
        return hopes[candidate] + NOVELTY * math.sqrt(novelty)

    batch: list[Candidate] = []
    while hopes and len(batch) < count:
        batch.append(best := max(hopes, key=worth))
        tried.update(parts[best])
        del hopes[best]
    return batch


def _child(parents: Sequence[Candidate], space: Exploration) -> Decisions:
    rng = space.random
    first, second = rng.choices(parents, [1 / rank for rank in range(1, len(parents) + 1)], k=2)
    if first is not second and rng.random() < CROSSING:
        return first.decisions | {k: v for k, v in second.decisions.items() if rng.random() < 0.5}
    open_choices = [(name, choice) for name, choice in first.choices.items() if choice.others()]
    decisions = dict(first.decisions)
    for name, choice in rng.sample(open_choices, min(rng.choice(MUTATIONS), len(open_choices))):
        # Flatter than the estimate, which is what the search is there to correct.
        others = choice.others()
        (place,) = rng.choices(list(others), [weight**0.5 for weight in others.values()])
        decisions[name] = choice.options[place]
    return decisions


def descend(space: Exploration) -> Batches:
    """Change the best schedule one choice at a time, until a whole sweep gains nothing."""
    before = math.inf
    while space.best_seconds < before * GAIN:
        before, batch = space.best_seconds, []
        for name in list(space.leaders[0].candidate.choices):
            if not space.leaders:  # they failed when they were timed again
                return
            best = space.leaders[0].candidate
            options = best.choices[name].neighbours(NEIGHBOURS) if name in best.choices else []
            batch += space.derive([best.decisions | {name: option} for option in options])
            if len(batch) >= space.batch / 2:
                yield batch
                batch = []
        yield batch
