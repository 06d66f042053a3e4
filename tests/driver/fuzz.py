"""Seeded random models, compiled and compared with ONNX Runtime.

python -m tests.driver.fuzz --count 5000 [--first SEED] [--target T] [--show]

A model grows node by node. ONNX Runtime evaluates each as it is added, which gives its shape and
dtype, and rejects those that make no sense.
"""

import argparse
import traceback
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx

import tilewright as tw
from tests.driver.random_layers import DTYPES, LAYERS, Unfit, need
from tests.graph.models import Net, reference

MOST_CELLS = 6000
LARGEST = 2000  # of a value that is exact, and so has no error to magnify
LARGEST_INEXACT = 60
TOLERANCE = 1e-4


@dataclass(eq=False)
class Value:
    name: str
    array: np.ndarray
    exact: bool  # whether it is the same however the arithmetic is ordered

    shape = property(lambda self: self.array.shape)
    ndim = property(lambda self: self.array.ndim)
    dtype = property(lambda self: self.array.dtype)


def run_reference(model, feeds):
    try:
        return reference(model, feeds)
    except Exception as error:  # its errors share no base class
        raise Unfit from error


def magnitude(array):
    return float(np.abs(array.astype("float64")).max(initial=0))


def has_few_digits(array):
    steps = array.astype("float64") * (16 if array.dtype == "float16" else 256)
    return (
        magnitude(steps) <= (1024 if array.dtype == "float16" else 2**20) and not (steps % 1).any()
    )


class RandomModel:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick([11, 13, 17, 18, 19, 21, 22, 22])
        self.net, self.symbolic = Net(self.opset), self.chance(0.35)
        self.may_be_empty = self.chance(0.12)
        shape = [self.extent() for _ in range(self.pick([0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5]))]
        while np.prod(shape) > MOST_CELLS / 3:
            shape[np.argmax(shape)] //= 3
        if shape and self.may_be_empty and self.chance(0.5):
            shape[self.integer(0, len(shape) - 1)] = 0
        self.open_axes = [axis for axis in range(len(shape)) if self.symbolic and self.chance(0.5)]
        dims = [f"n{axis}" if axis in self.open_axes else n for axis, n in enumerate(shape)]
        cells = self.cells(shape, self.pick(DTYPES))
        folded = not self.symbolic and self.chance(0.1)
        name = self.net.constant(cells) if folded else self.net.input(cells, dims)
        self.values, self.scale = [Value(name, cells, exact=True)], 1.0
        wanted = self.integer(2, 6)
        for _ in range(wanted * 20):
            if len(self.values) <= wanted:
                self.grow()
        self.outputs = [x for x in self.values[1:-1] if self.chance(0.2)] + self.values[-1:]
        self.model = self.net.model(*(x.name for x in self.outputs))

    def grow(self):
        net, build = self.net, self.pick(LAYERS)
        lists = [net.nodes, net.inputs, net.constants]
        lengths, feeds = [*map(len, lists)], dict(net.feeds)
        x = self.values[-1] if self.chance(0.85) else self.pick(self.values)
        try:
            need(build.takes_empty or not self.may_be_empty)
            self.values.append(build(self, x))
        except Unfit:
            net.feeds = feeds
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def integer(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def extent(self):
        return self.pick([1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 9, 16, 17, 40, 70])

    def axis(self, x):
        return -1 if self.chance(0.3) else self.integer(-x.ndim, x.ndim - 1)

    def cells(self, shape, dtype):
        """Quarters or small integers, whose sums and products are exact."""
        kind = np.dtype(dtype).kind
        numbers = self.rng.integers(-6 * (kind in "if"), 2 if kind == "b" else 7, shape)
        return np.asarray(numbers / 4 if kind == "f" else numbers).astype(dtype)

    def given(self, array, fed):
        array = np.asarray(array)
        return Value(self.net.input(array) if fed else self.net.constant(array), array, exact=True)

    def constant(self, array):
        return self.given(array, fed=False)

    def operand(self, shape, dtype):
        return self.given(self.cells(shape, dtype), fed=self.chance(0.35))

    def parameter(self, numbers):
        """Axes, bounds or extents, which now and then arrive at run time."""
        return self.given(
            np.asarray(numbers, getattr(numbers, "dtype", "int64")), self.chance(0.08)
        )

    def node(self, op_type, *operands, outputs=1, exact=True, **attrs):
        """Add a node. A list among the operands is a parameter, and an array is data."""
        operands = [self.parameter(x) if isinstance(x, list) else x for x in operands]
        operands = [
            self.given(x, self.chance(0.3)) if isinstance(x, np.ndarray) else x for x in operands
        ]
        alone = Net(self.opset)
        fed = [alone.input(x.array) if x else "" for x in operands]
        names = np.atleast_1d(alone.node(op_type, *fed, outputs=outputs, **attrs)).tolist()
        arrays = run_reference(alone.model(*names), alone.feeds)
        exact = exact and all(x.exact for x in operands if x)
        names = self.net.node(
            op_type, *(x.name if x else "" for x in operands), outputs=outputs, **attrs
        )
        results = [
            self.result(name, array, exact)
            for name, array in zip(np.atleast_1d(names).tolist(), arrays, strict=True)
        ]
        return results[0] if outputs == 1 else results

    def result(self, name, array, exact):
        need(array.size <= MOST_CELLS and magnitude(array) <= LARGEST)  # which NaN fails too
        if array.dtype.kind != "f" or (exact and has_few_digits(array)):
            return Value(name, array, exact=True)
        need(array.dtype != "float16" and magnitude(array) <= LARGEST_INEXACT)
        self.scale = max(self.scale, magnitude(array))
        return Value(name, array, exact=False)

    def __getattr__(self, op_type):
        return lambda *operands, **attrs: self.node(op_type, *operands, **attrs)

    def resized_feeds(self):
        first = self.values[0]
        shape = [
            self.pick([0] * 9 * self.may_be_empty + [3, 4, 7, 18, 33])
            if axis in self.open_axes
            else n
            for axis, n in enumerate(first.shape)
        ]
        need(self.open_axes and np.prod(shape) <= MOST_CELLS)
        return self.net.feeds | {first.name: self.cells(shape, first.dtype)}

    def compare(self, results, expected):
        for output, want in zip(self.outputs, expected, strict=True):
            got = results[output.name]
            assert (got.dtype, got.shape) == (want.dtype, want.shape), output.name
            if want.dtype.kind == "f":
                slack = 10 if want.dtype == "float16" else 1
                allowed = TOLERANCE * slack * max(self.scale, magnitude(want))
                np.testing.assert_allclose(got, want, rtol=0, atol=allowed, err_msg=output.name)
            else:
                np.testing.assert_array_equal(got, want, err_msg=output.name)


def check(seed, target=None):
    """Compare one model, and one with symbolic sizes again at other sizes. Returns the model."""
    case = RandomModel(seed)
    compiled = tw.compile(case.model, threads=2, target=target)
    case.compare(compiled.run(case.net.feeds), reference(case.model, case.net.feeds))
    try:
        feeds = case.resized_feeds()
        expected = run_reference(case.model, feeds)
    except Unfit:
        return case.model
    try:
        case.compare(compiled.run(feeds), expected)
    except tw.Error as error:
        if not may_refuse(case.model, feeds, error):
            raise
    return case.model


def may_refuse(model, feeds, error):
    """A symbolic extent of 1 does not stretch. ONNX Runtime joins empty tensors of any shapes."""
    joins = any(node.op_type == "Concat" for node in model.graph.node)
    return "cannot broadcast" in str(error) or (joins and not all(x.size for x in feeds.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--target", help="one that this CPU can run, such as x86-64-v3")
    parser.add_argument("--show", action="store_true", help="print each failure in full")
    options = parser.parse_args()
    operators, failures = Counter(), 0
    for seed in range(options.first, options.first + options.count):
        try:
            operators.update(node.op_type for node in check(seed, options.target).graph.node)
        except Exception as error:
            failures += 1
            message = " ".join(str(error).split())[:250]
            print(f"seed {seed}: {type(error).__name__}: {message}", flush=True)
            if options.show:
                print(onnx.printer.to_text(RandomModel(seed).model))
                traceback.print_exc()
    print(f"{failures} of {options.count} models failed.", end=" ")
    print(f"The rest had {operators.total()} nodes of {len(operators)} operators.")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
