"""How compiling grows with a model, and what a call costs: `python -m benchmarks.scaling`."""

import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

import tilewright as tw
from benchmarks.layers import Layer


def transformer(layers, width=128, heads=4, length=64):
    weights, body = {}, [f"shape = Constant<value_ints = [{length}, {heads}, -1]>()"]
    body.append(f"flat = Constant<value_ints = [{length}, {width}]>() x0 = Identity(x)")
    for n in range(layers):
        weights |= {f"w{part}{n}": (width, width) for part in "qkvud"} | {f"scale{n}": (width,)}
        for part, order in zip("qkv", ("1, 0, 2", "1, 2, 0", "1, 0, 2"), strict=True):
            body.append(
                f"all{part}{n} = MatMul(x{n}, w{part}{n})"
                f" by{part}{n} = Reshape(all{part}{n}, shape)"
                f" {part}{n} = Transpose<perm = [{order}]>(by{part}{n})"
            )
        body.append(
            f"s{n} = MatMul(q{n}, k{n}) p{n} = Softmax(s{n}) a{n} = MatMul(p{n}, v{n})"
            f" t{n} = Transpose<perm = [1, 0, 2]>(a{n}) r{n} = Reshape(t{n}, flat)"
            f" u{n} = MatMul(r{n}, wu{n}) h{n} = Relu(u{n}) d{n} = MatMul(h{n}, wd{n})"
            f" e{n} = Add(d{n}, x{n}) x{n + 1} = LayerNormalization(e{n}, scale{n})"
        )
    return Layer({"x": (length, width)}, weights, f"{' '.join(body)} y = Identity(x{layers})")


def microseconds(call):
    return min(timeit.repeat(call, number=5000, repeat=15)) / 5000 * 1e6


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        Layer({"x": (1, 8)}, {}, "y = Relu(x)").write(path)
        inputs = dict(np.load(path.with_suffix(".npz")))
        ours, theirs = tw.compile(path), onnxruntime.InferenceSession(path)
        print(f"one operator, Tilewright: {microseconds(lambda: ours.run(inputs)):.1f} us")
        print(
            f"one operator, ONNX Runtime: {microseconds(lambda: theirs.run(None, inputs)):.1f} us"
        )
        for layers in (12, 120):
            transformer(layers).write(path)
            start = time.perf_counter()
            tw.compile(path)
            print(f"compiling {layers} layers: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
