"""What a schedule holds between steps, and how a function becomes a step."""

from __future__ import annotations

import copy
import functools
import itertools
import numbers
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np

from tilewright.errors import ArgumentError, ScheduleError
from tilewright.schedule.excerpt import Excerpt
from tilewright.schedule.handles import BlockRV, Handle, LoopRV
from tilewright.schedule.races import CONCURRENT, raced_on
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Key, Site, find, places
from tilewright.schedule.table import Table
from tilewright.schedule.trace import PRIMITIVES, Step, Trace
from tilewright.tir.expr import Buffer, Const, Expr, Var
from tilewright.tir.headroom import headroom
from tilewright.tir.index_map import IndexMap
from tilewright.tir.stmt import Block, For, IRModule, PrimFunc, Stmt
from tilewright.tir.visit import find_all, map_children, substitute

Decide = Callable[[str, Sequence[Any], Sequence[float]], int]  # name, options, weights
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_SEQUENCES = (list, tuple, range, np.ndarray)
UNBOUND = ("", None)  # the target of what is not one of a schedule's handles


class State:
    """The functions as they stand, what each handle names, and the trace so far.

    A step replaces these containers and never changes one in place, so undoing it is cheap.
    """

    def __init__(self, mod: PrimFunc | IRModule, seed: int | None, decide: Decide | None) -> None:
        functions = IRModule.from_expr(mod).items()
        self.excerpts = {name: Excerpt(_with_distinct_names(func)) for name, func in functions}
        self.working = next(iter(self.excerpts)) if len(self.excerpts) == 1 else "main"
        self.targets: Table[Handle, tuple[str, Any]] = Table()  # a function, and a key or value
        self.block_handles: Table[tuple[str, str], tuple[BlockRV, ...]] = Table()  # by target
        self.layouts: dict[tuple[str, int], tuple[IndexMap, ...]] = {}
        self.trace = Trace()
        self.decide = decide
        self.random = random.Random(None if seed == -1 else seed)
        self.recorded: dict[str, Any] | None = None  # see `record`; None between steps

    def copy(self) -> Self:
        """An independent schedule in the same state, on which the same handles work."""
        twin = copy.copy(self)
        twin.trace, twin.random = Trace(self.trace.steps), random.Random(self.random.random())
        return twin

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A `with` block in which a refused step undoes all the block's steps, and ends it."""
        before, steps = dict(vars(self)), len(self.trace.steps)
        try:
            yield
        except ScheduleError:
            vars(self).update(before)
            del self.trace.steps[steps:]

    @property
    def func(self) -> PrimFunc:
        """The function being worked on."""
        return self.excerpt.whole

    @property
    def excerpt(self) -> Excerpt:
        """As much of that function as the step needs, which is all that a primitive looks at."""
        if self.working not in self.excerpts:
            raise Refusal(
                "the module has no function called {name}",
                hint="call work_on with one of {names}",
                name=self.working,
                names=list(self.excerpts),
            )
        return self.excerpts[self.working]

    def focus(self, arguments: Iterable[Any], local: bool) -> None:
        """Have the excerpt show the blocks and loops among `arguments`."""
        if excerpt := self.excerpts.get(self.working):
            self._show(excerpt.around(self._named(arguments), local))

    def show_users(self, buffer: Buffer) -> None:
        """Have it show every statement that uses `buffer` too. Earlier sites are then stale."""
        self._show(self.excerpt.with_users(buffer))

    def _show(self, excerpt: Excerpt) -> None:
        self.excerpts = {**self.excerpts, self.working: excerpt}

    def _named(self, arguments: Iterable[Any]) -> Iterator[Key]:
        for value in arguments:
            if isinstance(value, BlockRV | LoopRV):
                yield self.targets.get(value, UNBOUND)[1]
            elif isinstance(value, str):
                yield value
            elif isinstance(value, list | tuple | set):
                yield from self._named(value)

    def block(self, block: BlockRV | str) -> Site[Block]:
        if not isinstance(block, str):
            return self._site(block, BlockRV, "block")
        func = self.excerpt.func
        if block not in places(func.body):
            raise Refusal(
                'there is no block called "{name}"',
                hint="use one of {names}",
                name=block,
                names=[each.name for each in find_all(self.func.body, Block)],
            )
        return find(func, block)

    def loop(self, loop: LoopRV) -> Site[For]:
        return self._site(loop, LoopRV, "loop")

    def block_or_loop(self, handle: BlockRV | LoopRV | str) -> Site[Block | For]:
        return self.loop(handle) if isinstance(handle, LoopRV) else self.block(handle)

    def _site(self, handle: BlockRV | LoopRV, kind: type, noun: str) -> Site[Any]:
        target = self.targets.get(handle, UNBOUND) if isinstance(handle, kind) else UNBOUND
        if target is UNBOUND:
            raise Refusal(
                "{given} is not one of this schedule's {noun}s",
                hint="pass a handle that get_block, get_loops or another step on it returned",
                given=handle,
                noun=noun,
            )
        function, key = target
        if function != self.working or key not in places((func := self.excerpt.func).body):
            raise Refusal(
                "the handle is stale: {noun} {name} is no longer in function {function}",
                hint="use the handles from the step that replaced it, or look it up again",
                noun=noun,
                name=handle.name,
                function=self.working,
            )
        return find(func, key)

    def value(self, given: Any) -> Any:
        """`given`, with sampled values in place of their handles."""
        if isinstance(given, _SEQUENCES):
            return [self.value(item) for item in given]
        if isinstance(given, dict):
            return {key: self.value(item) for key, item in given.items()}
        if not isinstance(given, Expr):
            return given
        sampled = self.sampled(given)
        if given in sampled:
            return sampled[given]  # type: ignore[index]
        result = substitute(given, {v: Const(n) for v, n in sampled.items() if isinstance(n, int)})
        return result.value if isinstance(result, Const) else result

    def sampled(self, expr: Expr) -> dict[Var, Any]:
        """The value of each sampled variable in `expr`."""
        targets = ((var, self.targets.get(var, UNBOUND)) for var in expr.vars)
        return {var: target[1] for var, target in targets if target is not UNBOUND}

    def integer(self, given: Any, what: str, least: int | None = None) -> int:
        number = self.value(given)
        if isinstance(number, numbers.Integral) and (least is None or int(number) >= least):
            return int(number)
        raise Refusal(
            "{what} cannot be {given}",
            hint="pass an integer" + ("" if least is None else f" that is {least} or more"),
            what=what,
            given=repr(number),
        )

    def block_handle(self, name: str) -> BlockRV:
        handle = BlockRV(name)
        self._bind_blocks([handle], name)
        return handle

    def loop_handle(self, var: Var) -> LoopRV:
        return self.bind_handle(LoopRV(var.name), var)

    def bind_handle(self, handle: Result, target: Any) -> Result:
        self.targets = self.targets.updated({handle: (self.working, target)})  # type: ignore[dict-item]
        return handle

    def rename_block(self, old: str, new: str | None) -> None:
        """Point the handles of one block at another name, or at none."""
        handles = self.block_handles.get((self.working, old), ())
        self.block_handles = self.block_handles.updated({(self.working, old): ()})
        self._bind_blocks(handles, new)

    def _bind_blocks(self, handles: Sequence[BlockRV], name: str | None) -> None:
        self.targets = self.targets.updated(dict.fromkeys(handles, (self.working, name)))
        if name is not None:
            target = self.working, name
            bound = (*self.block_handles.get(target, ()), *handles)
            self.block_handles = self.block_handles.updated({target: bound})

    def record(self, **arguments: Any) -> None:
        """Have the trace hold these in place of the arguments given: a decision, for one."""
        assert self.recorded is not None
        self.recorded = self.recorded | arguments

    def commit(self, func: PrimFunc, suspects: Collection[Buffer] = ()) -> None:
        """Make `func` the excerpt, unless a concurrent loop now races on one of `suspects`."""
        excerpt = self.excerpt
        before, after = places(excerpt.func.body), places(func.body)
        for key, (loop, _) in after.items() if suspects else ():
            if not isinstance(loop, For) or loop.kind not in CONCURRENT:
                continue
            if key in before and before[key][0] is loop:
                continue
            if buffer := raced_on(loop, find(func, key).analyzer(), suspects):
                raise Refusal(
                    "{loop} is {kind}, and its iterations could then race on {buffer}",
                    hint="choose a place outside {loop}, or leave that loop serial",
                    loop=loop,
                    kind=loop.kind.value,
                    buffer=buffer,
                )
        for key in before.keys() - after.keys():
            if isinstance(key, str):  # a later block of that name must not revive its handles
                self.rename_block(key, None)
        self._show(Excerpt(func, excerpt.gaps, excerpt.hidden))


def primitive(
    apply: Callable[Concatenate[State, Arguments], Result], local: bool = False
) -> Callable[Concatenate[State, Arguments], Result]:
    """Make `apply` a step: it is recorded if it succeeds, and changes nothing if it fails.

    It sees the nests that its arguments name, and whatever they depend on or that depends on them.
    """
    parameters = apply.__code__.co_varnames[1 : apply.__code__.co_argcount]

    @functools.wraps(apply)
    @headroom
    def step(sch: State, /, *args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if sch.recorded is not None:  # part of another step
            return apply(sch, *args, **keywords)
        before, sch.recorded = dict(vars(sch)), {}
        try:
            arguments = (*args, *keywords.values())
            if len(sch.excerpts) > 1:
                sch.working = _function_of(sch, arguments)
            sch.focus(arguments, local)
            result = apply(sch, *args, **keywords)
        except BaseException as error:
            if isinstance(error, Refusal):
                error.primitive, error.excerpt = apply.__name__, before["excerpts"].get(sch.working)
            vars(sch).update(before)
            raise
        changed, sch.recorded = sch.recorded, None
        sch.working = changed.get("func_name", before["working"])
        given = [changed.pop(name, arg) for name, arg in zip(parameters, args, strict=False)]
        given += args[len(parameters) :]
        named = {key: _kept(value) for key, value in (keywords | changed).items()}
        sch.trace.steps.append(Step(apply.__name__, (*map(_kept, given),), named, _kept(result)))
        return result

    PRIMITIVES[apply.__name__] = step
    return step


def local_primitive(
    apply: Callable[Concatenate[State, Arguments], Result],
) -> Callable[Concatenate[State, Arguments], Result]:
    """A primitive that sees only the nests that it names, and no allocation outside them."""
    return primitive(apply, local=True)


def _kept(value: Any) -> Any:
    """A copy of any list, which the caller is free to change."""
    return [*map(_kept, value)] if isinstance(value, _SEQUENCES) else value


def _function_of(sch: State, arguments: Sequence[Any]) -> str:
    """The function that a step's first handle points into, or else the one being worked on."""
    handles = (value for value in arguments if isinstance(value, BlockRV | LoopRV))
    targets = (sch.targets.get(handle, UNBOUND) for handle in handles)
    return next((target[0] for target in targets if target is not UNBOUND), sch.working)


def _with_distinct_names(func: PrimFunc) -> PrimFunc:
    """Handles find blocks by name, so a name's second use gets a number."""
    if not isinstance(func, PrimFunc):
        raise ArgumentError(f"only a PrimFunc can be scheduled, not {type(func).__name__}")
    written = [block.name for block in find_all(func.body, Block)]
    taken, seen = set(written), set[str]()
    if len(taken) == len(written):
        return func
    numbering: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block):
            if (name := stmt.name) in seen:
                names = (f"{name}_{n}" for n in numbering[name])
                stmt = replace(stmt, name=next(n for n in names if n not in taken))
            seen.add(name)
        return map_children(stmt, visit)

    with headroom:
        return func.with_body(visit(func.body))
