"""Small models with the structure of real ones."""

import numpy as np

from tests.graph.models import Net, assert_close, reference


def cnn(symbolic=False):
    net = Net()
    x = net.input((2, 3, 14, 14), ["batch", 3, 14, 14] if symbolic else None)
    x = net.Relu(net.Conv(x, net.random(12, 3, 3, 3), net.random(12), pads=[1] * 4))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.Relu(net.Add(x, net.Conv(x, net.random(12, 12, 3, 3), pads=[1] * 4)))
    x = net.Flatten(net.GlobalAveragePool(x))
    return net.model(net.Gemm(x, net.random(10, 12), net.random(10), transB=1)), net.feeds


def transformer(symbolic=False):
    net = Net()
    ids = net.input(net.rng.integers(0, 50, (2, 7)), ["batch", "tokens"] if symbolic else None)
    x = net.Gather(net.random(50, 16), ids)

    def heads(perm):
        projected = net.Add(net.MatMul(x, net.random(16, 16)), net.random(16))
        return net.Transpose(net.Reshape(projected, [0, 0, 2, 8]), perm=perm)

    scores = net.Mul(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 0.3)
    mixed = net.MatMul(net.Softmax(scores), heads([0, 2, 1, 3]))
    mixed = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 16])
    x = net.LayerNormalization(net.Add(x, mixed), net.random(16), net.random(16))
    return net.model(net.Erf(net.MatMul(x, net.random(16, 24)))), net.feeds


def dense(rows="rows"):
    net = Net()
    x = net.input((37, 48), [rows, 48])
    return net.model(net.Relu(net.MatMul(x, net.random(48, 40)))), net.feeds


def resized(feeds, *leading):
    """The feeds, repeated or cut to other leading extents."""
    return {name: np.resize(x, (*leading, *x.shape[len(leading) :])) for name, x in feeds.items()}


def assert_runs_like_the_reference(compiled, model, feeds):
    assert_close(compiled.run(feeds).values(), reference(model, feeds), 1e-4)
