"""Saying how a loop runs, and leaving notes for later passes."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.races import CONCURRENT, raced_on
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.state import State, local_primitive
from tilewright.tir.dependence import buffers_used
from tilewright.tir.keys import PRAGMA, TENSORIZED
from tilewright.tir.stmt import LoopKind


def _set_kind(sch: State, handle: LoopRV, kind: LoopKind, thread: str = "") -> None:
    site = sch.loop(handle)
    loop = replace(site.node, kind=kind, thread=thread)
    if kind in CONCURRENT and (buffer := raced_on(loop, site.analyzer(), buffers_used(loop)[1])):
        raise Refusal(
            "different iterations of {loop} may touch one cell of {buffer}, and one may write it",
            hint="choose a spatial loop, or rfactor the reduction first",
            loop=loop,
            buffer=buffer,
        )
    sch.commit(site.replaced(loop))


@local_primitive
def parallel(sch: State, loop: LoopRV) -> None:
    """Share a loop's iterations among threads. No two may touch a cell that one writes.

    for i in range(n): S   ->   for i in parallel(n): S
    """
    _set_kind(sch, loop, LoopKind.PARALLEL)


@local_primitive
def vectorize(sch: State, loop: LoopRV) -> None:
    """Run a loop's iterations as the lanes of vectors. No two may touch a cell that one writes.

        for i in range(n): S   ->   for i in vectorized(n): S

    The extent may be anything, and the body may hold predicates and further loops.
    """
    _set_kind(sch, loop, LoopKind.VECTORIZED)


@local_primitive
def unroll(sch: State, loop: LoopRV) -> None:
    """Have lowering write out a loop's iterations one after another.

    for i in range(4): S   ->   for i in unroll(4): S
    """
    _set_kind(sch, loop, LoopKind.UNROLLED)


@local_primitive
def bind(sch: State, loop: LoopRV, thread_axis: str) -> None:
    """Give each iteration to one thread along an axis such as "threadIdx.x".

        for i in range(n): S   ->   for i in thread_binding(n, thread="threadIdx.x"): S

    No two iterations may touch a cell that one writes, except that a reduction loop may be bound
    to threadIdx: the threads then fold their partial results. Under a loop of the same axis, as in
    a cooperative fetch, the threads share the loop's work.
    """
    if not re.fullmatch(r"(blockIdx|threadIdx|vthread)\.[xyz]|vthread", str(thread_axis)):
        raise Refusal(
            "{axis} is not a thread axis",
            hint="use blockIdx, threadIdx or vthread, followed by .x, .y or .z",
            axis=repr(thread_axis),
        )
    _set_kind(sch, loop, LoopKind.THREAD_BINDING, thread_axis)


def _plain(value: Any) -> Any:
    """An annotation's value, as data that a trace can hold."""
    match value:
        case np.generic():
            return value.item()
        case int() | float() | str():
            return value
        case list():
            return [_plain(item) for item in value]
        case dict() if all(isinstance(key, str) for key in value):
            return {key: _plain(item) for key, item in value.items()}
    raise Refusal(
        "an annotation cannot hold {value}",
        hint="use numbers, strings, sampled values, and lists or dicts of those",
        value=repr(value),
    )


@local_primitive
def annotate(sch: State, block_or_loop: BlockRV | LoopRV, ann_key: str, ann_val: Any) -> None:
    """Set an annotation on a block or a loop.

    for i in range(n): S   ->   for i in serial(n, annotations={key: value}): S
    """
    site, value = sch.block_or_loop(block_or_loop), _plain(sch.value(ann_val))
    if not isinstance(ann_key, str) or ann_key == TENSORIZED:
        raise Refusal("{key} cannot be set", hint="choose another string", key=repr(ann_key))
    if ann_key.startswith(PRAGMA) and isinstance(value, list | dict):
        raise Refusal(
            "{key} cannot hold {value}", hint="use a number or a string", key=ann_key, value=value
        )
    annotations = {**site.node.annotations, ann_key: value}
    sch.commit(site.replaced(replace(site.node, annotations=annotations)))


@local_primitive
def unannotate(sch: State, block_or_loop: BlockRV | LoopRV, ann_key: str) -> None:
    """Remove an annotation from a block or a loop."""
    site = sch.block_or_loop(block_or_loop)
    if ann_key not in site.node.annotations:
        raise Refusal(
            "{stmt} has no annotation {key}",
            hint="choose one of {keys}",
            stmt=site.node,
            key=repr(ann_key),
            keys=list(site.node.annotations),
        )
    kept = {key: value for key, value in site.node.annotations.items() if key != ann_key}
    sch.commit(site.replaced(replace(site.node, annotations=kept)))
