"""From TIR to something callable."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tilewright.codegen import NativeCode, emit_module
from tilewright.codegen.function import sibling_calls
from tilewright.errors import ArgumentError
from tilewright.lower import lower
from tilewright.lower.calls import check_calls
from tilewright.runtime.abi import Parameter, Signature
from tilewright.runtime.kernels import Kernels
from tilewright.runtime.threads import thread_count
from tilewright.target import Target, resolve
from tilewright.tir import (
    Address,
    Buffer,
    Const,
    Evaluate,
    Expr,
    For,
    IRModule,
    PrimFunc,
    Store,
    Var,
    dtypes,
)
from tilewright.tir.access import written_buffers
from tilewright.tir.expr import ZERO
from tilewright.tir.headroom import headroom
from tilewright.tir.intrinsics import call_kernel
from tilewright.tir.stmt import demand, seq
from tilewright.tir.visit import find_all, is_straight

if TYPE_CHECKING:
    from tilewright.codegen.gpu.host import GpuCode


def build(
    program: PrimFunc | IRModule,
    target: Target | str | None = None,
    threads: int | None = None,
    *,
    quick: bool = False,
) -> "BuiltModule":
    """Compile a function or a module. Call the result with arrays, outputs included.

    Loops that the schedule leaves scalar go to LLVM's full optimizer, unless `quick` is set.
    """
    module = IRModule.from_expr(program)
    lowered = lower(check_calls(module) if sibling_calls(module) else module, target)
    return BuiltModule(lowered, resolve(target), thread_count(threads), quick)


def _has_scalar_loop(func: PrimFunc) -> bool:
    """Whether a loop is left that LLVM might vectorize, as scripts from TVM expect it to."""
    return any(
        is_straight(loop.body)
        and all(dtypes.lanes(store.value.dtype) == 1 for store in find_all(loop.body, Store))
        for loop in find_all(func.body, For)
    )


class BuiltModule(Kernels):
    """Kernels that were compiled in this process, and so still have their source."""

    @headroom
    def __init__(
        self, lowered: Mapping[str, PrimFunc], target: Target, threads: int, quick: bool = True
    ) -> None:
        signatures: dict[str, Signature] = {}
        functions = dict(lowered)
        for name, func in lowered.items():
            entry_name, entry = _entry(name, func)
            functions[entry_name] = entry
            signatures[name] = _signature(entry_name, func, entry)
        entries = [signature.name for signature in signatures.values()]
        self._native: NativeCode | GpuCode
        if target.gpu:
            from tilewright.codegen.gpu import host

            self._native = host.GpuCode(functions, target)
        else:
            thorough = not quick and any(map(_has_scalar_loop, lowered.values()))
            self._native = NativeCode(
                emit_module(functions, target, entries, thorough), target, thorough
            )
        super().__init__(self._native.object_file(), target, signatures, threads)

    def get_source(self, fmt: str = "ll") -> str:
        """The optimized LLVM IR ("ll") or the assembly ("asm"), which may be PTX or WGSL."""
        if fmt not in ("ll", "asm"):
            raise ArgumentError(f'the formats are "ll" and "asm", not {fmt!r}')
        return self._native.llvm_ir() if fmt == "ll" else self._native.assembly()

    inspect_source = get_source


def _entry(name: str, func: PrimFunc) -> tuple[str, PrimFunc]:
    """What Python calls: `func`, or a wrapper that first checks extents such as `n + 1`."""
    checks = []

    def plain(buffer: Buffer, axis: int, extent: Expr) -> Expr:
        if isinstance(extent, Const | Var):
            return extent
        actual = Var(f"{buffer.name}.shape[{axis}]")
        message = f"axis {axis} of {buffer.name} must have the extent {extent}"
        checks.append(demand(actual == extent, message))
        return actual

    params = [
        Buffer(p.name, [plain(p, *axis) for axis in enumerate(p.shape)], p.dtype)
        if isinstance(p, Buffer)
        else p
        for p in func.params
    ]
    if not checks:
        return name, func
    starts = [Address(p, [ZERO] * len(p.shape)) if isinstance(p, Buffer) else p for p in params]
    call = Evaluate(call_kernel(name, *starts, *func.sizes))
    return f"{name}.checked", PrimFunc(tuple(params), seq([*checks, call]))


def named_shape(shape: Iterable[Expr], names: Mapping[Any, str]) -> tuple[int | str, ...]:
    """A shape as a signature holds it: numbers, and the names of the other extents."""
    return tuple(extent.value if isinstance(extent, Const) else names[extent] for extent in shape)


def _signature(name: str, func: PrimFunc, entry: PrimFunc) -> Signature:
    written = written_buffers(func.body)
    labels: dict[Expr, str] = {}
    for var in entry.variables:
        labels[var] = var.name + "'" * sum(
            isinstance(v, Var) and v.name == var.name for v in labels
        )
    parameters = [
        Parameter(labels[param], param.dtype, None)
        if isinstance(param, Var)
        else Parameter(
            param.name,
            param.dtype,
            named_shape(param.shape, labels),
            original in written,
        )
        for param, original in zip(entry.params, func.params, strict=True)
    ]
    return Signature(name, tuple(parameters), tuple(labels[size] for size in entry.sizes))
