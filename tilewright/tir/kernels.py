"""The form in which lowering hands a GPU's kernels to code generation."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from tilewright.tir import dtypes
from tilewright.tir.expr import ZERO, Address, Buffer, Call
from tilewright.tir.intrinsics import product
from tilewright.tir.stmt import Allocate, Evaluate, For, LoopKind, Stmt
from tilewright.tir.threads import BLOCK, SHARED, THREAD_AXES, is_bound
from tilewright.tir.visit import children, walk

VECTOR_BYTES = 16  # the widest access, and the alignment of every buffer


@dataclass
class Kernel:
    """The parts of one lowered kernel."""

    grid: list[For]
    shared: list[Buffer]
    threads: list[For]
    body: Stmt

    @staticmethod
    def of(stmt: Stmt) -> "Kernel":
        """The kernel whose outermost block loop is `stmt`."""
        kernel = Kernel([], [], [], stmt)
        while is_bound(body := kernel.body) or _is_shared(body):
            if isinstance(body, For):
                (kernel.grid if is_bound(body, BLOCK) else kernel.threads).append(body)
            elif isinstance(body, Allocate):
                kernel.shared.append(body.buffer)
            (kernel.body,) = children(body)
        return kernel

    @property
    def size(self) -> tuple[int, int, int]:
        """The threads of a block along x, y and z."""
        extents = {loop.thread: int(loop.extent) for loop in self.threads}
        z, y, x = (extents.get(axis, 1) for axis in THREAD_AXES)
        return x, y, z

    def shared_offsets(self, api: str) -> list[int]:
        """The byte at which each shared buffer starts, and then the bytes of them all."""
        sizes = (cells_of(x) * shared_itemsize(x.dtype, api) for x in self.shared)
        return [0, *accumulate(-(-size // VECTOR_BYTES) * VECTOR_BYTES for size in sizes)]


def shared_itemsize(dtype: str, api: str) -> int:
    """WGSL has no narrower cells than words."""
    return max(dtypes.itemsize(dtype), 4 if api == "vulkan" else 1)


def _is_shared(stmt: Stmt) -> bool:
    return isinstance(stmt, Allocate) and stmt.buffer.scope == SHARED


def launches(stmt: Stmt) -> bool:
    """Whether the host has more to do for `stmt` than to launch one thread."""
    return is_for_the_host(stmt) or any(
        is_bound(inner)
        or getattr(inner, "kind", None) is LoopKind.PARALLEL
        or (is_for_the_host(inner) and inner.value.op == "kernel")  # type: ignore[attr-defined]
        for inner in walk(stmt)
    )


def is_for_the_host(stmt: Stmt) -> bool:
    """Whether `stmt` checks sizes, or calls another function on whole buffers."""
    call = stmt.value if isinstance(stmt, Evaluate) else None
    return (
        isinstance(call, Call)
        and call.op in ("require", "kernel")
        and all(
            all(at is ZERO for at in x.indices) if isinstance(x, Address) else not x.buffers
            for x in call.operands
        )
    )


def kernels_in(stmt: Stmt) -> Iterator[Stmt]:
    if is_bound(stmt):
        yield stmt
    else:
        for child in children(stmt):
            yield from kernels_in(child)


def cells_of(buffer: Buffer) -> int:
    """The cells of a buffer of constant size."""
    return int(product(buffer.shape))
