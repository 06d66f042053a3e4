"""What only CUDA has: tensor cores, `ptxas`, graphs and arrays that stay on the device."""

import gc

import numpy as np
import pytest

import tilewright as tw
from tests.driver.networks import cnn, dense, transformer
from tests.gpu.devices import PTXAS, assemble, kernels_of
from tests.gpu.kernels import by_default, matmul
from tests.graph.models import assert_close, reference
from tests.helpers import random_arguments
from tilewright.errors import ArgumentError, ProgramError
from tilewright.runtime.gpu.cuda import Pointer
from tilewright.runtime.gpu.dlpack import DeviceArray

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
    assert "ld.global.nc.v4" in single.source and "ld.shared.v4" in single.source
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
    with pytest.raises(ArgumentError, match="must have dtype float32, not int64"):
        compiled.run({"input0": Foreign(on_device(x.astype("int64")))})


def test_a_function_writes_a_device_array_in_place_even_if_it_is_not_aligned(cuda):
    built, (a, b, c) = tw.build(func := matmul(4, 4, 4), cuda), random_arguments(func)
    room = on_device(np.zeros(17, "float32"))
    shifted = DeviceArray(room.device, Pointer(room.memory.address + 4, room), c.shape, c.dtype)
    built(Foreign(on_device(a)), b, Foreign(shifted))
    np.testing.assert_allclose(room.numpy(), [0, *(a @ b).ravel()], atol=1e-6)
    with pytest.raises(ArgumentError, match="must not overlap"):
        built(shifted, b, shifted)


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
