"""Random points of the search spaces of odd-shaped kernels, against the unscheduled kernels."""

import json

import numpy as np

import tilewright as tw
from tests.graph.models import Net
from tests.helpers import random_array
from tilewright.driver.workload import load_workload
from tilewright.runtime.arrays import agree
from tilewright.target import host
from tilewright.tir import Var
from tilewright.tuner.candidates import derive
from tilewright.tuner.features import WIDTH
from tilewright.tuner.task import packed


def _size(net, most):
    return int(net.rng.integers(1, most + 1))


def _input(net, *shape, free=0):
    """An input whose axis `free` is sometimes symbolic."""
    symbolic = net.rng.random() < 0.3
    return net.input(shape, ["n" if symbolic and i == free else n for i, n in enumerate(shape)])


def _image(net, channels):
    return _input(net, _size(net, 2), channels, 2 + _size(net, 15), 2 + _size(net, 15))


def _window(net):
    size = int(net.rng.choice([1, 3, 3]))
    return {"kernel_shape": [size] * 2, "strides": [_size(net, 2)] * 2, "pads": [size // 2] * 4}


def dense(net):
    rows, depth, width = _size(net, 70), _size(net, 300), _size(net, 130)
    x = net.MatMul(_input(net, rows, depth), net.random(depth, width))
    return net.Relu(net.Add(x, net.random(width)))


def sliced_weights(net):
    rows, depth, width = _size(net, 20), _size(net, 40), 1 + _size(net, 40)
    x = net.MatMul(_input(net, rows, depth), net.random(depth, width))
    return net.Slice(x, [1], [width], [1], [2])


def conv(net):
    before, after, window = _size(net, 100), _size(net, 70), _window(net)
    weights = net.random(after, before, *window["kernel_shape"])
    return net.Relu(net.Conv(_image(net, before), weights, net.random(after), **window))


def depthwise(net):
    channels, window = _size(net, 50), _window(net)
    weights = net.random(channels, 1, *window["kernel_shape"])
    return net.Conv(_image(net, channels), weights, group=channels, **window)


def pool(net):
    kind = net.rng.choice(["MaxPool", "AveragePool"])
    return net.node(kind, _image(net, _size(net, 40)), **_window(net))


def attention(net):
    shape = _size(net, 3), _size(net, 40), _size(net, 35)
    q, k, v = _input(net, *shape, free=1), net.input(shape), net.input(shape)
    return net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)


def softmax(net):
    return net.Softmax(_input(net, _size(net, 30), _size(net, 150), free=1), axis=_size(net, 2) - 1)


def layer_norm(net):
    width = 1 + _size(net, 150)
    return net.LayerNormalization(_input(net, _size(net, 30), width), net.random(width))


def recurrent(net):
    kind, gates = [("GRU", 3), ("LSTM", 4)][_size(net, 2) - 1]
    x, width = _input(net, 3, _size(net, 20), 4, free=1), 60 + _size(net, 80)
    weights = net.random(2, gates * width, 4), net.random(2, gates * width, width) / 8
    return net.node(kind, x, *weights, hidden_size=width, direction="bidirectional")


KINDS = [dense, sliced_weights, conv, depthwise, pool, attention, softmax, layer_norm, recurrent]


def check_space(kind, seed, points=2):
    net = Net(seed=seed)
    model = net.model(kind(net))
    typical = {name: x.shape for name, x in net.feeds.items()}
    for task in load_workload(model, None, host(), 2, typical).tasks:
        for kernel in task.kernels:
            _check_kernel(kernel, net.rng, points)


def _check_kernel(kernel, rng, points):
    typical = kernel.context.typical
    arguments = [
        typical(p)
        if isinstance(p, Var)
        else random_array(rng, tuple(map(typical, p.shape)), p.dtype)
        for p in kernel.func.params
    ]
    reference, expected = tw.build(kernel.func), [np.copy(x)[()] for x in arguments]
    reference(*expected)
    for _ in range(points):
        candidate = derive(kernel, {}, int(rng.integers(2**32)))
        assert len(candidate.features) == WIDTH
        decisions, trace = json.loads(json.dumps([candidate.decisions, candidate.trace]))
        assert derive(kernel, decisions).point == candidate.point
        sch = kernel.replay(trace)
        actual = [
            packed(np.copy(x)[()], sch.parameter_layouts.get(place, ()))
            for place, x in enumerate(arguments)
        ]
        tw.build(sch.func, threads=2)(*actual)
        for place, parameter in enumerate(reference.signatures["main"].parameters):
            if parameter.written:
                assert agree(actual[place], expected[place]), (kernel.variant, decisions)
