"""Compile a generated model of over 2 GB, and print the peak memory beside the model's size."""

import math
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import tilewright as tw

WIDTH, LAYERS, CLASSES = 4096, 28, 32003
ROWS = 256  # that are written at a time


def external(file, name, *shape):
    """Append a seeded tensor to the data file."""
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", "data"), ("offset", file.tell())):
        tensor.external_data.add(key=key, value=str(value))
    rng = np.random.default_rng(file.tell())
    for start in range(0, shape[0], ROWS):
        cells = rng.random((min(ROWS, shape[0] - start), *shape[1:]), np.float32) - 0.5
        (cells * math.sqrt(12 / math.prod(shape[1:]))).tofile(file)
    return tensor


def write(folder):
    """Dense layers, whose weights are transposed, scaled and packed at compile time."""
    nodes, tensors = [], []
    with (folder / "data").open("wb") as file:
        for n in range(LAYERS):
            tensors += [external(file, f"w{n}", WIDTH, WIDTH), external(file, f"s{n}", WIDTH)]
            nodes.append(helper.make_node("Gemm", [f"x{n}", f"w{n}"], [f"y{n}"], transB=1))
            nodes.append(helper.make_node("Mul", [f"y{n}", f"s{n}"], [f"x{n + 1}"]))
        tensors.append(external(file, "head", CLASSES, WIDTH))
    nodes.append(helper.make_node("Gemm", [f"x{LAYERS}", "head"], ["logits"], transB=1))
    x = helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, (8, WIDTH))
    graph = helper.make_graph(nodes, "large", [x], [onnx.ValueInfoProto(name="logits")], tensors)
    (folder / "model.onnx").write_bytes(helper.make_model(graph).SerializeToString())


def main():
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name))
        size, start = (folder / "data").stat().st_size, time.perf_counter()
        model = tw.compile(folder / "model.onnx")
        seconds = time.perf_counter() - start
        model.save(folder / "model.twm")
        logits = model.run({"x0": np.ones((8, WIDTH), "float32")})["logits"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    assert np.isfinite(logits).all() and logits.any()
    print("| Model, GB | Peak memory, GB | Times its size | Compile, s |\n|---|---|---|---|")
    print(f"| {size / 1e9:.2f} | {peak / 1e9:.2f} | {peak / size:.2f} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
