import numpy as np
import pytest

import tilewright as tw
from tilewright import te
from tilewright.errors import ModelError
from tilewright.runtime.loader import Library
from tilewright.target import host, lacking_here, resolve
from tilewright.tir.intrinsics import call_extern


def mapping(x, formula, target="host"):
    source = te.placeholder(x.shape, x.dtype.name)
    result = te.compute(x.shape, lambda i: formula(source[i]))
    return tw.build(te.create_prim_func([source, result]), target), np.empty(x.shape, result.dtype)


def test_float16_is_converted_exactly_without_instructions_for_it():
    if lacking_here(resolve("x86-64-v2")):
        pytest.skip("another architecture")
    halves = np.arange(2**16, dtype="uint16").view("float16")
    with np.errstate(all="ignore"):
        ties = (halves[:-1].astype("float32") + halves[1:].astype("float32")) / 2
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        singles = np.concatenate([ties, *near, np.float32([65519.9, 65520, 1e30, -np.inf, -1e-40])])
        for x, dtype in ((halves, "float32"), (halves, "float64"), (singles, "float16")):
            built, y = mapping(x, lambda cell, dtype=dtype: cell.astype(dtype), "x86-64-v2")
            built(x, y)
            np.testing.assert_array_equal(y, x.astype(dtype))
            np.testing.assert_array_equal(np.signbit(y), np.signbit(x))


def test_an_unknown_function_is_named():
    x = np.ones(1, "float32")
    built, y = mapping(x, lambda cell: call_extern("float32", "no_such_function", cell))
    with pytest.raises(ModelError, match="calls 'no_such_function'"):
        built(x, y)


def test_what_is_not_an_object_is_refused():
    whole = mapping(np.ones(1, "float32"), lambda cell: cell + 1)[0].object_file
    for code in (b"", b"text", whole[:40], whole[: len(whole) // 2]):
        with pytest.raises(ModelError, match="cannot load"):
            Library(code, host())
