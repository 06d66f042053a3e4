"""Deploying to C: export a model, and call it from a program that has no Python.

python tutorials/11_deploy_to_c.py [TARGET]

With a target such as rpi4, it uses Debian's cross compiler and runs the program under qemu-user.
From a shell, the first two steps are: tilewright export digits.onnx -o FOLDER [--target rpi4]
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw

MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
digits (float[batch, 64] pixels) => (float[batch, 10] shares) {
    hidden = MatMul(pixels, w1)
    active = Relu(hidden)
    scores = MatMul(active, w2)
    shares = Softmax(scores)
}
"""

PROGRAM = r"""
#include <stdio.h>
#include "digits.h"

int main(void) {
    enum { BATCH = 3 };
    float pixels[BATCH * 64], shares[BATCH * 10];
    for (int i = 0; i < BATCH * 64; i++) pixels[i] = i % 17 / 16.0f;

    /* Opening checks the CPU and the weights. Every function gives 0, or says what went wrong. */
    digits_model *model;
    if (digits_open("digits.weights", 0, &model) || digits_run(model, BATCH, pixels, shares)) {
        fprintf(stderr, "%s\n", digits_error());
        return 1;
    }
    for (int i = 0; i < BATCH * 10; i++) printf("%.9g\n", shares[i]);
    digits_close(model);
}
"""


def main(folder, target="host"):
    rng = np.random.default_rng(0)
    w1, w2 = (rng.standard_normal(shape, "float32") / 4 for shape in ((64, 128), (128, 10)))
    source = onnx.parser.parse_model(MODEL)
    for name, weights in {"w1": w1, "w2": w2}.items():
        source.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))

    # Neither step needs a C toolchain. With shared=True, `export` calls one to link libdigits.so.
    model = tw.compile(source, target=target)
    header, code, _ = tw.export(model, folder, name="digits")

    # The header follows the signature. The batch stayed symbolic, so it is an argument.
    text = header.read_text()
    print("==> from digits.h:\n" + text[text.index("/* Call") : text.rindex("#ifdef")])

    machine = model.manifest.target.architecture
    if machine == tw.target.host().architecture:
        compiler, emulator = "cc", []
    else:
        compiler = f"{machine}-linux-gnu-gcc"
        emulator = [f"qemu-{machine}", "-cpu", "max"]
    if absent := [tool for tool in (compiler, *emulator[:1]) if not shutil.which(tool)]:
        print(f"To build and run the program, install {' and '.join(absent)}.")
        return

    # Linked statically, the program and digits.weights are all that a board needs.
    (folder / "main.c").write_text(PROGRAM)
    options = ["-lm", "-pthread", "-o", "main", *(["-static"] if emulator else [])]
    subprocess.run([compiler, "main.c", code, *options], cwd=folder, check=True)
    printed = subprocess.check_output([*emulator, "./main"], cwd=folder, text=True)

    pixels = (np.arange(3 * 64) % 17 / 16).reshape(3, 64)
    terms = np.exp(np.maximum(pixels @ w1, 0) @ w2)
    shares = np.array(printed.split(), float).reshape(3, 10)
    np.testing.assert_allclose(shares, terms / terms.sum(axis=1, keepdims=True), atol=1e-5)
    print(f"==> on {machine}, the C program agrees with NumPy: {shares.argmax(axis=1)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
