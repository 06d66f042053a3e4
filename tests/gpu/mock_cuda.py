"""A stand-in for NVIDIA's driver, underneath the real `cuda-bindings`.

It checks contexts, addresses and launches as the driver's manual describes them. It cannot run PTX,
so it compiles the LLVM IR that each kernel's PTX was made from for this CPU, and runs that.
"""

import ctypes
import itertools
import re
import subprocess
import threading
import time
from collections import Counter
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import numpy as np

from tilewright.codegen.gpu import ptx
from tilewright.runtime.arrays import address
from tilewright.runtime.machine import assemble
from tilewright.target import host

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_PTX = 1, 2, 201, 218
ATTRIBUTES = {16: 4, 75: 9, 76: 0}  # multiprocessors, and the compute capability
CONTEXT = 0x1000
MEMORY_BYTES = 256 << 20
NEEDS_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush")
Out = POINTER(c_void_p)


class NodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", POINTER(c_void_p)),
        ("extra", c_void_p),
    )


class Refused(Exception):
    """The call returns this code."""


def _require(holds, code=INVALID_VALUE):
    if not holds:
        raise Refused(code)


def _signature(*types):
    def mark(function):
        function.types = types
        return function

    return mark


class MockDriver:
    def __init__(self, folder, patch):
        self.folder, self.calls = folder, Counter()
        self.allocations, self._objects, self._sources = {}, {}, {}
        self._handles, self._thread = itertools.count(0x2000), threading.local()
        self._library = folder / "libcuda.so.1"
        source = Path(__file__).with_suffix(".c")
        options = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["cc", *options, source, "-o", self._library, "-lm"], check=True)
        self._threads = ctypes.CDLL(self._library, ctypes.RTLD_GLOBAL)
        self._entries = {name: self._entry(name) for name in dir(self) if name.startswith("cu")}
        self._lookup = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._entries.get(name.decode()), c_void_p).value
        )
        c_void_p.in_dll(self._threads, "mock_lookup").value = ctypes.cast(
            self._lookup, c_void_p
        ).value
        real = ptx.ptx_of

        def remembered(ir, target):
            self._sources[text := real(ir, target)] = ir
            return text

        patch.setattr(ptx, "ptx_of", remembered)

    def _entry(self, name):
        function = getattr(self, name)

        def call(*arguments):
            self.calls[name] += 1
            try:
                _require(name.startswith(NEEDS_NO_CONTEXT) or self._depth, INVALID_CONTEXT)
                function(*arguments)
            except Refused as refusal:
                return refusal.args[0]
            except KeyError:  # an unknown handle
                return INVALID_VALUE
            return 0

        return ctypes.CFUNCTYPE(c_int, *function.types)(call)

    @property
    def _depth(self):
        return getattr(self._thread, "depth", 0)

    def _new(self, out, value):
        out[0] = handle = next(self._handles)
        self._objects[handle] = value

    def _destroy(self, handle):
        del self._objects[handle]

    cuEventDestroy = cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _signature(c_void_p)(
        _destroy
    )

    @_signature(c_uint)
    def cuInit(self, flags):
        _require(flags == 0)

    @_signature(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    @_signature(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Mock GPU\0", 9)

    @_signature(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, key, device):
        value[0] = ATTRIBUTES[key]

    @_signature(Out, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT

    @_signature(c_void_p)
    def cuCtxPushCurrent(self, context):
        _require(context == CONTEXT, INVALID_CONTEXT)
        self._thread.depth = self._depth + 1

    @_signature(Out)
    def cuCtxPopCurrent(self, context):
        self._thread.depth -= 1

    @_signature(Out, c_size_t)
    def cuMemAlloc(self, pointer, size):
        _require(size > 0)
        _require(size + sum(map(len, self.allocations.values())) <= MEMORY_BYTES, OUT_OF_MEMORY)
        room = np.empty(size + 256, np.uint8)
        cells = room[-address(room) % 256 :][:size]
        cells[: 1 << 20] = 0xFF  # NaN, for whatever reads what nobody wrote
        pointer[0] = address(cells)
        self.allocations[address(cells)] = cells

    @_signature(c_void_p)
    def cuMemFree(self, pointer):
        del self.allocations[pointer]

    def _on_device(self, start, size=0):
        return any(at <= start <= at + len(x) - size for at, x in self.allocations.items())

    def _copier(sides):
        @_signature(c_void_p, c_void_p, c_size_t)
        def copy(self, target, source, size):
            _require((self._on_device(source, size), self._on_device(target, size)) == sides)
            ctypes.memmove(target, source, size)

        return copy

    cuMemcpyHtoD, cuMemcpyDtoH = _copier((False, True)), _copier((True, False))
    cuMemcpyDtoD = _copier((True, True))

    @_signature(Out, c_uint)
    def cuEventCreate(self, event, flags):
        self._new(event, None)

    @_signature(c_void_p, c_void_p)
    def cuEventRecord(self, event, stream):
        _require(event in self._objects)
        self._objects[event] = time.perf_counter()

    @_signature(c_void_p)
    def cuEventSynchronize(self, event):
        _require(self._objects[event])

    @_signature(POINTER(c_float), c_void_p, c_void_p)
    def cuEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = (self._objects[end] - self._objects[start]) * 1e3

    @_signature(Out, c_char_p)
    def cuModuleLoadData(self, module, text):
        _require(text.decode() in self._sources, INVALID_PTX)
        self._new(module, text.decode())

    @_signature(Out, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        text = self._objects[module]
        _require(f".entry {name.decode()}(" in text)
        threads = [int(n) for n in re.search(r"\.reqntid (.*)", text)[1].split(",")]
        types = re.findall(r"\.param \.(\w+) (\.ptr)?", text)
        self._new(function, (self._for_this_cpu(self._sources[text]), threads, types))

    def _for_this_cpu(self, ir):
        path = self.folder / f"kernel{next(self._handles)}.o"
        path.write_bytes(assemble(_with_mock_instructions(ir), host()))
        library = path.with_suffix(".so")
        subprocess.run(["cc", "-shared", path, self._library, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(library).entry

    @_signature(Out, c_uint)
    def cuGraphCreate(self, graph, flags):
        self._new(graph, {})

    def _node(self, node):
        """A launch, with copies of its arguments."""
        code, threads, types = self._objects[node.function]
        _require(list(node.block) == threads and list(node.grid[1:]) == [1, 1] and node.grid[0])
        values = np.zeros(len(types), np.uint64)
        for at, (type, is_pointer) in enumerate(types):
            ctypes.memmove(address(values) + 8 * at, node.arguments[at], int(type[1:]) // 8)
            _require(not is_pointer or (self._on_device(int(values[at])) and values[at] % 16 == 0))
        return code, values, node.grid[0], threads

    @_signature(Out, c_void_p, Out, c_size_t, POINTER(NodeParameters))
    def cuGraphAddKernelNode(self, node, graph, before, count, parameters):
        nodes = self._objects[graph]
        _require(before[:count] == list(nodes)[-1:])  # it runs them in order, so they must say so
        launch = self._node(parameters[0])
        node[0] = handle = next(self._handles)
        nodes[handle] = launch

    @_signature(Out, c_void_p, ctypes.c_ulonglong)
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self._new(executable, dict(self._objects[graph]))

    @_signature(c_void_p, c_void_p, POINTER(NodeParameters))
    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        _require(node in self._objects[executable])
        self._objects[executable][node] = self._node(parameters[0])

    @_signature(c_void_p, c_void_p)
    def cuGraphLaunch(self, executable, stream):
        for code, values, blocks, threads in self._objects[executable].values():
            self._threads.mock_launch(code, c_void_p(address(values)), blocks, *threads)


def _with_mock_instructions(ir):
    """A kernel's IR with one address space, an `entry`, and NVIDIA's intrinsics as calls to C."""
    ir = ir.replace("@llvm.nvvm.", "@nvvm.").replace("addrspacecast", "bitcast")
    ir = re.sub(
        r" addrspace\(3\)|ptx_kernel |call range\(.*?\)", lambda m: "call" * (m[0][0] == "c"), ir
    )
    types = [part.split()[0] for part in re.search(r"@main\((.*?)\)", ir)[1].split(", ")]
    loads = [
        f"%at{i} = getelementptr i64, ptr %slots, i64 {i}\n%x{i} = load {type}, ptr %at{i}"
        for i, type in enumerate(types)
    ]
    arguments = ", ".join(f"{type} %x{i}" for i, type in enumerate(types))
    parts = [
        ir.replace("define void @main", "define internal void @main"),
        "declare i32 @mock_register(i32)\ndeclare void @mock_barrier()",
        "declare void @mock_ldmatrix(ptr, i32, i32, ptr)\ndeclare void @mock_mma(ptr, i32, ptr)",
        _defined(
            "void", "entry", "ptr %slots", *loads, f"call void @main({arguments})", linkage=""
        ),
        _defined(
            "void", "nvvm.barrier.cta.sync.aligned.all", "i32 %n", "call void @mock_barrier()"
        ),
        _defined(
            "i32",
            "nvvm.f2tf32.rna",
            "float %x",
            "%bits = bitcast float %x to i32",
            "%result = add i32 %bits, 4096",
        ),
    ]
    for which, name in enumerate(("tid.x", "tid.y", "tid.z", "ctaid.x")):
        read = f"%result = call i32 @mock_register(i32 {which})"
        parts.append(_defined("i32", f"nvvm.read.ptx.sreg.{name}", "", read))
    for count, order in ((4, ""), (2, ".trans")):
        type = "{" + ", ".join(["i32"] * count) + "}"
        call = f"call void @mock_ldmatrix(ptr %row, i32 {count}, i32 {int(bool(order))}, ptr %room)"
        name = f"nvvm.ldmatrix.sync.aligned.m8n8.x{count}{order}.b16.p3"
        steps = f"%room = alloca {type}", call, f"%result = load {type}, ptr %room"
        parts.append(_defined(type, name, "ptr %row", *steps))
    shapes = "m16n8k16.row.col.f32.f32", "m16n8k16.row.col.bf16", "m16n8k8.row.col.tf32"
    for kind, shape in enumerate(shapes):
        operands = [f"{'i32' if kind else '<2 x half>'} %x{i}" for i in range(6)]
        operands += [f"float %x{i}" for i in range(6, 10)]
        steps = ["%room = alloca [10 x i32]"]
        for i, operand in enumerate(operands):
            steps += [
                f"%at{i} = getelementptr i32, ptr %room, i64 {i}",
                f"store {operand}, ptr %at{i}",
            ]
        sums = "{float, float, float, float}"
        steps += [
            f"call void @mock_mma(ptr %room, i32 {kind}, ptr %at6)",
            f"%result = load {sums}, ptr %at6",
        ]
        parts.append(_defined(sums, f"nvvm.mma.{shape}", ", ".join(operands), *steps))
    return "\n".join(parts)


def _defined(type, name, parameters, *lines, linkage="internal"):
    end = "ret void" if type == "void" else f"ret {type} %result"
    return "\n".join([f"define {linkage} {type} @{name}({parameters}) {{", *lines, end, "}"])
