"""Operators that are defined by statements, on their way through the graph."""

import numpy as np
import pytest

import tilewright as tw
from tests.graph.models import run_program
from tilewright import graph, te, tir
from tilewright.graph.ir import Graph, Value, apply, constant
from tilewright.ops import elementwise, movement
from tilewright.ops.operator import Kind, operator
from tilewright.ops.procedure import each, procedure
from tilewright.script import tir as T


@T.macro
def follow(links, out, row):
    at = 0
    for step in range(links.shape[1]):
        at = links[row, at]
        out[row, step] = at


@operator(Kind.PROCEDURE)
def walks(links):
    def code(out):
        return each("walk", out.shape[:1], lambda row: follow(links, out, row))

    return procedure("walks", links.shape, links.dtype, code)


LINKS = np.array([[2, 0, 1], [1, 1, 0]])
WALKS = np.array([[2, 1, 0], [1, 1, 1]])


def test_a_procedure_is_a_kernel_between_its_neighbours():
    n = tir.Var("n")
    x = Value("x", (n, tir.Const(3)), "int64")
    doubled = apply(movement.concat, x, x, axis=0)
    y = apply(elementwise.add, apply(walks, apply(elementwise.subtract, doubled, 1)), 10)
    program = graph.partition(graph.optimize(Graph([x], [("y", y)], [n], [])))
    assert [step.name for step in program.steps] == ["concat_subtract", "walks", "add"]
    (result,) = run_program(program, {"x": LINKS + 1})
    np.testing.assert_array_equal(result, np.tile(WALKS, (2, 1)) + 10)


def test_constants_fold_by_the_same_statements():
    np.testing.assert_array_equal(apply(walks, constant(LINKS)).array, WALKS)
    with pytest.raises(tw.Error, match="out of range"):
        apply(walks, constant(LINKS + 5))


def test_te_extern_calls_c_between_stages():
    a = te.placeholder((4,), name="A")
    b = te.compute((4,), lambda i: a[i] + 1, name="B")

    def copy(ins, outs):
        return te.call_extern("handle", "memcpy", outs[0].data, ins[0].data, 16)

    c = te.extern((4,), [b], copy, name="C")
    d = te.compute((4,), lambda i: c[i] * 2, name="D")
    result = np.empty(4, "float32")
    tw.build(te.create_prim_func([a, d]))(np.arange(4, dtype="float32"), result)
    assert result.tolist() == [2, 4, 6, 8]
