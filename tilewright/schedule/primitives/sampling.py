"""Samplers. Each makes one weighted choice among options, which the trace remembers."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from tilewright.schedule.handles import BlockRV, ExprRV, LoopRV
from tilewright.schedule.primitives.lookup import consumers
from tilewright.schedule.primitives.producers import INLINE, ROOT, compute_at
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.state import State, local_primitive, primitive
from tilewright.tir.expr import Const, Var
from tilewright.tir.stmt import For


def _choose(
    sch: State, name: str, options: Sequence[Any], weights: Sequence[float] | None = None
) -> int:
    weights = weights or [1.0] * len(options)
    if not any(weights):
        raise Refusal("there is nothing to choose from", hint="loosen the sampler's limits")
    if sch.decide:
        return _checked(sch, sch.decide(name, options, weights), len(options))
    return sch.random.choices(range(len(options)), weights)[0]


def _checked(sch: State, decision: int, count: int) -> int:
    if (index := sch.integer(decision, "a decision", least=0)) >= count:
        raise Refusal(
            "decision {index} is not among the {count} options",
            hint="count the options from 0",
            index=index,
            count=count,
        )
    return index


@local_primitive
def sample_categorical(
    sch: State,
    candidates: Sequence[Any],
    probs: Sequence[float],
    decision: int | None = None,
    *,
    name: str = "choice",
) -> ExprRV:
    """Pick one of `candidates`, which may be any JSON values. `decision` is its position.

    A search knows the choice by `name`.
    """
    weights = sch.value(probs)
    if len(candidates) != len(weights) or not all(0 <= weight < math.inf for weight in weights):
        raise Refusal(
            "{probs} are not probabilities for {count} candidates",
            hint="give each candidate one weight, which is not negative",
            probs=weights,
            count=len(candidates),
        )
    options = sch.value(candidates)
    index = _choose(sch, name, options, weights) if decision is None else decision
    sch.record(decision=(index := _checked(sch, index, len(options))))
    return sch.bind_handle(Var(name), options[index])


@lru_cache(maxsize=4096)
def _tilings(extent: int, count: int) -> list[tuple[int, ...]]:
    """Every way to write `extent` as a product of `count` factors."""
    if count == 1:
        return [(extent,)]
    small = [d for d in range(1, math.isqrt(extent) + 1) if extent % d == 0]
    divisors = sorted({*small, *(extent // d for d in small)})
    return [(d, *rest) for d in divisors for rest in _tilings(extent // d, count - 1)]


def _tile(
    sch: State,
    loop: For,
    n: int,
    allowed: Callable[[tuple[int, ...]], bool],
    decision: Sequence[int | None] | None,
) -> list[ExprRV]:
    n = sch.integer(n, "the number of tiles", least=1)
    factors: list[int | None]
    if decision is not None and len(decision) != n:
        raise Refusal("the decision must have {n} factors", hint="give one for each tile", n=n)
    if not isinstance(loop.extent, Const) or loop.extent.value < 1:
        inner = [1] * (n - 1) if decision is None else decision[1:]
        factors = [None, *(sch.integer(factor, "a factor", least=1) for factor in inner)]
    elif decision is None:
        options = [tiling for tiling in _tilings(loop.extent.value, n) if allowed(tiling)]
        factors = list(options[_choose(sch, f"{loop.var.name}.tiles", options)])
    else:  # a decision made for another extent keeps those of its inner factors that divide
        left, factors = loop.extent.value, []
        for factor in reversed(decision[1:]):
            size = sch.integer(factor, "a factor", least=1)
            factors.insert(0, size := size if left % size == 0 else left)
            left //= size
        factors.insert(0, left)
    sch.record(decision=factors)
    names = (f"{loop.var.name}_tile{level}" for level in range(n))
    return [sch.bind_handle(Var(name), size) for name, size in zip(names, factors, strict=True)]


@local_primitive
def sample_perfect_tile(
    sch: State,
    loop: LoopRV,
    n: int,
    max_innermost_factor: int = 16,
    decision: Sequence[int | None] | None = None,
) -> list[ExprRV]:
    """Pick `n` factors whose product is the loop's extent, for `split`.

    The last is at most `max_innermost_factor`, unless that is -1. For a symbolic extent the first
    is None.
    """
    limit = sch.integer(max_innermost_factor, "max_innermost_factor", least=-1)
    unlimited = limit == -1 or n == 1
    return _tile(sch, sch.loop(loop).node, n, lambda t: unlimited or t[-1] <= limit, decision)


@local_primitive
def sample_partitioned_tile(
    sch: State,
    loop: LoopRV,
    n: int,
    partition_pos: int = 0,
    innerpart_factor: int = 1,
    decision: Sequence[int | None] | None = None,
) -> list[ExprRV]:
    """Like `sample_perfect_tile`, but the product of the factors from `partition_pos` on is a
    multiple of `innerpart_factor`, if the extent is."""
    start = sch.integer(partition_pos, "partition_pos", least=0)
    multiple = sch.integer(innerpart_factor, "innerpart_factor", least=1)

    def allowed(tiling: tuple[int, ...]) -> bool:
        return math.prod(tiling) % multiple != 0 or math.prod(tiling[start:]) % multiple == 0

    return _tile(sch, sch.loop(loop).node, n, allowed, decision)


@primitive
def sample_compute_location(
    sch: State, block: BlockRV | str, decision: int | None = None
) -> LoopRV:
    """Pick a place for `compute_at` among those that are legal.

    A decision is the position of a loop around the first consumer, -1 to leave the block where it
    is, or -2 to inline it.
    """
    site = sch.block(block)
    loops = [loop for consumer in consumers(site)[:1] for loop in sch.block(consumer.name).loops()]
    places = {-2: INLINE, -1: ROOT} | {place: loop.node.var for place, loop in enumerate(loops)}

    def is_legal(place: int) -> bool:
        trial = copy.copy(sch)
        try:
            compute_at(trial, site.node.name, trial.bind_handle(LoopRV("place"), places[place]))
        except Refusal:
            return False
        return True

    if decision is None:
        options = list(filter(is_legal, places))
        decision = options[_choose(sch, f"{site.node.name}.location", options)]
    decision = _checked(sch, sch.integer(decision, "a decision", least=-2) + 2, len(places)) - 2
    sch.record(decision=decision)
    return sch.bind_handle(LoopRV("location"), places[decision])
