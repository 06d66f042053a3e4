"""Lowering's work grows with the function. It is counted in calls, which no load can change."""

import cProfile
from itertools import pairwise

import numpy as np
import pytest

from tilewright import build, lower
from tilewright.script import from_source


def chain(count, in_loop):
    """`B = A + count`, through temporaries: row by row, or each in a nest of its own."""
    names = ["A", *(f"T{n}" for n in range(1, count)), "B"]
    lines = [f"{name} = T.alloc_buffer((4, 8))" for name in names[1:-1]]
    lines += ["for i in range(4):"] * in_loop
    for source, name in pairwise(names):
        head = "    for j in range(8):" if in_loop else "for i, j in T.grid(4, 8):"
        lines.append(f"{head} {name}[i, j] = {source}[i, j] + 1.0")
    signature = "@T.prim_func\ndef f(A: T.Buffer((4, 8)), B: T.Buffer((4, 8))):"
    return from_source("\n    ".join([signature, *lines]))


def calls_to_lower(func):
    with cProfile.Profile() as profile:
        lower(func)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("in_loop", [False, True])
def test_many_temporaries(in_loop):
    few, many = chain(20, in_loop), chain(160, in_loop)
    assert calls_to_lower(many) < 10 * calls_to_lower(few)
    a, b = np.zeros((2, 4, 8), "float32")
    build(few, quick=True)(a, b)
    assert (b == 20).all()
