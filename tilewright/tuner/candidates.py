"""Making and compiling candidates. These functions run in the builders' processes."""

import gc
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.build import BuiltModule
from tilewright.lower import lower_func
from tilewright.runtime.abi import Signature
from tilewright.schedule import Schedule
from tilewright.tir.index_map import IndexMap
from tilewright.tuner.features import features
from tilewright.tuner.space import generate, likeliest
from tilewright.tuner.task import Kernel, TraceJSON


@dataclass
class Candidate:
    """A point of a kernel's space."""

    decisions: list[Any]
    trace: TraceJSON
    features: list[float]

    @property
    def key(self) -> str:
        return json.dumps(self.decisions)


@dataclass
class Binary:
    """A compiled kernel, and how it wants its constants laid out."""

    code: bytes
    signature: Signature
    layouts: dict[int, list[IndexMap]]


def start_builder() -> None:
    gc.set_threshold(100_000)  # passes make short-lived nodes, which counting references frees


def derive(kernel: Kernel, parent: Sequence[Any], changes: Sequence[int], seed: int) -> Candidate:
    """The candidate that decides as `parent` did, except at the places in `changes`.

    A changed decision alters later options. Where the parent's is gone, the likeliest is taken.
    """
    rng = random.Random(seed)
    decisions: list[Any] = []

    def decide(name: str, options: Sequence[Any], weights: Sequence[float]) -> int:
        place = len(decisions)
        inherited = [i for i, option in enumerate(options) if [option] == parent[place : place + 1]]
        others = [i for i in range(len(options)) if i not in inherited]
        if place in changes and others:
            # Flatter than the estimate, which is what the search is there to correct.
            (chosen,) = rng.choices(others, [weights[i] ** 0.5 + 1e-3 for i in others])
        else:
            chosen = inherited[0] if inherited else likeliest(name, options, weights)
        decisions.append(options[chosen])
        return chosen

    sch = generate(kernel.func, kernel.context, decide)
    return Candidate(decisions, sch.trace.as_json(), features(sch.func, kernel.context))


def recall(kernel: Kernel, decisions: list[Any], trace: TraceJSON) -> Candidate:
    """The candidate that an earlier run recorded."""
    return Candidate(decisions, trace, features(kernel.replay(trace).func, kernel.context))


def compile_candidate(kernel: Kernel, trace: TraceJSON) -> Binary:
    return compile_schedule(kernel, kernel.replay(trace))


def compile_schedule(kernel: Kernel, sch: Schedule) -> Binary:
    target = kernel.context.target
    built = BuiltModule({"main": lower_func(sch.func, target)}, target, kernel.context.threads)
    return Binary(built.object_file, built.signatures["main"], sch.parameter_layouts)
