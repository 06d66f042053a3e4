"""A step sees only a part of a long function, which changes its cost and nothing else."""

import copy
import math
import random
import sys
import tracemalloc
from itertools import count, pairwise

import pytest

from tests.helpers import assert_same_ir
from tests.schedule.fuzz import random_schedule
from tests.schedule.kernels import assert_preserved, assert_refused
from tests.schedule.programs import STAGES, Program
from tests.schedule.steps import register_intrinsics
from tilewright import tir
from tilewright.schedule import Schedule, excerpt
from tilewright.script import from_source

MAP = """
    for i in range(8):
        with T.block("{name}"):
            v = T.axis.spatial(8, i)
            {out}[v] = {source}[v] + W[v]"""
SUM = """
    for i, k in T.grid(8, 4):
        with T.block("{name}"):
            v, r = T.axis.remap("SR", [i, k])
            with T.init(): {out}[v] = 0.0
            {out}[v] += {source}[v] * W[r]"""


def chain(length, stage=MAP, name="T{}", late=False):
    """Each block reads what the one before it wrote, and all read W."""
    buffers = ["A", *(f"T{n}" for n in range(length - 1)), "B"]
    text = "@T.prim_func\ndef f(A: T.Buffer((8,)), W: T.Buffer((8,)), B: T.Buffer((8,))):"
    declared = {buffer: f"\n    {buffer} = T.alloc_buffer((8,))" for buffer in buffers[1:-1]}
    text += "" if late else "".join(declared.values())
    for number, (source, out) in enumerate(pairwise(buffers)):
        text += declared.get(out, "") if late else ""
        text += stage.format(name=name.format(number), source=source, out=out)
    return from_source(text)


def lines_run(action):
    counter = count()

    def trace(frame, event, _):
        next(counter)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return next(counter)


def loop(sch, block):
    return sch.get_loops(block)[0]


STEPS = {  # on a block, and the next
    "get_block": (MAP, lambda sch, a, b: sch.get(sch.get_block(a))),
    "get_consumers": (MAP, lambda sch, a, b: sch.get_consumers(a)),
    "split": (MAP, lambda sch, a, b: sch.vectorize(sch.split(loop(sch, a), [None, 4])[1])),
    "merge": (MAP, lambda sch, a, b: sch.merge(loop(sch, a), loop(sch, b))),
    "compute_inline": (MAP, lambda sch, a, b: sch.compute_inline(a)),
    "reverse_compute_inline": (MAP, lambda sch, a, b: sch.reverse_compute_inline(b)),
    "compute_at": (MAP, lambda sch, a, b: sch.compute_at(a, loop(sch, b))),
    "reverse_compute_at": (MAP, lambda sch, a, b: sch.reverse_compute_at(b, loop(sch, a))),
    "cache_read": (MAP, lambda sch, a, b: sch.cache_read(b, 0, "local")),
    "cache_write": (MAP, lambda sch, a, b: sch.cache_write(a, 0, "local")),
    "set_scope": (MAP, lambda sch, a, b: sch.set_scope(a, 0, "local")),
    "decompose_reduction": (SUM, lambda sch, a, b: sch.decompose_reduction(a, loop(sch, a))),
    "rfactor": (SUM, lambda sch, a, b: sch.rfactor(sch.get_loops(a)[1], 0)),
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_does_no_more_work_in_a_longer_function(name, late):
    stage, step = STEPS[name]

    def work(length):
        sch = Schedule(chain(length, stage, late=late))
        step(sch, "T2", "T3")
        return lines_run(lambda: step(sch, "T8", "T9"))

    assert work(200) < 1.1 * work(20)


@pytest.mark.parametrize("length", [4, 20])
@pytest.mark.parametrize("name", ["reverse_compute_at", "reverse_compute_inline"])
def test_a_block_that_moves_up_takes_its_late_allocation_along(name, length):
    sch = Schedule(func := chain(length, late=True))
    STEPS[name][1](sch, "T0", "T1")
    assert_preserved(func, sch)


def test_naming_repeated_blocks_and_handles_takes_linear_work():
    def work(length):
        func = chain(length, name="same")

        def name_all():
            sch = Schedule(func)
            for number in range(1, length):
                sch.get_loops(f"same_{number}")
            sch.trace.as_json()

        return lines_run(name_all)

    assert work(200) < 12 * work(20)


def test_a_step_on_the_root_takes_linear_memory():
    def peak(length):
        sch = Schedule(chain(length))
        tracemalloc.start()
        try:
            assert len(sch.get_child_blocks(sch.get_block("root"))) == length
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(500) < 15 * peak(50)


def branching_program(rng):
    program = Program(rng)
    for stage in rng.choices(list(STAGES), list(STAGES.values()), k=5):
        source = rng.choice(program.tensors)
        getattr(program, stage)(source, *program.shapes[source])
    return from_source(program.source())


def compare(monkeypatch, number):
    func = branching_program(random.Random(number))
    for seed in range(4 * number, 4 * number + 4):
        monkeypatch.setattr(excerpt, "FEW_PARTS", math.inf)
        whole = random_schedule(func, seed)
        monkeypatch.setattr(excerpt, "FEW_PARTS", seed % 2 * 6)
        by_parts = random_schedule(func, seed)
        assert str(by_parts.trace) == str(whole.trace)
        assert by_parts.func.script() == whole.func.script()


def test_random_steps_do_the_same_to_excerpts_as_to_whole_functions(monkeypatch):
    register_intrinsics()
    for number in range(60):
        compare(monkeypatch, number)


def test_steps_on_a_parameter_reach_all_its_readers():
    sch = Schedule(func := chain(20))
    sch.cache_read("T9", "W", "local")
    assert sch.func.script().count("+ W_local[") == 20
    assert_preserved(func, sch)
    sch = Schedule(func)
    sch.transform_layout("T9", "W", lambda i: (i // 4, i % 4))
    sch.set_scope("T3", "W", "shared")
    tir.verify(sch.func)


def test_names_and_messages_take_in_the_whole_function():
    sch = Schedule(chain(20, name="B_local_{}"))
    names = [sch.get(sch.cache_write("B_local_19", 0, "local")).name]
    names += [sch.get(sch.cache_write("B_local", 0, "local")).name]
    assert names == ["B_local", "B_local_20"]
    assert_refused(sch, "B_local_3", sch.get_block, "missing")
    assert_refused(sch, r"(?s)T3\[v\] = T2", sch.compute_inline, "B_local_20")


def test_copies_and_undone_steps_leave_a_long_schedule_alone():
    sch = Schedule(func := chain(20))
    block = sch.get_block("T3")
    sch.copy().compute_inline(block)
    with sch.attempt():
        sch.compute_inline(block)
        sch.compute_inline("T19")
    assert_same_ir(sch.func, func)
    twin, its_block = copy.deepcopy((sch, block))
    for each, handle in ((sch, block), (twin, its_block)):
        each.compute_inline(handle)
        assert_refused(each, "stale", each.get_loops, handle)
    assert twin.func.script() == sch.func.script()
    assert_preserved(func, sch)
