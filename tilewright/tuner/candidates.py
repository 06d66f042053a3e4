"""Making and compiling candidates. These functions run in the builders' processes."""

import json
import random
from dataclasses import dataclass
from functools import cached_property

from tilewright.build import BuiltModule
from tilewright.lower import lower_func
from tilewright.runtime.abi import Signature
from tilewright.schedule import Schedule
from tilewright.tir.index_map import IndexMap
from tilewright.tuner.choices import Choice, Chooser
from tilewright.tuner.features import features
from tilewright.tuner.records import Decisions, TraceJSON
from tilewright.tuner.space import generate
from tilewright.tuner.task import Kernel, text_hash


@dataclass(eq=False)
class Candidate:
    """A point of a kernel's space."""

    digest: str  # of the kernel
    decisions: Decisions
    choices: dict[str, Choice]  # every one that was made on the way, by name
    trace: TraceJSON
    features: list[float]

    @cached_property
    def point(self) -> str:
        return text_hash(json.dumps(self.trace))


@dataclass
class Binary:
    """A compiled kernel, and how it wants its constants laid out."""

    code: bytes
    signature: Signature
    layouts: dict[int, list[IndexMap]]


def derive(kernel: Kernel, decisions: Decisions, seed: int | None = None) -> Candidate:
    """The point with these decisions. The others are the likeliest, or sampled from `seed`."""
    chooser = Chooser(decisions, None if seed is None else random.Random(seed))
    return _candidate(kernel, generate(kernel.func, kernel.context, chooser, kernel.rules), chooser)


def recall(kernel: Kernel, decisions: Decisions, trace: TraceJSON) -> Candidate:
    """What an earlier run recorded, even if it was in another space than today's."""
    generate(kernel.func, kernel.context, chooser := Chooser(decisions))
    return _candidate(kernel, kernel.replay(trace), chooser)


def _candidate(kernel: Kernel, sch: Schedule, chooser: Chooser) -> Candidate:
    row = features(sch.func, kernel.context, chooser)
    return Candidate(kernel.digest, chooser.decisions, chooser.choices, sch.trace.as_json(), row)


def compile_candidate(kernel: Kernel, trace: TraceJSON) -> Binary:
    return compile_schedule(kernel, kernel.replay(trace), quick=not kernel.hand_written)


def compile_schedule(kernel: Kernel, sch: Schedule, quick: bool = True) -> Binary:
    target, threads = kernel.context.target, kernel.context.threads
    lowered = lower_func(sch.func, target, hand_written=kernel.hand_written)
    built = BuiltModule({"main": lowered}, target, threads, quick)
    return Binary(built.object_file, built.signatures["main"], sch.parameter_layouts)
