"""The records that are kept for each format: `python -m tests.tuner.kept` writes the newest's.

Once a format is released its files must never be written again, only read.
"""

from pathlib import Path

import tilewright as tw
from tests.tuner.kernels import product, record_of, run_of, task_of
from tilewright.target import Target
from tilewright.tuner.database import Database
from tilewright.tuner.records import FORMAT, TaskSummary

FOLDER = Path(__file__).parent / "data"
TARGET = Target("x86_64-unknown-linux-gnu", "haswell", ("avx", "avx2", "fma"))

if __name__ == "__main__":
    kernel, path = task_of(product(), TARGET).default, FOLDER / f"format{FORMAT}.db"
    run = run_of(kernel, "product")
    run.tasks = [TaskSummary("product", 1, {kernel.digest: "direct"}, 92160, 16128, 3e-6, 2e-6)]
    path.unlink(missing_ok=True)
    with Database(path, create=True) as database:
        failure = record_of(kernel, None, 2, run, cause="timeout", message="too slow")
        database.add([run, record_of(kernel, 3e-6, None, run), failure])
        database.crown([record_of(kernel, 2e-6, 1, run, predicted=2.5e-6)])
    tw.tuner.export_records(path.with_suffix(".jsonl"), path)
