"""Local functions, and the limits on what a model may expand to."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.graph.models import assert_matches
from tilewright.errors import ModelError
from tilewright.relay_import import import_model
from tilewright.relay_import.nodes import MOST_NESTING

HEADER = '<ir_version: 10, opset_import: ["" : 18, "my" : 1]>'
X = {"x": np.float32([[-1, 2, -3], [4, -5, 6]])}


def model(nodes, *functions):
    about = '<domain: "my", opset_import: ["" : 18, "my" : 1]>'
    bodies = "".join(f"{about} {function}" for function in functions)
    graph = f"main (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}"
    return onnx.parser.parse_model(f"{HEADER} {graph} {bodies}")


def test_nested_functions_with_attributes_defaults_and_omitted_inputs():
    nested = model(
        "t = my.Outer<slope = 0.5>(x) y = my.Outer(t)",
        "Inner <alpha> (x, low) => (y, unused) "
        "{ t = LeakyRelu<alpha: float = @alpha>(x) y = Clip(t, low) unused = Neg(x) }",
        "Outer <slope: float = 0.25> (x) => (y) { t, u = my.Inner<alpha: float = @slope>(x) "
        "y = Add(t, x) }",
    )
    program = assert_matches(nested, X)
    assert {name for step in program.steps for name in step.sources} == {"t", "y"}


def test_an_attribute_that_the_caller_omits_takes_the_operator_s_default():
    body = "F <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"
    assert_matches(model("y = my.F(x)", body), X)


def test_overloads():
    both = model(
        "t = my.F:neg(x) y = my.F(t)", "F (x) => (y) { y = Relu(x) }", "F (x) => (y) { y = Neg(x) }"
    )
    both.functions[1].overload = "neg"
    np.testing.assert_array_equal(tw.compile(both).run(X)["y"], np.maximum(-X["x"], 0))


def chain(count, body):
    links = [f"F{n} (x) => (y) {{ {body.format(f'my.F{n + 1}')} }}" for n in range(count)]
    return model("y = my.F0(x)", *links, f"F{count} (x) => (y) {{ y = Neg(x) }}")


def test_nesting_up_to_the_limit():
    assert len(import_model(chain(MOST_NESTING - 1, "y = {0}(x)")).values()) == 2


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            model(
                "y = my.F(x)",
                "F (x) => (y) { y = my.G(x) }",
                "G (x) => (y) { z = my.F(x) y = Neg(z) }",
            ),
            "F node 'z': functions cannot be recursive, but F -> G -> F is",
        ),
        (chain(2000, "y = {0}(x)"), r"F\d+ node 'y': graphs and functions nest over 30 deep"),
        (chain(25, "t = {0}(x) y = {0}(t)"), "node 'y': the model expands to over 1,000,000 nodes"),
        (
            model("t = my.F(x) y = my.F(t)", "F (x) => (y) { y = my.Odd(x) }"),
            r"my.Odd \(2\)",
        ),
        (
            model("y = my.F<size = 1>(x)", "F (x) => (y) { y = Neg(x) }"),
            "the attribute 'size'",
        ),
        (
            model("y = my.F(x)", "F (x) => (z) { z = Softmax<axis = 5>(x) }"),
            "F node 'y': Softmax node 'z': there is no axis 5",
        ),
    ],
    ids=["recursive", "deep", "exploding", "unsupported", "attribute", "faulty"],
)
def test_refusals(bad, message):
    with pytest.raises(ModelError, match=message):
        import_model(bad)


@pytest.mark.parametrize("depth", [MOST_NESTING + 1, 400])
def test_subgraphs_that_nest_too_deep(tmp_path, depth):
    nested = model("y = Neg(x)")
    graph = nested.graph
    for _ in range(depth):
        graph = graph.node[0].attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        graph.node.add(op_type="Loop", input=["x"], output=["y"])
    with pytest.raises(ModelError, match="Loop node 'y': graphs and functions nest over 30 deep"):
        import_model(nested)
    (tmp_path / "nested.onnx").write_bytes(nested.SerializeToString())
    with pytest.raises(ModelError, match=r"nests? over 30 deep"):
        import_model(tmp_path / "nested.onnx")
