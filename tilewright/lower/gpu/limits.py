"""Refusing kernels that need more than the device has."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.errors import ProgramError
from tilewright.lower.gpu.vectors import VECTOR_BYTES
from tilewright.target import Target
from tilewright.tir import Allocate, Buffer, For, PrimFunc, Stmt, dtypes
from tilewright.tir.intrinsics import product
from tilewright.tir.threads import BLOCK, SHARED, THREAD, THREAD_AXES, WARP, has_mma, is_bound
from tilewright.tir.visit import children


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
        extents = {loop.thread: int(loop.extent) for loop in self.threads}  # type: ignore[call-overload]
        z, y, x = (extents.get(axis, 1) for axis in THREAD_AXES)
        return x, y, z


def _is_shared(stmt: Stmt) -> bool:
    return isinstance(stmt, Allocate) and stmt.buffer.scope == SHARED


def kernels_in(stmt: Stmt) -> Iterator[Stmt]:
    if is_bound(stmt):
        yield stmt
    else:
        for child in children(stmt):
            yield from kernels_in(child)


def cells_of(buffer: Buffer) -> int:
    """The cells of a buffer of constant size."""
    return int(product(buffer.shape))  # type: ignore[call-overload, no-any-return]


def check_limits(func: PrimFunc, target: Target) -> Stmt:
    """Raise a `ProgramError` that names the limit, unless every kernel fits the device."""
    assert target.gpu is not None
    gpu = target.gpu

    def check(needed: int, limit: int, what: str, hint: str) -> None:
        if needed > limit:
            raise ProgramError(
                f"a kernel needs {needed} {what}, but {target.cpu} has {limit}; {hint}"
            )

    for kernel in map(Kernel.of, kernels_in(func.body)):
        check(math.prod(kernel.size), gpu.threads, "threads in a block", "bind shorter loops")
        for axis, extent, limit in zip("xyz", kernel.size, gpu.threads_by_axis, strict=True):
            check(extent, limit, f"threads along {THREAD}.{axis}", "bind a shorter loop")
        # WGSL has no narrower cells than words.
        least = 4 if gpu.api == "vulkan" else 1
        sizes = [cells_of(b) * max(dtypes.itemsize(b.dtype), least) for b in kernel.shared]
        check(
            sum(-(-size // VECTOR_BYTES) * VECTOR_BYTES for size in sizes),
            gpu.shared_bytes,
            "bytes of shared memory",
            f"make the tiles of {', '.join(buffer.name for buffer in kernel.shared)} smaller",
        )
        if has_mma(kernel.body):
            if "mma" not in target.features:
                raise ProgramError(f"{target.cpu} has no tensor cores that Tilewright can use")
            if kernel.size[0] % WARP:
                raise ProgramError(f"tensor cores need a multiple of {WARP} threads along x")
    return func.body
