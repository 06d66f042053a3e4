import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import tilewright as tw
from tests.tuner.kernels import product, record_of, run_of, task_of
from tilewright.errors import ArgumentError
from tilewright.tuner.database import Database
from tilewright.tuner.records import TaskSummary

pytest.importorskip("matplotlib")
NAME = "<script>$a_$ & '\"{{x}}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def database(tmp_path):
    kernel, other = task_of(product()).default, task_of(product(8)).default
    run = run_of(kernel, NAME)
    run.device = "another machine"
    run.tasks = [
        TaskSummary(NAME, 3, {kernel.digest: NAME}, 1e6, 1e4),
        TaskSummary("unreached", 1, {other.digest: "direct"}, 0, 0),
    ]
    records = [
        record_of(kernel, 4e-3, run=run),
        record_of(kernel, None, run=run, cause="crash", message=NAME),
        record_of(kernel, None, run=run, cause="build", message="refused", point=""),
        record_of(kernel, 2e-3, 1, run=run, predicted=3e-3, decisions={NAME: NAME}),
    ]
    with Database(tmp_path / "tuning.db", create=True) as database:
        database.add([run, *records])
    return database.path


def test_the_page_is_whole_in_itself_and_names_stay_text(database, tmp_path):
    tw.tuner.write_report(tmp_path / "report.html", database)
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    for words in ("12 ms → 6 ms", "3 trials", "did not finish", "crash", "sch.vectorize", NAME):
        assert words in page.text
    assert [x.partition(",")[0] for x in page.addresses] == ["data:image/svg+xml;base64"] * 4
    bars = ElementTree.fromstring(base64.b64decode(page.addresses[1].partition(",")[2]))
    assert NAME in bars.itertext()


def test_a_run_that_measured_nothing_blames_no_schedule(tmp_path):
    run = run_of(kernel := task_of(product()).default)
    run.tasks = [TaskSummary("unreached", 1, {kernel.digest: "direct"}, 0, 0)]
    with Database(tmp_path / "tuning.db", create=True) as database:
        database.add([run])
    tw.tuner.write_report(tmp_path / "report.html", database.path)
    assert "Nothing was measured" in Page(tmp_path / "report.html").text


def test_a_date_that_cannot_be_shown_is_not_imported(database, tmp_path):
    tw.tuner.export_records(path := tmp_path / "records.jsonl", database)
    path.write_text(json.dumps(json.loads(path.read_text().splitlines()[0]) | {"at": 1e300}))
    with pytest.raises(ArgumentError, match="line 1"):
        tw.tuner.import_records(path, tmp_path / "other.db")


def test_there_must_be_a_run_to_report(database, tmp_path):
    with pytest.raises(ArgumentError, match="no run of 'other'"):
        tw.tuner.write_report(tmp_path / "report.html", database, "other")
    (tmp_path / "empty.db").touch()
    with pytest.raises(ArgumentError, match="no tuning run"):
        tw.tuner.write_report(tmp_path / "report.html", tmp_path / "empty.db")
