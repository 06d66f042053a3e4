"""What exported models do with symbolic sizes, and what a service needs of them."""

import re
import signal

import numpy as np
import pytest

import tilewright as tw
from tests.driver.texts import Compiled, floats, parsed
from tests.graph.models import Net, assert_close, reference
from tilewright.cli.arguments import parse_shapes
from tilewright.driver.compiling import prepare
from tilewright.driver.examples import example_workload
from tilewright.ops.sizes import describe
from tilewright.relay_import import import_model
from tilewright.target import host


def test_the_last_slice_of_a_symbolic_axis_broadcasts():
    model = Compiled("""(float[n, 5] x) => (y) <int64[1] last = {-1}, int64[1] end = {9999999999}> {
        row = Slice(x, last, end)
        y = Sub(x, row)
    }""")
    for rows in (0, 1, 7):
        model.check(floats(rows, 5))


def test_a_signal_handler_can_stop_a_loop():
    model = Compiled("""(int64 n, float[2] x) => (y) {
        y = Loop<body = step(int64 i, bool go, float[2] v) => (bool on, float[2] w) {
            on = Identity(go)
            w = Neg(v)
        }>(n, "", x)
    }""")
    model.check(3, floats(2))
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            model(2**62, floats(2))
    finally:
        signal.signal(signal.SIGVTALRM, before)
    model.check(3, floats(2))


@pytest.mark.parametrize("groups", [1, 4, 24])
@pytest.mark.parametrize("spelling", ["instance", 18, 21])
def test_groups_are_normalized_with_channels_innermost(groups, spelling):
    count = 24 if spelling == 21 else groups
    body = f"""g = GroupNormalization<num_groups = {groups}>(c, scale, bias)"""
    if spelling == "instance":
        body = """flat = Reshape(c, rows)
            unit = InstanceNormalization(flat, scale, bias)
            shape = Shape(c)
            g = Reshape(unit, shape)"""
    model = Compiled(
        f"""(float[n, 3, h, w] x, float[24, 3, 1, 1] k, float[{count}] scale, float[{count}] bias)
        => (y) <int64[3] rows = {{0, {groups}, -1}}> {{
            c = Conv(x, k)
            {body}
            y = MaxPool<kernel_shape = [2, 2]>(g)
        }}""",
        opset=21 if spelling == 21 else 18,
    )
    model.check(floats(2, 3, 19, 17), floats(24, 3, 1, 1), floats(count), floats(count))
    assert "reshape" not in [step.kernel.partition("_")[0] for step in model.model.info.steps]


def test_a_group_of_integers_has_its_mean_rounded_once():
    net = Net()
    cells = np.float32([0, 1, 1, 2]).reshape(1, 2, 1, 2)
    images = net.Cast(net.Conv(net.input(cells), np.eye(2, dtype="f")[..., None, None]), to=6)
    rows = net.Reshape(images, [1, 1, 4])
    net.check(net.Reshape(net.Sub(rows, net.ReduceMean(rows, [2])), cells.shape))


def test_a_symbolic_batch_shares_the_weights_among_its_rows():
    net = Net()
    model = net.model(net.MatMul(net.input((5, 64)), floats(64, 256)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    compilation = prepare(model, threads=1)
    (chosen,) = compilation.selections.values()
    loops = tw.tir.find_all(chosen.schedule.func.body, tw.tir.For)
    blocks = tw.tir.find_all(chosen.schedule.func.body, tw.tir.Block)
    rows = next(block for block in blocks if len(block.axes) == 3).axes[0].value.vars
    assert any(x.var in rows and x.kind is tw.tir.LoopKind.UNROLLED for x in loops)
    assert_close(compilation.model(1).run(net.feeds).values(), reference(model, net.feeds))


MASKED = """(float[b, n, 4] x, float[b, n] mask) => (y) <int64[1] one = {1}, float s = {9}> {
    keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, keys)
    row = Unsqueeze(mask, one)
    bias = Mul(row, s)
    masked = Add(bias, scores)
    shares = Softmax(masked)
    y = MatMul(shares, x)
}"""


def test_a_mask_of_one_row_or_column_serves_a_batch(tmp_path):
    model = Compiled(MASKED)
    model.model.save(tmp_path / "masked.twm")
    model.model = tw.load(tmp_path / "masked.twm")
    for shape in [(3, 5), (1, 5), (3, 1), (1, 1)]:
        model.check(floats(3, 5, 4), floats(*shape))
    examples = {"x": floats(3, 5, 4), "mask": floats(1, 5)}
    assert [*example_workload(model.proto, None, host(), 1, examples).context.sizes.values()] == [
        3,
        5,
    ]
    for shape in [(2, 5), (1, 4), (1,)]:
        with pytest.raises(tw.Error, match="mask must have shape"):
            model(floats(3, 5, 4), floats(*shape))


@pytest.mark.parametrize(
    ("nodes", "served"),
    [
        ("s = Add(a, b) y = Mul(s, c)", "a b c ab ac bc"),
        ("s = Add(a, b) t = Mul(s, c) y = Add(t, three)", "a b c ab ac bc abc"),
        ("s = Add(a, b) t = ReduceSum(s) u = Add(a, c) y = Add(t, u)", "b c bc"),
        ("s = ReduceSum(a) t = Add(a, b) u = Add(t, c) y = Add(s, u)", "b c bc"),
        ("s = Shape(b) t = Cast<to = 1>(s) u = Sum(a, b, c) y = Mul(t, u)", "a c ac"),
        (
            "s = Sum(a, b, c) m = Shape(s) n = Shape(a) d = Sub(m, n) f = Cast<to = 1>(d) "
            "y = Add(s, f)",
            "b c bc",
        ),
        ("s = CumSum(c, zero) y = Sum(a, b, s)", "a b ab"),
        ("s = MatMul(a, b) t = Add(b, c) y = Add(s, t)", "c"),
        ("s = GatherElements(a, first) y = Sum(s, a, b, c)", "b c bc"),
    ],
)
def test_inputs_are_repeated_only_where_that_changes_nothing(nodes, served):
    constants = "float[3] three = {1, 2, 3}, int64 zero = {0}, int64[1] first = {-1}"
    model = Compiled(f"(float[i] a, float[j] b, float[k] c) => (y) <{constants}> {{ {nodes} }}")
    for ones in ["a", "b", "c", "ab", "ac", "bc", "abc"]:
        arrays = [floats(1 if name in ones else 3) for name in "abc"]
        if ones == "abc" or ones in served.split():
            model.check(*arrays)
        else:
            with pytest.raises(tw.Error, match="must have shape"):
                model(*arrays)


def typical_sizes(text):
    return list(prepare(parsed(text)).workload.context.sizes.values())


def test_typical_sizes_suit_the_model():
    wave = "(float[b, 1, n] x, float[8, 1, 400] w) => (y) { y = Conv<strides = [320]>(x, w) }"
    assert typical_sizes(wave) == [1, 16384]
    joined = (
        "(float[p] a, float[n] b, float[t] c) => (y) { j = Concat<axis = 0>(a, b) y = Add(j, c) }"
    )
    assert typical_sizes(joined) == [128, 128, 256]
    table = """(float[n] x, float[77] t) => (y) <int64[1] zero = {0}> {
        n = Shape(x) part = Slice(t, zero, n) y = Add(x, part)
    }"""
    assert typical_sizes(table) == [64]


def test_shapes_may_leave_an_extent_open():
    assert parse_shapes(["x=2x?x4"]) == {"x": (2, -1, 4)}
    for shape in [(2, None, None), (2, -1, 4)]:
        model = Compiled(MASKED, shapes={"x": shape})
        assert [x.shape for x in model.model.info.inputs] == [(2, "n", 4), (2, "n")]
        model.check(floats(2, 7, 4), floats(1, 7))


def test_winograd_serves_any_image_size():
    net = Net()
    wide = net.Conv(net.input((1, 3, 23, 30)), floats(32, 3, 1, 1))
    model = net.model(
        net.Conv(net.Conv(wide, floats(32, 32, 3, 3), pads=[1] * 4), floats(2, 32, 1, 1))
    )
    (image,) = model.graph.input
    for axis in (0, 2, 3):
        image.type.tensor_type.shape.dim[axis].dim_param = "open"
    compiled = tw.compile(model, threads=2)
    assert compiled.info.steps[1].variant.startswith("winograd")
    for shape in [(1, 3, 1, 1), (2, 3, 23, 130), (0, 3, 5, 5)]:
        feeds = {image.name: floats(*shape)}
        assert_close(compiled.run(feeds).values(), reference(model, feeds), 1e-4)


@pytest.mark.parametrize(
    ("volume", "taps"), [((1, 18, 18), (1, 3, 3)), ((18, 18, 1), (3, 3, 1))], ids=str
)
def test_layers_that_are_equal_only_in_their_direct_variants_share_no_task(volume, taps):
    net = Net()
    image = net.Conv(net.input((1, 32, 18, 18)), floats(32, 32, 3, 3))
    model = net.model(image, net.Conv(net.input((1, 32, *volume)), floats(32, 32, *taps)))
    compiled = tw.compile(model, threads=2)
    assert compiled.info.steps[0].variant.startswith("winograd")
    assert_close(compiled.run(net.feeds).values(), reference(model, net.feeds), 1e-4)


@pytest.mark.parametrize(("image", "window"), [("h, w", "3, 3"), ("n", "2")])
def test_strided_windows_on_symbolic_sizes_need_no_bounds_checks(image, window):
    conv = f"Conv<strides = [{', '.join('2' * len(window.split()))}]>"
    text = f"""(float[b, 16, {image}] x, float[16, 16, {window}] k) => (y) {{
        a = {conv}(x, k) c = {conv}(a, k) d = {conv}(c, k) y = {conv}(d, k)
    }}"""
    rank = len(window.split())
    Compiled(text).check(floats(2, 16, *[47] * rank), floats(16, 16, *[rank + 1] * rank))
    assert all("T.require" not in x.script() for x in prepare(parsed(text)).lowered.values())


def test_an_exporter_s_formula_for_an_extent_is_recognized():
    graph = import_model(
        parsed("""(float[1, 4, n] x, float[4, 4, 1] k) => (y)
            <int64[1] one = {1}, int64[1] two = {2}, int64[1] rest = {-1}> {
            n = Shape<start = 2>(x) less = Sub(n, one) half = Div(less, two) m = Add(half, one)
            a = Relu(x) b = Neg(a) d = Abs(b) e = Exp(d)
            c = Conv<strides = [2]>(e, k)
            shape = Concat<axis = 0>(rest, m)
            y = Reshape(c, shape)
        }""")
    )
    assert describe(graph.outputs[0][1].shape) == "[4, (n + 1) // 2]"


def test_a_product_of_input_sizes_cannot_overflow():
    model = Compiled("""(float[n] x) => (y, z) <int64[1] one = {1}, int64[2] two = {1, 2}> {
        a = Unsqueeze(x, one) b = Unsqueeze(x, two) c = Mul(a, b) cube = Add(c, x)
        y = ReduceMax(cube) z = ReduceMin(cube)
    }""")
    model.check(floats(3))
    with pytest.raises(tw.Error, match="too large"):
        model(np.zeros(2**21, "float32"))


def test_attention_to_any_number_of_keys_keeps_its_scores_in_a_tile():
    text = """(float[b, n, 32] q, float[b, m, 32] k, float[b, m, 32] v) => (y) {
        t = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)
    }"""
    (kernel,) = prepare(parsed(text), threads=2).lowered.values()
    assert not re.search(r"alloc_buffer\(\(b, n, m\)", kernel.script())
    model = Compiled(text)
    model.check(floats(2, 20, 32), floats(2, 7, 32), floats(2, 7, 32))
    assert not model(floats(2, 20, 32), floats(2, 0, 32), floats(2, 0, 32))[0].any()


def test_tokens_that_become_an_image_keep_their_channels_innermost():
    model = Compiled("""(float[b, 12, 8] x, float[8, 8, 1, 1] k) => (y)
        <int64[4] image = {0, 8, 3, 4}, float[4] twice = {1, 1, 2, 2}> {
        t = Transpose<perm = [0, 2, 1]>(x) r = Reshape(t, image)
        large = Resize<mode = "linear">(r, "", twice) c = Conv(large, k)
        y = Transpose<perm = [0, 2, 3, 1]>(c)
    }""")
    model.check(floats(2, 12, 8), floats(8, 8, 1, 1))
    transposes = [x for x in prepare(model.proto).workload.graph.values() if "perm" in x.attrs]
    assert [x.inputs[0].name for x in transposes] == ["k"]


def test_calls_in_another_runtime_s_style_are_refused_in_words(tmp_path):
    model = Compiled("(float[2] x) => (y) { y = Neg(x) }").model
    with pytest.raises(tw.Error, match="inputs must be a dict"):
        model.run(None, {"x": floats(2)})
    with pytest.raises(tw.Error, match="C identifier"):
        tw.export(model, tmp_path, name=None)
