"""A lowering pass of your own, which acts where a schedule left an annotation.

    python tutorials/03_custom_pass.py

The pass turns each division by a constant into a multiplication. That changes the rounding, so the
compiler never does it unasked; the annotation marks the blocks in which we accept it.
"""

from dataclasses import replace

import numpy as np

import tilewright as tw
from tilewright import tir
from tilewright.script import tir as T

KEY = "fast_division"


@T.prim_func
def thirds(A: T.Buffer((64,)), Exact: T.Buffer((64,)), Fast: T.Buffer((64,))):
    for i in range(64):
        with T.block("exact"):
            vi = T.axis.remap("S", [i])
            Exact[vi] = A[vi] / 3.0
    for i in range(64):
        with T.block("fast"):
            vi = T.axis.remap("S", [i])
            Fast[vi] = A[vi] / 3.0


def by_reciprocal(expr):
    """x / c  ->  x * (1 / c). Nodes are matched by their fields, and never changed in place."""
    match expr:
        case tir.Binary("/", x, tir.Const(c)) if c != 0:
            return x * (1 / c)
    return expr


def fast_division(func):
    """A pass takes a function and returns one. `tir.rewrite` offers it every statement."""

    def change(stmt):
        if isinstance(stmt, tir.For) and stmt.annotations.get(KEY):
            return replace(stmt, body=tir.rewrite_expressions(stmt.body, by_reciprocal))
        return stmt

    return func.with_body(tir.rewrite(func.body, change))


class ShowOurPass(tw.transform.Instrument):
    """An instrument is called around every pass. This one prints what ours takes and gives."""

    def run_before_pass(self, func, name):
        if name == "fast_division":
            print(f"# before {name}\n{func.script()}")

    def run_after_pass(self, func, name):
        if name == "fast_division":
            print(f"# after {name}\n{func.script()}")


def main():
    sch = tw.Schedule(thirds)
    sch.annotate(sch.get_block("fast"), KEY, 1)
    sch.vectorize(*sch.get_loops("fast"))
    sch.show()

    config = {
        # A block's annotations go when the block does, unless they are listed here. A listed one
        # moves to a loop of one iteration around the block's body.
        "tir.LowerOpaqueBlock": {"preserved_annotations": [KEY]},
        # Phase 1 comes after the blocks have gone, and before loops are vectorized and unrolled.
        "tir.add_lower_pass": [(1, fast_division)],
    }
    with tw.PassContext(config=config, instruments=[ShowOurPass()]):
        built = tw.build(sch.mod)

    a = np.arange(64, dtype="float32")
    exact, fast = np.empty_like(a), np.empty_like(a)
    built(a, exact, fast)
    np.testing.assert_array_equal(exact, a / 3)
    np.testing.assert_array_equal(fast, a * np.float32(1 / 3))
    print(f"==> {np.count_nonzero(exact != fast)} of {a.size} results differ in the last bit")


if __name__ == "__main__":
    main()
