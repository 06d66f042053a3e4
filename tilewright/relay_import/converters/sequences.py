"""Sequences and optionals."""

from collections.abc import Sequence
from itertools import accumulate

import onnx

from tilewright.errors import ModelError
from tilewright.graph import sequences
from tilewright.graph.containers import Item, Listed, Maybe, Packed, Tensors, as_maybe
from tilewright.graph.control import Pass, repeat
from tilewright.graph.data_sizes import count_in
from tilewright.graph.ir import SMALL, Value, apply, literal, scalar
from tilewright.graph.layout import reshaped
from tilewright.graph.sequences import inserted, moved_axis, part, tensor_at
from tilewright.ops import movement
from tilewright.ops.movement import replaced
from tilewright.ops.sizes import agree, expect, simplify
from tilewright.relay_import.files import dtype_of
from tilewright.relay_import.interface import unwrapped
from tilewright.relay_import.operands import axis_in, extents_of, integers_of, sizes_of
from tilewright.relay_import.registry import converts
from tilewright.relay_import.scope import Subgraph
from tilewright.tir.expr import FALSE, ONE, ZERO, Const, Expr
from tilewright.tir.intrinsics import ceildiv, maximum, minimum


@converts("Optional")
def optional(content: Item | None = None, *, type: onnx.TypeProto | None = None) -> Maybe:
    if content is not None:
        return as_maybe(content)
    if type is None:
        raise ModelError("an empty optional needs a type")
    tensor, sequence, _ = unwrapped(type, "its type")
    return Maybe(ZERO, Listed(dtype_of(tensor.elem_type), ()) if sequence else None)


@converts("OptionalHasElement")
def has_content(item: Item | None = None) -> Value:
    return literal([FALSE if item is None else simplify(as_maybe(item).count > 0)], (), "bool")


@converts("OptionalGetElement")
def content_of(item: Item) -> Value | Tensors:
    if not isinstance(item, Maybe):
        return item
    expect(item.count > 0, "the optional is empty")
    assert item.content is not None
    return item.content


def _sequence(item: Item) -> Tensors:
    if isinstance(content := content_of(item), Value):
        raise ModelError(f"expected a sequence, not the tensor {content}")
    return content


def _position(position: Value) -> Expr:
    (at,) = sizes_of(position, "the position")
    return at


@converts("SequenceEmpty")
def empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Listed:
    return Listed(dtype_of(dtype), ())


@converts("SequenceConstruct")
def construct(*tensors: Value) -> Listed:
    if len(found := {x.dtype for x in tensors}) != 1:
        raise ModelError(f"a sequence has one dtype, not {sorted(found)}")
    return Listed(tensors[0].dtype, tensors)


@converts("SequenceLength")
def length(sequence: Item) -> Value:
    return literal([_sequence(sequence).length], ())


@converts("SequenceAt")
def at(sequence: Item, position: Value) -> Value:
    return tensor_at(_sequence(sequence), _position(position))


@converts("SequenceInsert")
def insert(sequence: Item, x: Value, position: Value | None = None) -> Tensors:
    return inserted(_sequence(sequence), x, _position(position) if position else None)


@converts("SequenceErase")
def erase(sequence: Item, position: Value | None = None) -> Tensors:
    return sequences.erased(_sequence(sequence), _position(position) if position else Const(-1))


@converts("ConcatFromSequence")
def concatenate(sequence: Item, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(whole := _sequence(sequence), Packed):
        return sequences.concatenated(whole, axis, bool(new_axis))
    expect(whole.length > 0, "cannot concatenate an empty sequence")
    axis = axis_in(whole.tensors[0].ndim + bool(new_axis), axis)
    parts = [
        reshaped(x, (*x.shape[:axis], ONE, *x.shape[axis:])) if new_axis else x
        for x in whole.tensors
    ]
    return apply(movement.concat, *parts, axis=axis)


@converts("SplitToSequence")
def split(x: Value, sizes: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    axis = axis_in(x.ndim, axis)
    whole = x.shape[axis]
    # ONNX ignores `keepdims` beside a size, but PyTorch's `unbind` counts on it beside a size of 1.
    if sizes and not (sizes.ndim or keepdims) and integers_of(sizes, "the size") == [1]:
        sizes = None
    if sizes is None:
        shape = replaced(x.shape, axis, *[ONE] * bool(keepdims))
        if isinstance(whole, Const) and whole.value <= SMALL:
            slices = (part(x, Const(place), ONE, axis) for place in range(whole.value))
            return Listed(x.dtype, tuple(reshaped(each, shape) for each in slices))
        return sequences.unstacked(reshaped(moved_axis(x, axis, 0), (whole, *shape)))
    if sizes.ndim == 0:
        return _in_chunks(x, axis, *extents_of(sizes, "the size"))
    if sizes.op is movement.expand and (size := scalar(sizes.inputs[0])) is not None:
        # All are alike, as in PyTorch's `repeat_interleave`, so the parts' shape stays known.
        cut = reshaped(x, replaced(x.shape, axis, *sizes.shape, Const(size)))
        return sequences.unstacked(moved_axis(cut, axis, 0))
    if not isinstance(sizes.shape[0], Const):
        return _by_any_sizes(x, axis, sizes)
    lengths = extents_of(sizes, "the sizes")
    *starts, end = ZERO, *accumulate(lengths, lambda a, b: simplify(a + b))
    agree(end, whole, "the parts must add up to the whole")
    return Listed(x.dtype, tuple(part(x, a, n, axis) for a, n in zip(starts, lengths, strict=True)))


def _in_chunks(x: Value, axis: int, size: Expr) -> Tensors:
    expect(size > 0, "cannot split into parts of no size")
    count = simplify(ceildiv(x.shape[axis], maximum(size, 1)))

    def chunk(place: Expr) -> Value:
        return part(x, place * size, minimum(size, x.shape[axis] - place * size), axis)

    if isinstance(count, Const) and count.value <= SMALL:
        return Listed(x.dtype, tuple(chunk(Const(place)) for place in range(count.value)))
    return sequences.tabulated(count, x.dtype, chunk)


def _by_any_sizes(x: Value, axis: int, sizes: Value) -> Tensors:
    def one_more(place: Expr, carried: Sequence[Item]) -> Pass:
        sequence, taken = carried
        assert isinstance(taken, Value)
        (size,), start = extents_of(part(sizes, place, ONE), "a size"), count_in(taken)
        piece = part(x, start, size, axis)
        return Pass([inserted(_sequence(sequence), piece), literal([start + size], ())])

    (sequence, taken), _ = repeat(
        sizes.shape[0], [Listed(x.dtype, ()), literal([ZERO], ())], one_more
    )
    assert isinstance(taken, Value)
    agree(count_in(taken), x.shape[axis], "the parts must add up to the whole")
    return _sequence(sequence)


@converts("SequenceMap")
def sequence_map(first: Item, *others: Item, body: Subgraph) -> Sequence[Item]:
    operands = [_sequence(first), *map(content_of, others)]
    count = _sequence(first).length
    for operand in operands:
        if not isinstance(operand, Value):
            count = agree(count, operand.length, "the sequences differ in length")

    def one_more(place: Expr, carried: Sequence[Item]) -> Pass:
        results = body(*(x if isinstance(x, Value) else tensor_at(x, place) for x in operands))
        return Pass([insert(*pair) for pair in zip(carried, results, strict=True)])  # type: ignore[arg-type]

    kinds = [unwrapped(info.type, f"the output {info.name!r}")[0] for info in body.proto.output]
    mapped: Sequence[Item] = [empty(dtype=kind.elem_type) for kind in kinds]
    if not (isinstance(first, Listed) and isinstance(count, Const)):
        return repeat(count, mapped, one_more)[0]
    for place in range(count.value):
        mapped = one_more(Const(place), mapped).carried
    return mapped
