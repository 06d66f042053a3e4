"""Sequences and optionals, against ONNX Runtime."""

import numpy as np
import pytest

from tests.driver.texts import Compiled, floats, ints
from tilewright.errors import ArgumentError, ExecutionError


def test_a_sequence_of_known_length_leaves_no_trace():
    model = Compiled("""(float[3, n] x) => (y) <int64 one = {1}> {
        rows = SplitToSequence<keepdims = 0>(x)
        second = SequenceAt(rows, one)
        fewer = SequenceErase(rows)
        more = SequenceInsert(fewer, second, one)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(more)
    }""")
    model.check(floats(3, 7))
    assert (len(model.model.info.steps), model.model.info.blocks) == (1, 0)


def test_positions_that_are_fed():
    model = Compiled("""(seq(float[?, ?]) s, float[n, 2] x, int64 i, int64 j, int64 k)
            => (seq(float) edited, y, count) {
        longer = SequenceInsert(s, x, i)
        edited = SequenceErase(longer, j)
        taken = SequenceAt(edited, k)
        y = Neg(taken)
        count = SequenceLength(longer)
    }""")
    tensors = [floats(1, 3), floats(0, 2), floats(4, 4)]
    for positions in [(0, 3, 0), (3, 0, -1), (-1, -3, 1), (1, 1, 1), (2, -1, 2)]:
        model.check(tensors, floats(5, 2), *positions)
    for positions in [(4, 0, 0), (0, 4, 0), (0, 0, -4)]:
        with pytest.raises(ExecutionError, match="position is out of range"):
            model(tensors, floats(5, 2), *positions)
    for wrong, message in [(floats(2, 2), "a list of arrays"), ([floats(2)], r"s\[0\] must have")]:
        with pytest.raises(ArgumentError, match=message):
            model(wrong, floats(5, 2), 0, 0, 0)


@pytest.mark.parametrize("how", ["axis = 0", "axis = -1", "axis = 1, new_axis = 1"])
@pytest.mark.parametrize("declared", ["?, ?", "2, 3"])
def test_concatenating(how, declared):
    model = Compiled(f"(seq(float[{declared}]) s) => (y) {{ y = ConcatFromSequence<{how}>(s) }}")
    model.check([floats(2, 3) for _ in range(4)])
    if declared == "?, ?" and "new" not in how:
        model.check([floats(n, 2) if how == "axis = 0" else floats(2, n) for n in (3, 0, 1)])
        with pytest.raises(ExecutionError, match="cannot concatenate"):
            model([floats(2, 3), floats(3, 2)])
    with pytest.raises(ExecutionError, match="empty sequence"):
        model([])


@pytest.mark.parametrize(
    ("declared", "sizes"), [("int64", 3), ("int64[3]", ints(1, 0, 6)), ("int64[k]", ints(2, 4, 1))]
)
def test_splitting(declared, sizes):
    text = f"""(float[2, n] x, {declared} sizes) => (seq(float) s) {{
        s = SplitToSequence<axis = 1>(x, sizes)
    }}"""
    Compiled(text).check(floats(2, 7), sizes)


@pytest.mark.parametrize("operands", ["x", "x, one"])
def test_splitting_a_symbolic_axis_into_its_slices(operands):
    model = Compiled(f"""(float[2, n, 3] x) => (seq(float) s) <int64 one = {{1}}> {{
        s = SplitToSequence<axis = 1, keepdims = 0>({operands})
    }}""")
    for length in (1, 5):
        model.check(floats(2, length, 3))


def test_parts_of_one_size_keep_a_known_shape():
    model = Compiled("""(int64[n] counts) => (seq(float[?]) s) {
        n = Shape(counts)
        ones = ConstantOfShape<value = int64[1] {1}>(n)
        shapes = SplitToSequence(counts, ones)
        s = SequenceMap(shapes) <body = b (int64[1] shape) => (float[?] y) {
            y = ConstantOfShape(shape)
        }>
    }""")
    model.check(ints(2, 0, 3))


def test_a_loop_builds_a_list_in_place():
    model = Compiled("""(float[n] x, int64 trips) => (seq(float[?]) s, y) <int64[1] zero = {0}> {
        none = SequenceEmpty()
        s = Loop(trips, , none) <body = b (int64 i, bool go, seq(float[?]) list)
                => (bool on, seq(float[?]) longer) {
            on = Identity(go)
            end = Unsqueeze(i, zero)
            start = Slice(x, zero, end)
            longer = SequenceInsert(list, start)
        }>
        y = ConcatFromSequence<axis = 0>(s)
    }""")
    for trips in (1, 30):
        model.check(floats(20), trips)
    assert not any("concat" in step.kernel for step in model.model.info.steps)


def test_a_loop_reads_the_list_that_it_builds():
    model = Compiled("""(float[3] x, int64 trips) => (seq(float) s)
            <int64 last = {-1}, int64 zero = {0}> {
        none = SequenceEmpty()
        s = Loop(trips, , none) <body = b (int64 i, bool go, seq(float) list)
                => (bool on, seq(float) longer) {
            on = Identity(go)
            first = Equal(i, zero)
            next = If(first) <then_branch = t () => (float[3] a) { a = Identity(x) },
                else_branch = e () => (float[3] a) { p = SequenceAt(list, last) a = Add(p, x) }>
            longer = SequenceInsert(list, next)
        }>
    }""")
    for trips in (0, 1, 5):
        model.check(floats(3), trips)


def test_mapping_a_sequence_whose_rank_is_not_declared():
    model = Compiled("""(seq(float[]) s, float[1] k) => (seq(float) t) {
        t = SequenceMap(s, k) <body = b (float[] x, float[1] c) => (float[] y) { y = Mul(x, c) }>
    }""")
    for tensors in ([floats(2), floats(5)], [floats(2, 3), floats(1, 1), floats(4, 2)], []):
        model.check(tensors, floats(1))


def test_optionals_as_inputs_and_outputs():
    model = Compiled("""(optional(float[n]) o, float[2] x) => (y, optional(float[?]) same) {
        given = OptionalHasElement(o)
        y = If(given) <then_branch = t () => (float[?] a) { c = OptionalGetElement(o) a = Neg(c) },
                       else_branch = e () => (float[?] a) { a = Identity(x) }>
        same = Identity(o)
    }""")
    model.check(floats(5), floats(2))
    model.check(None, floats(2))
    outputs = model.model.run({"x": (x := floats(2))})
    assert (outputs["y"].tolist(), outputs["same"]) == (x.tolist(), None)


def test_a_branch_gives_an_optional():
    model = Compiled("""(bool c, float[n] x) => (optional(float[?]) o, y) {
        o = If(c) <then_branch = t () => (optional(float[?]) a) { r = Relu(x) a = Optional(r) },
                   else_branch = e () => (optional(float[?]) a) { a = Optional<type = float[?]>() }>
        y = OptionalHasElement(o)
    }""")
    assert [model.check(c, floats(3))[0] is None for c in (True, False)] == [False, True]


def test_an_empty_optional_has_no_content():
    model = Compiled("""(optional(seq(float[2])) o) => (y) {
        s = OptionalGetElement(o) y = SequenceLength(s)
    }""")
    assert model([floats(2)]) == [np.int64(1)]
    with pytest.raises(ExecutionError, match="the optional is empty"):
        model(None)


def test_a_list_that_grows_in_a_branch_grows_in_place():
    model = Compiled("""(float[n, 2] x, bool[n] keep, int64 trips) => (seq(float[2]) s, rows)
            <int64[1] zero = {0}, float[1, 2] first = {7, 8}> {
        none = SequenceEmpty()
        s, rows = Loop(trips, , none, first) <body =
                b (int64 i, bool go, seq(float[2]) list, float[?, 2] all)
                => (bool on, seq(float[2]) longer, float[?, 2] more) {
            on = Identity(go)
            wanted = Gather(keep, i)
            longer, more = If(wanted) <
                then_branch = t () => (seq(float[2]) a, float[?, 2] c) {
                    row = Gather(x, i) a = SequenceInsert(list, row)
                    line = Unsqueeze(row, zero) c = Concat<axis = 0>(all, line)
                },
                else_branch = e () => (seq(float[2]) a, float[?, 2] c) {
                    a = Identity(list) c = Identity(all)
                }>
        }>
    }""")
    for keep in ([0, 1, 1, 0, 1], [0, 0], [1] * 40):
        model.check(floats(len(keep), 2), np.array(keep, bool), len(keep))
    assert not any("concat" in step.kernel for step in model.model.info.steps)
