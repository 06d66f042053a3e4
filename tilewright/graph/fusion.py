"""Choosing the values that go to memory. Each is one kernel, with all that it alone needs."""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright import te
from tilewright.graph.ir import Value, cell_total, in_order
from tilewright.graph.variants import winograd_tiles
from tilewright.ops import movement, product, window
from tilewright.ops.operator import Kind
from tilewright.ops.quantize import dequantize
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.expr import ONE, ZERO, Expr, Load, Var
from tilewright.tir.linear import factors, linear
from tilewright.tir.visit import substitute

LARGE_CELLS = 1 << 16
DEPTH = 32  # the longest chain of nodes in one kernel
REDUCTION_DEPTH = 5  # what one counts for, since scheduling grows with the square of the blocks


def is_view(value: Value) -> bool:
    return value.kind in (Kind.PERMUTATION, Kind.VIEW)


def _row_rank(value: Value) -> int | None:
    """For a reduction over trailing axes, how many axes lead them."""
    if value.kind is not Kind.REDUCTION:
        return None
    rank = value.ndim - len(axes := value.attrs["axes"])
    return rank if all(axis >= rank for axis in axes) else None


def _scatters_tiles(value: Value, anchor: Value) -> bool:
    """Whether `value` splits or joins the axes of Winograd's tiles.

    No proof would then find the cells that one tile gives, so threads could not share the tiles.
    """
    reshapes = value.op is movement.reshape and not {*value.shape} <= {ONE, *anchor.shape}
    return reshapes and bool(winograd_tiles(anchor))


def is_anchor(value: Value) -> bool:
    """Whether the node shapes its kernel's loops, so that a kernel has room for only one."""
    return value.kind in (Kind.CONTRACTION, Kind.REDUCTION) and _row_rank(value) is None


def unreshaped(value: Value) -> Value:
    """The value whose memory can stand for `value`."""
    while value.op is movement.reshape:
        value = value.inputs[0]
    return value


def _affine_source(value: Value, free: int = 0) -> Value:
    """The furthest value behind a chain of views from which `value` is read without division.

    The first `free` axes may be divided.
    """
    indices: list[Expr] = list(axes := [Var("i") for _ in value.shape])
    sizes = (size for extent in value.shape for size in extent.vars)
    analyzer = Analyzer().with_sizes(sizes).bind_all(zip(axes, value.shape, strict=True))
    source = value
    for _ in range(DEPTH // 2):
        if value.node is None or not is_view(value):
            break
        (behind,) = value.inputs
        stage = value.node.op(te.placeholder(behind.shape, behind.dtype), **value.attrs).stage
        assert stage is not None
        load = substitute(stage.value, dict(zip(stage.axes, indices, strict=True)))
        assert isinstance(load, Load)
        value, indices = behind, [analyzer.simplify(index) for index in load.indices]
        parts = (part for i in indices for atom in linear(i).terms for part in factors(atom))
        if all(not part.operands or part.vars.isdisjoint(axes[free:]) for part in parts):
            source = value
    return source


def _operands_in_memory(value: Value, users: Mapping[Value, list[Value]]) -> list[Value]:
    """What must be stored for a contraction to read its operands with plain loads."""
    if "windows" not in value.attrs:
        if value.op not in (product.matmul, product.attention):
            return list(map(_affine_source, value.inputs))
        rows, matrices = value.inputs  # a head of keys may serve several of queries, by a division
        shared = _affine_source(matrices, free=matrices.ndim - 2)
        return [shared] if value.op is product.attention else [_affine_source(rows), shared]
    x, *weights = value.inputs
    if x.op is movement.concat and len(users[x]) == 1:  # the kernel's first block joins them
        return [*x.inputs, *weights]
    source = _affine_source(x)  # the kernel's first block lays out a graph input
    return [x if unreshaped(source).node else source, *weights]


@dataclass(slots=True)
class _Place:
    """Where a node stands in the kernel of `root`."""

    root: Value
    depth: int
    shared: int  # how many of its leading axes are also the root's
    stretched: bool  # whether some cell is read for several of the root's


class _Fusion:
    def __init__(self, outputs: list[Value]) -> None:
        self.values = in_order(outputs)
        self.position = {value: position for position, value in enumerate(self.values)}
        self.users: defaultdict[Value, list[Value]] = defaultdict(list)
        for value in self.values:
            for operand in dict.fromkeys(value.inputs):
                self.users[operand].append(value)
        self.outputs = set(outputs)
        self.stored = set(outputs)
        self.anchors: dict[Value, Value] = {}  # by the end of their epilogues
        self.claimed: set[Value] = set()  # anchors and their epilogues
        self.row_ranks: dict[Value, int | None] = {}  # by root; None for an anchor's kernel

    def run(self) -> list[Value]:
        for value in self.values:
            if value.kind is Kind.CONTRACTION:
                self.stored.update(map(unreshaped, _operands_in_memory(value, self.users)))
            elif value.kind is Kind.PROCEDURE:
                self.stored.update([value, *map(unreshaped, value.inputs)])
        for value in reversed(self.values):
            if is_anchor(value):
                self.claim_epilogue(value)
        self.place_the_rest()
        self.stored -= {x for x in self.stored - self.outputs if self.feeds_pointwise(x)}
        self.stored -= {x for x in self.stored - self.outputs if self.is_output_reshaped(x)}
        return [value for value in self.values if value.node and value in self.stored]

    def claim_epilogue(self, anchor: Value) -> None:
        """Take the longest run of elementwise nodes and permutations that one value leaves."""
        taken, end = [anchor], 1
        unread = {anchor: len(self.users[anchor])}  # readers that are not yet taken
        queue = [self.position[user] for user in self.users[anchor]]
        while queue and len(taken) < DEPTH // 2 and taken[-1] not in self.stored:
            if (value := self.values[heapq.heappop(queue)]) is taken[-1]:
                continue
            inside = [operand for operand in dict.fromkeys(value.inputs) if operand in unread]
            if value.op is product.attention and self.joins(anchor, taken, value, unread):
                self.claimed.update(taken)
                return
            elementwise = value.kind is Kind.ELEMENTWISE
            if elementwise:
                fits = all(operand.shape == value.shape for operand in inside)
            else:
                fits = value.kind is Kind.PERMUTATION and sum(unread.values()) == 1
                fits = fits and not _scatters_tiles(value, anchor)
            if not fits or value in self.claimed:
                break
            for operand in inside:
                unread[operand] -= 1
            taken.append(value)
            can_end = elementwise and value.op is not dequantize  # codes take less memory
            if not any(unread.values()) and (can_end or value in self.stored):
                end = len(taken)
            unread[value] = len(self.users[value])
            for user in self.users[value]:
                heapq.heappush(queue, self.position[user])
        self.claimed.update(taken[:end])
        self.stored.add(taken[end - 1])
        self.anchors[taken[end - 1]] = anchor

    def feeds_pointwise(self, value: Value) -> bool:
        """Whether `value` is a large depthwise result that only a 1x1 convolution reads.

        The two then share a kernel, whose schedule can pass it on tile by tile, or whole.
        """
        anchor, readers = self.anchors.get(value), self.users[value]
        if anchor is None or anchor.op is not window.conv or anchor.inputs[1].shape[-2] is not ONE:
            return False
        if len(readers) != 1 or (reader := readers[0]).op is not window.conv:
            return False
        taps = {(w.size, w.stride, w.before, w.after) for w in reader.attrs["windows"]}
        pointwise = taps == {(1, 1, ZERO, ZERO)} and reader.attrs["groups"] == 1
        alone = reader.inputs[0] is value and reader.inputs[1].shape[-2] is not ONE
        return pointwise and alone and cell_total(value) >= LARGE_CELLS

    def is_output_reshaped(self, value: Value) -> bool:
        """Whether a procedure can write its result straight to an output of another shape."""
        readers = self.users[value]
        if value.kind is not Kind.PROCEDURE or len(readers) != 1:
            return False
        (last,) = readers
        return last.op is movement.reshape and last in self.outputs and not self.users[last]

    @staticmethod
    def joins(
        anchor: Value, taken: list[Value], attention: Value, unread: dict[Value, int]
    ) -> bool:
        """Whether `taken` are a product and its epilogue that only make an attention's scores."""
        in_place = all(value.kind is Kind.ELEMENTWISE for value in taken[1:])
        only = sum(unread.values()) == 1 and attention.inputs[0] is taken[-1]
        return anchor.op is product.matmul and in_place and only

    def place_the_rest(self) -> None:
        """From the outputs back, put each node in the kernel of its readers, or store it."""
        rows = self.row_work()
        reads: defaultdict[Value, list[_Place]] = defaultdict(list)
        for value in reversed(self.values):
            if value.node is None:
                continue
            places = _merge(reads.pop(value, []))
            if value not in self.stored and not self.can_fuse(value, places, rows.get(value)):
                self.stored.add(value)
            if value in self.stored:
                places = [_Place(value, 0, value.ndim, stretched=False)]
            for place in places:
                if value in self.claimed or value.kind is Kind.REDUCTION:
                    rank = None if value in self.claimed else _row_rank(value)
                    self.row_ranks.setdefault(place.root, rank)
                for operand in value.inputs:
                    reads[operand].append(_behind(value, operand, place))

    def row_work(self) -> dict[Value, int]:
        """Reductions over trailing axes and the elementwise nodes after them, with row ranks."""
        ranks: dict[Value, int] = {}
        for value in self.values:
            if (rank := _row_rank(value)) is not None:
                ranks[value] = rank
            elif value.kind is Kind.ELEMENTWISE:
                for x in value.inputs:
                    if x in ranks and x not in self.stored and x.ndim == value.ndim:
                        ranks[value] = ranks[x]
        return ranks

    def can_fuse(self, value: Value, places: list[_Place], rank: int | None) -> bool:
        if value in self.claimed or value.op is movement.literal:
            return True
        if any(place.depth >= DEPTH for place in places):
            return False
        if is_view(value):
            return True
        if len(places) > 1:
            return False
        (place,) = places
        if rank is not None:  # better to end the rows' kernel here than to cut it in pieces
            return rank <= place.shared and self.row_ranks.get(place.root, rank) == rank
        if not place.stretched or value.kind is Kind.LOOKUP:
            return True
        # Work that is done once for each row of a row-wise kernel stays in it.
        rank = self.row_ranks.get(place.root, place.shared or None)
        return rank is not None and rank <= place.shared


def _behind(value: Value, operand: Value, place: _Place) -> _Place:
    """The place of an operand, given that of its reader."""
    shared = 0
    aligned = value.kind in (Kind.ELEMENTWISE, Kind.REDUCTION) and operand.ndim == value.ndim
    if aligned or value.op is movement.reshape:
        while shared < min(place.shared, operand.ndim):
            if operand.shape[shared] is not value.shape[shared]:
                break
            shared += 1
    grows = value.kind is Kind.ELEMENTWISE or value.op is movement.expand
    stretched = place.stretched and value.kind is not Kind.REDUCTION
    stretched |= grows and operand.shape != value.shape
    depth = place.depth + (REDUCTION_DEPTH if value.kind is Kind.REDUCTION else 1)
    return _Place(place.root, depth, shared, stretched)


def _merge(places: list[_Place]) -> list[_Place]:
    """One place for each kernel, which holds for all of the reads there."""
    merged: dict[Value, _Place] = {}
    for place in places:
        known = merged.setdefault(place.root, place)
        known.depth, known.shared = max(known.depth, place.depth), min(known.shared, place.shared)
        known.stretched |= place.stretched
    return list(merged.values())


def stored_values(outputs: list[Value]) -> list[Value]:
    """The values that kernels write, in an order in which they can be computed."""
    return _Fusion(outputs).run()
