"""Rewrites for the shapes that attention takes."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise

from tilewright.graph.algebra import as_product, per_channel
from tilewright.graph.causal import skip_hidden
from tilewright.graph.ir import Graph, Value, apply, credit, rewrite, scalar, with_inputs
from tilewright.graph.safety import jumps, shows_zero_sign
from tilewright.ops import elementwise, movement, product, reduction
from tilewright.ops.elementwise import add, multiply
from tilewright.ops.operator import Kind
from tilewright.ops.product import matmul
from tilewright.tir.expr import ZERO

SCORE_STEPS = 6  # how many elementwise nodes may lie between the first product and the softmax
LEAST_SCALE = 1 / 32  # that of a head of 1,024 features


def _unscaled(x: Value) -> tuple[Value, float]:
    """`x` as a value times a number, which is too near 1 to be what keeps a float32 finite."""
    scaled = as_product(x) or x
    pair = per_channel(scaled) if scaled.op is multiply and x.dtype == "float32" else None
    if pair and LEAST_SCALE <= (scalar(pair[1]) or 0) <= 1 / LEAST_SCALE:  # so not a negative one
        return pair[0], scalar(pair[1])
    return x, 1.0


def _tidy_scores(
    value: Value, uses: Counter[Value], steps: int = SCORE_STEPS, exact: bool = False
) -> Value | None:
    """Scores that come from a product, with its operands' scales moved after it.

    They stay as written if they must be `exact`, as in front of a rounding.
    """
    if uses[value] > 1 or value.op is None:
        return None
    if value.op is matmul and exact:
        return value
    if value.op is matmul:
        (queries, a), (keys, b) = map(_unscaled, value.inputs)
        dots = with_inputs(value, [queries, keys])
        return dots if a * b == 1 else credit(apply(multiply, dots, a * b), value.sources)
    if value.op.kind is not Kind.ELEMENTWISE or not steps:
        return None
    value = value if exact else as_product(value) or value
    exact = exact or jumps(value) or shows_zero_sign(value)
    for x in value.inputs:
        if x.shape == value.shape and (scores := _tidy_scores(x, uses, steps - 1, exact)):
            others = [other for other in value.inputs if other is not x]
            idle = value.op is add and others and others[0].is_constant and not exact
            if idle and not others[0].array.any():
                return scores  # a mask that hides nothing
            return with_inputs(value, [scores if y is x else y for y in value.inputs])
    return None


def _fuse_attention(value: Value, uses: Counter[Value]) -> Value | None:
    if value.op is not matmul or value.dtype != "float32":
        return None
    shares, values = value.inputs
    guard: tuple[Value, ...] = ()
    if shares.op is elementwise.where:  # where(is_nan(p), 0, p)
        test, fill, kept = shares.inputs
        if test.op is elementwise.is_nan and test.inputs[0] is kept and scalar(fill) == 0:
            guard, shares = (test, shares), kept
    if shares.op is not reduction.softmax or shares.attrs["axes"] != (shares.ndim - 1,):
        return None
    if uses[shares] != (len(guard) or 1) or any(uses[part] > 1 for part in guard):
        return None
    if shares.shape[:-1] != value.shape[:-1] or not (
        scores := _tidy_scores(shares.inputs[0], uses)
    ):
        return None
    scores, diagonal = skip_hidden(scores)
    fused = apply(product.attention, scores, values, zero_nan=bool(guard), diagonal=diagonal)
    return credit(fused, (name for part in (shares, *guard, value) for name in part.sources))


def fuse_attention(graph: Graph) -> Graph:
    """softmax(f(q @ k)) @ v  ->  attention(f(q @ k), v), which becomes one kernel."""
    return rewrite(graph, _fuse_attention)


def _split_bias(value: Value) -> tuple[Value, Value | None]:
    pair = per_channel(value) if value.op is add else None
    return pair if pair and pair[1].shape == value.shape[-1:] else (value, None)


def _sibling_products(values: list[Value]) -> dict[Value, list[Value]]:
    """For each dense layer that is split into heads, those of its kind with the same input."""
    users: defaultdict[Value, list[Value]] = defaultdict(list)
    for value in values:
        for operand in value.inputs:
            users[operand].append(value)
    families: defaultdict[tuple[Value, bool], list[Value]] = defaultdict(list)
    for value, readers in users.items():
        dense, bias = _split_bias(value)
        if dense.op is matmul and all(reader.op is movement.reshape for reader in readers):
            x, weights = dense.inputs
            if weights.is_constant and weights.ndim == 2 and len(users[dense]) == 1:
                families[x, bias is None].append(value)
    return {value: family for family in families.values() if family[1:] for value in family}


def _merged(x: Value, family: list[Value]) -> list[Value]:
    products, biases = zip(*map(_split_bias, family), strict=True)
    whole = apply(matmul, x, apply(movement.concat, *(p.inputs[1] for p in products), axis=1))
    if biases[0] is not None:
        whole = apply(add, whole, apply(movement.concat, *biases, axis=0))
    credit(whole, (name for part in (*products, *family) for name in part.sources))
    cuts = [ZERO, *accumulate(part.shape[-1] for part in family)]
    return [
        credit(apply(movement.strided_slice, whole, axis=x.ndim - 1, start=a, stop=b), part.sources)
        for part, (a, b) in zip(family, pairwise(cuts), strict=True)
    ]


def merge_sibling_products(graph: Graph) -> Graph:
    """x @ a + c, x @ b + d  ->  slices of x @ concat(a, b) + concat(c, d)

    Only products that are next split into heads are merged. Others keep their own epilogues.
    """
    values = graph.values()
    families = _sibling_products(values)
    new: dict[Value, Value] = {}
    for value in values:
        if value in new:
            continue
        if family := families.get(value):
            x = new[_split_bias(value)[0].inputs[0]]
            new.update(zip(family, _merged(x, family), strict=True))
        else:
            new[value] = with_inputs(value, [new[operand] for operand in value.inputs])
    return replace(graph, outputs=[(name, new[value]) for name, value in graph.outputs])
