"""The standard backend interface. The node suite and the light networks run through it too."""

import numpy as np
import pytest
from onnx import helper

from tests.graph.models import Net
from tilewright import onnx_backend
from tilewright.errors import ArgumentError


def test_inputs_and_outputs_by_position_or_by_name():
    net = Net()
    x = net.input((2, 3))
    y = net.Neg(x)
    model, array = onnx_backend.prepare(net.model(y, x, y), threads=1), net.feeds[x]
    for inputs in (array, [array], net.feeds):
        outputs = model.run(inputs)
        np.testing.assert_array_equal(list(outputs), [-array, array, -array])
        np.testing.assert_array_equal(outputs[y], -array)
    with pytest.raises(ArgumentError, match=r"the inputs are \['input0'\], but 2 were given"):
        model.run([array, array])


def test_one_node_at_an_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 5), "float32")
    assert onnx_backend.run_node(node, [x])[0][0, 0, 0] == np.float32(0.2)
    assert onnx_backend.run_node(node, [x], opset_version=11)[0][0, 0, 0] == np.float32(0.1)


def test_what_is_compatible():
    net = Net()
    x = net.input((2,))
    good, bad = net.model(net.Neg(x)), net.model(net.Odd(x))
    verdicts = [onnx_backend.is_compatible(*given) for given in ([good], [bad], [good, "CUDA"])]
    assert verdicts == [True, False, False]
    with pytest.raises(ArgumentError, match="not 'CUDA:1'"):
        onnx_backend.prepare(good, "CUDA:1")
