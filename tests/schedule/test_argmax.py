"""Reductions over a pair of accumulators, where ties and NaN make the order of terms matter."""

import itertools

import numpy as np
import pytest

from tests.schedule.kernels import assert_preserved, assert_refused, start
from tilewright.build import build
from tilewright.script import from_source

X = "A[vi, vk]"
KEEPS = {  # when the pair so far stays
    "first": f"V[vi] >= {X}",
    "last": f"V[vi] < {X}",
    "first, past NaN": f"not {X} > V[vi]",
    "least index": f"V[vi] > {X} or (V[vi] == {X} and P[vi] < vk)",
    "least index, past NaN": f"not ({X} > V[vi] or ({X} == V[vi] and vk < P[vi]))",
}
COLUMNS = 5
ROWS = 4**COLUMNS


def argmax(keeps, dtype):
    return from_source(f"""
@T.prim_func
def main(A: T.Buffer(({ROWS}, {COLUMNS}), "{dtype}"), P: T.Buffer(({ROWS},), "int32"),
         V: T.Buffer(({ROWS},), "{dtype}")):
    for i, k in T.grid({ROWS}, {COLUMNS}):
        with T.block("C"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                P[vi] = -1
                V[vi] = 1
            position: T.int32 = T.Select({keeps}, P[vi], vk)
            value: T.{dtype} = T.Select({keeps}, V[vi], {X})
            P[vi] = position
            V[vi] = value
""")


def assert_right_on_every_row(sch, keeps, dtype):
    values = [0, 1, 2, np.nan if dtype == "float32" else 3]
    rows = np.array(list(itertools.product(values, repeat=COLUMNS)), dtype)
    state = {"A": rows, "P": np.full(ROWS, -1, "int32"), "V": np.ones(ROWS, dtype)}
    stays = compile(keeps, "keeps", "eval")
    for vi, vk in np.ndindex(rows.shape):
        if not eval(stays, state | {"vi": vi, "vk": vk}):
            state["P"][vi], state["V"][vi] = vk, rows[vi, vk]
    build(sch.func)(rows, positions := np.empty(ROWS, "int32"), best := np.empty(ROWS, dtype))
    np.testing.assert_array_equal(positions, state["P"])
    np.testing.assert_array_equal(best, state["V"])


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("rule", KEEPS)
def test_consecutive_runs_of_terms_can_be_factored(rule, dtype):
    sch, (_, k) = start(argmax(KEEPS[rule], dtype), "C")
    outer, _ = sch.split(k, [None, 2])
    sch.rfactor(outer, 1)
    sch.vectorize(outer)
    assert_right_on_every_row(sch, KEEPS[rule], dtype)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("rule", KEEPS)
@pytest.mark.parametrize("step", ["rfactor", "reorder"])
def test_terms_change_order_only_if_that_cannot_matter(step, rule, dtype):
    sch, (_, k) = start(argmax(KEEPS[rule], dtype), "C")
    outer, inner = sch.split(k, [None, 2])
    arguments = (inner, 1 if step == "rfactor" else outer)
    if rule == "least index, past NaN" or (rule, dtype) == ("least index", "int32"):
        getattr(sch, step)(*arguments)
        assert_right_on_every_row(sch, KEEPS[rule], dtype)
    else:
        assert_refused(sch, "change order", getattr(sch, step), *arguments)


@pytest.mark.parametrize(
    "keeps", [f"V[vi] != {X}", f"V[vi] >= {X} + 1", f"V[vi] >= {X} or vk == 2"]
)
def test_a_choice_that_is_no_ordering_is_not_factored(keeps):
    sch, (_, k) = start(argmax(keeps, "int32"), "C")
    assert_refused(sch, "nor like an argmax", sch.rfactor, sch.split(k, [None, 2])[0], 0)


def test_the_init_tells_which_cells_a_conditional_update_may_write():
    func = from_source("""
@T.prim_func
def main(A: T.Buffer((4, 5), "float32"), P: T.Buffer((4,), "int64")):
    V = T.alloc_buffer((4,), "float32")
    for i, k in T.grid(4, 5):
        with T.block("C"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                P[vi] = 0
                V[vi] = A[vi, 0]
            if A[vi, vk] > V[vi]:
                P[vi] = vk
                V[vi] = A[vi, vk]
""")
    sch, (i, k) = start(func, "C")
    copy = sch.cache_write("C", 0, "local")
    assert_refused(sch, "may not write every cell", sch.reverse_compute_at, copy, k)
    sch.reverse_compute_at(copy, i)
    assert_preserved(func, sch)
