"""The `T` of scripts: the `prim_func` decorator, and every word in `words.py`."""

import ast
from functools import partial
from types import FunctionType
from typing import Any

from tilewright.errors import ScriptError
from tilewright.script import words
from tilewright.script.evaluator import Evaluator
from tilewright.script.parser import parse_function
from tilewright.script.source import source_of, surroundings


def prim_func(function: Any = None, /, **options: Any) -> Any:
    """Read the decorated function as a script, and return its `PrimFunc`. It is never run."""
    if function is None:
        return partial(prim_func, **options)
    if isinstance(function, FunctionType):
        source = source_of(function)
        if isinstance(node := source.parse()[0], ast.FunctionDef):
            evaluator = Evaluator(source, surroundings(function), trusted=True)
            return parse_function(node, evaluator, options)
    raise ScriptError("T.prim_func applies to a function written with `def`")


def __getattr__(word: str) -> Any:
    if word.startswith("_"):
        raise AttributeError(word)
    return getattr(words.T, word)


def __dir__() -> list[str]:
    return ["prim_func", *words.WORDS]
