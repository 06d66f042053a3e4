"""The search loop, with real measurements and builds that go wrong on cue."""

import math
import os
import time
from functools import partial
from itertools import count

import pytest

from tests.driver.networks import dense
from tests.rpc.programs import DOUBLE, HANG, SEGFAULT, TRIPLE
from tilewright.driver.workload import load_workload
from tilewright.rpc.messages import Failed
from tilewright.script import from_source
from tilewright.target import host
from tilewright.tuner import builders as builders_module
from tilewright.tuner import measure
from tilewright.tuner.builders import Builders, OutOfTime
from tilewright.tuner.candidates import compile_candidate, derive
from tilewright.tuner.database import Database
from tilewright.tuner.progress import render
from tilewright.tuner.selection import select
from tilewright.tuner.session import Session
from tilewright.tuner.stages import Context
from tilewright.tuner.task import Kernel, Task


class InProcess:
    """Builders that let `fault` answer for a call, and run out of time after some batches."""

    def __init__(self, batches, fault=lambda call: None):
        self.batches, self.fault = batches, fault

    def run(self, calls, deadline):
        self.batches -= 1
        if self.batches < 0:
            raise OutOfTime
        return [self.fault(call) or call() for call in calls]


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "tuning.db", create=True) as database:
        yield database


@pytest.fixture
def task():
    return load_workload(dense()[0], None, host(), 1, {"input0": (37, 48)}).tasks[0]


def search(task, device, builders, database):
    session = Session([task], device, builders, database)
    session.run(time.monotonic() + 600)
    return session.tasks[0]


def kernel_of(source):
    return Kernel("direct", from_source(source), Context(host(), 1))


def test_a_builder_that_raises_or_dies_costs_only_its_own_call():
    calls = [partial(abs, -1), partial(os._exit, 3), partial(int, "x"), partial(abs, -2)]
    with Builders(2) as builders:
        first, died, raised, last = builders.run(calls, math.inf)
    assert (first, last) == (1, 2)
    assert died == Failed("build", "the compiler died")
    assert "ValueError" in raised.message


def test_a_builder_that_hangs_is_stopped(monkeypatch):
    with Builders(1) as builders:
        with pytest.raises(OutOfTime):
            builders.run([partial(time.sleep, 600)], time.monotonic() + 0.1)
        assert builders.run([int], math.inf) == [0]
        monkeypatch.setattr(builders_module, "BUILD_SECONDS", 0.1)
        assert "still at work" in builders.run([partial(time.sleep, 600)], math.inf)[0].message


def test_each_bad_candidate_costs_only_itself(device, database, monkeypatch):
    monkeypatch.setattr(measure, "MIN_TIMEOUT_SECONDS", 1)
    assert device.description
    task = Task("double", [kernel_of(DOUBLE)])
    session = Session([task], device, None, database)
    (progress,) = session.tasks
    results = [compile_candidate(kernel_of(text), []) for text in (SEGFAULT, HANG, TRIPLE)]
    results += [Failed("build", "refused"), None]
    session._builders = InProcess(9, lambda c: c.func is compile_candidate and results.pop(0))
    founders = [partial(derive, task.kernels[0], [], [], 0)]
    founders += [partial(_numbered, founders[0], number) for number in range(4)]
    monkeypatch.setattr(progress.arms[0].search, "founders", lambda: founders)
    session.run(time.monotonic() + 600, lambda: setattr(session._builders, "batches", 0))
    assert [f.cause for f in progress.failures] == ["crash", "timeout", "wrong", "build"]
    assert select(task, database).record.decisions == [3]


def _numbered(make, number):
    candidate = make()
    candidate.decisions = [number]
    return candidate


def test_when_nothing_builds_the_default_stays_and_that_is_said(task, device, database):
    def refuse(call):
        return call.func is compile_candidate and Failed("build", "no")

    progress = search(task, device, InProcess(4, refuse), database)
    assert progress.trials > 1
    assert progress.problems()[0].endswith(f"{progress.trials} failed (build: no)")
    assert "no schedule worked" in progress.problems()[1]
    assert not select(task, database).tuned


def test_a_point_that_cannot_be_derived_costs_only_itself(task, device, database):
    numbers = count()

    def refuse(call):
        return call.func is derive and next(numbers) == 2 and Failed("build", "no")

    progress = search(task, device, InProcess(4, refuse), database)
    assert len(progress.failures) == 1
    assert progress.trials > 1


def test_a_job_that_the_deadline_cuts_short_is_no_failure(device, database):
    session = Session([Task("hang", [kernel_of(HANG)])], device, InProcess(9), database)
    session.run(time.monotonic() + 0.3)
    assert (session.tasks[0].trials, session.tasks[0].failures) == (0, [])


def test_a_second_run_goes_on_from_the_first(task, device, database):
    first, second = (search(task, device, InProcess(4), database) for _ in range(2))
    assert not first.failures + second.failures
    before, after = ([r.decisions for r in run.arms[0].search.records] for run in (first, second))
    repeated = [decisions for decisions in after if decisions in before]
    best = [record.decisions for record in first.finalists(3)]
    assert repeated == [before[0], *(decisions for decisions in best if decisions != before[0])]
    assert len(after) > len(repeated)


def test_the_table_shows_names_as_text(task, device, database):
    from rich.console import Console

    task.name = "[bold]dense"
    progress = search(task, device, InProcess(2), database)
    console = Console(width=100)
    with console.capture() as capture:
        console.print(render([progress], 3, 10))
    assert "[bold]dense" in capture.get()
    assert "3 of 10 s, 1 trials" in capture.get()
