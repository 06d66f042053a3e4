"""Winograd's convolution F(m x m, r x r): a tile of m x m outputs takes (m + r - 1)^2 products.

Filtering is the transpose of multiplying polynomials, which Toom and Cook do by evaluating both at
m + r - 1 points, multiplying, and interpolating. The points here are 0, pairs +p and -p, and
infinity, in that order. The two rows of a pair share their even and their odd part.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

from tilewright import te
from tilewright.ops.movement import replaced
from tilewright.ops.operator import KEEP, Kind, operator, stage
from tilewright.ops.sizes import simplify, static, unflatten
from tilewright.ops.window import Window, bordered, position_names
from tilewright.te import Tensor
from tilewright.tir.expr import ZERO, Const, Expr
from tilewright.tir.folding import select
from tilewright.tir.intrinsics import ceildiv, flat_index, product

TILES = {3: (2, 4), 5: (2,)}  # by the size of the window
# The positive points, by the count of all. In the worst cell of a 3x3 window's tile, they magnify
# rounding errors 1.5 and 6 times. The usual 1 and 2 would give 26, and the best eight points 38.
_PAIRS = {4: (1.0,), 6: (11 / 16, 3 / 2)}
Transform = Callable[[Sequence[Expr]], list[Expr]]


@cache
def _matrices(tile: int, size: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The transforms of a line of inputs and of a line of `size` weights."""
    points = [0.0, *(sign * point for point in _PAIRS[tile + size - 1] for sign in (1, -1))]
    bases = [polyfromroots([other for other in points if other != point]) for point in points]
    inputs = [*(np.append(basis, 0) for basis in bases), polyfromroots(points)]
    weights = [p ** np.arange(size) / polyval(p, b) for p, b in zip(points, bases, strict=True)]
    return np.array(inputs), np.array([*weights, np.eye(size)[-1]])


def transform_weights(weights: NDArray[np.float32], tile: int) -> NDArray[np.float32]:
    """From [..., row, column, in, out] to [point, point, ..., in, out]."""
    weights = np.moveaxis(weights, (-4, -3), (0, 1))
    line = _matrices(tile, len(weights))[1]
    both, taps = np.kron(line, line), np.ascontiguousarray(weights).reshape(len(weights) ** 2, -1)
    result = np.empty((len(both), taps.shape[1]), weights.dtype)
    for start in range(0, taps.shape[1], 2048):  # in pieces, so the float64 products stay in cache
        result[:, start : start + 2048] = both @ taps[:, start : start + 2048].astype(np.float64)
    return result.reshape(len(line), len(line), *weights.shape[2:])


def _combine(terms: Iterable[tuple[float, Expr]]) -> Expr:
    """A sum of multiples, without zero terms or multiplications by 1."""
    (scale, total), *rest = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * scale
    for scale, term in rest:
        term = term if abs(scale) == 1 else term * abs(scale)
        total = total + term if scale > 0 else total - term
    return total


def _transform_inputs(tile: int, line: Sequence[Expr]) -> list[Expr]:
    matrix, _ = _matrices(tile, len(line) - tile + 1)
    rows = [list(zip(row.tolist(), line, strict=True)) for row in matrix]
    results = [_combine(rows[0])]
    for point, row in zip(_PAIRS[len(line)], rows[1:-1:2], strict=True):
        even, odd = _combine(row[::2]), _combine((scale / point, x) for scale, x in row[1::2])
        results += [_combine([(1, even), (sign * point, odd)]) for sign in (1, -1)]
    return [*results, _combine(rows[-1])]


def _transform_outputs(tile: int, line: Sequence[Expr]) -> list[Expr]:
    pairs = list(zip(_PAIRS[len(line)], line[1:-1:2], line[2:-1:2], strict=True))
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
    """The cells of `transform` along `axis`, from the end: straight-line code once unrolled."""

    def cell(*at: Expr) -> Expr:
        *arms, chain = transform(
            [read(replaced(at, len(at) + axis, Const(n))) for n in range(length)]
        )
        for position in reversed(range(len(arms))):
            chain = select(at[axis] == position, arms[position], chain)
        return chain

    return cell


class _Tiling:
    """The axes that lead each block: the group, if there are several, and the tile in a `grid`."""

    def __init__(self, grid: Mapping[str, Expr], groups: int) -> None:
        self._grid, self._grouped = list(grid.values()), groups > 1
        # One axis of tiles fills register tiles best, but would need divisions by a symbolic size.
        self._flat = static(self._grid[1:]) is not None
        tiles = {"p": product(self._grid)} if self._flat else grid
        self._axes = {"g": Const(groups), **tiles} if self._grouped else tiles

    def block(
        self, name: str, axes: Mapping[str, Expr | int], cell: Callable[..., Expr | te.Reduce]
    ) -> Tensor:
        axes = {**self._axes, **axes}
        return stage(name, list(axes.values()), cell, list(axes), KEEP)

    def split(self, at: Sequence[Expr]) -> tuple[Expr, Sequence[Expr], Sequence[Expr]]:
        """A block's indices as the group, the tile's place in the grid, and the rest."""
        place, rest = at[self._grouped : len(self._axes)], at[len(self._axes) :]
        group = at[0] if self._grouped else ZERO
        return group, unflatten(place[0], self._grid) if self._flat else place, rest

    def join(self, group: Expr, place: Sequence[Expr]) -> list[Expr]:
        """The leading indices of a group's tile at a place in the grid."""
        tiles = [flat_index(place, self._grid)] if self._flat else list(place)
        return [group, *tiles] if self._grouped else tiles


@operator(Kind.CONTRACTION)
def winograd_conv(
    x: Tensor, weights: Tensor, *, windows: Sequence[Window], groups: int, tile: int
) -> Tensor:
    """A convolution that is square with stride 1 in its last two axes, on `transform_weights`.

    Along an earlier axis, as in a volume, each tap has tiles of its own, as a channel has.
    """
    side, (*_, inputs, channels) = tile + windows[-1].size - 1, weights.shape
    outputs, deep = simplify(channels // groups), windows[:-2]
    names = ["n", *position_names(len(windows))]
    taps = {f"k{name}": Const(w.size) for name, w in zip(names[1:-2], deep, strict=True)}
    places = list(map(Window.count, windows, x.shape[1:-1]))
    grid = [x.shape[0], *places[:-2], *(simplify(ceildiv(count, tile)) for count in places[-2:])]
    tiling = _Tiling(dict(zip(names, grid, strict=True)), groups)
    borders = [(window.before, window.after) for window in deep] + [
        (window.before, simplify(window.after + whole * tile - count))
        for window, whole, count in zip(windows[-2:], grid[-2:], places[-2:], strict=True)
    ]
    padded = bordered(x, borders, Const(0, x.dtype))

    def patch(at: Sequence[Expr]) -> Expr:
        group, (n, *planes, row, column), (*steps, i, j, c) = tiling.split(at)
        depths = map(Window.position, deep, planes, steps)
        return padded[(n, *depths, row * tile + i, column * tile + j, group * inputs + c)]

    def multiplied(*at: Expr) -> te.Reduce:
        group, _, (i, j, k) = tiling.split(at)
        *steps, c = summed = [
            te.reduce_axis((0, n), name) for name, n in (taps | {"c": inputs}).items()
        ]
        weight = weights[(i, j, *steps, c, group * outputs + k)]
        return te.sum(both[(*at[:-3], *steps, i, j, c)] * weight, summed)

    def untiled(*at: Expr) -> Expr:
        *lead, y, x, k = at
        group, k = (k // outputs, k % outputs) if groups > 1 else (ZERO, k)
        return result[(*tiling.join(group, [*lead, y // tile, x // tile]), y % tile, x % tile, k)]

    spread, collect = partial(_transform_inputs, tile), partial(_transform_outputs, tile)
    square: Mapping[str, Expr | int] = {**taps, "i": side, "j": side, "c": inputs}
    rows = tiling.block("input_rows", square, _along(-3, spread, patch, side))
    both = tiling.block("input_tiles", square, _along(-2, spread, rows.__getitem__, side))
    products = tiling.block("product", {"i": side, "j": side, "k": outputs}, multiplied)
    cell = _along(-3, collect, products.__getitem__, side)
    rows = tiling.block("output_rows", {"u": tile, "j": side, "k": outputs}, cell)
    cell = _along(-2, collect, rows.__getitem__, side)
    result = tiling.block("output_tiles", {"u": tile, "v": tile, "k": outputs}, cell)
    return stage("untile", [x.shape[0], *places, channels], untiled, [*names, "k"])
