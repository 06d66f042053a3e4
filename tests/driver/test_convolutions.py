"""Convolutions that take Winograd's algorithm must be right, and use every thread."""

import numpy as np
import pytest

from tests.graph.models import Net, assert_close, reference
from tilewright.driver.compiling import prepare
from tilewright.lower.nests import nests
from tilewright.tir import Block, LoopKind

ENDINGS = {
    "a layer": lambda net, x: net.Conv(x, net.random(2, 32, 1, 1)),
    "flattening": lambda net, x: net.Flatten(x),
    "a shuffle of pixels": lambda net, x: net.DepthToSpace(x, blocksize=2),
}


def assert_right_and_shared(net, output):
    compilation = prepare(model := net.model(output), threads=2)
    chosen = [x for x in compilation.selections.values() if "winograd" in x.kernel.variant]
    assert len(chosen) == 1
    for _, loops in nests(chosen[0].schedule.func.body, Block):
        assert not loops or loops[0].kind is LoopKind.PARALLEL
    assert_close(compilation.model().run(net.feeds).values(), reference(model, net.feeds), 1e-5)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("batch", "side"), [(8, 28), (1, 64)])
def test_threads_share_the_tiles_whatever_follows(batch, side, ending):
    net = Net()
    x = net.Conv(net.input((batch, 3, side, side)), net.random(64, 3, 1, 1))
    y = net.Relu(net.Conv(x, net.random(32, 64, 3, 3), pads=[1] * 4))
    assert_right_and_shared(net, ENDINGS[ending](net, y))


@pytest.mark.parametrize("batch", [2, "n"])
@pytest.mark.parametrize(
    ("dilations", "pads"), [([2, 2], [2] * 4), ([3, 1], [0, 1, 4, 0]), ([4, 5], [0] * 4)]
)
def test_a_dilated_convolution_is_done_in_phases(batch, dilations, pads):
    net = Net()
    cells = np.random.default_rng(0).normal(size=(2, 32, 37, 46)).astype("float32")
    x = net.input(cells, [batch, *cells.shape[1:]])
    y = net.Conv(x, net.random(40, 32, 3, 3), net.random(40), dilations=dilations, pads=pads)
    assert_right_and_shared(net, net.Relu(y))
