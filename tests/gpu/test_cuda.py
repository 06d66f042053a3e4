"""What only CUDA has: tensor cores, `ptxas`, graphs and arrays that stay on the device."""

import gc
import re

import numpy as np
import pytest

import tilewright as tw
from tests.driver.networks import cnn, dense, transformer
from tests.driver.texts import Compiled
from tests.gpu.devices import PTXAS, assemble, kernels_of
from tests.gpu.kernels import by_default, matmul, tiled
from tests.graph.models import assert_close, reference
from tests.helpers import parse, random_arguments
from tilewright import te
from tilewright.codegen.gpu import host
from tilewright.errors import ArgumentError, DeviceError, ProgramError
from tilewright.runtime.gpu.cuda import Pointer
from tilewright.runtime.gpu.dlpack import DeviceArray
from tilewright.tuner.space import likeliest

ONE_RETURNS = ".reg .pred %q; .reg .b32 %t; mov.u32 %t, %tid.x; setp.eq.u32 %q, %t, 3; @%q ret;"
needs_ptxas = pytest.mark.skipif(PTXAS is None, reason="ptxas is not installed")


class Foreign:
    """Another library's array, of which only DLPack is known."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_tensor_cores(cuda, dtype):
    target, func = f"{cuda}+tf32", matmul(40, 36, 72, dtype)
    built, (a, b, c) = tw.build(by_default(func, target), target), random_arguments(func)
    built(a, b, c)
    assert "mma.sync" in built.get_source("asm")
    np.testing.assert_allclose(
        c, a.astype(float) @ b.astype(float), atol=1e-2 if dtype == "float32" else 1e-4
    )


def with_stages(func, stages):
    """The default schedule, but for the depth of its pipeline."""

    def decide(name, options, weights):
        return (
            options.index(stages) if name.endswith("stages") else likeliest(name, options, weights)
        )

    return by_default(func, "cuda-sm_80", decide)


@pytest.mark.parametrize(("dtype", "stages"), [("float32", 3), ("float16", 4)])
def test_a_deep_pipeline_copies_asynchronously(cuda, dtype, stages):
    func = with_stages(matmul(te.var("n"), 40, 120, dtype), stages)
    built, (a, b, c) = tw.build(func, cuda), random_arguments(func, {"n": 37})
    built(a, b, c)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), atol=1e-4)
    text = built.get_source("asm")
    assert re.search(rf"cp.async.wait_group\s+{stages - 2};", text) and "ld.global" not in text


def test_shared_memory_past_48_kib(cuda):
    built = tw.build(func := tiled(matmul(16, 16, 1024), 16, 512)[0].func, cuda)
    built(*(arrays := random_arguments(func)))
    np.testing.assert_allclose(arrays[2], arrays[0] @ arrays[1], atol=1e-3)
    assert [kernel.shared_bytes for kernel in kernels_of(built)] == [65536]


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (r"bar\.sync.*", "", "a race"),
        (r"wait_group\s+1", "wait_group 2", "a race"),
        (r"(st\.global\.v\d.*\[%\w+)\]", r"\1+4]", "a misaligned address"),
        (r"(st\.global.*\[%\w+)\]", r"\1+65536]", "an illegal address"),
        (r"bar\.sync", f"{ONE_RETURNS} bar.sync", "an aligned barrier"),
    ],
)
def test_the_mock_stops_at_what_ptx_leaves_undefined(mock_cuda, monkeypatch, old, new, fault):
    emit = host.emit_ptx
    monkeypatch.setattr(host, "emit_ptx", lambda *given: re.sub(old, new, emit(*given)))
    built = tw.build(func := with_stages(matmul(16, 32, 120, "float16"), 3), "cuda")
    with pytest.raises(DeviceError, match="the GPU is lost to this process"):
        built(*random_arguments(func))
    found, mock_cuda.fault = mock_cuda.fault, None
    assert found.startswith(fault)


def test_float32_keeps_its_digits_unless_tf32_is_asked_for():
    built = tw.build(by_default(matmul(32, 32, 32), "cuda-sm_90"), "cuda-sm_90")
    assert "mma.sync" not in built.get_source("asm")
    with pytest.raises(ArgumentError, match="no tensor cores"):
        tw.target.resolve("vulkan-generic+tf32")
    with pytest.raises(ProgramError, match="no tensor cores"):
        tw.build(by_default(matmul(32, 32, 32, "float16"), "cuda-sm_90"), "vulkan-generic")


@needs_ptxas
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_kernels_assemble_without_spills(architecture, tmp_path):
    target = f"cuda-{architecture}"
    large = [matmul(4096, 4096, 4096, dtype) for dtype in ("float32", "float16")]
    compiled = [tw.build(by_default(func, target), target) for func in large]
    network = cnn if architecture == "sm_80" else transformer
    compiled.append(tw.compile(network(symbolic=True)[0], target=target))
    single, half, *_ = kernels = [kernel for each in compiled for kernel in kernels_of(each)]
    assert [assemble(x.source, architecture, tmp_path)[1] for x in kernels] == [0] * len(kernels)
    assert len(single.written) == len(half.written) == 3  # the sums are not in global memory
    assert "cp.async.cg" in single.source and "ld.shared.v4" in single.source
    assert "mma.sync.aligned.m16n8k16" in half.source and "ldmatrix" in half.source


def on_device(array):
    from tilewright.runtime.gpu.device import device_for

    with (device := device_for(tw.target.resolve("cuda"))):
        return DeviceArray(device, device.upload(array), array.shape, array.dtype)


def test_device_arrays_go_in_and_out(cuda):
    model, feeds = dense()
    compiled, (x,) = tw.compile(model, target=cuda), feeds.values()
    first, second = (compiled.run({"input0": Foreign(on_device(x * n))}) for n in (1, 2))
    for outputs, scale in ((first, 1), (second, 2)):
        (y,) = outputs.values()
        assert y.__dlpack_device__() == (2, 0)
        assert_close([y.numpy()], reference(model, {"input0": x * scale}), 1e-4)
    strided = {name: np.zeros(y.shape[::-1], y.dtype).T for name in second}
    compiled.run({"input0": on_device(x * 2)}, outputs=strided)
    np.testing.assert_array_equal(*strided.values(), np.asarray(y))
    with pytest.raises(ArgumentError, match="must have dtype float32, not int64"):
        compiled.run({"input0": Foreign(on_device(x.astype("int64")))})


def test_state_starts_beside_a_device_array(cuda):
    text = "(float[n] x, float[n] sum) => (y, next) { next = Add(sum, x) y = Neg(next) }"
    model = Compiled(text, target=cuda, state={"sum": "next"}).model
    runs = [model.run({"x": on_device(np.ones(3, "float32"))})["y"].numpy() for _ in range(2)]
    np.testing.assert_array_equal(runs, [[-1] * 3, [-2] * 3])


def test_a_function_writes_a_device_array_in_place_even_if_it_is_not_aligned(cuda):
    built, (a, b, c) = tw.build(func := matmul(4, 4, 4), cuda), random_arguments(func)
    room = on_device(np.zeros(17, "float32"))
    shifted = DeviceArray(room.device, Pointer(room.memory.address + 4, room), c.shape, c.dtype)
    built(Foreign(on_device(a)), b, Foreign(shifted))
    np.testing.assert_allclose(room.numpy(), [0, *(a @ b).ravel()], atol=1e-6)
    with pytest.raises(ArgumentError, match="must not overlap"):
        built(shifted, b, shifted)


def test_all_work_has_finished_when_a_call_returns(mock_cuda):
    built, (a, b, c) = tw.build(func := matmul(4, 4, 4), "cuda"), random_arguments(func)
    room = on_device(np.zeros(17, "float32"))
    built(a, b, DeviceArray(room.device, Pointer(room.memory.address + 4, room), c.shape, c.dtype))
    assert not mock_cuda.stream


@pytest.mark.parametrize(("stream", "waits"), [(1, 0), (0x5000, 1)])
def test_memory_that_another_stream_borrowed_is_not_reused_early(mock_cuda, stream, waits):
    capsule = on_device(np.zeros(4)).__dlpack__(stream=stream)
    mock_cuda.calls.clear()
    on_device(np.zeros(4))
    assert not mock_cuda.calls["cuCtxSynchronize"]
    del capsule
    on_device(np.zeros(4))
    assert mock_cuda.calls["cuCtxSynchronize"] == waits


def test_a_small_kernel_is_timed_many_times_in_one_launch(mock_cuda):
    built = tw.build(func := matmul(2, 2, 2), "cuda")
    mock_cuda.calls.clear()
    assert built.time_evaluator(number=64)(*random_arguments(func)).min > 0
    assert mock_cuda.calls["cuGraphLaunch"] == 3  # the first warms up


def test_a_run_is_one_graph_and_copies_no_array(mock_cuda):
    model, feeds = cnn()
    compiled, inputs = tw.compile(model, target="cuda"), {"input0": on_device(feeds["input0"])}
    kept = compiled.run(inputs)
    mock_cuda.calls.clear()
    assert_close([y.numpy() for y in compiled.run(inputs).values()], reference(model, feeds), 1e-4)
    assert mock_cuda.calls["cuGraphLaunch"] == 1
    assert mock_cuda.calls["cuGraphExecKernelNodeSetParams"] == 1  # for the new output
    assert mock_cuda.calls["cuMemcpyDtoH"] == 2  # the status, and our own look at the output
    assert not mock_cuda.calls["cuMemcpyHtoD"] and not mock_cuda.calls["cuGraphCreate"]

    del compiled, kept
    gc.collect()
    on_device(np.zeros(1))
    assert mock_cuda.calls["cuGraphExecDestroy"] and mock_cuda.calls["cuModuleUnload"]


@pytest.mark.cuda
def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    model, feeds = dense()
    compiled, x = tw.compile(model, target="cuda"), torch.from_numpy(feeds["input0"]).cuda()
    (y,) = map(torch.from_dlpack, compiled.run({"input0": x}).values())
    assert_close([y.cpu().numpy()], reference(model, feeds), 1e-4)
    with pytest.raises(ArgumentError, match="must be contiguous"):
        compiled.run({"input0": x.T.contiguous().T})


def test_an_index_that_wraps_stays_in_its_buffer(cuda):
    func = parse(
        'A: T.Buffer(("n",), "float32"), B: T.Buffer((4,), "float32"), k: T.int64, m: T.int64',
        'for block in T.thread_binding((m + 1) // 2, thread="blockIdx.x"):',
        '    for thread in T.thread_binding(2, thread="threadIdx.x"):',
        "        if block * 2 + thread < m:",
        "            B[block * 2 + thread] = A[k * 4 + thread]",
    )
    built, a, b = tw.build(func, cuda), np.arange(9, dtype="float32"), np.zeros(4, "float32")
    built(a, b, 1, 3)
    assert b.tolist() == [4, 5, 4, 0]
    with pytest.raises(tw.Error, match="out of range"):
        built(a, b, 2**61 + 2**40, 3)
