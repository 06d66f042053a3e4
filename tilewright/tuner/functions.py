"""A user's own function as a task."""

from collections.abc import Mapping

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.runtime.threads import thread_count
from tilewright.schedule import Schedule
from tilewright.target import Target, resolve
from tilewright.tir import IRModule, PrimFunc, verify
from tilewright.tuner.database import Database, Location
from tilewright.tuner.selection import default_selection, select
from tilewright.tuner.stages import Context
from tilewright.tuner.task import Kernel, Task


def default_schedule(
    func: PrimFunc | IRModule,
    threads: int | None = None,
    target: Target | str | None = None,
    *,
    typical: Mapping[str, int] | None = None,
) -> Schedule:
    """The point of a function's space that is estimated to be fastest. Nothing is measured."""
    task = function_task(func, resolve(target), thread_count(threads), typical)
    return default_selection(task).schedule


def best_schedule(
    func: PrimFunc | IRModule,
    database: Location = None,
    threads: int | None = None,
    target: Target | str | None = None,
    *,
    typical: Mapping[str, int] | None = None,
) -> Schedule:
    """What `tune` last found for a function, or for a similar one, or else the default."""
    task = function_task(func, resolve(target), thread_count(threads), typical)
    with Database(database, create=False) as records:
        return select(task, records).schedule


def function_task(
    program: PrimFunc | IRModule, target: Target, threads: int, typical: Mapping[str, int] | None
) -> Task:
    functions = list(IRModule.from_expr(program).values())
    if len(functions) != 1:
        raise ArgumentError(
            f"one function is tuned at a time, and this module has {len(functions)}"
        )
    verify(func := functions[0])
    if not isinstance(typical or {}, Mapping):
        raise ArgumentError(f"a function's sizes go by name, as in {{'n': 64}}, not {typical!r}")
    variables, sizes = {var.name: var for var in func.variables}, {}
    for name, value in (typical or {}).items():
        if name not in variables:
            raise ArgumentError(f"{func.name} has no size {name!r}, only {list(variables)}")
        if not isinstance(value, int | np.integer) or value < 1:
            raise ArgumentError(f"the typical value of {name!r} must be a positive whole number")
        sizes[variables[name]] = int(value)
    context = Context(target, threads, sizes)
    return Task(func.name, [Kernel("direct", func, context, hand_written=True)])
