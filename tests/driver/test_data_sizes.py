"""Shapes that depend on data, and models that are specialized on first use."""

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import tilewright as tw
from tests.driver.texts import Compiled, floats, ints, named, parsed
from tilewright.cli.commands import app
from tilewright.driver import specializing
from tilewright.driver.examples import example_workload
from tilewright.errors import ArgumentError, ExecutionError, UndecidedError
from tilewright.relay_import import import_model
from tilewright.target import host

rng = np.random.default_rng(0)
SUM = "(float[n, 3, 4] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }"
MASKED = """(float[n, 8] x, float[8, 8] w) => (y) <float zero = {0}, int64 first = {0}> {
    column = Gather<axis = 1>(x, first)
    keep = Greater(column, zero)
    rows = Compress<axis = 0>(x, keep)
    y = MatMul(rows, w)
}"""


def test_one_module_serves_every_shape_that_is_fed(tmp_path):
    model = Compiled("(float[n, 6] x, int64[3] shape) => (y) { r = Reshape(x, shape) y = Exp(r) }")
    model.model.save(tmp_path / "reshape.twm")
    model.model = tw.load(tmp_path / "reshape.twm")
    for shape in [(2, 3, 4), (0, -1, 2), (-1, 1, 1), (4, 0, 1)]:
        model.check(floats(4, 6), ints(*shape))
    for shape in [(-1, -1, 2), (5, 5, 1), (-2, -3, 4), (2**62, 4, 6), (2**32, 2**32, -1)]:
        with pytest.raises(ExecutionError):
            model(floats(4, 6), ints(*shape))


def test_bounds_and_widths_that_are_fed():
    model = Compiled("""(float[5, n] x, int64[2] starts, int64[2] ends, int64[4] pads) => (y) {
        s = Slice(x, starts, ends)
        y = Pad(s, pads)
    }""")
    most = 2**63 - 1
    model.check(floats(5, 9), ints(1, -4), ints(most, -1), ints(0, 2, 1, 0))
    model.check(floats(5, 20), ints(-most - 1, 3), ints(4, 100), ints(-1, 3, 2, -2))
    model.check(floats(5, 3), ints(3, 0), ints(1, 3), ints(1, 1, 1, 1))
    with pytest.raises(ExecutionError, match="padding leaves no extent"):
        model(floats(5, 3), ints(0, 0), ints(5, 3), ints(-4, 0, -2, 0))


def test_extents_that_are_fed_broadcast():
    model = Compiled("""(float[3, 1] x, int64[3] a, int64[2] b) => (y) {
        wide = Expand(x, a)
        ones = ConstantOfShape<value = float[1] {1}>(b)
        y = Add(wide, ones)
    }""")
    for a, b in [
        ((2, 1, 6), (1, 6)),
        ((1, 3, 1), (3, 4)),
        ((2, 3, 5), (1, 1)),
        ((0, 1, 1), (1, 2)),
    ]:
        model.check(floats(3, 1), ints(*a), ints(*b))
    for a, b in [((1, 2, 1), (1, 1)), ((1, 1, 4), (1, 5)), ((-1, 1, 1), (1, 1))]:
        with pytest.raises(ExecutionError, match=r"broadcast|negative"):
            model(floats(3, 1), ints(*a), ints(*b))


@pytest.mark.parametrize("shape", [(2**32, 2**32), (2**63 - 1, 2), (2**27, 2**27)])
def test_sizes_too_large_for_memory_are_errors(shape):
    model = Compiled("(int64[2] shape) => (y) { y = ConstantOfShape(shape) }")
    with pytest.raises(ExecutionError, match=r"too large|out of memory"):
        model(ints(*shape))
    model.check(ints(2, 3))


def test_even_an_empty_tensor_has_no_extent_that_kernels_do_not_expect():
    model = Compiled("(float[a, b] x) => (y) { y = Relu(x) }")
    with pytest.raises(ExecutionError, match="too large"):
        model(np.empty((0, 2**48 + 1), "float32"))


def test_only_the_data_in_a_shape_becomes_unknown():
    graph = import_model(
        parsed("""(float[n] x, int64[1] k) => (y) <int64[1] four = {4}, int64[1] unknown = {-1}> {
            n = Shape(x)
            joined = Concat<axis = 0>(n, k, four)
            open = Equal(joined, unknown)
            shape = Where(open, four, joined)
            y = ConstantOfShape(shape)
        }""")
    )
    ((_, y),) = graph.outputs
    assert (y.shape[0], int(y.shape[2])) == (graph.sizes[0], 4)
    assert len(graph.actions) == 1


@pytest.mark.parametrize("dtype", ["int64", "int32", "float"])
def test_ranges(dtype):
    model = Compiled(f"({dtype} a, {dtype} b, {dtype} c) => (y) {{ y = Range(a, b, c) }}")
    kind = np.float32 if dtype == "float" else np.dtype(dtype).type
    for bounds in [(0, 10, 3), (10, -3, -4), (5, 1, 1), (2, 2, 1), (-6, 6, 2)]:
        model.check(*map(kind, bounds))
    with pytest.raises(ExecutionError):
        model(*map(kind, (0, 1, 0)))


@pytest.mark.parametrize("fed", [True, False])
def test_a_range_may_span_all_of_int64(fed):
    def arange(*bounds):
        if fed:
            return model(*map(np.int64, bounds))
        fixed = "int64 a = {{{}}}, int64 b = {{{}}}, int64 c = {{{}}}".format(*bounds)
        return Compiled(f"() => (y) <{fixed}> {{ y = Range(a, b, c) }}")()

    model, top = Compiled("(int64 a, int64 b, int64 c) => (y) { y = Range(a, b, c) }"), 2**63 - 1
    for bounds in [(-top, top, 2**62), (top, -top, -top - 1), (0, top, top - 1), (top, -top, 2)]:
        assert arange(*bounds)[0].tolist() == list(range(*bounds))
    with pytest.raises(tw.Error):
        arange(-top, top, 1)


def test_equal_masks_share_a_size():
    model = Compiled("""(float[n, 5] x, float[n, 5] w) => (y, found) <float zero = {0}> {
        mask = Greater(x, zero)
        found = NonZero(mask)
        again = NonZero(mask)
        i = Transpose(found) j = Transpose(again)
        a = GatherND(x, i) b = GatherND(w, j)
        y = Mul(a, b)
    }""")
    for x in (floats(7, 5), -np.ones((2, 5), "float32"), floats(300, 5)):
        model.check(x, floats(*x.shape))
    assert len(model.model.info.data_sizes) == 1


@pytest.mark.parametrize("rows", [30, 9000])
def test_outputs_of_data_sizes_are_not_overwritten_and_can_be_given(rows):
    model = Compiled(MASKED)
    (first,) = model.check(x := floats(rows, 8), w := floats(8, 8))
    kept = first.copy()
    model.check(floats(rows - 10, 8), w)
    np.testing.assert_array_equal(first, kept)
    model.model.run({"x": x, "w": w}, outputs={"y": (mine := np.empty_like(kept))})
    np.testing.assert_array_equal(mine, kept)


@pytest.mark.parametrize("attributes", ["sorted = 1", "sorted = 0", "sorted = 0, axis = 1"])
def test_unique(attributes):
    model = Compiled(f"(int64[n, m] x) => (y, i, j, c) {{ y, i, j, c = Unique<{attributes}>(x) }}")
    for shape in [(1, 1), (3, 40), (2, 9)]:
        model.check(rng.integers(-1, 2, shape))
    assert [x.size for x in model(np.empty((2, 0), "int64"))] == [0] * 4


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(centered):
    model = Compiled(f"""(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most,
            float[1] overlap, float[1] least) => (y) {{
        y = NonMaxSuppression<center_point_box = {centered}>(boxes, scores, most, overlap, least)
    }}""")
    for count, most, overlap, least in [(90, 2**40, 0.3, 0), (40, 3, 0.1, -2), (9, 0, 0.5, 0)]:
        limits = (np.array([x], "float32") for x in (overlap, least))
        model.check(np.abs(floats(2, count, 4)), floats(2, 3, count), ints(most), *limits)


def test_axes_that_are_fed_specialize_the_model_once_each(monkeypatch):
    monkeypatch.setattr(specializing, "KEPT", 3)
    model = Compiled(SUM)

    def form(axis, rows=2):
        model.check(x := floats(rows, 3, 4), ints(axis))
        return model.model.specialize({"x": x, "axes": ints(axis)})

    first = form(1)
    assert form(2) is not first
    assert form(1, rows=5) is first
    form(0), form(-1)
    assert form(1) is not first  # it was dropped


def test_a_future_holds_the_compiling_on_first_use_and_its_errors():
    model, x = tw.compile(parsed(SUM)), floats(2, 3, 4)
    assert isinstance(model.run_async({"x": x}).exception(), ArgumentError)
    y = model.run_async({"x": x, "axes": ints(1)}).result()["y"]
    np.testing.assert_allclose(y, x.sum(1, keepdims=True), atol=1e-5)
    for attribute in ("name", "state"):
        with pytest.raises(UndecidedError, match="specialize"):
            getattr(model, attribute)


def test_a_specialized_model_is_saved_and_refuses_other_values(tmp_path):
    model, path = tw.compile(proto := parsed(SUM)), tmp_path / "sum.twm"
    proto.Clear()
    with pytest.raises(UndecidedError, match=r"ReduceSum.*the axes.*specialize"):
        model.save(path)
    with pytest.raises(ArgumentError, match="'axes' is missing"):
        model.run({"x": floats(1, 3, 4)})
    model.specialize(inputs := {"x": floats(2, 3, 4), "axes": ints(2)}).save(path)
    assert tw.load(path).run(inputs)["y"].shape == (2, 3, 1)
    with pytest.raises(ExecutionError, match=r"the axes must be \[2\]"):
        tw.load(path).run(inputs | {"axes": ints(1)})


def test_axes_that_are_computed_from_data_or_vary_in_number():
    model = Compiled("""(float[2, 3, 4] x, bool[3] which) => (y) <int64[1] flat = {-1}> {
        found = NonZero(which)
        axes = Reshape(found, flat)
        y = ReduceMax<keepdims = 0>(x, axes)
    }""")
    for which in [(1, 0, 1), (0, 1, 0), (0, 0, 0)]:
        model.check(floats(2, 3, 4), np.array(which, bool))


def test_real_inputs_give_the_sizes_that_tuning_measures_at():
    inputs = {"x": np.abs(floats(50, 8)), "w": floats(8, 8)}
    inputs["x"][:13] *= -1
    workload = example_workload(parsed(MASKED), None, host(), 1, inputs)
    ((_, y),) = workload.program.outputs
    assert [workload.context.typical(extent) for extent in y.shape] == [37, 8]
    assert workload.sample_inputs()["x"] is inputs["x"]


def test_a_model_with_a_loop_and_fed_axes_is_tuned(tmp_path):
    proto = parsed("""(float[n, 32] x, int64[1] axes, int64 trips) => (y) {
        h = Loop(trips, , x) <body =
                b (int64 i, bool go, float[n, 32] v) => (bool on, float[n, 32] w) {
            on = Identity(go) w = Tanh(v)
        }>
        y = ReduceSum(h, axes)
    }""")
    inputs, database = named(proto, [floats(64, 32), ints(1), 3]), tmp_path / "records.db"
    result = tw.tune(proto, budget=600, database=database, inputs=inputs, trials=6, progress=False)
    assert result.tuned_ms > 0
    model = tw.compile(proto, database=database).specialize(inputs)
    assert any(step.origin == "tuned" for step in model.info.steps)
    expected = np.tanh(np.tanh(np.tanh(inputs["x"]))).sum(1, keepdims=True)
    np.testing.assert_allclose(model.run(inputs)["y"], expected, atol=1e-4)


def test_the_commands_specialize_on_their_inputs(tmp_path):
    model, module, given, written = (tmp_path / x for x in ("m.onnx", "m.twm", "i.npz", "o.npz"))
    onnx.save(parsed(SUM), model)
    np.savez(given, x=(x := floats(2, 3, 4)), axes=ints(1))

    def command(*words):
        return CliRunner().invoke(app, list(map(str, words)))

    assert "--inputs" in str(command("compile", model, "-o", module).exception)
    assert command("compile", model, "-o", module, "--inputs", given).exit_code == 0
    for runnable in (model, module):
        assert command("run", runnable, "--inputs", given, "-o", written).exit_code == 0
        np.testing.assert_allclose(np.load(written)["y"], x.sum(1, keepdims=True), atol=1e-6)
