import pytest

from tilewright import tir
from tilewright.errors import ProgramError
from tilewright.tir import (
    Allocate,
    Axis,
    AxisKind,
    Binary,
    Block,
    Call,
    Const,
    Evaluate,
    For,
    If,
    Let,
    Load,
    Seq,
    Store,
)
from tilewright.tir.intrinsics import call_kernel
from tilewright.tir.stmt import NOTHING

A, X = tir.Buffer("A", [4]), tir.Buffer("X", [4])
i, n = tir.Var("i"), tir.Var("n")
zero, four, one = Const(0), Const(4), Const(1, "float32")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (Evaluate(i), "variable i is used where it is not defined"),
        (Seq((For(i, four, Evaluate(i + 1)), Evaluate(i + 1))), "variable i is used where"),
        (For(i, i, NOTHING), "variable i is used where"),
        (For(i, four, Let(i, zero, NOTHING)), "i is defined again"),
        (Allocate(A, NOTHING), "A is defined again"),
        (Seq((Allocate(X, NOTHING), Store(X, (zero,), one))), "buffer X is used where"),
        (Evaluate(X[0]), "buffer X is used where"),
        (Allocate(tir.Buffer("Y", [-1]), NOTHING), "negative extent"),
        (Store(A, (), one), "takes 1 indices, not 0"),
        (Evaluate(Load(A, (zero, zero))), "takes 1 indices, not 2"),
        (Store(A, (Const(0, "int32"),), one), "an index of A must be int64"),
        (Store(A, (zero,), zero), "stored in A must be float32"),
        (Store(A, (tir.Ramp(zero, four, 2),), one), "must be float32x2"),
        (Let(i, one, NOTHING), "the value of i must be int64"),
        (For(i, one, NOTHING), "extent must be int64"),
        (For(i, four, NOTHING, tir.LoopKind.THREAD_BINDING), "name a thread"),
        (If(four, NOTHING), "a condition must be bool"),
        (Evaluate(Binary("+", zero, one)), "each operand of `\\+` must be int64"),
        (Evaluate(Binary("/", four, four)), "does not apply to int64"),
        (Evaluate(tir.Select(A[0] < 1, zero, one)), "each side of a select"),
        (Evaluate(tir.Cast(one, "int32x4")), "cannot cast"),
        (Evaluate(Call("exp", [zero], "int64")), "applies to floats"),
        (Evaluate(Call("exp", [one, one], "float32")), "unknown call 'exp' of 2"),
        (Evaluate(Call("reinterpret", [one], "int64")), "differ in size"),
        (Block("b", (Axis(i, four, AxisKind.SPATIAL, zero),), NOTHING, NOTHING), "no reduce axis"),
        (Block("b", (Axis(i, four, AxisKind.SPATIAL, zero),), NOTHING, None, i < 2), "variable i"),
        (Block("b", (), NOTHING, reads=(tir.Region(X, (zero,), (four,)),)), "buffer X"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused(body, message):
    with pytest.raises(ProgramError, match=message):
        tir.verify(tir.PrimFunc((A,), body))


def test_a_size_must_follow_from_the_arguments():
    doubled = tir.Buffer("D", [n * 2])
    tir.verify(tir.PrimFunc((doubled, n), NOTHING))
    tir.verify(tir.PrimFunc((doubled, tir.Buffer("E", [n])), NOTHING))
    with pytest.raises(ProgramError, match="no call could determine the size n of D"):
        tir.verify(tir.PrimFunc((doubled,), NOTHING))


def test_a_call_must_fit_its_sibling():
    def module(call):
        callee = tir.PrimFunc((tir.Buffer("E", [n]),), NOTHING)
        return tir.IRModule({"main": tir.PrimFunc((A,), Evaluate(call)), "callee": callee})

    address = tir.Address(A, [zero])
    tir.verify(module(call_kernel("callee", address, 4)))
    with pytest.raises(ProgramError, match="takes 2 parameters and sizes, not 1"):
        tir.verify(module(call_kernel("callee", address)))
    with pytest.raises(ProgramError, match="no function 'other'"):
        tir.verify(module(call_kernel("other")))
