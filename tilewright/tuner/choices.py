"""Steering a space's samplers to a point that is given by its decisions."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.tuner.records import Decisions
from tilewright.tuner.space import likeliest

MIN_WEIGHT = 1e-3  # of the likeliest option's, so that a logarithm stays finite


@dataclass
class Choice:
    """What one sampler was offered, and the position of what it took."""

    options: list[Any]
    weights: list[float]
    taken: int

    @property
    def value(self) -> Any:
        return self.options[self.taken]

    @property
    def likelihood(self) -> float:
        """The logarithm of how much less likely this option is than the likeliest."""
        return math.log(max(self.weights[self.taken] / max(self.weights), MIN_WEIGHT))

    def others(self) -> dict[int, float]:
        """The weights of the other options that may be taken, by position."""
        return {i: weight for i, weight in enumerate(self.weights) if weight and i != self.taken}

    def neighbours(self, count: int) -> list[Any]:
        """The other options that are most like the one taken."""
        options = [self.options[place] for place in self.others()]
        return sorted(options, key=lambda option: distance(option, self.value))[:count]


class Chooser:
    """A `decide` that follows `wanted`. Elsewhere it takes the likeliest, or samples by `rng`."""

    def __init__(self, wanted: Decisions, rng: random.Random | None = None) -> None:
        self._wanted, self._rng = wanted, rng
        self.choices: dict[str, Choice] = {}
        self.decisions: Decisions = {}

    def __call__(self, name: str, options: Sequence[Any], weights: Sequence[float]) -> int:
        names = (f"{name}#{n + 1}" if n else name for n in range(len(self.choices) + 1))
        name = next(numbered for numbered in names if numbered not in self.choices)
        listed = [list(option) if isinstance(option, tuple) else option for option in options]
        places, taken = range(len(listed)), likeliest(name, listed, weights)
        default = taken
        if name in self._wanted:  # an earlier decision, or another size, may have removed it
            wanted = self._wanted[name]
            taken = max(
                (place for place in places if weights[place]),
                key=lambda i: (listed[i] == wanted, weights[i], -distance(listed[i], wanted)),
            )
        elif self._rng:
            (taken,) = self._rng.choices(places, weights)
        self.choices[name] = Choice(listed, list(weights), taken)
        if taken != default:
            self.decisions[name] = listed[taken]
        return taken

    @property
    def likelihood(self) -> float:
        return sum(choice.likelihood for choice in self.choices.values())


def distance(a: Any, b: Any) -> float:
    """How unlike two options are. Sizes are compared by their ratio."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return sum(map(distance, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return abs(math.asinh(a) - math.asinh(b))
    return float(a != b)
