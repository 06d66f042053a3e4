"""Macros, and calls between the functions of a module."""

import numpy as np
import pytest

import tilewright as tw
from tests.helpers import assert_same_ir
from tilewright.errors import ProgramError, ScriptError
from tilewright.script import from_source
from tilewright.script import ir as I
from tilewright.script import tir as T

amount = 2.0


@T.macro
def add(A, count=4):
    for i in range(count):
        A[i] += amount


def test_macros_nest_and_keep_their_own_names():
    @T.inline
    def twice(A):
        add(A)
        add(count=2, A=A)

    @T.prim_func(name="func")
    def before(X: T.Buffer((4,))):
        for amount in range(3):
            twice(X)
            X[amount] = 0.0

    @T.prim_func
    def func(X: T.Buffer((4,))):
        for j in range(3):
            for i in range(4):
                X[i] += 2.0
            for i in range(2):
                X[i] += 2.0
            X[j] = 0.0

    assert_same_ir(before, func)


def test_an_unhygienic_macro_sees_its_callers_names():
    @T.macro(hygienic=False)
    def store(A):
        A[amount] = amount

    @T.prim_func
    def func(X: T.Buffer((3,), "int64")):
        for amount in range(3):  # noqa: B007
            store(X)

    tw.build(func)(x := np.zeros(3, "int64"))
    assert x.tolist() == [0, 1, 2]


def test_errors_point_into_the_macro_or_at_the_call():
    def calling(*arguments):
        @T.prim_func
        def func(X: T.Buffer((4, 4))):
            add(X, *arguments)

    with pytest.raises(ScriptError, match=r"A\[i\] \+= amount"):
        calling()
    with pytest.raises(ScriptError, match=r"too many(.|\n)*add\(X, \*arguments\)"):
        calling(1, 2)


def test_a_function_calls_its_sibling():
    @I.ir_module
    class Module:
        @T.prim_func
        def main(X: T.Buffer((4,))):
            cls = Module
            cls.step(X)
            Module.step(X.data)

        @T.prim_func(private=True)
        def step(A: T.Buffer((4,))):
            add(A)

    tw.build(Module)(x := np.ones(4, "float32"))
    assert x.tolist() == [5] * 4
    assert_same_ir(from_source(Module.script()), Module)


def test_a_call_of_a_missing_sibling_is_refused():
    with pytest.raises(ProgramError, match="no function 'absent'"):

        @I.ir_module
        class Module:
            @T.prim_func
            def main(X: T.Buffer((4,))):
                Module.absent(X)
