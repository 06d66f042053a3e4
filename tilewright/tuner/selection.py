"""The schedule that a task gets when a model is compiled."""

from contextlib import suppress
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.schedule import Schedule
from tilewright.tuner.database import Database, Record
from tilewright.tuner.space import generate
from tilewright.tuner.task import Kernel, Task


@dataclass(frozen=True, eq=False)
class Selection:
    kernel: Kernel
    schedule: Schedule
    record: Record | None = None

    @property
    def tuned(self) -> bool:
        return self.record is not None


def default_selection(task: Task) -> Selection:
    kernel = min(task.kernels, key=lambda kernel: kernel.estimate)
    return Selection(kernel, generate(kernel.func, kernel.context))


def recorded_selection(record: Record) -> Selection:
    return Selection(record.kernel, record.kernel.replay(record.trace), record)


def best_recorded(task: Task, database: Database) -> Selection | None:
    """The best record that worked, and still replays."""
    for record in database.records(task.kernels):
        if record.seconds is not None:
            with suppress(Error):
                return recorded_selection(record)
    return None


def select(task: Task, database: Database) -> Selection:
    return best_recorded(task, database) or default_selection(task)
