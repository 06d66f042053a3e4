"""Tuning a model in earnest: resuming, other sizes, sharing records, and the report.

python tutorials/08_tune_a_model.py [SECONDS]

The report needs Tilewright's extra `report`.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw

MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
network (float[1, 16, side, side] x) => (float[] y) {
    wide = Conv<pads = [1, 1, 1, 1]>(x, first)
    active = Relu(wide)
    y = Conv<strides = [2, 2]>(active, second)
}
"""


def write_model(path):
    model, rng = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, shape in {"first": (32, 16, 3, 3), "second": (24, 32, 3, 3)}.items():
        weights = rng.standard_normal(shape, "float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)


def origins(model):
    """How many kernel calls are tuned, borrowed from a similar kernel, or left at the default."""
    return dict(Counter(step.origin for step in model.info.steps))


def main(folder, budget=10.0):
    write_model(source := folder / "network.onnx")
    database, shapes = folder / "tuning.db", {"x": (1, 16, 28, 28)}

    # Each measurement is stored as it is made. So after Ctrl-C, a crash or too short a budget,
    # the same call goes on from where the last one stopped.
    for _ in range(2):
        print(tw.tune(source, shapes, budget / 2, database))
    tuned = tw.compile(source, shapes, database)
    print("==> at the size that was tuned:", origins(tuned))

    # The tuner has checked that the outputs are those of the untuned model. So can we.
    x = np.random.default_rng(1).standard_normal(shapes["x"], "float32")
    untuned = tw.compile(source, shapes)
    np.testing.assert_allclose(tuned.run({"x": x})["y"], untuned.run({"x": x})["y"], atol=0.1)

    # Another size was never measured, but its kernels can follow what their relatives decided.
    print("==> at another:", origins(tw.compile(source, {"x": (1, 16, 32, 32)}, database)))

    # Records travel as JSON Lines. They are used on any machine with the same kind of CPU.
    tw.tuner.export_records(folder / "records.jsonl", database)
    tw.tuner.import_records(folder / "records.jsonl", folder / "colleague.db")
    assert origins(tw.compile(source, shapes, folder / "colleague.db")) == origins(tuned)

    # `tilewright report` does the same from the command line.
    tw.tuner.write_report(page := folder / "report.html", database)
    print(f"==> a report of {page.stat().st_size // 1000} kB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(float, sys.argv[1:]))
