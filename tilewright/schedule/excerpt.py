"""The part of a function that a step sees, so that a step costs no more in a long function.

The root block's *parts* are the buffers that it allocates and the statements that follow. An
excerpt is an ordinary function in which each run of parts that a step cannot depend on is a *gap*:
an unused buffer, or a statement that does nothing. A buffer's allocation shows only together with
every statement that uses it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, count

from tilewright.schedule.site import Key, places
from tilewright.schedule.table import Table
from tilewright.tir.dependence import buffers_within
from tilewright.tir.expr import ZERO, Buffer, Var
from tilewright.tir.stmt import Allocate, Block, Evaluate, For, PrimFunc, Stmt, pack, unpack
from tilewright.tir.visit import used_buffers, walk

FEW_PARTS = 32  # so many cost less to see than to hide

Part = Buffer | Stmt
Index = Table[Hashable, frozenset[Part]]  # the parts that have each of the `_keys`
_NONE = frozenset[Part]()


@dataclass(eq=False)
class Excerpt:
    """`gaps` has what each gap of `func` stands for, and `hidden` is the index of those parts."""

    func: PrimFunc
    gaps: Mapping[Part, Sequence[Part]] = field(default_factory=dict)
    hidden: Index = field(default_factory=Table)

    @cached_property
    def whole(self) -> PrimFunc:
        return _made_of(self.func, self._all_parts()) if self.gaps else self.func

    def around(self, named: Iterable[Key], local: bool) -> Excerpt:
        """An excerpt with the statements that hold these blocks and loops.

        Unless `local`, it also has all that shares a buffer with those statements, except what only
        reads a parameter that they only read. If nothing is named, that is everything.
        """
        shown = _parts(self.func)
        if not self.gaps and (len(shown) <= FEW_PARTS or any(map(_is_sized_by_data, shown))):
            return self
        keys = dict.fromkeys(named)
        if _root(self.func).name in keys or not (keys or local):
            return Excerpt(self.whole)
        if local and len(shown) <= FEW_PARTS and not _found(self.hidden, keys):
            return self
        index = self._whole_index()
        wanted = _found(index, keys)
        for stmt in () if local else [part for part in wanted if isinstance(part, Stmt)]:
            for buffer in _buffers(stmt):
                users = index.get(buffer, _NONE)
                all_matter = buffer in users or buffer in buffers_within(stmt)[1]
                wanted |= users if all_matter else index.get(("writes", buffer), _NONE)
        return self._showing(wanted, index)

    def with_users(self, buffer: Buffer) -> Excerpt:
        """This excerpt, and every other statement that uses `buffer`."""
        if not (users := self.hidden.get(buffer, _NONE)):
            return self
        return self._showing({*self._shown(), *users}, self._whole_index())

    def _shown(self) -> list[Part]:
        return [part for part in _parts(self.func) if part not in self.gaps]

    def _all_parts(self) -> list[Part]:
        parts: list[Part] = []
        for part in _parts(self.func):
            parts += self.gaps.get(part, (part,))
        return parts

    def _whole_index(self) -> Index:
        return _reindexed(self.hidden, self._shown(), frozenset.union)

    def _showing(self, wanted: Set[Part], index: Index) -> Excerpt:
        parts = self._all_parts()
        gaps: dict[Part, Sequence[Part]] = {}
        shown: list[Part] = []
        start = 0
        for end in (*compress(count(), map(wanted.__contains__, parts)), len(parts)):
            middle = _first_statement(parts, start, end)
            if start < middle:
                shown.append(Buffer("gap", (), ZERO.dtype))
                gaps[shown[-1]] = parts[start:middle]
            if middle < end:
                shown.append(Evaluate(ZERO))
                gaps[shown[-1]] = parts[middle:end]
            shown += parts[end : end + 1]
            start = end + 1
        hidden = _reindexed(index, wanted, frozenset.difference)
        return Excerpt(_made_of(self.func, shown), gaps, hidden)


def unused_name(excerpt: Excerpt, name: str, avoid: Iterable[str] = ()) -> str:
    """`name`, with a number added if a block or a buffer of the whole function already has it."""
    keys = [*places(excerpt.func.body), *excerpt.func.buffers, *avoid]
    keys = [key for key in keys if not isinstance(key, Var) and key not in excerpt.gaps]
    taken = {key if isinstance(key, str) else key.name for key in keys}
    candidates = (f"{name}_{n}" if n else name for n in count())
    return next(
        free
        for free in candidates
        if free not in taken and not _found(excerpt.hidden, [free, ("allocates", free)])
    )


def namer(excerpt: Excerpt) -> Callable[[str], str]:
    """Like `unused_name`, for several new names that must also differ from each other."""
    given: list[str] = []

    def name(wanted: str) -> str:
        given.append(unused_name(excerpt, wanted, given))
        return given[-1]

    return name


def _root(func: PrimFunc) -> Block:
    assert isinstance(func.body, Block)
    return func.body


def _parts(func: PrimFunc) -> list[Part]:
    if not isinstance(func.body, Block) or func.body.init:
        return []
    buffers, stmts = unpack(func.body.body)
    while stmts and isinstance(stmts[-1], Allocate):  # one that is declared later may as well lead
        more, rest = unpack(stmts.pop())
        buffers += more
        stmts += rest
    return [*buffers, *stmts]


def _made_of(func: PrimFunc, parts: Sequence[Part]) -> PrimFunc:
    buffers = [part for part in parts if isinstance(part, Buffer)]
    stmts = [part for part in parts if isinstance(part, Stmt)]
    return func.with_body(replace(_root(func), body=pack(buffers, stmts)))


def _is_sized_by_data(part: Part) -> bool:
    return isinstance(part, Buffer) and any(extent.buffers for extent in part.shape)


def _first_statement(parts: Sequence[Part], start: int, end: int) -> int:
    return bisect_left(parts, True, start, end, key=lambda part: isinstance(part, Stmt))


def _buffers(stmt: Stmt) -> frozenset[Buffer]:
    return used_buffers(stmt).union(buffers_within(stmt)[1])


def _keys(part: Part) -> Iterator[Hashable]:
    """Its loops, blocks and buffers, and which of those buffers it writes or allocates."""
    if isinstance(part, Buffer):
        yield from (part, ("allocates", part.name))
        return
    yield from _buffers(part)
    yield from (("writes", buffer) for buffer in buffers_within(part)[1])
    for stmt in walk(part):
        if isinstance(stmt, For):
            yield stmt.var
        elif isinstance(stmt, Block):
            yield stmt.name
        elif isinstance(stmt, Allocate):
            yield "allocates", stmt.buffer.name


def _found(index: Index, keys: Iterable[Hashable]) -> set[Part]:
    return {part for key in keys for part in index.get(key, _NONE)}


def _reindexed(
    index: Index,
    parts: Iterable[Part],
    combine: Callable[[frozenset[Part], list[Part]], frozenset[Part]],
) -> Index:
    by_key = defaultdict(list)
    for part in parts:
        for key in _keys(part):
            by_key[key].append(part)
    return index.updated({key: combine(index.get(key, _NONE), by_key[key]) for key in by_key})
