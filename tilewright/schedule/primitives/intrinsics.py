"""Replacing a tile's loops by a registered implementation of the same computation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from tilewright.errors import ArgumentError
from tilewright.schedule.excerpt import namer
from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.matching import Match, match
from tilewright.schedule.nests import duplicate
from tilewright.schedule.primitives.blocks import blockize
from tilewright.schedule.primitives.storage import aligned_buffers
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.stages import with_axes
from tilewright.schedule.state import State, primitive
from tilewright.schedule.tensor_cores import mma_intrinsics
from tilewright.tir.access import assumes_dense
from tilewright.tir.expr import Address, Buffer, Call, Const, Expr
from tilewright.tir.intrinsics import stride_of
from tilewright.tir.keys import TENSORIZED
from tilewright.tir.regions import block_regions
from tilewright.tir.stmt import NOTHING, Block, PrimFunc, Stmt
from tilewright.tir.structural import structural_equal
from tilewright.tir.visit import (
    expr_rewriter,
    map_expressions,
    redirect,
    rewrite,
    substitute,
)


@dataclass(slots=True, eq=False)
class TensorIntrin:
    """`desc` says in plain loops what `impl` computes. Whoever registers them vouches for that."""

    desc: PrimFunc
    impl: PrimFunc

    _registered: ClassVar[dict[str, TensorIntrin]] = {}

    @staticmethod
    def register(name: str, desc: PrimFunc, impl: PrimFunc, override: bool = False) -> None:
        """Make an intrinsic known to `tensorize`. Both functions take the same buffers."""
        if name in TensorIntrin._registered and not override:
            raise ArgumentError(f"the intrinsic {name!r} is already registered; pass override=True")
        if not (isinstance(desc, PrimFunc) and isinstance(impl, PrimFunc)):
            raise ArgumentError("an intrinsic's description and implementation must be PrimFuncs")
        described, given = (replace(func, body=NOTHING, attrs={}, name="") for func in (desc, impl))
        if len(desc.buffers) < len(desc.params) or not structural_equal(described, given):
            raise ArgumentError(f"the two functions of {name!r} must take only the same buffers")
        TensorIntrin._registered[name] = TensorIntrin(desc, impl)

    @staticmethod
    def get(name: str, allow_missing: bool = False) -> TensorIntrin | None:
        if name not in TensorIntrin._registered and str(name).startswith("mma_"):
            for built_in, functions in mma_intrinsics().items():
                TensorIntrin._registered.setdefault(built_in, TensorIntrin(*functions))
        if name not in TensorIntrin._registered and not allow_missing:
            raise ArgumentError(f"no intrinsic is registered as {name!r}")
        return TensorIntrin._registered.get(name)


@primitive
def tensorize(
    sch: State,
    block_or_loop: BlockRV | LoopRV,
    tensor_intrin: str,
    preserve_unit_iters: bool = True,
) -> None:
    """Replace a block's body, or a loop's nest, by an intrinsic from `TensorIntrin.register`.

        for x, y in grid(4, 4):
            C[i*4+x, j*4+y] += A[i*4+x] * B[j*4+y]   ->   outer_product(C[i*4:, j*4:], A[i*4:], ...)

    The loops must match the intrinsic's description, each of whose buffers stands for a window in
    the last axes of a real one. A loop is blockized first.
    """
    if (intrinsic := TensorIntrin.get(tensor_intrin, allow_missing=True)) is None:
        raise Refusal(
            "no intrinsic is registered as {name}",
            hint="call TensorIntrin.register first",
            name=repr(tensor_intrin),
        )
    is_loop = isinstance(block_or_loop, LoopRV)
    site = sch.block(blockize(sch, block_or_loop) if is_loop else block_or_loop)  # type: ignore[arg-type]
    old = site.node
    found = match(intrinsic.desc, old, with_axes(site.analyzer(), old))
    reads, writes = block_regions(replace(old, init=None, reads=None, writes=None))
    body = duplicate(_instantiate(intrinsic, found, old, sch.excerpt.func), namer(sch.excerpt))
    annotations = {**old.annotations, TENSORIZED: tensor_intrin}
    new = replace(old, body=body, annotations=annotations, reads=reads, writes=writes)
    sch.commit(site.replaced(new))


def _instantiate(intrinsic: TensorIntrin, found: Match, block: Block, func: PrimFunc) -> Stmt:
    """The implementation's body, working on the windows that the description matched."""
    desc, impl = intrinsic.desc, intrinsic.impl
    body = impl.body.body if isinstance(impl.body, Block) and not impl.body.axes else impl.body
    for described, param in zip(desc.buffers, impl.buffers, strict=True):
        if described not in found.windows:
            raise Refusal(
                "the description does not use {buffer}",
                hint="remove that parameter",
                buffer=described,
            )
        buffer, starts = found.windows[described]
        shape = [substitute(extent, found.values) for extent in described.shape]
        whole_rows = shape[1:] == list(buffer.shape[len(starts) - len(shape) + 1 :])
        has_gaps = not whole_rows or (len(shape) > 1 and buffer in aligned_buffers(func))
        if has_gaps and assumes_dense(body, param):
            raise Refusal(
                "the intrinsic takes {param} to be contiguous, but its window of {buffer} is not",
                hint="declare strides for it and pass them to the call, or transform_layout first",
                param=param,
                buffer=buffer,
                block=block,
            )
        body = _through_window(body, param, buffer, starts)
    sizes = zip(impl.sizes, desc.sizes, strict=True)
    return substitute(body, {ours: found.values[theirs] for ours, theirs in sizes})


def _through_window(body: Stmt, param: Buffer, buffer: Buffer, starts: Sequence[Expr]) -> Stmt:
    leading = len(starts) - len(param.shape)

    def with_real_stride(expr: Expr) -> Expr:
        match expr:
            case Call("stride", (Address() as address, Const(axis))) if address.buffer is param:
                return stride_of(buffer, leading + axis)
        return expr

    def shifted(cell: tuple[Expr, ...]) -> list[Expr]:
        return [*starts[:leading], *(a + b for a, b in zip(starts[leading:], cell, strict=True))]

    change = expr_rewriter(with_real_stride)
    return redirect(
        rewrite(body, lambda stmt: map_expressions(stmt, change)), param, buffer, shifted
    )
