"""Timing a model where it runs."""

import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
import numpy as np

from tilewright.runtime.call import Inputs
from tilewright.runtime.model import Model

MIN_RUNS = 5
_Result = TypeVar("_Result")


class ModelTimes(msgspec.Struct, frozen=True):
    """Seconds. For a profile, also each step's median, and its operations and bytes."""

    median: float
    least: float
    runs: int
    steps: list[float] = []
    work: list[tuple[int, int]] = []


def repeatable(model: Model) -> Callable[[Inputs], object]:
    """What does the work of `run`, and the same work each time: the state stays."""
    return model.rehearse if model.manifest.globals else model.run


def time_model(model: Model, inputs: Inputs, seconds: float, profile: bool) -> ModelTimes:
    run = repeatable(model)

    def one_run() -> float:
        start = time.perf_counter()
        run(inputs)
        return time.perf_counter() - start

    times = _repeat(one_run, seconds)
    whole = float(np.median(times)), min(times), len(times)
    if not profile:
        return ModelTimes(*whole)
    steps = np.median(_repeat(lambda: model.profile(inputs), seconds), axis=0).tolist()
    return ModelTimes(*whole, steps, model.work(inputs))


def _repeat(call: Callable[[], _Result], seconds: float) -> list[_Result]:
    call()
    results: list[_Result] = []
    deadline = time.perf_counter() + seconds
    while len(results) < MIN_RUNS or time.perf_counter() < deadline:
        results.append(call())
    return results
