import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from tests.driver.networks import dense
from tilewright.driver.workload import load_workload
from tilewright.errors import ArgumentError
from tilewright.target import host
from tilewright.tuner.candidates import derive
from tilewright.tuner.database import Database, Record, default_path
from tilewright.tuner.selection import select


def task_for(target=None, threads=1):
    return load_workload(dense()[0], None, target or host(), threads).tasks[0]


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "new" / "tuning.db", create=True) as database:
        yield database


def add(database, task, seconds, trace=None):
    kernel = task.kernels[0]
    record = Record(kernel, trace or derive(kernel, [], [], 0).trace, [], seconds)
    database.add(record)
    return record


def test_tests_have_a_data_folder_of_their_own(tmp_path_factory):
    assert default_path().is_relative_to(tmp_path_factory.getbasetemp())


def test_the_latest_winner_comes_first_and_then_the_fastest(database):
    task = task_for()
    _, slow, fast, slowest = (add(database, task, seconds) for seconds in (None, 2, 1, 3))
    assert select(task, database).record.id == fast.id
    for record in (slow, slowest):
        database.crown(record)
        assert select(task, database).record.id == record.id


def test_records_serve_only_their_cpu_and_thread_count(database):
    add(database, task_for(), 1)
    assert select(task_for(), database).tuned
    assert not select(task_for(threads=2), database).tuned
    assert not select(task_for(replace(host(), cpu="another")), database).tuned


@pytest.mark.parametrize(
    "trace",
    [
        [["get_block", ["gone"], {}, ["b"]]],
        [["get_block", [], {"renamed": 1}, ["b"]]],
        [["no_such_primitive", [], {}, []]],
        [["__init__", [1], {}, []]],
        [7],
        {"steps": []},
    ],
)
def test_a_record_that_no_longer_replays_is_skipped(database, trace):
    task = task_for()
    add(database, task, 1, trace)
    assert not select(task, database).tuned
    good = add(database, task, 2)
    assert select(task, database).record.id == good.id


def test_files_that_are_not_our_database_are_refused(tmp_path, database):
    (tmp_path / "text").write_text("not SQLite " * 100)
    for path, statement in (
        (tmp_path / "other", "CREATE TABLE t (x)"),
        (database.path, "PRAGMA user_version = 99"),
    ):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)
    for path, message in {
        tmp_path / "absent": "there is no",
        tmp_path / "text": "cannot use",
        tmp_path: "cannot use",
        tmp_path / "other": "not a tuning database",
        database.path: "format 99",
    }.items():
        with pytest.raises(ArgumentError, match=message):
            Database(path, create=False)
