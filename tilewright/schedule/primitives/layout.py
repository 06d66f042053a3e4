"""Changing how a buffer's cells, or a block's instances, are numbered."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import ArgumentError, ProgramError
from tilewright.schedule.excerpt import unused_name
from tilewright.schedule.handles import BlockRV
from tilewright.schedule.nests import block_over, over
from tilewright.schedule.primitives.lookup import BufferRef, operand, operand_place
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site, find_allocation
from tilewright.schedule.stages import as_stage
from tilewright.schedule.state import State, local_primitive, primitive
from tilewright.tir.access import accesses
from tilewright.tir.dependence import buffers_used
from tilewright.tir.expr import ZERO, Buffer, Const, Expr, Var
from tilewright.tir.folding import cast, negate
from tilewright.tir.footprint import Footprint, extents_of, footprint
from tilewright.tir.index_map import IndexMap
from tilewright.tir.intrinsics import all_of
from tilewright.tir.stmt import Allocate, Axis, AxisKind, Block, PrimFunc, Stmt, Store, pack, unpack
from tilewright.tir.visit import redirect, substitute

IndexMapLike = IndexMap | Callable[..., Any]


def resolve_map(
    sch: State, index_map: IndexMapLike, shape: Sequence[Expr]
) -> tuple[IndexMap, tuple[Expr, ...]]:
    """A one-to-one map over `shape`, which the trace can hold, and the shape that it leads to."""
    try:
        if not isinstance(index_map, IndexMap):
            index_map = IndexMap.from_func(index_map, ndim=len(shape))
        free = {var for output in index_map.outputs for var in sch.sampled(output)}
        sampled = {var: Const(sch.integer(var, "a size")) for var in free}
        outputs = tuple(substitute(output, sampled) for output in index_map.outputs)
        index_map = IndexMap.from_json(IndexMap(index_map.inputs, outputs).as_json())
        mapped = index_map.map_shape(shape)
    except (ArgumentError, ProgramError, TypeError) as error:
        raise Refusal(
            "{error}",
            hint="write a function of {rank} indices, such as lambda i, j: (j // 8, i, j % 8)",
            error=error,
            rank=len(shape),
        ) from None
    sch.record(index_map=index_map)
    return index_map, mapped


def require_one_to_one(index_map: IndexMap, shape: Sequence[Expr], block: Block) -> None:
    if not index_map.is_one_to_one(shape):
        raise Refusal(
            "the index map {outputs} may send two points to one",
            hint="keep every part of each index, as in (i // 8, i % 8)",
            outputs=index_map.outputs,
            block=block,
        )


def with_buffer(
    func: PrimFunc,
    old: Buffer,
    new: Buffer,
    reindex: Callable[[tuple[Expr, ...]], Sequence[Expr]] = tuple,
) -> PrimFunc:
    """The function with `new` declared and used in place of `old`."""
    if site := find_allocation(func, old):
        return site.replaced(Allocate(new, redirect(site.node.body, old, new, reindex)))
    params = tuple(new if param is old else param for param in func.params)
    return replace(func, params=params, body=redirect(func.body, old, new, reindex))


@primitive
def transform_layout(
    sch: State,
    block: BlockRV | str,
    buffer: BufferRef,
    index_map: IndexMapLike,
    pad_value: float | Expr | Callable[..., Any] | None = None,
    assume_injective_transform: bool = False,
) -> None:
    """Store a buffer's cells elsewhere, and change every access to match.

        B[k, n], of shape (64, 100)   ->   B[n // 48, k, n % 48], of shape (3, 64, 48)

    `buffer` is `("read", index)`, `("write", index)` or a name. The map must be provably one to
    one, whatever `assume_injective_transform` says, but need not fill the new shape. A parameter
    changes its shape too; `parameter_layouts` then has the map, whose `pack` lays an array out. The
    function writes `pad_value`, a constant, into the padding of a parameter that it writes.
    """
    site = sch.block(block)
    sch.record(buffer=(place := operand_place(site.node, buffer)))
    sch.show_users(old := operand(sch, site.node, *place))
    layout, shape = resolve_map(sch, index_map, old.shape)
    require_one_to_one(layout, old.shape, site.node)
    new = Buffer(old.name, shape, old.dtype, old.scope)
    if any(access.indices is None for access in accesses(sch.excerpt.func.body, old)):
        raise Refusal(
            "a call is given the address of {buffer}, and relies on its layout",
            hint="transform the layout before tensorize",
            buffer=old,
        )
    func = with_buffer(sch.excerpt.func, old, new, layout.map_indices)
    if lost := set(sch.excerpt.func.sizes) - set(func.sizes):
        raise Refusal(
            "no parameter's shape would give the size {size} any more",
            hint="leave that axis of {buffer} whole, or transform a cache of it",
            size=min(var.name for var in lost),
            buffer=old,
        )
    if pad_value is not None:
        layout = replace(layout, pad_value=_constant(sch, pad_value, len(shape)))
        sch.record(pad_value=layout.pad_value)
    if new in func.buffers:
        key = (sch.working, next(at for at, param in enumerate(func.params) if param is new))
        sch.layouts = {**sch.layouts, key: (*sch.layouts.get(key, ()), layout)}
        if layout.pad_value is not None and new in buffers_used(func.body)[1]:
            name = unused_name(sch.excerpt, f"{new.name}_padding")
            func = _with_padding_filled(
                func, name, new, layout.inverse(old.shape), layout.pad_value
            )
    sch.commit(func)


def _constant(sch: State, pad_value: Any, rank: int) -> float:
    value = sch.value(
        pad_value(*(Var("i") for _ in range(rank))) if callable(pad_value) else pad_value
    )
    if not isinstance(value, numbers.Real):
        raise Refusal("the padding cannot hold {value}", hint="pass a number", value=repr(value))
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _with_padding_filled(
    func: PrimFunc, name: str, buffer: Buffer, inverse: tuple[IndexMap, list[Expr]], value: float
) -> PrimFunc:
    back, is_data = inverse
    if not is_data:
        return func
    loops = dict(zip(back.inputs, buffer.shape, strict=True))
    fill = block_over(name, loops, Store(buffer, back.inputs, cast(value, buffer.dtype)))
    nest = over(Footprint(loops, back.inputs, (negate(all_of(is_data)),)), fill, unit_loops=True)
    top = Site[Stmt](func, (func.body,))
    top = top.child(top.node.body) if isinstance(top.node, Block) else top
    buffers, stmts = unpack(top.node)
    return top.replaced(pack(buffers, [*stmts, nest]))


@local_primitive
def transform_block_layout(sch: State, block: BlockRV | str, index_map: IndexMapLike) -> None:
    """Give a block new axes, the images of its old ones, and new loops over them.

        for i, j in grid(4, 8): S(i, j)   ->   for x in range(32): S(x // 8, x % 8)

    That is the map `lambda i, j: i * 8 + j`. It must be one to one, and must not mix spatial axes
    with reduce axes.
    """
    stage = as_stage(sch.block(block))
    old, top = stage.block, stage.site.own_nest()
    extents = [axis.extent for axis in old.axes]
    layout, shape = resolve_map(sch, index_map, extents)
    require_one_to_one(layout, extents, old)
    kinds = dict(zip(layout.inputs, (axis.kind for axis in old.axes), strict=True))
    mixed = [{kinds[var] for var in output.vars} or {AxisKind.SPATIAL} for output in layout.outputs]
    origin = layout.map_indices([0] * len(extents))
    carried = [at for at, kind in enumerate(mixed) if kind != {AxisKind.SPATIAL}]
    same_order = [layout.outputs[at] for at in carried] == [
        var for var, kind in kinds.items() if kind is not AxisKind.SPATIAL
    ]
    if (
        any(len(kind) > 1 for kind in mixed)
        or any(origin[at] is not ZERO for at in carried)
        or not (same_order or (stage.accumulates() and carried))
    ):
        raise Refusal(
            "the map mixes the spatial and reduce axes of {block}, or disturbs its reduction",
            hint="map each kind of axis by itself, and keep the reduce axes starting at 0",
            block=old,
        )
    back, is_data = layout.inverse(extents)
    if stage.is_plain_nest():
        nest = Footprint(dict(zip(back.inputs, shape, strict=True)), back.inputs, tuple(is_data))
    elif not carried and (stage.repeatable or stage.runs_once(top.depth)):
        loops, _ = stage.site.controls(top.depth)
        point = layout.map_indices([axis.value for axis in old.axes])
        nest = footprint(extents_of(loops), point, [old.predicate], top.analyzer())
    else:
        raise Refusal(
            "the loops of {block} do not simply run over its axes",
            hint="transform the block before moving it",
            block=old,
        )
    new = [Var(f"v{place}") for place in range(len(shape))]
    axes = tuple(Axis(v, n, kind, v) for v, n, (kind,) in zip(new, shape, mixed, strict=True))
    values = dict(zip((axis.var for axis in old.axes), back.map_indices(new), strict=True))
    rewritten = substitute(replace(old, axes=axes, reads=None, writes=None), values)
    assert isinstance(rewritten, Block)
    sch.commit(top.replaced(over(nest, rewritten, unit_loops=True)), suspects=stage.outputs)


@local_primitive
def reorder_block_iter_var(sch: State, block: BlockRV | str, new_order: Sequence[int]) -> None:
    """List a block's axes in another order: `new_order` has their old positions. No loop moves.

    block(vi = i, vj = j)   ->   block(vj = j, vi = i)
    """
    site = sch.block(block)
    order = [sch.integer(place, "a position", least=0) for place in new_order]
    if sorted(order) != list(range(len(site.node.axes))):
        raise Refusal(
            "{order} does not list each of the {count} axes of {block} once",
            hint="pass a permutation of their positions",
            order=order,
            count=len(site.node.axes),
            block=site.node,
        )
    sch.commit(site.replaced(replace(site.node, axes=tuple(site.node.axes[at] for at in order))))
