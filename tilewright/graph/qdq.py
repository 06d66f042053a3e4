"""Turning float operators between `dequantize` and `quantize` nodes into integer ones.

Each `dequantize` sinks past the nodes that only move cells, until it cancels against a `quantize`
or joins a product.
"""

from collections import Counter

from tilewright.graph.algebra import converted
from tilewright.graph.integers import (
    dequantized,
    integer_convolution,
    integer_product,
    packed_product,
    scaled,
)
from tilewright.graph.ir import Graph, Value, apply, cell_total, rewrite, scalar
from tilewright.graph.layout import reshaped, transposed
from tilewright.graph.safety import Span
from tilewright.ops import movement, product, window
from tilewright.ops.elementwise import subtract
from tilewright.ops.quantize import OTHER_SIGN, as_words, dequantize, quantize
from tilewright.ops.sizes import static
from tilewright.tir import dtypes
from tilewright.tir.expr import ONE, ZERO

DEEPEST = 2**31 // (255 * 255)  # a sum of more terms might overflow
_MOVES = (
    movement.reshape, movement.transpose, movement.strided_slice, movement.pick, movement.gather,
    window.max_pool,
)  # fmt: skip


def _is_uniform(x: Value, axes: slice | list[int]) -> bool:
    """Whether `x` is dequantized bytes whose scale and zero do not vary along some last axes."""
    if x.op is not dequantize or x.inputs[0].dtype not in OTHER_SIGN:
        return False
    if (scale := x.inputs[1]).is_constant and not Span.of(scale.array).is_ordinary():
        return False  # the product of two such scales may overflow or vanish
    shapes = [(*[ONE] * (x.ndim - part.ndim), *part.shape) for part in x.inputs[1:]]
    along = range(x.ndim)[axes] if isinstance(axes, slice) else axes
    return all(shape[axis] is ONE for shape in shapes for axis in along)


def _sunk(value: Value) -> Value | None:
    """move(dequantize(x))  ->  dequantize(move(x))"""
    (codes, scale, zero), others = value.inputs[0].inputs, value.inputs[1:]
    if value.op is movement.transpose:
        perm = value.attrs["perm"]
        if all(x.ndim in (0, len(perm)) for x in (scale, zero)):
            return dequantized(
                *(transposed(x, perm) if x.ndim else x for x in (codes, scale, zero))
            )
    if scale.ndim or zero.ndim:
        return None
    if value.op is window.max_pool and not (codes.dtype in OTHER_SIGN and (scalar(scale) or 0) > 0):
        return None
    assert value.op is not None
    return dequantized(apply(value.op, codes, *others, **value.attrs), scale, zero)


def _cancelled(value: Value) -> Value | None:
    """quantize(dequantize(x))  ->  x, if both have the same ordinary scale and zero"""
    (codes, *before), after = value.inputs[0].inputs, value.inputs[1:]
    scale, zero = map(scalar, before)
    same = [scale, zero] == list(map(scalar, after)) and codes.shape == value.shape
    ordinary = zero is not None and 1e-30 < abs(scale or 0) < 1e30
    return codes if same and ordinary and codes.dtype == value.dtype in OTHER_SIGN else None


def _integer_matmul(a: Value, b: Value) -> Value | None:
    sizes = static(b.shape[-2:])
    if not (_is_uniform(a, [-1]) and _is_uniform(b, [-2]) and sizes and sizes[0] <= DEEPEST):
        return None
    (a, a_scale, a_zero), (b, b_scale, b_zero) = a.inputs, b.inputs
    return scaled(integer_product(a, a_zero, b, b_zero), a_scale, b_scale)


def _integer_conv(value: Value) -> Value | None:
    x, w = value.inputs
    if not (_is_uniform(x, slice(None)) and _is_uniform(w, slice(-1))):
        return None
    if (sizes := static(w.shape)) is None or cell_total(w) > DEEPEST * sizes[-1]:
        return None
    (x, x_scale, x_zero), (w, w_scale, w_zero) = x.inputs, w.inputs
    sums = integer_convolution(x, x_zero, w, w_zero, value.attrs["windows"], value.attrs["groups"])
    return scaled(sums, x_scale, w_scale)


def _packed_matmul(a: Value, b: Value) -> Value | None:
    """a @ dequantize(weights), whose blocks, if there are any, lie along the depth"""
    flipped = b.op is movement.transpose and b.inputs[0].op is movement.reshape
    whole = b.inputs[0] if flipped else b
    real = whole.inputs[0] if whole.op is movement.reshape else whole
    if b.ndim != 2 or real.op is not dequantize or not all(x.is_constant for x in real.inputs):
        return None
    if real is whole:  # all rows are one block
        parts = [reshaped(x, (ONE, *x.shape)) if x.ndim == 2 else x for x in real.inputs]
    elif real.ndim == 3 and real.shape[0 if flipped else -1] is b.shape[-1]:
        parts = list(real.inputs)
    else:
        return None
    codes, scales, zeros = (x if flipped or not x.ndim else transposed(x, (2, 0, 1)) for x in parts)
    bits = dtypes.STORAGE.get(codes.dtype, dtypes.bits(codes.dtype))
    if "int" not in codes.dtype or bits > 8 or codes.shape[-1] % (32 // bits) is not ZERO:
        return None
    if any(x.ndim and x.shape[-1] is not ONE for x in (scales, zeros)):
        return None
    least = dtypes.integer_range(codes.dtype)[0]
    codes, zeros = (
        converted(apply(subtract, converted(x, "int16"), least), "uint8") for x in (codes, zeros)
    )
    scales, zeros = (reshaped(x, x.shape[:2]) for x in (scales, zeros))
    return packed_product(a, apply(as_words, codes, bits=bits), scales, zeros, bits)


def _as_integers(value: Value, _: Counter[Value]) -> Value | None:
    if value.op is product.matmul:
        return _integer_matmul(*value.inputs) or _packed_matmul(*value.inputs)
    if not value.inputs or value.inputs[0].op is not dequantize:
        return None
    if value.op in _MOVES:
        return _sunk(value)
    if value.op is quantize:
        return _cancelled(value)
    return _integer_conv(value) if value.op is window.conv else None


def use_integers(graph: Graph) -> Graph:
    """dequantize(a) @ dequantize(b)  ->  (a @ b) * scales; and likewise a convolution"""
    return rewrite(graph, _as_integers)


def fold_weights(graph: Graph) -> Graph:
    """Fold the dequantized constants that no integer kernel took, and what follows from them."""
    folded: set[Value] = set()

    def rule(value: Value, _: Counter[Value]) -> Value | None:
        follows = value.op is dequantize or not folded.isdisjoint(value.inputs)
        if not (value.op and follows and all(x.is_constant for x in value.inputs)):
            return None
        folded.add(result := apply(value.op, *value.inputs, **value.attrs))
        return result

    return rewrite(graph, rule)
