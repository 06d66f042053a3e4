"""The error that a refused step raises. It keeps nodes, and formats them only when printed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tilewright.errors import ScheduleError
from tilewright.tir.expr import Buffer
from tilewright.tir.printer import script
from tilewright.tir.stmt import Block, For
from tilewright.tir.visit import walk

if TYPE_CHECKING:
    from tilewright.schedule.excerpt import Excerpt


class Refusal(ScheduleError):
    """`rule` and `hint` are templates, filled in from `subjects`."""

    def __init__(self, rule: str, hint: str, **subjects: object) -> None:
        super().__init__(rule)
        self.rule, self.hint, self.subjects = rule, hint, subjects
        self.primitive = ""  # both filled in by the step that was refused
        self.excerpt: Excerpt | None = None

    def __str__(self) -> str:
        names = {key: _describe(subject) for key, subject in self.subjects.items()}
        lines = [f"{self.primitive or 'schedule'} refused: {self.rule.format_map(names)}"]
        wanted = {_identity(subject) for subject in self.subjects.values()} - {None}
        func = self.excerpt and self.excerpt.whole
        if func and (marked := [s for s in walk(func.body) if _identity(s) in wanted]):
            lines += ["", script(func, underline=marked).rstrip(), ""]
        return "\n".join([*lines, f"Try: {self.hint.format_map(names)}"])

    def __reduce__(self) -> tuple[Any, ...]:
        return ScheduleError, (str(self),)


def _identity(subject: object) -> object:
    """What stays the same about a loop or a block from one step to the next."""
    if isinstance(subject, For):
        return subject.var
    return subject.name if isinstance(subject, Block) else None


def _describe(subject: object) -> str:
    match subject:
        case For():
            return f"loop {subject.var.name}"
        case Block():
            return f'block "{subject.name}"'
        case Buffer():
            return subject.name
    return str(subject)
