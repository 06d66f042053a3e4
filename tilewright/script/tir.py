"""The `T` of scripts: its decorators, and every word in `words.py`."""

import ast
from collections import ChainMap
from functools import partial
from types import FunctionType
from typing import Any

from tilewright.errors import ScriptError
from tilewright.script import words
from tilewright.script.evaluator import Evaluator
from tilewright.script.macros import Macro, Siblings
from tilewright.script.parser import parse_function
from tilewright.script.source import Source, source_of, surroundings


def prim_func(function: Any = None, /, **options: Any) -> Any:
    """Read the decorated function as a script, and return its `PrimFunc`. It is never run."""
    if function is None:
        return partial(prim_func, **options)
    source, node = _definition(function, "prim_func")
    owner = function.__qualname__.split(".")[-2:-1]  # the class around it, if there is one
    outside = ChainMap(dict.fromkeys(owner, Siblings()), surroundings(function))  # type: ignore[arg-type]
    return parse_function(node, Evaluator(source, outside, trusted=True), options)


def macro(function: Any = None, /, *, hygienic: bool = True) -> Any:
    """Make lines of script that other scripts expand by calling the decorated function."""
    if function is None:
        return partial(macro, hygienic=hygienic)
    return Macro(function, *_definition(function, "macro"), hygienic)


inline = macro


def _definition(function: Any, decorator: str) -> tuple[Source, ast.FunctionDef]:
    if isinstance(function, FunctionType):
        source = source_of(function)
        if isinstance(node := source.parse()[0], ast.FunctionDef):
            return source, node
    raise ScriptError(f"T.{decorator} applies to a function written with `def`")


def __getattr__(word: str) -> Any:
    if word.startswith("_"):
        raise AttributeError(word)
    return getattr(words.T, word)


def __dir__() -> list[str]:
    return ["inline", "macro", "prim_func", *words.WORDS]
