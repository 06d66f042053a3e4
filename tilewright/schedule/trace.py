"""The steps that made a schedule: to replay, to save as JSON, or to read as Python."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.errors import ArgumentError, ScheduleError
from tilewright.schedule.handles import BlockRV, Handle, LoopRV
from tilewright.tir.expr import Const, Expr, Var
from tilewright.tir.headroom import headroom
from tilewright.tir.index_map import IndexMap, index_from_json, index_to_json
from tilewright.tir.visit import substitute

if TYPE_CHECKING:
    from tilewright.schedule.state import State

PRIMITIVES: dict[str, Callable[..., Any]] = {}  # filled by `state.primitive`


@dataclass(slots=True, eq=False)
class Step:
    """One call of a primitive. `result` is None, a handle, or a list of handles."""

    primitive: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any

    def handles(self) -> list[Handle]:
        return _listed(self.result)


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list) else [] if result is None else [result]


class Trace:
    """A list of steps, with what each sampler decided."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = list(steps)

    @headroom  # once, and not at each step
    def apply_to_schedule(self, sch: State, remove_postproc: bool = False) -> None:
        """Take the same steps on `sch`. With `remove_postproc`, stop at `enter_postproc`."""
        handles: dict[Any, Any] = {}
        for number, step in enumerate(list(self.steps), 1):
            if remove_postproc and step.primitive == "enter_postproc":
                return
            try:
                args = [_translate(value, handles) for value in step.args]
                keywords = {key: _translate(value, handles) for key, value in step.keywords.items()}
                made = _listed(PRIMITIVES[step.primitive](sch, *args, **keywords))
            except (TypeError, ValueError, AttributeError, LookupError) as error:
                message = f"step {number} of the trace has arguments that {step.primitive} rejects"
                raise ScheduleError(f"{message}: {error}") from error
            if len(made) != len(step.handles()):
                raise ScheduleError(
                    f"step {number} of the trace, {step.primitive}, gave {len(made)} results, not "
                    f"{len(step.handles())}: the trace was made for a different program"
                )
            handles.update(zip(step.handles(), made, strict=True))

    @staticmethod
    def apply_json_to_schedule(json_obj: Any, sch: State) -> None:
        Trace.from_json(json_obj).apply_to_schedule(sch)

    def as_json(self) -> list[Any]:
        """One `[primitive, arguments, keyword arguments, names of results]` for each step."""
        names = self._names()
        return [
            [
                step.primitive,
                _encode(step.args, names),
                {key: _encode(value, names) for key, value in step.keywords.items()},
                [names[handle] for handle in step.result]
                if isinstance(step.result, list)
                else names.get(step.result),
            ]
            for step in self.steps
        ]

    @staticmethod
    def from_json(data: Any) -> Trace:
        if not isinstance(data, list):
            raise ArgumentError(f"a trace is a list of steps, not {type(data).__name__}")
        handles: dict[str, Var] = {}  # stand-ins, which replaying swaps for handles of any kind
        steps = []
        for entry in data:
            match entry:
                case [str(name), list(args), dict(keywords), str() | list() | None as made] if (
                    name in PRIMITIVES
                    and all(isinstance(word, str) and word.isidentifier() for word in keywords)
                    and all(isinstance(word, str) for word in _listed(made))
                ):
                    args = _decode(args, handles)
                    keywords = {key: _decode(value, handles) for key, value in keywords.items()}
                    fresh = [Var(word) for word in _listed(made)]
                    handles.update((handle.name, handle) for handle in fresh)
                    result = fresh if isinstance(made, list) else next(iter(fresh), None)
                    steps.append(Step(name, tuple(args), keywords, result))
                case _:
                    raise ArgumentError(f"{entry!r} is not a step of a trace")
        return Trace(steps)

    def as_python(self) -> str:
        """Source text that defines `apply_trace(sch)`."""
        lines = []
        for primitive, args, keywords, made in self.as_json():
            given = [*map(_python, args), *(f"{k}={_python(v)}" for k, v in keywords.items())]
            targets = ", ".join(_listed(made))
            targets = f"({targets},)" if isinstance(made, list) and len(made) == 1 else targets
            lines.append(f"{targets + ' = ' if targets else ''}sch.{primitive}({', '.join(given)})")
        return "\n    ".join(["def apply_trace(sch):", *(lines or ["pass"])]) + "\n"

    __str__ = as_python

    def show(self) -> None:
        print(self)

    def _names(self) -> dict[Any, str]:
        names: dict[Any, str] = {}
        taken = dict.fromkeys(["sch", "float"], 1)
        for handle in (handle for step in self.steps for handle in step.handles()):
            names[handle] = _identifier(handle.name, taken)
        return names


def _identifier(name: str, taken: dict[str, int]) -> str:
    """A Python name like `name`, which is then taken. `taken` has each name's last version."""
    stem = re.sub(r"\W", "_", name, flags=re.ASCII)
    stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else f"_{stem}"
    found = stem
    while found in taken:
        taken[stem] += 1
        found = f"{stem}_v{taken[stem]}"
    taken[found] = 1
    return found


def _translate(value: Any, handles: Mapping[Any, Any]) -> Any:
    if isinstance(value, BlockRV | LoopRV | Var):
        return handles[value]
    if isinstance(value, Expr):
        return substitute(value, {var: handles[var] for var in value.vars})
    if isinstance(value, list | tuple):
        return [_translate(item, handles) for item in value]
    if isinstance(value, dict):
        return {key: _translate(item, handles) for key, item in value.items()}
    return value


def _encode(value: Any, names: Mapping[Any, str]) -> Any:
    """Plain JSON. Anything but a number, a string or a list is wrapped in a tag."""
    match value:
        case BlockRV() | LoopRV() | Var():
            return {"handle": names[value]}
        case Const():
            return _encode(value.value, names)
        case Expr():
            return {"arithmetic": index_to_json(value, names)}
        case IndexMap():
            return {"index_map": value.as_json()}
        case list() | tuple():
            return [_encode(item, names) for item in value]
        case dict():
            return {"dict": {key: _encode(item, names) for key, item in value.items()}}
        case np.generic():
            return _encode(value.item(), names)
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
    return value


def _decode(data: Any, handles: Mapping[str, Var]) -> Any:
    match data:
        case None | int() | float() | str():
            return data
        case list():
            return [_decode(item, handles) for item in data]
        case {"handle": str(name)} if name in handles:
            return handles[name]
        case {"arithmetic": tree}:
            return index_from_json(tree, handles)
        case {"index_map": described}:
            return IndexMap.from_json(described)
        case {"dict": dict(items)}:
            return {key: _decode(item, handles) for key, item in items.items()}
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
    raise ArgumentError(f"{data!r} is not an argument that a trace can hold at this step")


def _python(data: Any) -> str:
    """Source text for an encoded argument."""
    match data:
        case list():
            return f"[{', '.join(map(_python, data))}]"
        case {"handle": str(name)}:
            return name
        case {"arithmetic": tree}:
            return _arithmetic(tree, {})
        case {"index_map": {"inputs": inputs, "outputs": outputs}}:
            taken: dict[str, int] = {}
            names = {name: _identifier(name, taken) for name in inputs}
            indices = ", ".join(_arithmetic(output, names) for output in outputs)
            return f"lambda {', '.join(names.values())}: ({indices}{',' * (len(outputs) == 1)})"
        case {"dict": items}:
            return f"{{{', '.join(f'{key!r}: {_python(item)}' for key, item in items.items())}}}"
        case {"float": text}:
            return f'float("{text}")'
    return repr(data)


_TIGHTNESS = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}  # other operators always get parentheses


def _arithmetic(tree: Any, names: Mapping[str, str], context: int = 0) -> str:
    if not isinstance(tree, list):
        return str(names.get(tree, tree))
    op, a, b = tree
    level = _TIGHTNESS.get(op, 0)
    left, right = _arithmetic(a, names, level or 3), _arithmetic(b, names, (level or 2) + 1)
    return f"{left} {op} {right}" if level >= context else f"({left} {op} {right})"
