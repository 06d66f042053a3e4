"""Tuning records, in SQLite."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from platformdirs import user_data_path

from tilewright.errors import ArgumentError
from tilewright.tuner.task import Kernel, TraceJSON

FORMAT = 1
_APPLICATION_ID = 0x54574442  # "TWDB"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL,     -- of the unscheduled kernel
    device TEXT NOT NULL,
    threads INTEGER NOT NULL,
    trace TEXT NOT NULL,      -- JSON
    decisions TEXT NOT NULL,  -- JSON: what the samplers chose, from which a search can go on
    seconds REAL,             -- null if it failed
    failure TEXT,
    won REAL                  -- when it last beat the other finalists, in seconds since 1970
);
CREATE INDEX IF NOT EXISTS by_kernel ON records (digest, device, threads);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(eq=False)
class Record:
    """One measured schedule of a kernel."""

    kernel: Kernel
    trace: TraceJSON
    decisions: list[Any]
    seconds: float | None
    failure: str | None = None
    won: float | None = None
    id: int | None = None


def default_path() -> Path:
    return user_data_path("tilewright") / "tuning.db"


class Database:
    """Records by kernel, device and thread count. Each is on disk as soon as it is added."""

    def __init__(self, path: str | os.PathLike[str] | None, *, create: bool) -> None:
        """Without `create`, the default database may be absent, and then it is empty."""
        self.path = default_path() if path is None else Path(path)
        absent = not create and not self.path.exists()
        if absent and path is not None:
            raise ArgumentError(f"there is no tuning database at {path}")
        with self._explained():
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                ":memory:" if absent else self.path, 60, isolation_level=None
            )
            self._check_format()

    def _check_format(self) -> None:
        application, version, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not tables:
            self._db.executescript(_SCHEMA)
        elif application != _APPLICATION_ID:
            raise ArgumentError(f"{self.path} is not a tuning database")
        elif version != FORMAT:
            raise ArgumentError(
                f"{self.path} has format {version}, but this Tilewright reads {FORMAT}"
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, json.JSONDecodeError) as error:
            raise ArgumentError(f"cannot use the tuning database {self.path}: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def add(self, record: Record) -> None:
        fields = (
            json.dumps(record.trace),
            json.dumps(record.decisions),
            record.seconds,
            record.failure,
        )
        with self._explained():
            record.id = self._db.execute(
                "INSERT INTO records (digest, device, threads, trace, decisions, seconds, failure)"
                " VALUES (?, ?, ?, ?, ?, ?, ?)",
                (*_key(record.kernel), *fields),
            ).lastrowid

    def crown(self, record: Record) -> None:
        """Put `record` ahead of all others of its task, whatever their times."""
        record.won = time.time()
        with self._explained():
            self._db.execute("UPDATE records SET won = ? WHERE id = ?", (record.won, record.id))

    def records(self, kernels: Sequence[Kernel]) -> Iterator[Record]:
        """The records of a task's kernels: the latest winner, then by time, then the failures."""
        by_digest = {kernel.digest: kernel for kernel in kernels}
        with self._explained():
            rows = self._db.execute(
                "SELECT digest, trace, decisions, seconds, failure, won, id FROM records"
                " WHERE digest IN (SELECT value FROM json_each(?)) AND device = ? AND threads = ?"
                " ORDER BY seconds IS NULL, won DESC, seconds",
                (json.dumps(list(by_digest)), *_key(kernels[0])[1:]),
            ).fetchall()
            for digest, trace, decisions, *rest in rows:
                yield Record(by_digest[digest], json.loads(trace), json.loads(decisions), *rest)


def _key(kernel: Kernel) -> tuple[str, str, int]:
    return kernel.digest, kernel.context.target.identity, kernel.context.threads
