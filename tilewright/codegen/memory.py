"""Loading and storing cells, and vectors of any stride."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial, reduce
from itertools import pairwise, takewhile, zip_longest

from tilewright.codegen.addresses import Addresses
from tilewright.codegen.arithmetic import from_memory, splat, to_memory
from tilewright.codegen.builder import Value
from tilewright.codegen.spelling import stored_as, type_of, vector_of
from tilewright.tir import Analyzer, Buffer, Call, Const, Expr, Load, Ramp, Var, dtypes
from tilewright.tir.dtypes import INDEX
from tilewright.tir.facts import is_index
from tilewright.tir.intrinsics import flat_index
from tilewright.tir.linear import Linear, constant, linear
from tilewright.tir.visit import in_lane, substitute

SHORT_STRIDES = (-1, 2, 3, 4)  # at which shuffling whole vectors beats a gather or a scatter


class Memory(Addresses):
    """Picks for each access the quickest of a plain one, shuffles, and a gather or a scatter."""

    def _locate(self, cell: Load, position: Linear, stride: int | None) -> tuple[Value, bool]:
        """One address if the lanes are neighbours, else one each; and whether they are ours."""
        buffer, indices, lanes = cell.buffer, cell.indices, dtypes.lanes(cell.dtype)
        if stride != 1:
            return self._step(buffer, [self._evaluate(flat_index(indices, buffer.shape))]), False
        return self._step(buffer, self._terms(position)), self._is_ours(buffer, position, lanes)

    def _first_and_stride(
        self, buffer: Buffer, indices: Sequence[Expr], lanes: int
    ) -> tuple[Linear, int | None]:
        """The position of the first lane, and the cells from each lane to the next, if constant."""
        if lanes == 1:
            return self._position(buffer, indices), 1
        *row, last = indices
        while isinstance(last, Call) and last.op == "require":  # checked lanes may still be a run
            self._evaluate(last)
            last = last.operands[0]
        if isinstance(last, Ramp) and all(index.dtype == INDEX for index in row):
            base, stride = last.operands
            first = self._position(buffer, [*row, base])
            return first, stride.value if isinstance(stride, Const) else None
        if pattern := _pattern(buffer, indices, lanes):
            first, offsets = pattern
            if len(steps := {b - a for a, b in pairwise(offsets)}) == 1:
                return first + offsets[0], steps.pop()
        return constant(0), None

    def load(self, load: Load, mask: Value | None) -> Value:
        buffer, lanes = load.buffer, dtypes.lanes(load.dtype)
        position, stride = self._first_and_stride(buffer, load.indices, lanes)
        near = _pattern(buffer, load.indices, lanes) if stride is None else None
        if stride in SHORT_STRIDES and stride <= lanes:
            loaded = self._deinterleaved(buffer, position, stride, lanes, mask)
        elif near and max(near[1]) < lanes:
            loaded = self._picked(buffer, *near, mask)
        else:
            pointer, ours = self._locate(load, position, stride)
            loaded = self._read(buffer, pointer, lanes, None if ours else mask)
        return from_memory(self._out, loaded, load.dtype)

    def _read(self, buffer: Buffer, pointer: Value, lanes: int, mask: Value | None) -> Value:
        out, align = self._out, dtypes.itemsize(buffer.dtype)
        type = vector_of(type_of(stored_as(buffer.dtype)), lanes)
        if pointer.type == "ptr" and mask is None:
            return out.here(type, f"load {type}, {pointer}, align {align}")
        vector = type if lanes > 1 else f"<1 x {type}>"
        operands = (
            f"{_aligned(pointer, align)}, {self._lanes(mask, lanes)}, {vector} zeroinitializer"
        )
        kind = "load" if pointer.type == "ptr" else "gather"
        return out.convert(
            "bitcast", out.here(vector, f"call {vector} @llvm.masked.{kind}({operands})"), type
        )

    def _windows(
        self, buffer: Buffer, first: Linear, stride: int, lanes: int
    ) -> Iterator[tuple[Value, list[int]]]:
        """Runs of neighbouring cells that cover a strided vector, and reach past neither end.

        Each is its address, and for each of its cells the lane that names it, or else `lanes`.
        """
        named = {lane * stride: lane for lane in range(lanes)}
        last = max(named) - lanes + 1
        starts = [*range(min(named), last, lanes), last]
        if stride > 0:
            aligned = [n * lanes - first.const % stride for n in range(stride)]
            starts = aligned if self._is_ours(buffer, first + aligned[-1], lanes) else starts
        for start in starts:
            owners = [named.pop(cell, lanes) for cell in range(start, start + lanes)]
            yield self._step(buffer, self._terms(first + start)), owners

    def _spread(self, mask: Value, owners: Sequence[int]) -> Value:
        return self._out.shuffle(mask, Value(mask.type, "zeroinitializer"), owners)

    def _deinterleaved(
        self, buffer: Buffer, first: Linear, stride: int, lanes: int, mask: Value | None
    ) -> Value:
        """A few plain loads and shuffles, which are far quicker than a gather."""
        (result, owners), *others = (
            (self._read(buffer, pointer, lanes, mask and self._spread(mask, owners)), owners)
            for pointer, owners in self._windows(buffer, first, stride, lanes)
        )
        picks = [owners.index(lane) if lane in owners else 0 for lane in range(lanes)]
        for window, owners in others:
            picks = [lanes + owners.index(n) if n in owners else picks[n] for n in range(lanes)]
            result, picks = self._out.shuffle(result, window, picks), list(range(lanes))
        return result if others else self._out.shuffle(result, result, picks)

    def _picked(
        self, buffer: Buffer, first: Linear, offsets: Sequence[int], mask: Value | None
    ) -> Value:
        """One load and a shuffle, where the lanes name a few neighbours, as in `A[j // 2]`."""
        out, lanes = self._out, len(offsets)
        readers = [[n for n in range(lanes) if offsets[n] == cell] for cell in range(lanes)]
        turns = zip_longest(*readers, fillvalue=lanes)
        needs = (self._spread(self._lanes(mask, lanes), owners) for owners in turns)
        needed = reduce(partial(out.binary, "or"), needs) if mask else next(needs)
        window = self._read(buffer, self._step(buffer, self._terms(first)), lanes, needed)
        return out.shuffle(window, window, offsets)

    def store(self, cell: Load, value: Value, mask: Value | None) -> None:
        out, buffer, lanes = self._out, cell.buffer, dtypes.lanes(cell.dtype)
        position, stride = self._first_and_stride(buffer, cell.indices, lanes)
        quick_masks = "avx512f" in out.module.target.features  # elsewhere, single cells are quicker
        if stride == -1 or (stride in SHORT_STRIDES and stride <= lanes and quick_masks):
            value = to_memory(out, value, cell.dtype)
            for pointer, owners in self._windows(buffer, position, stride, lanes):
                spread = self._spread(self._lanes(mask, lanes), owners)
                whole, moved = mask is None and stride == -1, out.shuffle(value, value, owners)
                self._write(cell, pointer, moved, None if whole else spread)
            return
        pointer, ours = self._locate(cell, position, stride)
        if mask and ours:
            value, mask = out.select(mask, value, self.load(cell, None)), None
        self._write(cell, pointer, to_memory(out, value, cell.dtype), mask)

    def _write(self, cell: Load, pointer: Value, value: Value, mask: Value | None) -> None:
        out, lanes, align = self._out, dtypes.lanes(cell.dtype), dtypes.itemsize(cell.buffer.dtype)
        if pointer.type == "ptr" and mask is None:
            out.effect(f"store {value}, {pointer}, align {align}")
            return
        vector = value if lanes > 1 else out.convert("bitcast", value, f"<1 x {value.type}>")
        kind = "store" if pointer.type == "ptr" else "scatter"
        if kind == "store" and lanes > 1 and "avx512f" in out.module.target.features:
            vector = self._hiding_truncation(vector, stored_as(cell.dtype))
        operands = f"{vector}, {_aligned(pointer, align)}, {self._lanes(mask, lanes)}"
        out.effect(f"call void @llvm.masked.{kind}({operands})")

    def _hiding_truncation(self, vector: Value, dtype: str) -> Value:
        """`vector`, combined with a zero that LLVM cannot see through.

        LLVM 22 merges a truncation into a masked store. If it then finds that only one lane is on,
        it stores that lane at its old width, over the cells that follow.
        """
        if dtypes.is_float(dtype) or dtypes.bits(dtype) == 64:
            return vector
        element, lanes = dtypes.parse(dtype)
        zero = self._out.convert("trunc", self._hidden_zero, type_of(element))
        return self._out.binary("or", vector, splat(self._out, zero, lanes))

    @cached_property
    def _hidden_zero(self) -> Value:
        return self._out.pure(
            "i32", f"load volatile i32, {self._out.stack_slot('i32', initial='0')}"
        )

    def _lanes(self, mask: Value | None, lanes: int) -> Value:
        if mask is None:
            return Value(vector_of("i1", lanes), "splat (i1 true)")
        return self._out.convert("bitcast", mask, f"<{lanes} x i1>")


def _pattern(
    buffer: Buffer, indices: Sequence[Expr], lanes: int
) -> tuple[Linear, list[int]] | None:
    """The lowest position that a vector names, and each lane's distance from it, if constant.

    Indices such as [i // 8, i % 8] are neighbours only once they are put together.
    """
    lane, flat = Var("lane"), flat_index(indices, buffer.shape)
    if flat.buffers or not is_index(scalar := in_lane(flat, lane)):
        return None
    position = linear(Analyzer().bind(lane, Const(lanes)).simplify(scalar))
    moving, fixed = position.partition(lambda atom, _: lane in atom.vars)
    places = (substitute(moving.expr(), {lane: Const(n)}) for n in range(lanes))
    offsets = [int(place) for place in takewhile(lambda x: isinstance(x, Const), places)]
    if len(offsets) < lanes:
        return None
    return fixed + min(offsets), [offset - min(offsets) for offset in offsets]


def _aligned(pointer: Value, align: int) -> str:
    return f"{pointer.type} align {align} {pointer.name}"
