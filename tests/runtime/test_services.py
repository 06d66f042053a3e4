import numpy as np
import pytest

import tilewright as tw
from tests.graph.models import Net
from tests.runtime.stateful import renamed
from tilewright.errors import ArgumentError

X = np.arange(36, dtype="float32").reshape(6, 6)


@pytest.fixture(scope="module")
def model():
    net = Net()
    x = net.input(X, ["rows", "columns"])
    turned, negated = net.Transpose(x), net.Neg(x)
    return tw.compile(renamed(net.model(turned, negated), x=x, turned=turned, negated=negated))


def test_outputs_are_written_into_the_callers_arrays(model):
    unaligned = np.frombuffer(bytearray(X.nbytes + 1), "float32", offset=1).reshape(X.shape)
    for given in (np.empty_like(X), np.empty((6, 12), "float32")[:, ::2], unaligned):
        results = model.run({"x": X}, outputs={"turned": given})
        assert list(results) == ["turned", "negated"] and results["turned"] is given
        np.testing.assert_equal(results, {"turned": X.T, "negated": -X})


def test_an_output_may_be_an_input(model):
    x = X.copy()
    np.testing.assert_equal(model.run({"x": x}, {"turned": x}), {"turned": X.T, "negated": -X})
    np.testing.assert_equal(x, X.T)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"y": X.copy()}, "'y' is not an output"),
        ({"turned": X[:5].copy()}, r"has shape \(6, 6\), not \(5, 6\)"),
        ({"turned": X.astype("float64")}, "must have dtype"),
        ({"turned": np.broadcast_to(X, X.shape)}, "read-only"),
        (dict.fromkeys(["turned", "negated"], X.copy()), "must not overlap"),
        ([X], "dict"),
    ],
)
def test_wrong_outputs(model, outputs, message):
    with pytest.raises(ArgumentError, match=message):
        model.run({"x": X}, outputs)


def test_futures_give_results_and_errors(model):
    inputs, futures = {}, []
    for scale in range(20):
        inputs["x"] = X * scale
        futures.append(model.run_async(inputs))
    for scale, future in enumerate(futures):
        np.testing.assert_equal(future.result()["negated"], X * -scale)
    assert isinstance(model.run_async({}).exception(), ArgumentError)
    given = np.empty_like(X)
    assert model.run_async({"x": X}, {"turned": given}).result()["turned"] is given
