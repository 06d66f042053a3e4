"""A device that wgpu reaches: through Vulkan, Metal or Direct3D."""

import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import wgpu

from tilewright.errors import ExecutionError, ModelError
from tilewright.gpu_drivers import wgpu_device
from tilewright.runtime.arrays import Array, numpy_dtype
from tilewright.runtime.gpu.bundle import ALIGNMENT, Shader
from tilewright.runtime.gpu.device import Device, Memory, Submit
from tilewright.runtime.gpu.plan import Dispatch

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


def open_device() -> Device:
    return _Vulkan()


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _Vulkan(Device):
    def __init__(self) -> None:
        super().__init__()
        self._device = wgpu_device()
        self._pipelines: WeakKeyDictionary[Shader, tuple[Any, Any]] = WeakKeyDictionary()

    def __enter__(self) -> None:
        wgpu_device()  # which refuses after a fork
        super().__enter__()

    def allocate(self, size: int) -> Memory:
        size, limits = _rounded_up(max(size, 1), ALIGNMENT), self._device.limits
        limit = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        if size > limit:
            raise ExecutionError(
                f"out of device memory: a buffer needs {size} bytes, and may have at most {limit}"
            )
        with _reported():
            return self._device.create_buffer(size=size, usage=_STORAGE)

    def write(self, memory: Memory, array: Array) -> None:
        data = array.reshape(-1).view(np.uint8)
        if data.size:
            with _reported():
                whole = np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
                self._device.queue.write_buffer(memory, 0, whole)

    def read(self, memory: Memory, array: Array) -> None:
        if array.size:
            with _reported():
                data = self._device.queue.read_buffer(memory, 0, _rounded_up(array.nbytes, 4))
            array.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8, array.nbytes)

    def seconds(self, submit: Callable[[], None]) -> float:
        word = np.zeros(1, np.uint32)
        self.read(self.status, word)
        start = time.perf_counter()
        submit()
        self.read(self.status, word)
        return time.perf_counter() - start

    def record(self, dispatches: Sequence[Dispatch]) -> Submit:
        device = self._device
        pipelines = [self._pipeline(dispatch.shader) for dispatch in dispatches]
        uniforms = [
            device.create_buffer_with_data(data=_packed(dispatch), usage=wgpu.BufferUsage.UNIFORM)
            for dispatch in dispatches
        ]
        groups: list[tuple[list[int], Any]] = [([], None)] * len(dispatches)
        row = device.limits["max-compute-workgroups-per-dimension"]

        def submit(memories: Sequence[Memory]) -> None:
            with _reported():
                encoder = device.create_command_encoder()
                commands = encoder.begin_compute_pass()
                for at, (dispatch, (layout, pipeline)) in enumerate(
                    zip(dispatches, pipelines, strict=True)
                ):
                    bound = [self.status, uniforms[at], *(memories[i] for i in dispatch.slots)]
                    if groups[at][0] != (key := [buffer.uid for buffer in bound]):
                        entries = [{"binding": i, "resource": x} for i, x in enumerate(bound)]
                        groups[at] = key, device.create_bind_group(layout=layout, entries=entries)
                    commands.set_pipeline(pipeline)
                    commands.set_bind_group(0, groups[at][1])
                    rows = -(-dispatch.blocks // row)
                    commands.dispatch_workgroups(-(-dispatch.blocks // rows), rows)
                commands.end()
                device.queue.submit([encoder.finish()])

        return submit

    def _pipeline(self, shader: Shader) -> tuple[Any, Any]:
        if shader not in self._pipelines:
            device = self._device
            kinds = ["storage" if written else "read-only-storage" for written in shader.written]
            entries = [
                {"binding": place, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for place, kind in enumerate(["storage", "uniform", *kinds])
            ]
            try:
                layout = device.create_bind_group_layout(entries=entries)
                module = device.create_shader_module(code=shader.source)
                pipeline = device.create_compute_pipeline(
                    layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                    compute={"module": module, "entry_point": "main"},
                )
            except wgpu.GPUError as error:
                raise ModelError(f"this device cannot load a kernel: {error}") from error
            self._pipelines[shader] = layout, pipeline
        return self._pipelines[shader]


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except wgpu.GPUError as error:
        lacks_memory = isinstance(error, MemoryError) or "memory" in str(error).lower()
        problem = "out of device memory" if lacks_memory else "the device failed"
        raise ExecutionError(f"{problem}: {error}") from error


def _packed(dispatch: Dispatch) -> bytes:
    """A word for each scalar."""
    words = b""
    for dtype, value in zip(dispatch.shader.scalars, dispatch.scalars, strict=True):
        if "float" in dtype:
            words += np.array(value, numpy_dtype(dtype)).astype("<f4").tobytes()
        elif dtype == "uint32" or -(2**31) <= value < 2**31:
            words += struct.pack("<I", int(value) % 2**32)
        else:
            raise ExecutionError(f"{value} does not fit the 32 bits that Vulkan kernels have")
    return words.ljust(_rounded_up(len(words) + 1, ALIGNMENT), b"\0")
