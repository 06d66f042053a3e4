"""Each tutorial runs as a user would run it. The tutorials check their own results."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import devices

ROOT = Path(__file__).parents[2]
SMALLER = {
    "01_matmul": ["100"],
    "02_convolution": ["13"],
    "05_onnx_model": ["2"],
    "06_tune_a_kernel": ["2"],
    "07_search_space": ["4"],
    "08_tune_a_model": ["4"],
    "13_gpu_matmul": ["40"],
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.py")), ids=lambda path: path.stem)
def test_tutorial(path, tmp_path):
    if "gpu" in path.stem and (reason := devices.missing("vulkan")):
        pytest.skip(reason)
    done = subprocess.run(
        [sys.executable, path, *SMALLER.get(path.stem, [])],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "==>" in done.stdout
    assert not list(tmp_path.iterdir())
