"""The nine classic networks that come with the onnx package, beside ONNX Runtime.

Every weight in those files is the same number, so a softmax at the end is flat whatever comes
before it. Its operand is therefore compared too, and two small networks also get random weights.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR

from tests.graph.models import assert_close, reference
from tilewright import onnx_backend

NAMES = """bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19
    zfnet512"""


def randomize(graph):
    rng = np.random.default_rng(0)
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        cells = rng.random(shape, "float32")
        if len(shape) > 1:
            cells = (cells - 0.5) * np.float32(np.sqrt(12 * max(1, shape[0]) / cells.size))
        else:
            cells += 0.5
        graph.initializer.append(numpy_helper.from_array(cells, node.output[0]))
        graph.node.remove(node)


@pytest.mark.parametrize(
    ("name", "weights"),
    [(name, "own") for name in NAMES.split()]
    + [(name, "random") for name in ("shufflenet", "squeezenet")],
)
def test_light_network(name, weights):
    model = onnx.load(Path(DATA_DIR) / "light" / f"light_{name}.onnx")
    constants = {tensor.name for tensor in model.graph.initializer}
    (image,) = (info.name for info in model.graph.input if info.name not in constants)
    if weights == "random":
        model.ir_version = 4
        randomize(model.graph)
    logits = [node.input[0] for node in model.graph.node if node.op_type == "Softmax"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in logits)
    feeds = {image: np.random.default_rng(1).random((1, 3, 224, 224), "float32")}
    assert_close(onnx_backend.prepare(model).run(feeds), reference(model, feeds), 1e-4)
