"""Random unscheduled code, compiled and interpreted: `python -m tests.codegen.fuzz COUNT [FIRST]`.

Schedules never make what it does: local values, branches on data, and indices read from memory,
inside unrolled and vector loops. It computes on integers, so that the results must be equal.
"""

import random
import sys

import tilewright as tw
from tests.helpers import assert_same_arrays, outputs_of, random_arguments
from tilewright import tir
from tilewright.target import NAMED, host
from tilewright.tir import Buffer, Const, For, Let, LoopKind, Store, Var, dtypes
from tilewright.tir.folding import binary, cast, select
from tilewright.tir.stmt import guarded, seq

SIDE = 12
SHAPE = [SIDE, 4 * SIDE]  # a row has room for vectors that stride
FAR = [2, 2**31, 2**61 + 3, 2**62, 2**63 - 1, -(2**63), 5 - 2**62]  # arithmetic on these wraps
DTYPES = ["int8", "uint8", "int32", "int16", "int64"]
STORED = [*DTYPES, *DTYPES, "bool", "float16", "bfloat16", "float32", "float64"]
TARGETS = [host(), *(target for target in NAMED.values() if not host().lacks(target))]
OPERATORS = ["+", "+", "-", "*", "//", "%", "truncdiv", "min", "max", "&", "^", ">>", "<<"]


def as_integer(value):
    return value if dtypes.is_integer(value.dtype) else cast(value, "int32")


class Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = self.rng.choice
        self.size, self.far = Var("n"), Var("k")
        self.inputs = [Buffer(name, SHAPE, self.pick(STORED)) for name in "AB"]
        self.outputs = [Buffer(name, SHAPE, self.pick(STORED)) for name in "CD"]
        self.loops, self.locals, self.lane = [], [], None
        self.stride = self.pick([1, 1, 1, -1, 2, 3, 4])

    def function(self):
        body = seq(self.stmt(5) for _ in range(2))
        return tir.PrimFunc((*self.inputs, *self.outputs, self.size, self.far), body)

    def index(self, depth):
        if self.loops and self.rng.random() < 0.7:
            at = self.pick(self.loops)
            return self.pick([at, at, SIDE - 1 - at, at // 2, (at * 2 + 1) % SIDE])
        return cast(self.value(depth - 1), "int64") % SIDE

    def cell(self, buffer, depth):
        """Each lane keeps to its own column of what is written."""
        if self.lane is None or buffer in self.inputs:
            return self.index(depth), self.index(depth) * self.pick([1, 1, 2, 3, 4])
        return self.index(depth), self.lane * self.stride + (SIDE if self.stride < 0 else 0)

    def value(self, depth):
        if depth <= 0:
            number = Const(self.pick([1, -3, 4, self.pick(FAR)]))
            return self.pick([*self.loops, *self.locals * 3, self.size, self.far, number])
        a, b = self.value(depth - 1), self.value(self.rng.randrange(depth))
        match self.pick(["load", "load", "binary", "binary", "select", "cast"]):
            case "load":
                buffer = self.pick(self.inputs + self.outputs)
                return as_integer(buffer[self.cell(buffer, depth - 1)])
            case "select":
                return select(self.condition(depth - 1), a, b)
            case "cast":
                return cast(a, self.pick(DTYPES))
        op = self.pick(OPERATORS)
        if op in ("//", "%", "truncdiv"):
            return select(b != 0, binary(op, a, b), a)
        return binary(op, a, b)

    def condition(self, depth):
        test = binary(self.pick(["<", "<", "<=", "==", "!="]), self.value(depth), self.value(0))
        if depth and self.rng.random() < 0.3:
            return binary(self.pick(["and", "or"]), test, self.condition(depth - 1))
        return test

    def stmt(self, depth):
        kinds = [*["for"] * 4, "let", "let", "if", "seq", "temporary"] if depth else ["store"]
        match self.pick(kinds):
            case "for":
                return self.loop(depth)
            case "let":
                # One that is made of a loop's variable alone is a constant once that is unrolled.
                value = self.value(self.pick([0, 0, 1, 2]))
                value = cast(value, self.pick(DTYPES[:3])) if self.rng.random() < 0.7 else value
                self.locals.append(Var("local", value.dtype))
                body = seq([self.stmt(depth - 1), self.stmt(0)])
                return Let(self.locals.pop(), value, body)
            case "if":
                otherwise = self.stmt(depth - 1) if self.rng.random() < 0.3 else None
                return guarded(self.condition(self.pick([0, 1])), self.stmt(depth - 1), otherwise)
            case "seq":
                return seq([self.stmt(depth - 1), self.stmt(depth - 1)])
            case "temporary" if self.lane is None:
                return self.temporary(depth)
        buffer = self.pick(self.outputs)
        cell, value = buffer[self.cell(buffer, 1)], self.value(self.pick([0, 1, 2, 2]))
        value = self.pick([value, as_integer(cell) + value])
        value = value % 64 if dtypes.is_float(buffer.dtype) else value  # which needs no rounding
        return Store(buffer, cell.indices, cast(value, buffer.dtype))

    def loop(self, depth):
        var, outer_lane = Var("i"), self.lane
        kinds = [LoopKind.SERIAL, LoopKind.UNROLLED]
        kind = self.pick(kinds if self.lane is not None else [*kinds, LoopKind.VECTORIZED])
        extents = [2, 3] if kind is LoopKind.UNROLLED else [1, 3, 4, 8, 11]
        extent = self.pick([*map(Const, extents), self.size, *self.loops[:1]])
        self.loops.append(var)
        self.lane = var if kind is LoopKind.VECTORIZED else outer_lane
        body = self.stmt(depth - 1)
        self.loops.pop()
        self.lane = outer_lane
        return For(var, extent, body, kind)

    def temporary(self, depth):
        buffer, row, column = Buffer("T", SHAPE, self.pick(STORED)), Var("r"), Var("c")
        fill = Store(buffer, (row, column), cast(self.inputs[0][column // 4, row], buffer.dtype))
        fill = For(column, Const(SHAPE[1]), fill, LoopKind.VECTORIZED)
        self.outputs.append(buffer)
        body = seq([For(row, Const(SIDE), fill), self.stmt(depth - 1)])
        return tir.Allocate(self.outputs.pop(), body)


def check(seed):
    func = Generator(seed).function()
    arguments = random_arguments(func, {"n": seed % SIDE, "k": FAR[seed % len(FAR)]}, seed)
    expected = outputs_of(lambda *args: tir.interpret(func, *args), arguments)
    rng = random.Random(seed)
    built = tw.build(func, rng.choice(TARGETS), quick=rng.random() < 0.7)
    assert_same_arrays(outputs_of(built, arguments), expected)


if __name__ == "__main__":
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for seed in range(first, first + int(sys.argv[1])):
        try:
            check(seed)
        except (AssertionError, tw.Error) as error:
            print(f"seed {seed}: {type(error).__name__}: {str(error).strip()[:200]}", flush=True)
