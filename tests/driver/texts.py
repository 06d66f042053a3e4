"""Models in ONNX's text syntax, compiled and compared with ONNX Runtime."""

import numpy as np
import onnx.parser

import tilewright as tw
from tests.graph.models import assert_close, reference

_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.uniform(-1, 1, shape).astype("float32")


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> model {text}')


def named(model, arrays):
    values = [x if x is None or isinstance(x, list) else np.asarray(x) for x in arrays]
    return dict(zip((info.name for info in model.graph.input), values, strict=True))


def assert_same(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        if want is None:
            assert got is None
        elif isinstance(want, list):
            assert isinstance(got, list)
            assert_same(got, want)
        else:
            assert_close([got], [want])


class Compiled:
    """Call it with a model's inputs in order. `check` also compares the outputs."""

    def __init__(self, text, opset=18, **options):
        self.proto = parsed(text, opset)
        self.model = tw.compile(self.proto, **options)

    def __call__(self, *arrays):
        return list(self.model.run(named(self.proto, arrays)).values())

    def check(self, *arrays):
        assert_same(outputs := self(*arrays), reference(self.proto, named(self.proto, arrays)))
        return outputs


def ints(*cells):
    return np.array(cells, "int64")
