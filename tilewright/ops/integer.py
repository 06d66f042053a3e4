"""Products and convolutions of narrow integers, and products with weights of a few bits."""

from collections.abc import Callable, Sequence

from tilewright import te
from tilewright.ops.operator import Kind, operator, stage
from tilewright.ops.sizes import agree, broadcast_indices, broadcast_shape, cell_count, simplify
from tilewright.ops.window import Slide, Window
from tilewright.te import Tensor
from tilewright.tir.expr import ONE, Const, Expr
from tilewright.tir.intrinsics import flat_index

SUM = "int32"
MANY_ROWS = 32


@operator(Kind.CONTRACTION)
def integer_matmul(a: Tensor, b: Tensor, *, columns: Expr) -> Tensor:
    """The first `columns` of a product. The others of `b` only fill up whole vectors."""
    k = te.reduce_axis((0, agree(a.shape[-1], b.shape[-2], "cannot multiply the matrices")), "k")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])

    def cell(*at: Expr) -> te.Reduce:
        *lead, i, j = at
        left = a[(*broadcast_indices(a.shape[:-2], lead), i, k)]
        right = b[(*broadcast_indices(b.shape[:-2], lead), k, j)]
        return te.sum(left.astype(SUM) * right.astype(SUM), k)

    axes = [*(f"b{axis}" for axis in range(len(batch))), "i", "j"]
    sums = stage("matmul", (*batch, a.shape[-2], b.shape[-1]), cell, axes)
    return stage("trim", (*sums.shape[:-1], columns), sums.__call__)


@operator(Kind.CONTRACTION)
def integer_conv(
    x: Tensor,
    weights: Tensor,
    fill: Tensor,
    *,
    windows: Sequence[Window],
    groups: int,
    channels: Expr,
) -> Tensor:
    """The first `channels` of `window.conv`, on a border of the scalar `fill`."""
    inputs, outputs = weights.shape[-2], simplify(weights.shape[-1] // groups)
    agree(x.shape[-1], simplify(inputs * groups), "the weights do not fit the input's channels")
    slide = Slide(x, windows, fill[()], streams=inputs is ONE and outputs is ONE)
    c = te.reduce_axis((0, inputs), "c")

    def cell(n: Expr, *at: Expr) -> te.Reduce:
        *place, g, k = at
        weight = weights[(*slide.taps, c, g * outputs + k)].astype(SUM)
        return te.sum(slide.cell(n, place, g * inputs + c).astype(SUM) * weight, [*slide.taps, c])

    leading = (x.shape[0], *slide.places)
    sums = stage("conv", (*leading, Const(groups), outputs), cell, ["n", *slide.names, "g", "k"])
    return stage(
        "ungroup",
        (*leading, channels),
        lambda *at: sums[(*at[:-1], at[-1] // outputs, at[-1] % outputs)],
    )


@operator(Kind.CONTRACTION)
def packed_matmul(a: Tensor, words: Tensor, scales: Tensor, zeros: Tensor, *, bits: int) -> Tensor:
    """`a @ ((codes - zeros) * scales)`, where a block of rows shares its scales and zeros.

    `words` is [block, word, column], and a word holds the codes of neighbouring rows. For many
    rows, the weights are a stage that a task makes panel by panel. For a few, or for a number that
    may be 1 at run time, each tile unpacks them in its registers.
    """
    (blocks, length, columns), share = words.shape, 32 // bits
    agree(a.shape[-1], simplify(blocks * length * share), "cannot multiply the matrices")

    def unpacked(block: Expr, word: Expr, field: Expr, j: Expr) -> Expr:
        code = (words[block, word, j] >> (field * bits).astype(SUM)) & ((1 << bits) - 1)
        scale, zero = (x[broadcast_indices(x.shape, [block, j])] for x in (scales, zeros))
        return scale * (-zero.astype("float32") + code.astype("float32"))  # the last load is packed

    extents = {"block": blocks, "word": length, "field": Const(share)}
    weight: Callable[..., Expr] = unpacked
    if isinstance(rows := cell_count(a.shape[:-1]), Const) and rows.value >= MANY_ROWS:
        weight = stage("unpack", [*extents.values(), columns], unpacked, [*extents, "j"])
    depth = [te.reduce_axis((0, extent), name) for name, extent in extents.items()]
    k = flat_index(depth, list(extents.values()))
    return stage(
        "matmul",
        (*a.shape[:-1], columns),
        lambda *at: te.sum(a[(*at[:-1], k)] * weight(*depth, at[-1]), depth),
    )
