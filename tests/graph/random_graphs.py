"""Seeded random networks that mix everything that the graph's passes look at."""

import math

import numpy as np

from tests.graph.models import Net


class RandomNet:
    """Grows a network layer by layer. Each layer takes a name and its shape, and gives both."""

    def __init__(self, seed):
        self.net = Net(seed=seed)
        self.rng = self.net.rng
        shape = tuple(self.pick([1, 2, 3, 4, 6]) for _ in range(self.pick([2, 3, 3, 4, 4])))
        dims = [f"n{axis}" if n > 1 and self.chance(0.25) else n for axis, n in enumerate(shape)]
        self.values = [(self.net.input(shape, dims), shape)]
        layers = [getattr(self, name) for name in dir(self) if name.startswith("layer_")]
        for _ in range(self.rng.integers(2, 12)):
            x, shape = self.values[-1] if self.chance(0.75) else self.pick(self.values)
            if (result := self.pick(layers)(x, shape)) and 0 < math.prod(result[1]) < 600:
                self.values.append(result)
        self.outputs = [x for x, _ in self.values[:-1] if self.chance(0.1)] + [self.values[-1][0]]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def axis(self, shape):
        return len(shape) - 1 if self.chance(0.5) else int(self.rng.integers(len(shape)))

    def operand(self, *shape):
        return self.net.random(*shape) if self.chance(0.8) else self.net.input(shape)

    def layer_unary(self, x, shape):
        return self.net.node(self.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Erf"]), x), shape

    def layer_broadcast(self, x, shape):
        other = [n if self.chance(0.5) else 1 for n in shape][self.rng.integers(len(shape) + 1) :]
        return self.net.node(self.pick(["Add", "Mul", "Sub"]), x, self.operand(*other)), shape

    def layer_residual(self, x, shape):
        other = self.pick([y for y, other in self.values if other == shape])
        return self.net.node(self.pick(["Add", "Mul", "Max"]), x, other), shape

    def layer_transpose(self, x, shape):
        perm = self.rng.permutation(len(shape)).tolist()
        return self.net.Transpose(x, perm=perm), tuple(shape[axis] for axis in perm)

    def layer_reshape(self, x, shape):
        rest, new = math.prod(shape), []
        for _ in range(self.rng.integers(1, 4)):
            new.append(self.pick([n for n in range(1, 13) if rest % n == 0]))
            rest //= new[-1]
        place = self.rng.integers(len(new) + 1)
        given, new = ([*new[:place], last, *new[place:]] for last in (-1, rest))
        return self.net.Reshape(x, given), tuple(new)

    def layer_slice(self, x, shape):
        axis, step = self.axis(shape), self.pick([1, 1, 2, -1])
        start, stop = self.pick(
            [(0, 2**62), (1, 99), (0, -1), (-2, 3)] if step > 0 else [(-1, -99)]
        )
        new = np.empty(shape).swapaxes(0, axis)[start:stop:step].swapaxes(0, axis).shape
        return self.net.Slice(x, [start], [stop], [axis], [step]), new

    def layer_concat(self, x, shape):
        axis = self.axis(shape)
        other = self.pick([y for y, other in self.values if other == shape])
        new = (*shape[:axis], shape[axis] * 2, *shape[axis + 1 :])
        return self.net.Concat(x, other, axis=axis), new

    def layer_pad(self, x, shape):
        pads = [int(self.chance(0.5) and axis % len(shape) > 1) for axis in range(2 * len(shape))]
        new = tuple(n + pads[axis] + pads[axis + len(shape)] for axis, n in enumerate(shape))
        return self.net.Pad(x, pads, mode=self.pick(["constant", "constant", "edge"])), new

    def layer_gather(self, x, shape):
        axis = self.axis(shape)
        indices = self.rng.integers(-shape[axis], shape[axis], self.pick([1, 1, 3]))
        given = self.net.input(indices) if self.chance(0.5) else indices
        new = (*shape[:axis], len(indices), *shape[axis + 1 :])
        return self.net.Gather(x, given, axis=axis), new

    def layer_reduce(self, x, shape):
        axes = sorted({self.axis(shape), self.axis(shape)})
        y = self.net.node(self.pick(["ReduceMean", "ReduceSum", "ReduceMax"]), x, axes)
        if self.chance(0.5):
            return self.net.Add(x, self.net.Tanh(y)), shape
        return y, tuple(1 if axis in axes else n for axis, n in enumerate(shape))

    def layer_normalize(self, x, shape):
        if self.chance(0.5):
            return self.net.Softmax(x, axis=self.axis(shape)), shape
        return self.net.LayerNormalization(x, self.operand(shape[-1]), epsilon=0.1), shape

    def layer_dense(self, x, shape):
        width = self.pick([1, 4, 6])
        y = self.net.MatMul(x, self.operand(shape[-1], width))
        return self.net.Add(y, self.operand(width)), (*shape[:-1], width)

    def layer_attention(self, x, shape):
        keys = self.net.Transpose(x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
        scores = self.net.MatMul(self.net.Mul(x, 0.3), keys)
        if self.chance(0.5):
            scores = self.net.Add(scores, self.operand(shape[-2]))
        return self.net.MatMul(self.net.Softmax(scores), x), shape

    def window(self, shape):
        size, stride = self.pick([1, 3, 3]), self.pick([1, 1, 2])
        rank = len(shape) - 2
        attrs = {"kernel_shape": [size] * rank, "strides": [stride] * rank}
        return attrs | {"pads": [size // 2] * rank * 2}, [-(-n // stride) for n in shape[2:]]

    def layer_conv(self, x, shape):
        if len(shape) < 3:
            return None
        attrs, places = self.window(shape)
        group = self.pick([1, 1, *(n for n in (2, shape[1]) if shape[1] % n == 0)])
        channels = group * self.pick([1, 2, 3])
        weights = self.operand(channels, shape[1] // group, *attrs["kernel_shape"])
        y = self.net.Conv(x, weights, self.operand(channels), group=group, **attrs)
        return y, (shape[0], channels, *places)

    layer_another_conv = layer_conv

    def layer_pool(self, x, shape):
        if len(shape) < 3:
            return None
        attrs, places = self.window(shape)
        return self.net.node(self.pick(["MaxPool", "AveragePool"]), x, **attrs), (
            *shape[:2],
            *places,
        )
