"""Which of the tools that GPU tests need this machine has."""

import ctypes
import re
import shutil
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

from tilewright.errors import DeviceError
from tilewright.runtime.gpu.bundle import decode, shaders
from tilewright.target import resolve

try:
    HAS_NVIDIA_DRIVER = bool(ctypes.CDLL("libcuda.so.1"))  # asked before the mock takes that name
except OSError:
    HAS_NVIDIA_DRIVER = False

_FROM_PYPI = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas"))
PTXAS = next(iter(_FROM_PYPI), None) or shutil.which("ptxas")


@cache
def missing(api):
    """Why there is no such GPU, or None."""
    if api == "cuda" and not HAS_NVIDIA_DRIVER:
        return "there is no NVIDIA driver"
    try:
        resolve(api)
    except DeviceError as error:
        return str(error)
    return None


def kernels_of(compiled):
    """The kernels of a built function or a compiled model."""
    code = getattr(compiled, "object_file", None) or compiled.module.pieces[compiled.info.code]
    return [shader for routine in decode(bytes(code)).values() for shader in shaders(routine)]


def assemble(ptx, architecture, folder):
    """The registers of a kernel, and the bytes that it keeps in local memory or spills there."""
    (source := Path(folder) / "kernel.ptx").write_text(ptx)
    command = [PTXAS, "-v", f"-arch={architecture}", source, "-o", source.with_suffix(".cubin")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", done.stderr)
    assert len(local) == 3, done.stderr
    return int(re.search(r"Used (\d+) registers", done.stderr)[1]), sum(map(int, local))
