"""The schedule that a task gets when a model is compiled."""

from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.schedule import Schedule
from tilewright.tuner.database import Database
from tilewright.tuner.space import generate
from tilewright.tuner.task import Kernel, Task


@dataclass(frozen=True)
class Selection:
    kernel: Kernel
    schedule: Schedule
    tuned: bool


def default_selection(task: Task) -> Selection:
    kernel = min(task.kernels, key=lambda kernel: kernel.estimate)
    return Selection(kernel, generate(kernel.func, kernel.context), tuned=False)


def select(task: Task, database: Database) -> Selection:
    """The best record that still replays, or else the default."""
    for record in database.records(task.kernels):
        if record.seconds is not None:
            try:
                return Selection(record.kernel, record.kernel.replay(record.trace), tuned=True)
            except Error:
                continue
    return default_selection(task)
