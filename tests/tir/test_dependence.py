"""Dependence proofs against every pair of iterations."""

import random
from collections import defaultdict

from tests.tir.test_arithmetic import domain, n, r, random_nest, run, value
from tilewright.tir import Buffer, For, Store, Var
from tilewright.tir.coverage import self_contained
from tilewright.tir.dependence import unshared_buffers
from tilewright.tir.intrinsics import all_of
from tilewright.tir.stmt import guarded, seq
from tilewright.tir.visit import substitute

FACTS, POINTS = domain({r: range(-1, 1), n: range(1, 4)})


def nest_of(loops, conditions, body):
    body = guarded(all_of(conditions), body)
    for var, extent in reversed(loops.items()):
        body = For(var, extent, body)
    return body


def cells(loops, conditions, indices, point):
    """Each iteration that runs, with the cell that it touches."""
    for at in run(loops, point):
        if all(value(condition, at) for condition in conditions):
            yield at, tuple(value(index, at) for index in indices)


def test_iterations_called_independent_share_no_cell():
    rng, proved = random.Random(0), 0
    for _ in range(500):
        loops, written, conditions = random_nest(rng)
        read = [index + rng.choice([0, 0, 0, 0, 1]) for index in written]
        buffer = Buffer("B", [1000] * len(written))
        nest = nest_of(loops, conditions, Store(buffer, tuple(written), buffer[read]))
        if unshared_buffers(nest, [buffer], FACTS):
            proved += 1
            for point in POINTS:
                users = defaultdict(set)
                for indices in (written, read):
                    for at, cell in cells(loops, conditions, indices, point):
                        users[cell].add(at[nest.var])
                assert all(len(iterations) == 1 for iterations in users.values()), nest
    assert proved > 150


def test_reads_called_covered_have_been_written():
    rng, proved = random.Random(0), 0
    for _ in range(500):
        loops, written, conditions = random_nest(rng)
        renamed = {var: Var(var.name) for var in loops}
        later = {renamed[var]: extent for var, extent in loops.items()}
        read = [substitute(index, renamed) + rng.choice([0, 0, 0, 0, 1]) for index in written]
        guards = [substitute(c, renamed) for c in conditions if rng.random() < 0.7]
        buffer, out = Buffer("B", [1000] * len(written)), Buffer("out", [])
        producer = nest_of(loops, conditions, Store(buffer, tuple(written), out[()]))
        program = seq([producer, nest_of(later, guards, Store(out, (), buffer[read]))])
        if self_contained(program, buffer, FACTS):
            proved += 1
            for point in POINTS:
                have = {cell for _, cell in cells(loops, conditions, written, point)}
                need = {cell for _, cell in cells(later, guards, read, point)}
                assert {cell for cell in need if min(cell) >= 0} <= have, program
    assert proved > 100
