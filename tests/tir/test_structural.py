import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tilewright import tir
from tilewright.errors import ArgumentError
from tilewright.script import from_source
from tilewright.tir.visit import find_all

TEXT = """
@T.prim_func
def f(a: T.handle, B: T.Buffer((4,), "float32"), scale: T.float32):
    n = T.int64()
    A = T.match_buffer(a, (n, 4))
    T.func_attr({"one": 1, "two": [n]})
    X = T.alloc_buffer((n,), scope="local")
    for i, j in T.grid(n, 4):
        with T.block("sum"):
            vi, vj = T.axis.remap("RS", [i, j])
            T.reads(B[vj], A[vi, vj])
            T.block_attr({"rows": n})
            with T.init():
                B[vj] = 0.0
            X[vi] = A[vi, vj] * scale
            B[vj] += X[vi]
"""


def test_names_and_the_order_of_attributes_do_not_count():
    text = TEXT.replace("vi", "row").replace("X", "Y").replace("def f", "def g")
    other = from_source(text.replace('"one": 1, "two": [n]', '"two": [n], "one": 1'))
    assert tir.structural_equal(from_source(TEXT), other)
    assert tir.digest(from_source(TEXT)) == tir.digest(other)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"sum"', '"total"'),
        ("0.0", "-0.0"),
        ('"one": 1', '"one": 1.0'),
        ('"one": 1', '"one": "1"'),
        ('"one": 1', '"one": T.int64(1)'),
        ('"local"', '"shared"'),
        ('"RS"', '"RR"'),
        ("scale: T.float32", "scale: T.float16"),
        ("A[vi, vj] * scale", "scale * A[vi, vj]"),
        ("A[vi, vj] * scale", "A[vj, vi] * scale"),
        ("+= X[vi]", "+= B[vi]"),
        ("B[vj], A[vi, vj]", "A[vi, vj], B[vj]"),
        ("            X[vi] =", "                X[vi] ="),
    ],
)
def test_everything_else_counts(old, new):
    first, second = from_source(TEXT), from_source(TEXT.replace(old, new))
    assert tir.digest(first) != tir.digest(second)
    with pytest.raises(AssertionError, match=r"(?s)differ.*\n-.*\n\+"):
        tir.assert_structural_equal(first, second)


def test_free_variables_must_be_the_same_ones():
    i, j = tir.Var("i"), tir.Var("j")
    assert tir.structural_equal(i - j, i - j)
    assert not tir.structural_equal(i - j, j - i)
    assert tir.structural_equal(i - j, j - i, map_free_vars=True)
    assert not tir.structural_equal(i - j, i - i, map_free_vars=True)


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_another_process_finds_the_same_digest(hash_seed):
    func = from_source(TEXT)
    program = (
        "import pickle, sys, tilewright.tir as t; print(t.digest(pickle.load(sys.stdin.buffer)))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program],
        input=pickle.dumps(func),
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
    )
    assert output.decode().strip() == tir.digest(func)


def test_a_fresh_process_knows_bfloat16_only_once_it_needs_it():
    program = (
        "import sys; from tilewright.script import tir as T\n"
        "print('ml_dtypes' in sys.modules, T.max_value('bfloat16').value)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["False", str(255.0 * 2**120)]


def test_a_much_shared_expression_is_visited_once():
    def doubling(times):
        A = tir.Buffer("A", [1], "float64")
        value = A[0]
        for _ in range(times):
            value = value + value
        return tir.PrimFunc((A,), tir.Store(A, (tir.Const(0),), value))

    assert tir.digest(doubling(80)) == tir.digest(doubling(80)) != tir.digest(doubling(79))
    tir.interpret(doubling(80), cell := np.ones(1))
    assert cell[0] == 2.0**80


def test_specializing_is_like_writing_the_constants():
    func = from_source(TEXT)
    text = TEXT.replace(", scale: T.float32", "").replace("T.int64()", "T.int64(3)")
    fixed = tir.specialize(func, {func.sizes[0]: 3, func.params[2]: 0.5})
    tir.assert_structural_equal(fixed, from_source(text, {"scale": 0.5}))


def test_only_sizes_and_parameters_can_be_specialized():
    func = from_source(TEXT)
    with pytest.raises(ArgumentError, match="not a size or scalar parameter"):
        tir.specialize(func, {tir.Var("n"): 3})
    with pytest.raises(ArgumentError, match="cannot have the shape"):
        tir.specialize(func, {func.sizes[0]: -1})


def test_regions_are_inferred_unless_declared():
    func = from_source("""
        @T.prim_func
        def f(A: T.Buffer((8, 9)), B: T.Buffer((8,))):
            for i, k in T.grid(8, 2):
                with T.block("inferred"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    X = T.alloc_buffer((1,))
                    with T.init():
                        B[vi] = 0
                    for j in range(4):
                        X[0] = A[vi, vk * 4 + j] + A[vi, vk * 4 + j + 1]
                        B[vi] += X[0]
                with T.block("declared"):
                    T.reads(A)
                    B[i] = 0
    """)
    _, inferred, declared = find_all(func.body, tir.Block)

    def shown(block):
        return [
            [f"{region.buffer.name} {region.starts} {region.extents}" for region in regions]
            for regions in tir.block_regions(block)
        ]

    assert shown(inferred) == [["A (vi, vk * 4) (1, 5)"], ["B (vi,) (1,)"]]
    assert shown(declared) == [["A (0, 0) (8, 9)"], ["B (i,) (1,)"]]
