"""Giving a model an operator of your own, and replacing one that it already has.

python tutorials/10_custom_operator.py
"""

import ctypes
import ctypes.util

import numpy as np
import onnx

import tilewright as tw
from tilewright import te
from tilewright.script import tir as T

# `Decay` and `CubeRoot` are in no standard. `Squash` is a function that the model itself defines.
MODEL = """
<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
smooth (float[rows, steps] x) => (float[rows, steps] y) {
    trend = com.example.Decay <rate = 0.75> (x)
    root = com.example.CubeRoot(trend)
    y = com.example.Squash(root)
}
<domain: "com.example", opset_import: ["" : 21]>
Squash (x) => (y) {
    size = Abs(x)
    one = Constant <value_float = 1.0> ()
    divisor = Add(size, one)
    y = Div(x, divisor)
}
"""


# A TIR function takes the node's inputs, and then its outputs. The sizes come from the inputs'
# shapes, and the scalar `rate` from the attribute of that name. The block says that rows are
# independent, so the default schedule shares them among the threads.
@T.prim_func
def decay(X: T.Buffer(("m", "n"), "float32"), Y: T.Buffer(("m", "n"), "float32"), rate: T.float32):
    for i in range(X.shape[0]):
        with T.block("row"):
            row = T.axis.remap("S", [i])
            level = T.float32(0)
            for j in range(X.shape[1]):
                level = rate * level + (1 - rate) * X[row, j]
                Y[row, j] = level


# A Python function sees each input's shape and dtype. This one calls C for each cell.
def cube_root(x):
    return te.compute(x.shape, lambda *at: te.call_extern("float32", "cbrtf", x[at]), "root")


# It may also return a function that you have scheduled yourself, which is then left as it is.
def squash(x):
    y = te.compute(x.shape, lambda i, j: x[i, j] / (te.abs(x[i, j]) + 1), "squash")
    sch = tw.Schedule(te.create_prim_func([x, y]))
    rows, columns = sch.get_loops(sch.get_block("squash"))
    sch.parallel(rows)
    sch.vectorize(columns)
    return sch.mod


def expected(x):
    trend, level = np.empty_like(x), 0
    for step in range(x.shape[1]):
        trend[:, step] = level = 0.75 * level + 0.25 * x[:, step]
    root = np.cbrt(trend)
    return root / (np.abs(root) + 1)


def run(model, x, title):
    compiled = tw.compile(model)
    np.testing.assert_allclose(compiled.run({"x": x})["y"], expected(x), atol=1e-4)
    print(f"==> {title}:", ", ".join(step.kernel for step in compiled.info.steps))


def main():
    model = onnx.parser.parse_model(MODEL)
    x = np.random.default_rng(0).uniform(1, 2, (5, 300)).astype("float32")
    try:
        tw.compile(model)
    except tw.Error as error:
        print(f"==> At first: {error}")

    # An external call finds the symbols of libraries that are loaded globally.
    ctypes.CDLL(ctypes.util.find_library("m"), ctypes.RTLD_GLOBAL)
    tw.register_operator("com.example.Decay", decay)
    tw.register_operator("com.example.CubeRoot", cube_root)
    run(model, x, "With two operators of ours")

    # A registered name goes before a local function, and before a built-in operator such as "Abs".
    tw.register_operator("com.example.Squash", squash)
    run(model, x, "With the model's function replaced")


if __name__ == "__main__":
    main()
