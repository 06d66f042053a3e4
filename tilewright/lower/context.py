"""The options of lowering, and instruments that watch it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

from tilewright.errors import ArgumentError
from tilewright.tir import PrimFunc

UserPass = Callable[[PrimFunc], PrimFunc]
LAST_PHASE = 3


class Instrument:
    """Called around every pass. Override either method."""

    def run_before_pass(self, func: PrimFunc, name: str) -> None:
        """`func` is about to go through the pass called `name`."""

    def run_after_pass(self, func: PrimFunc, name: str) -> None:
        """`func` has come out of the pass called `name`."""


class PrintAfterAll(Instrument):
    """Prints the program after every pass."""

    def run_after_pass(self, func: PrimFunc, name: str) -> None:
        print(f"# after {name}\n{func.script()}")


class PassTimer(Instrument):
    """Adds up the seconds that each pass takes."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    def run_before_pass(self, func: PrimFunc, name: str) -> None:
        self._started = time.perf_counter()

    def run_after_pass(self, func: PrimFunc, name: str) -> None:
        self.seconds[name] += time.perf_counter() - self._started

    def __str__(self) -> str:
        return "\n".join(
            f"{seconds * 1e3:8.2f} ms  {name}" for name, seconds in self.seconds.items()
        )


class PassContext:
    """Options for all lowering inside a `with` statement. `docs/lowering.md` lists the keys.

    `opt_level` is accepted so that scripts port unchanged: every pass always runs.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        instruments: Sequence[Instrument] = (),
        *,
        opt_level: int = 2,
    ) -> None:
        config = {} if config is None else config
        _check_keys(config, "config", "tir.LowerOpaqueBlock", "tir.add_lower_pass")
        self.instruments = tuple(instruments)
        if not all(isinstance(each, Instrument) for each in self.instruments):
            raise ArgumentError("each instrument must be an instance of a subclass of Instrument")
        self.preserved_annotations = _preserved(config.get("tir.LowerOpaqueBlock", {}))
        self.user_passes = _user_passes(config.get("tir.add_lower_pass", ()))

    @staticmethod
    def current() -> PassContext:
        return (_entered.get() or (PassContext(),))[-1]

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])


_entered: ContextVar[tuple[PassContext, ...]] = ContextVar("pass_contexts", default=())


def _check_keys(options: object, what: str, *known: str) -> None:
    if not isinstance(options, Mapping):
        raise ArgumentError(f"{what} must be a dict, not {type(options).__name__}")
    for key in options:
        if key not in known:
            raise ArgumentError(f"unknown key {key!r} in {what}; the keys are {', '.join(known)}")


def _preserved(options: Mapping[str, Any]) -> frozenset[str] | None:
    _check_keys(options, "tir.LowerOpaqueBlock", "preserved_annotations")
    match options.get("preserved_annotations"):
        case None:
            return None
        case [*keys] if all(isinstance(key, str) for key in keys):
            return frozenset(keys)
    raise ArgumentError("preserved_annotations must be a list of strings")


def _user_passes(entries: object) -> list[tuple[int, UserPass]]:
    def checked(entry: object) -> tuple[int, UserPass]:
        match entry:
            case [int(phase), function] if phase >= 0 and callable(function):
                return min(phase, LAST_PHASE), function
        raise ArgumentError(f"tir.add_lower_pass takes (phase, function) pairs, not {entry!r}")

    return [checked(entry) for entry in (entries if isinstance(entries, Sequence) else [entries])]
