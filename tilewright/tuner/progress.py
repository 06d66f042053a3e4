"""The table that shows a tuning run as it goes."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from tilewright.tuner.standing import Standing

MAX_ROWS = 16


@contextmanager
def live_progress(
    tasks: Sequence[Standing], started: float, budget: float, shown: bool
) -> Iterator[Callable[[], None]]:
    """Gives a function that redraws. Nothing draws by itself, since that would disturb timings."""
    console = Console(stderr=True)
    if not (shown and (console.is_terminal or console.is_jupyter)):
        yield lambda: None
        return
    with Live(console=console, auto_refresh=False) as live:
        yield lambda: live.update(render(tasks, time.monotonic() - started, budget), refresh=True)


def render(tasks: Sequence[Standing], elapsed: float, budget: float) -> Group:
    """The costliest tasks, and the totals."""
    measured = [each for each in tasks if math.isfinite(each.best_seconds)]
    measured.sort(key=lambda each: -each.task.calls * each.best_seconds)
    numbers = (
        Column(name, justify="right") for name in ("calls", "trials", "default ms", "best ms")
    )
    table = Table("kernel", *numbers, box=None)
    for each in measured[:MAX_ROWS]:
        default = each.default and each.default.seconds
        times = f"{default * 1e3:.3f}" if default else "", f"{each.best_seconds * 1e3:.3f}"
        table.add_row(Text(each.task.name), str(each.task.calls), str(each.trials), *times)
    total = sum(each.task.calls * each.best_seconds for each in measured)
    summary = (
        f"{elapsed:.0f} of {budget:.0f} s, {sum(each.trials for each in tasks)} trials, "
        f"{total * 1e3:.3f} ms in {len(measured)} of {len(tasks)} kernels"
    )
    return Group(table, ProgressBar(budget, elapsed, width=60), Text(f"\n{summary}"))
