"""Index maps against plain Python."""

import json

import numpy as np
import pytest

from tilewright.errors import ArgumentError
from tilewright.tir import Const, Var
from tilewright.tir.index_map import IndexMap
from tilewright.tir.visit import substitute

MAPS = [
    lambda k, n: (n, k),
    lambda k, n: (n // 4, k, n % 4),
    lambda k, n: (n // 48, k // 2, n % 48, k % 2),
    lambda k, n: (n % 2, n // 6, k, n // 2 % 3),
    lambda k, n: (k * 10 + n,),
    lambda k, n: (k + 1, 9 - n),
    lambda k, n: (k + n, n),
    lambda k, n: ((k * 10 + n) // 8, (k * 10 + n) % 8),
]


@pytest.mark.parametrize("function", MAPS)
def test_pack_puts_each_cell_where_the_function_says(function):
    layout = IndexMap.from_json(json.loads(json.dumps(IndexMap.from_func(function).as_json())))
    layout.pad_value = -1
    array = np.arange(50).reshape(5, 10)
    packed = layout.pack(array)
    expected = np.full([int(extent) for extent in layout.map_shape(array.shape)], -1)
    for cell in np.ndindex(array.shape):
        expected[function(*cell)] = array[cell]
    np.testing.assert_array_equal(packed, expected)
    assert packed.flags.c_contiguous


@pytest.mark.parametrize("function", MAPS)
def test_the_inverse_finds_each_cell_and_knows_the_padding(function):
    layout = IndexMap.from_func(function)
    assert layout.is_one_to_one((5, 10))
    back, is_data = layout.inverse((5, 10))
    sources = {function(*cell): cell for cell in np.ndindex(5, 10)}
    for cell in np.ndindex(*map(int, layout.map_shape((5, 10)))):
        point = dict(zip(back.inputs, map(Const, cell), strict=True))
        holds = all(substitute(condition, point).value for condition in is_data)
        assert (tuple(map(int, back.map_indices(cell))) if holds else None) == sources.get(cell)


@pytest.mark.parametrize("rows", [0, 1, 4, 9])
def test_a_symbolic_shape_agrees_with_the_packed_array(rows):
    layout, n = IndexMap.from_func(lambda i, j: (i // 4, j, i % 4)), Var("n")
    shape = [int(substitute(extent, {n: Const(rows)})) for extent in layout.map_shape((n, 3))]
    assert list(layout.pack(np.ones((rows, 3))).shape) == shape


def test_a_function_may_take_any_number_of_indices():
    layout = IndexMap.from_func(lambda *rest, c: (c // 2, *rest, c % 2), ndim=3)
    assert [int(index) for index in layout.map_indices([7, 8, 5])] == [2, 7, 8, 1]


@pytest.mark.parametrize(
    "data", [[], {"inputs": [1], "outputs": []}, {"inputs": ["i"], "outputs": [["**", "i", 2]]}]
)
def test_malformed_json_is_an_error(data):
    with pytest.raises(ArgumentError):
        IndexMap.from_json(data)
