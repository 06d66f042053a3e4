import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tilewright import te, tir
from tilewright.script import from_source
from tilewright.tir.headroom import DEPTH, headroom

LEVELS = DEPTH - 10
HEAD = '@T.prim_func\ndef f(A: T.Buffer((1,), "int32"), B: T.Buffer((1,), "int32")):\n'
BODIES = {
    "operators": ["B[0] = " + " + ".join(["A[0]"] * LEVELS)],
    "bindings": [
        "x1 = A[0]",
        *(f"x{n + 1} = x{n} + A[0]" for n in range(1, LEVELS)),
        f"B[0] = x{LEVELS}",
    ],
}


def chain(length):
    A = te.placeholder((4,), "int32")
    B = te.compute((4,), lambda i: sum(A[i] for _ in range(length)), name="B")
    return te.create_prim_func([A, B])


@pytest.mark.parametrize("kind", BODIES)
def test_programs_as_deep_as_the_limit_are_read_printed_interpreted_and_built(kind):
    func = from_source(HEAD + "".join(f"    {line}\n" for line in BODIES[kind]))
    assert tir.digest(from_source(func.script())) == tir.digest(func)
    for run in (tw.build(func), lambda *arrays: tir.interpret(func, *arrays)):
        run(np.full(1, 3, "int32"), result := np.zeros(1, "int32"))
        assert result == 3 * LEVELS


def test_a_deep_expression_is_scheduled():
    sch = tw.Schedule(chain(LEVELS))
    sch.vectorize(sch.split(*sch.get_loops(sch.get_block("B")), [None, 2])[1])
    tw.build(sch.mod)(np.arange(4, dtype="int32"), result := np.zeros(4, "int32"))
    assert result.tolist() == [LEVELS * n for n in range(4)]


def test_a_far_deeper_program_is_refused_and_the_settings_come_back():
    settings = sys.getrecursionlimit(), gc.get_threshold(), sys.getswitchinterval()
    with pytest.raises(tw.Error, match="nests over 1,000 deep"):
        tw.build(chain(50 * DEPTH))
    assert (sys.getrecursionlimit(), gc.get_threshold(), sys.getswitchinterval()) == settings


def test_threads_that_make_one_expression_at_once_get_one_node():
    x, start = tir.Var("x"), threading.Barrier(4)

    def make(_):
        start.wait()
        return [(x + n).astype("float32") for n in range(10_000)]

    with headroom, ThreadPoolExecutor(4) as pool:
        made = list(pool.map(make, range(4)))
    assert all(a is b is c is d for a, b, c, d in zip(*made, strict=True))
