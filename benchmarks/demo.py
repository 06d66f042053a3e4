"""Files for `make demo`: `python -m benchmarks.demo NETWORK MODEL INPUTS`.

It writes a small residual network with seeded weights to NETWORK, and inputs for MODEL to INPUTS.
"""

import sys
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.layers import Layer
from tilewright.driver.workload import load_workload


def network():
    weights, body, x, width = {}, [], "x", 3

    def conv(name, source, inputs, outputs, stride):
        weights.update({f"{name}_w": (outputs, inputs, 3, 3), f"{name}_b": (outputs,)})
        attributes = f"pads = [1, 1, 1, 1], strides = [{stride}, {stride}]"
        body.append(f"{name} = Conv<{attributes}>({source}, {name}_w, {name}_b)")

    for n, channels in enumerate((32, 64, 128)):
        conv(f"down{n}", x, width, channels, stride=2)
        body.append(f"in{n} = Relu(down{n})")
        conv(f"mix{n}", f"in{n}", channels, channels, stride=1)
        body.append(f"sum{n} = Add(mix{n}, in{n}) out{n} = Relu(sum{n})")
        x, width = f"out{n}", channels
    weights["classes"] = (width, 10)
    body.append(f"mean = GlobalAveragePool({x}) flat = Flatten(mean) y = MatMul(flat, classes)")
    return Layer({"x": (1, 3, 160, 160)}, weights, " ".join(body))


if __name__ == "__main__":
    network().write(Path(sys.argv[1]))
    try:
        workload = load_workload(sys.argv[2], None, tw.target.host(), threads=1)
    except tw.Error as error:
        sys.exit(f"error: {error}")
    np.savez(sys.argv[3], **workload.sample_inputs())
