"""A kernel as PTX, by way of the emitter that CPUs use and LLVM's NVPTX back end."""

import math
from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm

from tilewright.codegen.arithmetic import from_memory, to_memory
from tilewright.codegen.builder import BasicBlock, Builder, ModuleText, Value
from tilewright.codegen.function import FunctionEmitter
from tilewright.codegen.gpu.interface import Interface
from tilewright.codegen.gpu.maths import without_library
from tilewright.codegen.memory import Memory
from tilewright.codegen.spelling import stored_as, type_of, vector_of
from tilewright.errors import ProgramError
from tilewright.runtime.machine import parsed
from tilewright.target import Target
from tilewright.tir import (
    Allocate,
    Attr,
    Buffer,
    Call,
    Const,
    Expr,
    Load,
    Ramp,
    Stmt,
    Store,
    dtypes,
)
from tilewright.tir.intrinsics import flat_index
from tilewright.tir.kernels import VECTOR_BYTES, cells_of
from tilewright.tir.keys import ASYNC_COPY, AWAIT_COPIES
from tilewright.tir.linear import Linear, linear
from tilewright.tir.threads import SHARED, has_barrier, has_mma, is_barrier

_PTX_VERSIONS = {"sm_70": "+ptx63", "sm_80": "+ptx70", "sm_90": "+ptx78"}  # for the oldest drivers
_MMA = {
    "float16": ("m16n8k16.row.col.f32.f32", "<2 x half>"),
    "bfloat16": ("m16n8k16.row.col.bf16", "i32"),
    "float32": ("m16n8k8.row.col.tf32", "i32"),
}


def emit_ptx(kernel: Interface, target: Target) -> str:
    machine = _machine(max(f for f in target.features if f in _PTX_VERSIONS))
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    with parsed(emit_llvm(kernel, target), machine) as module:
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return str(machine.emit_assembly(module))


def emit_llvm(kernel: Interface, target: Target) -> str:
    text = _module_text(kernel, target)  # which finds out whether the kernel can fail
    waits = has_barrier(kernel.parts.body) or has_mma(kernel.parts.body)
    return _module_text(kernel, target) if waits and kernel.failures else text


def _module_text(kernel: Interface, target: Target) -> str:
    """The entry runs `body` for its thread, and keeps the code of the first failure."""
    module = _Module(target, kernel)
    emitter = _KernelEmitter(module, kernel)
    emitter.emit(kernel.parts.body)
    parameters = ", ".join(emitter.parameters)
    emitter.out.finish("body", emitter.parameters, "internal")  # type: ignore[arg-type]
    module.definitions.append(f"""\
define ptx_kernel void @{kernel.name}({", ".join(["ptr %word", *emitter.parameters])}) #1 {{
  %status = call ptr @body({parameters.replace(" noalias", "")})
  %failed = icmp ne ptr %status, null
  br i1 %failed, label %report, label %done
report:
  %code = ptrtoint ptr %status to i32
  cmpxchg ptr %word, i32 0, i32 %code monotonic monotonic
  br label %done
done:
  ret void
}}""")
    return str(module)


@cache
def _machine(architecture: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(
        cpu=architecture, features=_PTX_VERSIONS[architecture], opt=2, codemodel="default"
    )


class _Module(ModuleText):
    def __init__(self, target: Target, kernel: Interface) -> None:
        super().__init__(target)
        self._kernel = kernel

    def message(self, text: str) -> Value:
        return Value("ptr", f"inttoptr (i64 {self._kernel.failure(text)} to ptr)")

    def __str__(self) -> str:
        threads = ",".join(map(str, self._kernel.parts.size))
        return "\n".join(
            [
                f'target triple = "{self.target.triple}"',
                # Only memory that is sized at the launch may pass 48 KiB.
                f"@shared = external addrspace(3) global [0 x i8], align {VECTOR_BYTES}",
                *self.declarations.values(),
                *self.definitions,
                "attributes #0 = { nounwind convergent alwaysinline }",
                f'attributes #1 = {{ nounwind convergent "nvvm.reqntid"="{threads}" }}',
                *self.metadata,
                "",
            ]
        )


class _Memory(Memory):
    """Tells LLVM how each access is aligned, so that it keeps vectors and joins neighbours."""

    def locate(self, cell: Load) -> tuple[Value, int]:
        """The address of a cell or of a run of them, and its alignment."""
        indices = list(cell.indices)
        if indices and isinstance(last := indices[-1], Ramp) and last.stride is Const(1):
            indices[-1] = last.base
        if any(index.dtype != dtypes.INDEX for index in indices):
            raise ProgramError(f"a GPU kernel cannot gather the vector `{cell}`")
        position, size = self._position(cell.buffer, indices), dtypes.itemsize(cell.buffer.dtype)
        step = math.gcd(VECTOR_BYTES // size, position.const, *position.terms.values())
        return self._step(cell.buffer, self._terms(position)), step * size

    def load(self, load: Load, mask: Value | None) -> Value:
        if mask:
            raise ProgramError("a GPU kernel cannot mask the lanes of a vector")
        (pointer, align), type = self.locate(load), type_of(stored_as(load.dtype))
        loaded = self._out.here(type, f"load {type}, {pointer}, align {align}")
        return from_memory(self._out, loaded, load.dtype)

    def store(self, cell: Load, value: Value, mask: Value | None) -> None:
        if mask:
            raise ProgramError("a GPU kernel cannot mask the lanes of a vector")
        pointer, align = self.locate(cell)
        self._out.effect(
            f"store {to_memory(self._out, value, cell.dtype)}, {pointer}, align {align}"
        )


class _KernelEmitter(FunctionEmitter):
    """A thread that fails returns at once, so the others must not count on its company."""

    memory: _Memory

    def __init__(self, module: ModuleText, kernel: Interface) -> None:
        super().__init__(module, "body", kernel.analyzer)
        out = self.out
        self.memory = _Memory(out, self.value)
        self._kernel, self._may_fail = kernel, bool(kernel.failures)
        self._asynchronous = False
        self._whole_warp: BasicBlock | None = None  # in which all lanes are known to be running
        self.parameters = []
        for buffer in kernel.buffers:
            name = out.remember(buffer, out.fresh("ptr")).name
            # Past a barrier another thread may have written, which `noalias` would let LLVM ignore.
            written = "" if has_barrier(kernel.parts.body) else "noalias"
            access = written if buffer in kernel.written else "noalias readonly"
            self.parameters.append(f"ptr {access} align {VECTOR_BYTES} {name}")
        for var in kernel.scalars:
            self.parameters.append(str(given := out.fresh(type_of(stored_as(var.dtype)))))
            out.remember(var, from_memory(out, given, var.dtype))
        start = Value("ptr", "addrspacecast (ptr addrspace(3) @shared to ptr)")
        offsets = kernel.parts.shared_offsets("cuda")
        for buffer, offset in zip(kernel.parts.shared, offsets, strict=False):
            out.remember(buffer, out.pure("ptr", f"getelementptr i8, {start}, i64 {offset}"))
        for loop in kernel.parts.threads:
            at = _register(out, f"tid.{loop.thread[-1]}", loop.extent)
            out.remember(loop.var, out.convert("zext", at, "i64"))
        rest = _register(out, "ctaid.x", kernel.blocks)
        *digits, (slowest, _) = kernel.digits()
        for var, extent in digits:
            count = out.convert("trunc", self.value(extent), "i32")
            out.remember(var, out.convert("zext", out.binary("urem", rest, count), "i64"))
            rest = out.binary("udiv", rest, count)
        out.remember(slowest, out.convert("zext", rest, "i64"))

    def emit(self, stmt: Stmt) -> None:
        if is_barrier(stmt):
            kind = "sync" if self._may_fail else "sync.aligned"
            self.out.effect(f"call void @llvm.nvvm.barrier.cta.{kind}.all(i32 0)")
            self.forget_memory()
        elif isinstance(stmt, Attr) and stmt.key == ASYNC_COPY:
            self._asynchronous = True
            self.emit(stmt.body)
            self._asynchronous = False
        elif isinstance(stmt, Attr) and stmt.key == AWAIT_COPIES:
            self.out.effect("call void @llvm.nvvm.cp.async.commit.group()")
            self.out.effect(f"call void @llvm.nvvm.cp.async.wait.group(i32 {stmt.value})")
            self.emit(stmt.body)
        elif isinstance(stmt, Allocate):  # with no scope, so that unrolled copies share their loads
            size = cells_of(stmt.buffer) * dtypes.itemsize(stmt.buffer.dtype)
            self.out.remember(stmt.buffer, self.out.stack_slot(f"[{size} x i8]", VECTOR_BYTES))
            self.emit(stmt.body)
            self.forget_memory(stmt.buffer)
            del self.out.known[stmt.buffer]
        elif not (self._asynchronous and isinstance(stmt, Store) and self._start_copy(stmt)):
            super().emit(stmt)

    def _start_copy(self, store: Store) -> bool:
        """Have memory deliver a vector straight to shared memory, if it can."""
        out, source, kernel = self.out, store.value, self._kernel
        if not (isinstance(source, Load) and source.buffer in kernel.buffers):
            return False
        size = dtypes.lanes(source.dtype) * dtypes.itemsize(source.buffer.dtype)
        to, to_align = self.memory.locate(store.cell)
        start, align = self.memory.locate(source)
        if store.buffer not in kernel.parts.shared or not 4 <= size <= min(to_align, align):
            return False
        places = [
            out.convert("addrspacecast", to, "ptr addrspace(3)"),
            out.convert("addrspacecast", start, "ptr addrspace(1)"),
        ]
        cache = "cg" if size == 16 else "ca"  # only whole vectors can go round the first level
        out.call("void", f"llvm.nvvm.cp.async.{cache}.shared.global.{size}", places)
        return True

    def value(self, expr: Expr) -> Value:
        if isinstance(expr, Call) and expr.op == "mma":
            return self._mma(expr.operands)
        if (found := self.out.known.get(expr)) is not None:
            return found
        simpler = without_library(expr, self.out.module.target)
        return super().value(expr) if simpler is None else self.value(simpler)

    def _library_call(self, op: str, operands: list[Value], dtype: str) -> Value:
        raise ProgramError(f"the target cuda has no {op} of {dtype}")

    def _mma(self, operands: Sequence[Expr]) -> Value:
        out, (*factors, _, _, _, _) = self.out, operands
        name, type = _MMA[factors[0].dtype]
        if factors[0].dtype == "float32":
            pieces = [out.intrinsic("i32", "nvvm.f2tf32.rna", self.value(x)) for x in factors]
        else:
            pieces = [
                *self._matrices(factors[:8], 4, ""),
                *self._matrices(factors[8:], 2, ".trans"),
            ]
        arguments = [
            *(out.convert("bitcast", x, type) for x in pieces),
            *map(self.value, operands[-4:]),
        ]
        sums = "{float, float, float, float}"
        self._leave_unless_whole()
        result = out.here(
            sums, f"call {sums} @llvm.nvvm.mma.{name}({', '.join(map(str, arguments))})"
        )
        vector = Value(vector_of("float", 4), "poison")
        for lane in range(4):
            part = out.here("float", f"extractvalue {result}, {lane}")
            vector = out.here(vector.type, f"insertelement {vector}, {part}, i64 {lane}")
        return vector

    def _leave_unless_whole(self) -> None:
        """A warp's instructions need all its lanes, so they all return when one has failed."""
        out = self.out
        if self._may_fail and self._whole_warp is not out.block:
            lanes = out.here("i32", "call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 true)")
            out.fail_if(out.here("i1", f"icmp ne {lanes}, -1"), Value("ptr", "null"))
            self._whole_warp = out.block

    def _matrices(self, row: Sequence[Expr], count: int, order: str) -> list[Value]:
        """A thread's share of `count` 8x8 matrices, to which it lends the address of one row."""
        first, out = row[0], self.out
        if not (isinstance(first, Load) and _is_row(row, first.buffer)):
            raise ProgramError("tensor cores read rows of a buffer in shared memory")
        key = Call("rows", row, "int32", order)  # the same rows serve a whole tile of products
        if (loaded := out.known.get(key)) is None:
            pointer, align = self.memory.locate(first)
            if align < VECTOR_BYTES:
                raise ProgramError(
                    f"tensor cores need the rows of {first.buffer.name} to start every "
                    f"{VECTOR_BYTES} bytes; give storage_align an offset that is a multiple of 8"
                )
            self._leave_unless_whole()
            shared = out.convert("addrspacecast", pointer, "ptr addrspace(3)")
            type = "{" + ", ".join(["i32"] * count) + "}"
            symbol = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{order}.b16.p3"
            loaded = out.remember(key, out.here(type, f"call {type} @{symbol}({shared})"))
            self._readers[first.buffer].append(key)
        return [out.pure("i32", f"extractvalue {loaded}, {at}", loaded) for at in range(count)]


def _is_row(cells: Sequence[Expr], buffer: Buffer) -> bool:
    def position(cell: Expr) -> Linear | None:
        ours = isinstance(cell, Load) and cell.buffer is buffer
        return linear(flat_index(cell.operands, buffer.shape)) if ours else None

    first, *others = map(position, cells)
    return buffer.scope == SHARED and all(
        first and other and other.same(first + at) for at, other in enumerate(others, start=1)
    )


def _register(out: Builder, name: str, extent: Expr) -> Value:
    """One of a thread's special registers, with the range that lets LLVM narrow indices."""
    end = extent.value if isinstance(extent, Const) and 0 < extent.value < 2**31 else 2**31 - 1
    return out.here("i32", f"call range(i32 0, {end}) i32 @llvm.nvvm.read.ptx.sreg.{name}()")
