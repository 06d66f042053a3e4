import pickle
import textwrap

import pytest

from tests.helpers import assert_same_ir
from tests.script.random_programs import random_function
from tilewright import tir
from tilewright.script import from_source
from tilewright.script import tir as T
from tilewright.tir.printer import script
from tilewright.tir.visit import find_all

MATMUL = """\
@T.prim_func
def matmul(A_handle: T.handle, B: T.Buffer((4, 6), "float32"), C_handle: T.handle):
    n = T.int64()
    A = T.match_buffer(A_handle, (n, 4), "float32")
    C = T.match_buffer(C_handle, (n, 6), "float32")
    X = T.alloc_buffer((n, 6), "float32", scope="local")
    for i, j, k in T.grid(n, 6, 4):
        with T.block("X"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                X[vi, vj] = T.float32(0.0)
            X[vi, vj] = X[vi, vj] + A[vi, vk] * B[vk, vj]
    for i in T.parallel(n * 8):
        with T.block("C"):
            vi = T.axis.spatial(n, i // 8)
            vj = T.axis.spatial(6, i % 8)
            T.where(i % 8 < 6)
            T.reads(X[vi, 0:6])
            C[vi, vj] = T.max(X[vi, vj] * (T.float32(0.1) - X[vi, 0]), T.float32("-inf"))"""


def test_the_usual_spelling_prints_as_it_was_written():
    assert from_source(MATMUL).script() == MATMUL


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_random_programs_round_trip(first_seed):
    for seed in range(first_seed, first_seed + 100):
        func = random_function(seed)
        text = func.script()
        again = from_source(text)
        assert_same_ir(again, func)
        assert again.name == func.name
        assert_same_ir(pickle.loads(pickle.dumps(func)), func)


def test_a_module_keeps_names_that_python_cannot_spell():
    func = from_source(MATMUL)
    module = tir.IRModule(dict.fromkeys(["main", "a.b", "a_b", "class"], func))
    again = from_source(module.script())
    assert list(again) == list(module)
    assert_same_ir(again, module)


def test_an_empty_module_round_trips():
    assert len(from_source(tir.IRModule({}).script())) == 0


def test_a_variable_that_two_loops_share_round_trips():
    A, i = tir.Buffer("A", [4], "int64"), tir.Var("i")
    loop = tir.For(i, tir.Const(4), tir.Store(A, (i,), A[i] + i))
    func = tir.PrimFunc((A,), tir.Seq((loop, loop)))
    assert_same_ir(from_source(func.script()), func)


def test_thousands_of_bindings_need_no_deep_stack():
    lines = [f"    x{n + 1}: T.int64 = x{n} + 1" for n in range(3000)]
    text = "\n".join(["@T.prim_func", "def f(x0: T.int64):", *lines])
    assert from_source(text).script() == text
    assert tir.digest(from_source(text)) != tir.digest(from_source(text.replace("+ 1", "+ 2")))


def test_underlining_takes_a_loop_out_of_its_grid():
    @T.prim_func
    def func(A: T.Buffer((2, 3, 4), "int64")):
        for i, j, k in T.grid(2, 3, 4):
            with T.block("A"):
                A[i, j, k] = 0

    outer, _, inner = find_all(func.body, tir.For)
    assert script(outer, underline=[inner, inner.body]) == textwrap.dedent("""\
        for i, j in T.grid(2, 3):
            for k in range(4):
            ^^^^^^^^^^^^^^^^^^
                with T.block("A"):
                ^^^^^^^^^^^^^^^^^^
                    A[i, j, k] = 0""")


def test_a_statement_does_not_confuse_an_outer_variable_with_its_own():
    A, outer, inner = tir.Buffer("A", [4], "int64"), tir.Var("i"), tir.Var("i")
    loop = tir.For(inner, tir.Const(4), tir.Store(A, (inner,), outer))
    assert script(loop) == "for i_1 in range(4):\n    A[i_1] = i"
