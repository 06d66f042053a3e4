import shutil

import pytest

from tests.gpu import devices


@pytest.fixture(scope="session")
def mock_cuda(tmp_path_factory):
    if devices.HAS_NVIDIA_DRIVER or not shutil.which("cc"):
        pytest.skip("the mock driver needs a C compiler, and no real driver")
    from tests.gpu.mock_cuda import MockDriver

    with pytest.MonkeyPatch.context() as patch:
        yield MockDriver(tmp_path_factory.mktemp("cuda"), patch)


def _real(api):
    if reason := devices.missing(api):
        pytest.skip(reason)
    return api


@pytest.fixture
def vulkan():
    return _real("vulkan")


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.cuda)])
def cuda(request):
    if request.param == "real":
        return _real("cuda")
    request.getfixturevalue("mock_cuda")
    return "cuda"


@pytest.fixture(params=["vulkan", "mock", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request):
    """Each GPU that the machine has, and the mock of NVIDIA's driver."""
    if request.param != "mock":
        return _real(request.param)
    request.getfixturevalue("mock_cuda")
    return "cuda"
