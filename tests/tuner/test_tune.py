"""`tune` on a function, through its public options and with real processes."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import tilewright as tw
from tests.helpers import assert_same_output
from tests.tuner.kernels import product
from tilewright.errors import ArgumentError
from tilewright.tuner.database import Database

TUNE_FOREVER = """
import json, math, sys
import tilewright as tw
from tests.tuner.kernels import product

def endless(space):
    for batch in tw.tuner.evolve(space, patience=math.inf):
        print(space.trials, flush=True)
        yield batch

try:
    tw.tune(product(), budget=600, database=sys.argv[1], threads=1, search=endless)
except KeyboardInterrupt as interruption:
    print(json.dumps(interruption.result.trace.as_json()))
"""


@pytest.fixture
def database(tmp_path):
    return tmp_path / "tuning.db"


@pytest.fixture
def tune(database):
    with ThreadPoolExecutor(1) as builder:  # which starts faster than processes
        defaults = {"budget": 600, "database": database, "threads": 1, "cluster": builder}
        yield lambda **options: tw.tune(product(), **defaults | options)


def records_in(path):
    with Database(path, create=False) as database:
        return list(database.records())


def strips(sch):
    sch.infer_blocks()
    _, j, k = sch.get_loops(sch.get_block("C"))
    _, lanes = sch.split(j, [None, sch.sample_categorical([0, 8, 16], [0.6, 0.2, 0.2])])
    sch.reorder(k, lanes)
    sch.vectorize(lanes)


def test_a_users_space_gives_one_of_its_points_even_if_its_likeliest_is_illegal(tune, database):
    tune(trials=2)
    best = tune(space=strips)
    assert [step.primitive for step in best.trace.steps][-2:] == ["reorder", "vectorize"]
    assert_same_output(product(), best.func)
    assert any("factor" in record.message for record in records_in(database) if record.cause)
    again = tw.tuner.best_schedule(product(), database, threads=1)
    assert again.trace.as_json() == best.trace.as_json()


def test_rules_and_the_cost_model_can_be_replaced(tune, database):
    class Contrary:
        lessons = 0

        def learn(self, record):
            self.lessons += 1

        def scores(self, candidates):
            return [candidate.decisions.get("note", 0) for candidate in candidates]

    def rule(sch, context):
        sch.sample_categorical([0, 1], [0.5, 0.5], name="note")

    tune(trials=2)
    tune(rules=[rule, *tw.tuner.RULES], cost_model=(model := Contrary()), trials=4)
    assert model.lessons == 2 + 4  # the earlier run's come first
    assert records_in(database)[-1].decisions["note"] == 1


def scoring(scores):
    return SimpleNamespace(learn=lambda record: None, scores=scores)


def test_records_for_a_named_target_serve_only_that(tune, database):
    name = {"x86_64": "x86-64-v2", "aarch64": "aarch64"}[tw.target.host().architecture]
    best = tune(target=name, trials=2)
    assert {record.device for record in records_in(database)} == {tw.target.NAMED[name].identity}
    again = tw.tuner.best_schedule(product(), database, threads=1, target=name)
    assert again.trace.as_json() == best.trace.as_json()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials"),
        ({"space": 3}, "space"),
        ({"rules": [3]}, "rules"),
        ({"rules": strips}, "rules"),
        ({"rules": [], "space": strips}, "not both"),
        ({"target": "s390x"}, "lacks s390x"),
        ({"cluster": 3}, "cluster"),
        ({"shapes": {}}, "typical"),
        ({"seed": []}, "seed"),
        ({"space": partial(print, threading.Lock())}, "cannot be sent"),
        ({"search": 3}, "search must be"),
        ({"search": lambda space: None}, "gave a NoneType"),
        ({"search": lambda space: space.sample(9)}, "gave a Candidate"),
        ({"search": lambda space: [[{"C.tile": 1}]]}, "gave a dict"),
        ({"search": lambda space: [space.derive({"C.tile": 1})]}, "list of dicts"),
        ({"cost_model": 3}, "cost_model"),
        ({"cost_model": tw.tuner.TreeRanker}, "cost_model"),
        ({"cost_model": scoring(lambda candidates: [1])}, "finite score"),
        ({"cost_model": scoring(lambda candidates: [math.nan] * len(candidates))}, "finite score"),
    ],
)
def test_bad_options(tune, options, message):
    with pytest.raises(ArgumentError, match=message):
        tune(**options)


def start_tuning(database):
    return subprocess.Popen(
        [sys.executable, "-c", TUNE_FOREVER, database],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for_trials(process, count):
    while (trials := int(process.stdout.readline())) < count:
        pass
    return trials


def test_two_runs_share_a_database_and_neither_ending_loses_work(tune, database):
    with start_tuning(database) as killed, start_tuning(database) as interrupted:
        trials = wait_for_trials(killed, 4) + wait_for_trials(interrupted, 4)
        killed.kill()
        os.killpg(interrupted.pid, signal.SIGINT)
        best_so_far = json.loads(interrupted.stdout.readlines()[-1])
    before = records_in(database)
    assert len(before) >= trials
    assert tw.tuner.best_schedule(product(), database, threads=1).trace.as_json() == best_so_far
    tune(trials=8)
    repeated = {r.point for r in records_in(database)[len(before) :]} & {r.point for r in before}
    assert 1 <= len(repeated) <= 4  # the default and the best three, to go on from


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"threads_per_worker": 2, "dashboard_address": None, "host": "127.0.0.1"}
    yield (cluster := distributed.LocalCluster(n_workers=2, silence_logs=50, **options))
    with suppress(TimeoutError):  # on a busy machine it kills the workers that are slow to leave
        cluster.close()


def test_a_cluster_builds_and_a_killed_worker_costs_nothing(tune, database, cluster):
    tuner, marker = os.getpid(), database.with_name("killed")

    def die_once(sch, context):
        if os.getpid() != tuner and sch.get(sch.sample_categorical([0, 1], [0.5, 0.5])):
            with suppress(FileExistsError):
                marker.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    best = tune(cluster=cluster.scheduler_address, rules=[die_once, *tw.tuner.RULES], trials=10)
    assert marker.exists()
    assert [record.cause for record in records_in(database)] == [None] * 10
    assert_same_output(product(), best.func)


def test_a_cluster_that_is_not_there_is_named(tune, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("tilewright.tuner.builders.CONNECTING_SECONDS", 0.2)
    with socket.socket() as unused, pytest.raises(ArgumentError, match="no Dask scheduler"):
        unused.bind(("127.0.0.1", 0))
        tune(cluster=f"127.0.0.1:{unused.getsockname()[1]}")
