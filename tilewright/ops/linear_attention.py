"""Attention whose past is one matrix for each head, which every token updates."""

from collections.abc import Sequence

from tilewright import te
from tilewright.ops.operator import Kind, operator, stage
from tilewright.ops.procedure import Code, allocating, computing, each, fill, procedure, store
from tilewright.ops.sizes import broadcast_indices
from tilewright.te import Tensor
from tilewright.tir.expr import ZERO, Buffer, Expr


@operator(Kind.PROCEDURE)
def linear_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    first: Tensor,
    *others: Tensor,
    given: Sequence[str],
    snapshots: bool,
) -> Tensor:
    """For each token: scale the state by `kept`, add `key` times `value`, and read it by queries.

    With `rates`, the value is first reduced by what the state already holds for the key.

        queries   [batch, tokens, heads, group, depth]
        keys      [batch, tokens, heads, depth]       kept    like the keys, or with a depth of 1
        values    [batch, tokens, heads, width]       rates   [batch, tokens, heads or 1]
        first     [batch, heads, depth, width]

    The result is [batch, heads, rows, width]. Its rows are the last state, and then for each token
    what its queries read, followed by the state after it if `snapshots` are wanted.
    """
    batch, tokens, heads, group, depth = queries.shape
    width, named = values.shape[-1], dict(zip(given, others, strict=True))
    token_rows = group + depth if snapshots else group
    k = te.reduce_axis((0, depth), "k")

    def token(out: Tensor, state: Buffer, b: Expr, h: Expr, t: Expr) -> Code:
        def faded(i: Expr, j: Expr) -> Expr:
            kept = named.get("kept")
            return (
                state[i, j] * kept[broadcast_indices(kept.shape, (b, t, h, i))]
                if kept
                else state[i, j]
            )

        rates = named.get("rates")
        held = stage("held", [width], lambda j: te.sum(keys[b, t, h, k] * faded(k, j), k))

        def added(j: Expr) -> Expr:
            if not rates:
                return values[b, t, h, j]
            return rates[broadcast_indices(rates.shape, (b, t, h))] * (values[b, t, h, j] - held[j])

        change = stage("change", [width], added)
        read = stage(
            "read", [group, width], lambda g, j: te.sum(queries[b, t, h, g, k] * state[k, j], k)
        )
        start = depth + t * token_rows
        return [
            computing(
                [change],
                fill("update", state, lambda i, j: faded(i, j) + keys[b, t, h, i] * change[j]),
            ),
            computing([read], _rows("show", read, out, (b, h), start)),
            [_rows("snapshot", state, out, (b, h), start + group)] if snapshots else [],
        ]

    def head(out: Tensor, b: Expr, h: Expr) -> Code:
        state = Buffer("state", [depth, width], out.dtype)
        return allocating(
            [state],
            [
                fill("first", state, lambda i, j: first[b, h, i, j]),
                each("token", [tokens], lambda t: token(out, state, b, h, t), ordered=[0]),
                _rows("last", state, out, (b, h), ZERO),
            ],
        )

    def code(out: Tensor) -> Code:
        return each("head", [batch, heads], lambda b, h: head(out, b, h))

    return procedure("out", [batch, heads, depth + tokens * token_rows, width], values.dtype, code)


def _rows(name: str, source: Buffer, out: Tensor, head: Sequence[Expr], start: Expr) -> Code:
    return each(name, source.shape, lambda i, j: store(out, (*head, start + i, j), source[i, j]))
