"""What a script can call besides its words: macros, and the other functions of its module."""

import ast
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from tilewright.script.evaluator import Evaluator
from tilewright.script.source import Source, surroundings
from tilewright.script.words import WORDS
from tilewright.tir.expr import Expr


class Macro:
    """Lines of script that are read again at each call, with the arguments in place."""

    def __init__(
        self, function: FunctionType, source: Source, node: ast.FunctionDef, hygienic: bool
    ) -> None:
        self.source, self.body, self.hygienic = source, node.body, hygienic
        self.outside = surroundings(function)
        self._signature = inspect.signature(function)

    def __call__(self, *args: Any, **options: Any) -> "MacroCall":
        bound = self._signature.bind(*args, **options)
        bound.apply_defaults()
        return MacroCall(self, bound.arguments)


@dataclass(slots=True)
class MacroCall:
    macro: Macro
    arguments: dict[str, Any]

    @contextmanager
    def entered(self, evaluator: Evaluator) -> Iterator[None]:
        """Have `evaluator` see the macro's text and names. Unhygienic ones see the caller's too."""
        macro, caller = self.macro, dict(vars(evaluator))
        seen = () if macro.hygienic else (evaluator.outside,)
        evaluator.source, evaluator.outside = macro.source, ChainMap(*seen, macro.outside)  # type: ignore[arg-type]
        evaluator.names = ChainMap(self.arguments, *(evaluator.names.maps if seen else ()))
        evaluator.ended = set()
        try:
            yield
        finally:
            vars(evaluator).update(caller)


class Siblings:
    """What a module's name means inside its own functions: `Module.f(A, B)` calls `f`."""

    def __getattr__(self, name: str) -> Callable[..., Expr]:
        return partial(WORDS["call_kernel"], name)
