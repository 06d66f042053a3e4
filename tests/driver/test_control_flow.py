"""Branches and loops, against ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.driver.texts import Compiled, floats, ints, named, parsed
from tilewright.errors import ExecutionError, ModelError

GROWING = """(float[n, 3] x, int64 trips) => (float[?, 3] all, float[?, 3] sums) {
    all, sums = Loop(trips, , x) <body = b (int64 i, bool go, float[?, 3] rows)
            => (bool on, float[?, 3] more, float[3] sum) <int64[1] first = {0}> {
        on = Identity(go)
        sum = ReduceSum<keepdims = 0>(rows, first)
        t = Tanh(sum)
        row = Unsqueeze(t, first)
        more = Concat<axis = 0>(rows, row)
    }>
}"""


def test_branches_give_tensors_of_different_extents():
    model = Compiled("""(bool c, float[n, 3] x) => (float[?, 3] y, float[n, 3] z) {
        r = Relu(x)
        u, z = If(c) <
            then_branch = t () => (a, b) { a = Concat<axis = 0>(x, r) b = Identity(r) },
            else_branch = e () => (a, b) { a = Exp(r) b = Neg(a) }>
        y = Add(u, u)
    }""")
    for condition, rows in [(True, 2), (False, 5), (True, 0), (True, 700)]:
        model.check(condition, floats(rows, 3))


def test_a_branch_that_is_not_taken_cannot_fail_and_takes_no_time():
    model = Compiled("""(bool c, float[n] x, int64 i) => (float y) <int64[1] six = {6}> {
        y = If(c) <
            then_branch = t () => (a) { r = Reshape(x, six) a = Gather(r, i) },
            else_branch = e () => (a) { a = ReduceMax<keepdims = 0>(x) }>
    }""")
    model.check(False, floats(4), 9)
    with pytest.raises(ExecutionError, match=r"Reshape node 'r': cannot reshape"):
        model(True, floats(4), 1)
    with pytest.raises(ExecutionError, match="out of range"):
        model(True, floats(6), 9)
    model.check(True, floats(6), 5)
    seconds = model.model.profile(named(model.proto, [False, floats(4), 0]))
    assert [time > 0 for time in seconds] == [
        "gather" not in s.kernel for s in model.model.info.steps
    ]


def test_a_branch_that_can_never_fit_its_shapes_fails_only_if_taken():
    model = Compiled("""(bool c, float[4] x) => (float[4] y) <int64[1] six = {6}> {
        y = If(c) <then_branch = t () => (a) { a = Reshape(x, six) },
                   else_branch = e () => (a) { a = Neg(x) }>
    }""")
    np.testing.assert_array_equal(model(False, x := floats(4))[0], -x)
    with pytest.raises(ExecutionError, match="cannot reshape"):
        model(True, x)


SQUEEZE_IF_ONE = """(float[2, n] x) => (y) <int64[1] last = {1}> {
    n = Shape<start = 1>(x)
    c = Equal(n, last)
    s = If(c) <then_branch = t () => (a) { a = Squeeze(x, last) },
               else_branch = e () => (a) { a = Identity(x) }>
    y = Relu(s)
}"""


def test_branches_of_different_ranks_are_chosen_by_specializing():
    model = Compiled(SQUEEZE_IF_ONE)
    assert [model.check(floats(2, n))[0].ndim for n in (1, 3, 4, 1)] == [1, 2, 2, 1]
    fixed = Compiled(SQUEEZE_IF_ONE, shapes={"x": (2, 3)})
    assert [step.kernel for step in fixed.model.info.steps] == ["relu_0"]


def test_a_loop_ends_on_its_condition_or_its_count():
    model = Compiled("""(float[n] x, int64 trips, bool start) => (float[n] y, int64[?] steps)
            <float limit = {100}> {
        y, steps = Loop(trips, start, x) <body = b (int64 i, bool go, float[n] v)
                => (bool on, float[n] w, int64 step) {
            w = Add(v, v)
            most = ReduceMax<keepdims = 0>(w)
            on = Less(most, limit)
            step = Mul(i, i)
        }>
    }""")
    x = np.abs(floats(40)) + 1
    lengths = [len(model.check(x, *rest)[1]) for rest in [(3, True), (2**63 - 1, True), (1, True)]]
    assert lengths == [3, 6, 1]
    for rest in [(0, True), (-4, True), (5, False)]:
        y, steps = model(x, *rest)
        assert (y.tolist(), steps.shape) == (x.tolist(), (0,))


def test_carried_values_can_trade_places_and_pass_through():
    model = Compiled("""(float[n] x, float[m] y, int64 trips) => (a, b, c) {
        a, b, c = Loop(trips, , x, y, x) <body =
                g (int64 i, bool go, float[?] p, float[?] q, float[?] r)
                => (bool on, float[?] p1, float[?] q1, float[?] r1) {
            on = Identity(go) p1 = Identity(q) q1 = Neg(p) r1 = Identity(r)
        }>
    }""")
    for trips in range(4):
        model.check(floats(2), floats(5), trips)


def test_a_tensor_that_grows_at_its_end_is_not_copied_in_each_pass():
    model = Compiled(GROWING)
    for rows, trips in [(2, 1), (1, 40), (5, 3)]:
        model.check(floats(rows, 3), trips)
    assert not any("concat" in step.kernel for step in model.model.info.steps)


def test_work_counts_every_pass():
    model = Compiled("""(float[8] x, int64 trips) => (y) {
        y = Loop(trips, , x) <body = b (int64 i, bool go, float[8] v) => (bool on, float[8] w) {
            on = Identity(go) w = Mul(v, x)
        }>
    }""")
    assert [model.model.work(named(model.proto, [floats(8), n]))[0][0] for n in (1, 7)] == [8, 56]


def test_loops_run_on_several_threads_and_from_a_file(tmp_path):
    model = Compiled(GROWING)
    model.model.save(tmp_path / "loop.twm")
    loaded = tw.load(tmp_path / "loop.twm")
    feeds = [named(model.proto, [floats(n % 4 + 1, 3), n]) for n in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(loaded.run, feeds))
    for given, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result["all"], model.model.run(given)["all"])


def test_nested_bodies_read_values_from_every_level():
    model = Compiled("""(float[n, 4] x, float[4, 4] w, int64 trips) => (y)
            <int64 two = {2}, int64 zero = {0}> {
        scaled = Tanh(w)
        y = Loop(trips, , x) <body =
                outer (int64 i, bool go, float[n, 4] v) => (bool on, float[n, 4] v1) {
            on = Identity(go)
            u = MatMul(v, scaled)
            v1 = Loop(i, , u) <body =
                    inner (int64 j, bool g, float[n, 4] s) => (bool o, float[n, 4] s1) {
                o = Identity(g)
                k = Mod(j, two)
                even = Equal(k, zero)
                s1 = If(even) <then_branch = t () => (a) { a = Add(s, x) },
                               else_branch = e () => (a) { a = Mul(s, u) }>
            }>
        }>
    }""")
    for rows, trips in [(3, 4), (9, 1), (1, 3)]:
        model.check(floats(rows, 4), floats(4, 4), trips)


def test_a_slice_by_the_count_broadcasts_and_so_does_a_carried_extent():
    model = Compiled("""(float[n] x, float[5] y, int64 trips) => (z)
            <int64[1] one = {1}, float[1] z0 = {2}> {
        z = Loop(trips, , z0) <body = b (int64 i, bool go, float[?] v) => (bool on, float[?] w) {
            on = Identity(go)
            start = Reshape(i, one)
            end = Add(start, one)
            cell = Slice(x, start, end)
            term = Mul(cell, y)
            w = Add(v, term)
        }>
    }""")
    for trips in (0, 1, 4):
        model.check(floats(4), floats(5), trips)


def test_stacked_outputs_must_keep_their_shape():
    model = Compiled("""(bool[n, 3] masks, int64 trips) => (places) <bool yes = {1}> {
        places = Loop(trips, yes) <body = b (int64 i, bool go) => (bool on, int64[1, ?] found) {
            on = Identity(go)
            mask = Gather(masks, i)
            found = NonZero(mask)
        }>
    }""")
    masks = np.array([[1, 0, 1], [0, 1, 1], [1, 1, 1]], bool)
    model.check(masks, 2)
    with pytest.raises(ExecutionError, match="same shape in every pass"):
        model(masks, 3)


@pytest.mark.parametrize(("axis", "back", "place"), [(0, 0, 0), (1, 1, -1), (-1, 1, 1)])
def test_scans(axis, back, place):
    shape = ["3", "3", "3"]
    shape[axis] = "n"
    model = Compiled(f"""(float[3, 3] h0, float[{", ".join(shape)}] x, float[3, 3] w) => (h, ys) {{
        h, ys = Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [{axis}],
            scan_input_directions = [{back}], scan_output_axes = [{place}],
            scan_output_directions = [{back}],
            body = b (float[3, 3] s, float[3, 3] row) => (float[3, 3] s1, float[3, 3] y) {{
                p = MatMul(s, w) q = Add(p, row) s1 = Tanh(q) y = Identity(s1)
            }}>
    }}""")
    for length in (1, 6):
        x = floats(*(length if n == "n" else 3 for n in shape))
        model.check(floats(3, 3), x, floats(3, 3))


def test_the_scan_of_opset_8_has_a_batch_with_lengths():
    text = """(int64[2] lengths, float[2, 3] h0, float[2, 4, 3] x) => (h, ys) {
        h, ys = Scan(lengths, h0, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[3] s, float[3] row) => (float[3] s1, float[3] y) {
                s1 = Add(s, row) y = Neg(s1)
            }>
    }"""
    Compiled(text, opset=8).check(ints(4, 2), floats(2, 3), floats(2, 4, 3))


def test_each_pass_draws_new_random_numbers():
    (drawn,) = Compiled("""(int64 trips) => (r) {
        r = Loop(trips, ) <body = b (int64 i, bool go) => (bool on, float[2] x) {
            on = Identity(go) x = RandomUniform<shape = [2]>()
        }>
    }""")(20)
    assert len(np.unique(drawn)) > 30


def nested_growth(depth):
    inner = f"w{depth} = Concat<axis = 0>(v{depth}, v{depth})"
    for n in reversed(range(depth)):
        inner = f"""w{n} = Loop(trips, , x) <body = b (int64 i{n}, bool g{n}, float[?] v{n + 1})
            => (bool o{n}, float[?] w{n + 1}) {{ o{n} = Identity(g{n}) {inner} }}>"""
    return f"(float[1] x, int64 trips) => (w0) {{ {inner} }}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            """(float[2] x, int64 n) => (y) <int64[1] zero = {0}> { y = Loop(n, , x) <body =
            b (int64 i, bool g, v) => (bool o, w) { o = Identity(g) w = Unsqueeze(v, zero) }> }""",
            "changes from pass to pass: a float32 tensor of rank 1 meets",
        ),
        (
            """(float[2] x) => (y) { y = Loop(, , x) <body =
            b (int64 i, bool g, v) => (bool o, w) { o = Identity(g) w = Neg(v) }> }""",
            "nothing ends it",
        ),
        (
            """(bool[2] x) => (y) { y = If(x) <then_branch = t () => (a) { a = Not(x) },
            else_branch = e () => (a) { a = Identity(x) }> }""",
            "the condition must be one bool",
        ),
        (
            """(float[2, 2] x, int64 n) => (y) <int64[1] one = {1}> { y = Loop(n, ) <body =
            b (int64 i, bool g) => (bool o, w) {
                o = Identity(g) axes = Reshape(i, one) w = ReduceSum(x, axes) }> }""",
            "the axes cannot depend on what a loop or a branch computes",
        ),
        (nested_growth(14), "nest over 8 deep"),
    ],
    ids=["rank", "endless", "condition", "axes", "nesting"],
)
def test_refusals(text, message):
    with pytest.raises(ModelError, match=message):
        tw.compile(parsed(text))


def either(then, otherwise="Neg(s)"):
    """`r`, from an `If` that takes its first branch."""
    return f"""r = If(go) <then_branch = t () => (v) {{ {then} }},
        else_branch = e () => (w) {{ w = {otherwise} }}>"""


DOUBLING = """r = Loop(two, , s) <body = body (int64 n, bool g, float[?] z)
    => (bool h, float[?] u) { h = Identity(g) u = Add(z, s) }>"""


@pytest.mark.parametrize(
    ("nodes", "served"),
    [
        (f"{either('v = Exp(s)')} y = Mul(r, c)", "a b c ac bc"),
        (f"{DOUBLING} y = Mul(r, c)", "a b c ac bc"),
        (f"{either('m = ReduceSum(a) v = Add(s, m)')} y = Mul(r, c)", "b c bc"),
        (f"{either('m = Shape(b) f = Cast<to = 1>(m) v = Add(s, f)')} y = Mul(r, c)", "a c ac"),
        (f"{either('v = Exp(s)')} m = ReduceSum(r) u = Mul(r, c) y = Add(u, m)", "a b c ac bc"),
    ],
)
def test_extents_of_one_broadcast_around_bodies(nodes, served):
    signature = "(bool go, float[i] a, float[j] b, float[k] c) => (y) <int64 two = {2}>"
    model = Compiled(f"{signature} {{ s = Add(a, b) {nodes} }}")
    for ones in ["a", "b", "c", "ab", "ac", "bc"]:
        arrays = [floats(1 if name in ones else 3) for name in "abc"]
        if ones in served.split():
            model.check(True, *arrays)
        else:
            with pytest.raises(tw.Error, match="must have shape"):
                model(True, *arrays)


@pytest.mark.parametrize(
    "nodes",
    [
        f"s = Div(x, root) {either('v = Floor(s)')} y = Identity(r)",
        f"{either('v = Div(x, root)', 'Neg(x)')} y = Floor(r)",
    ],
)
def test_a_division_stays_exact_for_a_rounding_beyond_a_body(nodes):
    model = Compiled(f"(bool go, float[40] x, float n) => (y) {{ root = Sqrt(n) {nodes} }}")
    model.check(True, np.arange(1, 41, dtype="float32") * 41, np.float32(41 * 41))
