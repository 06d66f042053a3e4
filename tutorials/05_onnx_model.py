"""Letting the tuner write the schedules: tune, compile, save, load and run an ONNX model.

python tutorials/05_onnx_model.py [SECONDS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw

# Two dense layers, for any number of rows. A real model would come from an exporter.
MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
perceptron (float[rows, 256] x) => (float[rows, 64] y) {
    hidden = MatMul(x, w1)
    active = Relu(hidden)
    y = MatMul(active, w2)
}
"""
SHAPES = {"x": (32, 256)}  # leave these out of `compile`, and the result takes any number of rows


def write_model(path, **weights):
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    onnx.save(model, path)


def main(folder, budget=5.0):
    rng = np.random.default_rng(0)
    x, w1, w2 = (rng.standard_normal(s, "float32") for s in ((32, 256), (256, 512), (512, 64)))
    expected = np.maximum(x @ w1, 0) @ w2
    source, database, module = folder / "model.onnx", folder / "tuning.db", folder / "model.twm"
    write_model(source, w1=w1, w2=w2)

    # Tuning measures schedules for each kernel and keeps them in the database. Tuning again goes
    # on from there. Without `database`, the records go to a database that all your models share.
    print(tw.tune(source, SHAPES, budget=budget, database=database))

    # Compiling measures nothing: a kernel gets its best record, or else a default schedule.
    tw.compile(source, SHAPES, database=database).save(module)

    # The module file holds machine code and weights. Loading it needs neither ONNX nor the tuner.
    model = tw.load(module)
    np.testing.assert_allclose(model.run({"x": x})["y"], expected, atol=1e-2)

    seconds = np.min([model.profile({"x": x}) for _ in range(20)], axis=0)
    for step, taken in zip(model.info.steps, seconds, strict=True):
        print(f"==> {step.kernel}: {taken * 1e6:.0f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(float, sys.argv[1:]))
