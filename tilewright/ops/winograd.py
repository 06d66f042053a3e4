"""Winograd's convolution F(m x m, 3 x 3): a tile of m x m outputs takes (m + 2)^2 products.

Filtering is the transpose of multiplying polynomials, which Toom and Cook do by evaluating both at
m + 2 points, multiplying, and interpolating. The points here are 0, pairs +p and -p, and infinity,
in that order. The two rows of a pair share their even and their odd part.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

from tilewright import te
from tilewright.ops.movement import replaced
from tilewright.ops.operator import KEEP, Kind, operator, stage
from tilewright.ops.sizes import simplify, static, unflatten
from tilewright.ops.window import Window, bordered
from tilewright.te import Tensor
from tilewright.tir.expr import ZERO, Const, Expr
from tilewright.tir.folding import select
from tilewright.tir.intrinsics import ceildiv, flat_index, product

# The positive points, by tile size. In a tile's worst cell, they magnify the rounding errors of a
# direct sum 1.5 and 6 times. The usual 1 and 2 would give 26, and the best for 6x6 tiles 38.
PAIRS = {2: (1.0,), 4: (11 / 16, 3 / 2)}
Transform = Callable[[Sequence[Expr]], list[Expr]]


@cache
def _matrices(tile: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The transforms of a line of inputs and of a line of three weights."""
    points = [0.0, *(sign * point for point in PAIRS[tile] for sign in (1, -1))]
    bases = [polyfromroots([other for other in points if other != point]) for point in points]
    inputs = [*(np.append(basis, 0) for basis in bases), polyfromroots(points)]
    weights = [p ** np.arange(3) / polyval(p, b) for p, b in zip(points, bases, strict=True)]
    return np.array(inputs), np.array([*weights, [0, 0, 1]])


def transform_weights(weights: NDArray[np.float32], tile: int) -> NDArray[np.float32]:
    """From [3, 3, in, out] to [tile + 2, tile + 2, in, out]."""
    line = _matrices(tile)[1]
    both, taps = np.kron(line, line), np.ascontiguousarray(weights).reshape(9, -1)
    result = np.empty((len(both), taps.shape[1]), weights.dtype)
    for start in range(0, taps.shape[1], 2048):  # in pieces, so the float64 products stay in cache
        result[:, start : start + 2048] = both @ taps[:, start : start + 2048].astype(np.float64)
    return result.reshape(tile + 2, tile + 2, *weights.shape[2:])


def _combine(terms: Iterable[tuple[float, Expr]]) -> Expr:
    """A sum of multiples, without zero terms or multiplications by 1."""
    (scale, total), *rest = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * scale
    for scale, term in rest:
        term = term if abs(scale) == 1 else term * abs(scale)
        total = total + term if scale > 0 else total - term
    return total


def _transform_inputs(tile: int, line: Sequence[Expr]) -> list[Expr]:
    rows = [list(zip(row.tolist(), line, strict=True)) for row in _matrices(tile)[0]]
    results = [_combine(rows[0])]
    for point, row in zip(PAIRS[tile], rows[1:-1:2], strict=True):
        even, odd = _combine(row[::2]), _combine((scale / point, x) for scale, x in row[1::2])
        results += [_combine([(1, even), (sign * point, odd)]) for sign in (1, -1)]
    return [*results, _combine(rows[-1])]


def _transform_outputs(tile: int, line: Sequence[Expr]) -> list[Expr]:
    pairs = list(zip(PAIRS[tile], line[1:-1:2], line[2:-1:2], strict=True))
    results = []
    for power in range(tile):
        terms = [
            (p**power, plus - minus if power % 2 else plus + minus) for p, plus, minus in pairs
        ]
        results.append(_combine([(power == 0, line[0]), *terms, (power == tile - 1, line[-1])]))
    return results


def _along(
    axis: int, transform: Transform, read: Callable[[Sequence[Expr]], Expr], length: int
) -> Callable[..., Expr]:
    """The cells of `transform` applied along `axis`: straight-line code once that is unrolled."""

    def cell(*at: Expr) -> Expr:
        *arms, chain = transform([read(replaced(at, axis, Const(n))) for n in range(length)])
        for position in reversed(range(len(arms))):
            chain = select(at[axis] == position, arms[position], chain)
        return chain

    return cell


@operator(Kind.CONTRACTION)
def winograd_conv(
    x: Tensor, weights: Tensor, *, windows: Sequence[Window], groups: int, tile: int
) -> Tensor:
    """A 3x3 convolution of stride 1, on weights from `transform_weights`."""
    side = tile + 2
    batch, *positions, _ = x.shape
    inputs, channels = weights.shape[-2:]
    outputs = simplify(channels // groups)
    places = list(map(Window.count, windows, positions))
    grid = [batch, *(simplify(ceildiv(count, tile)) for count in places)]
    # One axis of tiles fills register tiles best, but would need divisions by a symbolic size.
    flat = static(grid[1:]) is not None
    tiles = {"p": product(grid)} if flat else dict(zip("nyx", grid, strict=True))
    grouped = groups > 1
    tiles = {"g": Const(groups), **tiles} if grouped else tiles
    first = len(tiles)
    borders = [
        (window.before, simplify(window.after + whole * tile - count))
        for window, whole, count in zip(windows, grid[1:], places, strict=True)
    ]
    padded = bordered(x, borders, Const(0, x.dtype))

    def group(place: Sequence[Expr]) -> Expr:
        return place[0] if grouped else ZERO

    def patch(at: Sequence[Expr]) -> Expr:
        *place, i, j, c = at
        n, row, column = unflatten(place[-1], grid) if flat else place[-3:]
        return padded[n, row * tile + i, column * tile + j, group(place) * inputs + c]

    def block(
        name: str, extents: Sequence[Expr | int], axes: str, cell: Callable[..., Expr | te.Reduce]
    ) -> Tensor:
        return stage(name, [*tiles.values(), *extents], cell, [*tiles, *axes], KEEP)

    def multiplied(*at: Expr) -> te.Reduce:
        *place, i, j, k = at
        return te.sum(both[(*place, i, j, c)] * weights[i, j, c, group(place) * outputs + k], c)

    def untiled(n: Expr, y: Expr, x: Expr, k: Expr) -> Expr:
        place = [n, y // tile, x // tile]
        place = [flat_index(place, grid)] if flat else place
        if grouped:
            place, k = [k // outputs, *place], k % outputs
        return result[(*place, y % tile, x % tile, k)]

    spread, collect = partial(_transform_inputs, tile), partial(_transform_outputs, tile)
    c, square = te.reduce_axis((0, inputs), "c"), [Const(side), Const(side), inputs]
    rows = block("input_rows", square, "ijc", _along(first, spread, patch, side))
    both = block("input_tiles", square, "ijc", _along(first + 1, spread, rows.__getitem__, side))
    products = block("product", [side, side, outputs], "ijk", multiplied)
    cell = _along(first, collect, products.__getitem__, side)
    rows = block("output_rows", [tile, side, outputs], "ujk", cell)
    cell = _along(first + 1, collect, rows.__getitem__, side)
    result = block("output_tiles", [tile, tile, outputs], "uvk", cell)
    return stage("untile", [batch, *places, channels], untiled, list("nyxk"))
