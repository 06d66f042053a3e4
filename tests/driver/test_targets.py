"""Each instruction set gets tiles of its own, whichever one this machine has."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.graph.models import Net, assert_close, reference
from tilewright.driver.compiling import prepare

# A full-width multiply-add, and an access to the stack of a whole vector.
INSTRUCTIONS = {
    "x86-64-v3": (r"vfmadd\w+ps.*%ymm\d+$", r"%ymm.*\(%r[sb]p\)|mov[au]ps.*\(%r[sb]p\)"),
    "x86-64-v4": (r"vfmadd\w+ps.*%zmm\d+$", r"%zmm.*\(%r[sb]p\)|mov[au]ps.*\(%r[sb]p\)"),
    "aarch64": (r"fmla\s+v\d+\.4s", r"\b(ld|st)[rp]\s+q\d+.*\[sp"),
}


def dense(net):
    return net.Relu(net.MatMul(net.input((96, 256)), net.random(256, 192)))


def strided_convolution(net):
    x = net.Conv(net.input((1, 16, 28, 28)), net.random(64, 16, 1, 1))
    return net.Conv(net.Relu(x), net.random(96, 64, 3, 3), pads=[1] * 4, strides=[2, 2])


def winograd_convolution(net):
    return net.Conv(net.input((1, 64, 24, 24)), net.random(96, 64, 3, 3), pads=[1] * 4)


def attention(net):
    q, k, v = (net.input((2, 50, 48)) for _ in range(3))
    return net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)


def normalized_gelu(net):
    x = net.LayerNormalization(net.input((9, 77)), net.random(77), net.random(77))
    return net.Mul(net.Tanh(x), net.Erf(x))


def innermost_loops(assembly):
    """The runs of instructions that end in a jump to their own label."""
    for label, body in re.findall(r"^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)+)", assembly, re.MULTILINE):
        if jump := re.search(rf"\s{re.escape(label)}$", body, re.MULTILINE):
            yield body[: jump.start()]


@pytest.mark.parametrize("target", INSTRUCTIONS)
@pytest.mark.parametrize("layer", [dense, strided_convolution, winograd_convolution, attention])
def test_inner_loops_use_full_vectors_and_spill_nothing(target, layer):
    net = Net()
    assembly = prepare(net.model(layer(net)), target=target, threads=2).native.assembly()
    multiply_add, spill = (re.compile(text, re.MULTILINE) for text in INSTRUCTIONS[target])
    products = [
        x
        for x in innermost_loops(assembly)
        if not re.search(r"v?(add|sub|max)ps|f(add|sub|max)", x)
    ]
    busiest = max(products, key=lambda loop: len(multiply_add.findall(loop)))
    assert len(multiply_add.findall(busiest)) >= 8
    assert not spill.search(busiest), busiest


def all_layers():
    net = Net()
    layers = [dense, strided_convolution, winograd_convolution, attention, normalized_gelu]
    return net.model(*(layer(net) for layer in layers)), net.feeds


@pytest.mark.parametrize("target", tw.target.NAMED)
def test_narrower_instruction_sets_give_right_results(target):
    if missing := tw.target.host().lacks(tw.target.resolve(target)):
        pytest.skip(f"this machine lacks {missing}")
    model, feeds = all_layers()
    assert_close(
        tw.compile(model, target=target).run(feeds).values(), reference(model, feeds), 1e-4
    )


RUN_MODULE = """
import sys, numpy, tilewright
outputs = tilewright.load(sys.argv[1], threads=3).run(dict(numpy.load(sys.argv[2])))
numpy.savez(sys.argv[3], *outputs.values())
"""


@pytest.mark.skipif("TILEWRIGHT_AARCH64_PYTHON" not in os.environ, reason="needs an AArch64 Python")
def test_cross_compiled_module_runs_on_aarch64(tmp_path):
    model, feeds = all_layers()
    files = [tmp_path / name for name in ("model.twm", "inputs.npz", "outputs.npz")]
    tw.compile(model, target="aarch64", threads=3).save(files[0])
    np.savez(files[1], **feeds)
    environment = {**os.environ, "PYTHONPATH": str(Path(tw.__file__).parent.parent)}
    command = [os.environ["TILEWRIGHT_AARCH64_PYTHON"], "-c", RUN_MODULE, *files]
    subprocess.run(command, env=environment, check=True)
    assert_close(np.load(files[2]).values(), reference(model, feeds), 1e-4)


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_symbolic_kernels_need_no_bounds_checks(threads):
    net = Net()
    x = net.input((2, 40, 96), ["batch", "length", 96])
    for width in (1152, 96):
        x = net.LayerNormalization(
            net.MatMul(x, net.random(96 if width > 96 else 1152, width)), net.random(width)
        )
    x = net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x)
    for kernel in prepare(net.model(x), threads=threads).lowered.values():
        assert "out of range" not in kernel.script()
