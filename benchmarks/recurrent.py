"""A stack of bidirectional LSTMs, with the transposes that exporters put between them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

STEPS, DEPTH, WIDTH, LAYERS = 100, 128, 256, 2


def write_lstm(path):
    """Write the model, which takes any length and batch, and return inputs for it."""
    rng, lines, weights = np.random.default_rng(0), [], {}
    attributes = f'direction = "bidirectional", hidden_size = {WIDTH}'
    for i, depth in enumerate([DEPTH, *[2 * WIDTH] * (LAYERS - 1)]):
        lines += [
            f"y{i} = LSTM<{attributes}>(x{i}, w{i}, r{i}, b{i})",
            f"t{i} = Transpose<perm = [0, 2, 1, 3]>(y{i})",
            f"x{i + 1} = Reshape(t{i}, joined)",
        ]
        shapes = (2, 4 * WIDTH, depth), (2, 4 * WIDTH, WIDTH), (2, 8 * WIDTH)
        for name, shape in zip("wrb", shapes, strict=True):
            weights[f"{name}{i}"] = (rng.uniform(-1, 1, shape) / WIDTH**0.5).astype("float32")
    signature = f"(float[steps, batch, {DEPTH}] x0) => (float[steps, batch, {2 * WIDTH}] x{LAYERS})"
    graph = parser.parse_graph(f"lstm {signature} {{ {' '.join(lines)} }}")
    for name, array in (weights | {"joined": np.array([0, 0, -1])}).items():
        graph.initializer.append(numpy_helper.from_array(array, name))
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return {"x0": rng.standard_normal((STEPS, 1, DEPTH), "float32")}
