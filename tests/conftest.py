import pytest


@pytest.fixture(scope="session", autouse=True)
def private_data_folder(tmp_path_factory):
    """No test, and no process that one starts, reaches the user's own database or devices."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("XDG_DATA_HOME", str(home / "data"))
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        patch.delenv("TILEWRIGHT_TOKEN", raising=False)
        patch.delenv("TILEWRIGHT_TRACKER", raising=False)
        yield


@pytest.fixture(scope="module")
def device():
    from tilewright.rpc import open_pool

    with open_pool(None) as device:
        yield device
