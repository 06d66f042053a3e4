"""The search loop, with real measurements and builds that go wrong on cue."""

import math
import os
import time
from functools import partial
from itertools import count

import numpy as np
import pytest
from rich.console import Console

from tests.rpc.programs import DOUBLE, HANG, SEGFAULT, TRIPLE
from tests.tuner.kernels import product, run_of, task_of
from tilewright.build import build
from tilewright.rpc.messages import Failed, Measured
from tilewright.script import from_source
from tilewright.tuner import builders as builders_module
from tilewright.tuner import measure
from tilewright.tuner.builders import OutOfTime, open_builders
from tilewright.tuner.candidates import compile_candidate, derive
from tilewright.tuner.database import Database
from tilewright.tuner.progress import render
from tilewright.tuner.samples import sample_inputs
from tilewright.tuner.search import descend, random_search
from tilewright.tuner.selection import select
from tilewright.tuner.session import Method, Session


class InProcess:
    """Builders that let `fault` answer for a call."""

    width = 1

    def __init__(self, fault=lambda call: None):
        self.fault = fault

    def run(self, calls):
        return [self.fault(call) or call() for call in calls]


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "tuning.db", create=True) as database:
        yield database


@pytest.fixture
def search(device, database):
    def search(task, builders=None, seconds=600, **method):
        run, builders = run_of(task.default), builders or InProcess()
        session = Session(run, [task], device, builders, database, Method(**method))
        session.run(time.monotonic() + seconds)
        return session.standings[0], list(database.records(run))

    return search


def with_knobs(source, **knobs):
    """A task whose space has these choices, which change nothing."""

    def rule(sch, context):
        for name, size in knobs.items():
            sch.sample_categorical(list(range(size)), [1] * size, name=name)

    task = task_of(from_source(source))
    task.default.rules = [rule]
    return task


def test_a_builder_that_raises_or_dies_costs_only_its_own_call():
    calls = [partial(abs, -1), partial(os._exit, 3), partial(int, "x"), partial(abs, -2)]
    with open_builders(None) as builders:
        first, died, raised, last = builders.run(calls)
    assert (first, last) == (1, 2)
    assert died == Failed("build", "the compiler died")
    assert "ValueError" in raised.message


def test_a_builder_that_hangs_is_stopped(monkeypatch):
    with open_builders(None) as builders:
        monkeypatch.setattr(builders_module, "BUILD_SECONDS", 0.1)
        assert "still at work" in builders.run([partial(time.sleep, 600)])[0].message
        monkeypatch.undo()
        assert builders.run([int]) == [0]
        builders.deadline = time.monotonic() + 0.1
        with pytest.raises(OutOfTime):
            builders.run([partial(time.sleep, 600)])


def test_a_function_is_timed_as_it_will_be_built_even_with_scalar_loops():
    func = from_source(DOUBLE)
    timed = compile_candidate(task_of(func).default, [])
    assert timed.code == build(func).object_file != build(func, quick=True).object_file


def test_each_bad_candidate_costs_only_itself(search, database, monkeypatch):
    monkeypatch.setattr(measure, "MIN_TIMEOUT_SECONDS", 1)
    task = with_knobs(DOUBLE, x=5)
    results = [compile_candidate(task_of(from_source(x)).default, []) for x in (SEGFAULT, HANG)]
    results += [compile_candidate(task_of(from_source(TRIPLE)).default, [])]
    results += [Failed("build", "refused"), None]
    builders = InProcess(lambda call: call.func is compile_candidate and results.pop(0))
    standing, records = search(
        task, builders, search=lambda space: [space.derive({"x": x} for x in range(5))]
    )
    assert [record.cause for record in records] == ["crash", "timeout", "wrong", "build", None]
    assert standing.failures == dict.fromkeys(["crash", "timeout", "wrong", "build"], 1)
    assert select(task, database).record.decisions == {"x": 4}


def test_when_nothing_builds_the_default_stays_and_that_is_said(search, database):
    task = task_of(product())
    refusing = InProcess(lambda call: call.func is compile_candidate and Failed("build", "no"))
    standing, _ = search(task, refusing, trials=8)
    assert standing.problems()[0].endswith("8 failed (build: no)")
    assert "no schedule worked" in standing.problems()[1]
    assert select(task, database).origin == "default"


def test_a_point_that_cannot_be_derived_is_a_record_too(search):
    numbers = count()
    refusing = InProcess(
        lambda c: c.func is derive and next(numbers) == 2 and Failed("build", "no")
    )
    standing, records = search(task_of(product()), refusing, trials=4)
    assert (standing.trials, standing.failures) == (4, {"build": 1})
    assert [record.message for record in records if record.cause] == ["no"]


def test_a_job_that_the_deadline_cuts_short_is_no_failure(search):
    standing, records = search(task_of(from_source(HANG)), seconds=0.3)
    assert (standing.trials, standing.failures, records) == (0, {}, [])


def test_a_second_run_goes_on_from_the_first(search):
    (first, before), (_, after) = (search(task_of(product()), trials=8) for _ in range(2))
    assert [record.cause for record in before + after] == [None] * 16
    repeated = {record.point for record in after} & {record.point for record in before}
    assert repeated == {record.point for record in (first.default, *first.finalists(3))}


def test_another_size_is_seeded_by_the_first(search, database):
    first, _ = search(task_of(product()), trials=4)
    database.crown([lent := next(r for r in first.finalists(4) if r.decisions)])
    _, records = search(task_of(product(k=20)), trials=2)
    assert records[1].decisions == lent.decisions


@pytest.fixture
def landscape(monkeypatch):
    """Times that follow from the decisions, on a machine whose pace drifts."""
    calls = count()

    def build(call):
        if call.func is compile_candidate:
            binary = measure.compile_reference(call.args[0])
            binary.decisions = [keywords["decision"] for _, _, keywords, _ in call.args[1]]
            return binary
        return None

    def time_of(bench, binary, best, deadline):
        cost = 1 + sum(abs(x - 5) / 10 for x in binary.decisions)
        return Measured(cost * 1e-3 * (1.5 if next(calls) // 50 % 2 else 1))

    monkeypatch.setattr(measure.Bench, "measure", time_of)
    return InProcess(build)


def test_the_search_finds_the_best_of_many_points_and_then_stops(search, landscape):
    standing, records = search(with_knobs(DOUBLE, a=9, b=9, c=9, d=9), landscape)
    assert standing.finalists(1)[0].decisions == dict.fromkeys("abcd", 5)
    assert len({record.point for record in records}) == len(records) < 400
    assert any(record.predicted for record in records)


def test_descent_alone_walks_downhill(search, landscape):
    standing, _ = search(with_knobs(DOUBLE, a=7, b=7), landscape, search=descend)
    assert standing.finalists(1)[0].decisions == {"a": 5, "b": 5}


def test_random_search_ends_when_its_space_is_used_up(search, landscape):
    standing, _ = search(with_knobs(DOUBLE, a=2, b=2), landscape, search=random_search)
    assert standing.trials == 4


LOOKUP = """
@T.prim_func
def main(ids: T.Buffer((500,), "int64"), table: T.Buffer((7,)), y: T.Buffer((500,))):
    for i in range(500):
        y[i] = T.log(table[ids[i]])
"""
LONG_SUM = """
@T.prim_func
def main(x: T.Buffer((3000000,)), total: T.Buffer((1,))):
    total[0] = T.float32(0)
    for i in range(3000000):
        total[0] += x[i] * x[i]
"""


def test_made_up_indices_are_valid_and_varied():
    assert set(next(sample_inputs(task_of(from_source(LOOKUP)).default))[0]) == set(range(7))


HISTOGRAM = """
@T.prim_func
def main(x: T.Buffer((500,), "{dtype}"), counts: T.Buffer(({bins},), "int32")):
    for i in range(500):
        value = x[i]
        place = T.int64(value * {scale})
        counts[place] += 1
"""


@pytest.mark.parametrize(
    ("dtype", "bins", "scale"), [("int32", 7, 1), ("int8", 300, 1), ("float32", 7, 7)]
)
def test_made_up_indices_are_valid_through_names_and_casts(dtype, bins, scale):
    func = from_source(HISTOGRAM.format(dtype=dtype, bins=bins, scale=scale))
    places = np.floor(next(sample_inputs(task_of(func).default))[0] * scale)
    assert 0 == places.min() < places.max() < bins


SCALARS = """
@T.prim_func
def main(x: T.Buffer((99,)), gain: T.float32, shift: T.int8, negate: T.bool):
    for i in range(99):
        x[i] = T.if_then_else(negate, -x[i], x[i]) * gain + T.float32(shift)
"""


@pytest.mark.parametrize("func", [product(k=0), from_source(SCALARS)])
def test_empty_arrays_and_scalars_of_any_type_are_measured(search, func):
    standing, _ = search(task_of(func), trials=1)
    assert (standing.trials, standing.problems()) == (1, [])


def test_the_reference_has_no_nan_to_hide_behind(search):
    standing, _ = search(task_of(from_source(LOOKUP)), trials=1)
    (expected,) = standing.arms[0].timekeeper.bench._expected.values()
    assert np.isfinite(np.frombuffer(expected.data, np.float32)).all()


def test_a_long_sum_is_not_judged_by_a_rough_one(search):
    standing, _ = search(task_of(from_source(LONG_SUM)), trials=1)
    assert math.isfinite(standing.best_seconds)


def test_the_table_shows_names_as_text(search):
    task = task_of(product())
    task.name = "[bold]dense"
    standing, _ = search(task, trials=1)
    console = Console(width=100)
    with console.capture() as capture:
        console.print(render([standing], 3, 10))
    assert "[bold]dense" in capture.get()
    assert "3 of 10 s, 1 trials" in capture.get()
