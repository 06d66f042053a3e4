"""Operators that users register."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tilewright import te, tir
from tilewright.driver.compiling import prepare
from tilewright.script import tir as T

X = np.arange(1, 7, dtype="float32") ** 2


@pytest.fixture
def register():
    names = []
    yield lambda name, definition: (tw.register_operator(name, definition), names.append(name))
    for name in names:
        tw.unregister_operator(name)


def model(body, outputs="y", inputs="float[n] x"):
    results = ", ".join(f"float[] {name}" for name in outputs)
    header = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]>'
    return onnx.parser.parse_model(f"{header} net ({inputs}) => ({results}) {{ {body} }}")


@T.prim_func
def steps(A: T.Buffer(("n",), "float32"), B: T.Buffer(("n - 1",), "float32"), gain: T.float32):
    for i in range(B.shape[0]):
        with T.block("B"):
            vi = T.axis.remap("S", [i])
            B[vi] = gain * (A[vi + 1] - A[vi])


def test_sizes_and_attributes_reach_a_tir_function(register):
    register("my.Steps", steps)
    twice = model("a = my.Steps <gain = 2.0> (x) y = my.Steps <gain = 0.5> (a)")
    compiled = tw.compile(twice)
    for x in (X, X[:3], X[:2]):
        np.testing.assert_array_equal(compiled.run({"x": x})["y"], np.diff(x, 2))
    with pytest.raises(tw.Error, match=r"Steps node 'y'.*would give the shape"):
        compiled.run({"x": X[:1]})


def test_constant_inputs_fold(register):
    register("my.Steps", steps)
    body = (
        "c = Constant <value_floats = [1., 4., 9.]> () d = my.Steps <gain = 1.0> (c) y = Mul(x, d)"
    )
    compiled = tw.compile(model(body, inputs="float[2] x"))
    assert len(compiled.info.steps) == 1
    assert compiled.run({"x": X[:2]})["y"].tolist() == [3, 20]


def test_a_built_in_is_replaced_until_it_is_unregistered():
    relu = model("y = Relu(x)")
    tw.register_operator("Relu", lambda x: te.compute(x.shape, lambda i: -x[i]))
    replaced = tw.compile(relu)
    tw.unregister_operator("Relu")
    np.testing.assert_array_equal(replaced.run({"x": X})["y"], -X)
    np.testing.assert_array_equal(tw.compile(relu).run({"x": X})["y"], X)
    with pytest.raises(tw.Error, match="no operator 'Relu' has been registered"):
        tw.unregister_operator("Relu")


@T.prim_func
def ends(A: T.Buffer(("n",), "float32"), B: T.Buffer((), "float32"), C: T.Buffer((2,), "float32")):
    B[()] = A[0]
    C[0] = B[()] + 1
    C[1] = A[A.shape[0] - 1]


def test_several_outputs_and_checked_indices(register):
    register("my.Ends", ends)
    compiled = tw.compile(model("y, z = my.Ends(x)", outputs="yz"))
    assert [x.tolist() for x in compiled.run({"x": X}).values()] == [1, [2, 36]]
    with pytest.raises(tw.Error, match="out of range"):
        compiled.run({"x": X[:0]})


def test_a_python_function_sees_omitted_inputs_and_tensor_attributes(register):
    def shift(x, scale, offset, *, table):
        assert scale is None
        return [x, te.compute(x.shape, lambda i: x[i] + offset[i] * float(table.sum()))]

    register("my.Shift", shift)
    net = model('y, z = my.Shift <table = float[2] {1, 2}> (x, "", x)', outputs="yz")
    y, z = tw.compile(net).run({"x": X}).values()
    np.testing.assert_array_equal([y, z], [X, 4 * X])


def test_an_external_call_survives_saving(register, tmp_path):
    def half(x):
        def code(inputs, outputs):
            return te.call_extern("handle", "memcpy", outputs[0].data, x.data, x.shape[0] // 2 * 4)

        return te.extern([x.shape[0] // 2], [x], code)

    register("my.Half", half)
    tw.compile(model("a = Neg(x) y = my.Half(a)")).save(tmp_path / "half.twm")
    np.testing.assert_array_equal(tw.load(tmp_path / "half.twm").run({"x": X})["y"], -X[:3])


def loop_kinds(net):
    (func,) = prepare(net, threads=2).lowered.values()
    return {loop.kind for loop in tir.find_all(func.body, tir.For)}


def test_blocks_are_scheduled_unless_the_user_has_done_so(register):
    net = model("y = my.Steps <gain = 1.0> (x)")
    register("my.Steps", steps)
    assert tir.LoopKind.PARALLEL in loop_kinds(net)
    sch = tw.Schedule(steps)
    sch.unroll(sch.split(*sch.get_loops(sch.get_block("B")), factors=[None, 2])[1])
    tw.register_operator("my.Steps", sch.mod)
    assert tir.LoopKind.PARALLEL not in loop_kinds(net)


@T.prim_func
def in_place(A: T.Buffer(("n",), "float32"), B: T.Buffer((1,), "float32")):
    A[0] = 0.0
    B[0] = A[1]


@pytest.mark.parametrize(
    ("definition", "body", "inputs", "message"),
    [
        (steps, "y = my.Op(x)", "float[n] x", "needs the attribute 'gain'"),
        (steps, "y = my.Op <gain = 1.0, other = 1> (x)", "float[n] x", "'other' is not supported"),
        (steps, "y = my.Op <gain = 1.0> (x)", "double[n] x", "but is given float64"),
        (steps, "y = my.Op <gain = 1.0> (x, x)", "float[n] x", "does not fit|too few"),
        (in_place, "y = my.Op(x)", "float[n] x", "cannot write to its input"),
        (lambda x: 3, "y = my.Op(x)", "float[n] x", "gave no tensor for output 0"),
    ],
)
def test_a_misfit_names_the_node(register, definition, body, inputs, message):
    register("my.Op", definition)
    with pytest.raises(tw.Error, match=f"Op node 'y'.*({message})"):
        tw.compile(model(body, inputs=inputs))


def test_a_definition_must_be_a_function():
    with pytest.raises(tw.Error, match="expected a PrimFunc"):
        tw.register_operator("my.Op", "Relu")
