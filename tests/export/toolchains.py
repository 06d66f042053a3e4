"""Building a C program against an exported model, and running it on any architecture."""

import shutil
import subprocess

import numpy as np
import pytest

import tilewright as tw
from tilewright.target import host, lacking_here, resolve

PRELUDE = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"

#define CHECK(truth) do { if (!(truth)) { \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #truth, net_error()); exit(1); } } while (0)
#define OK(call) CHECK((call) == NET_OK)

void *slurp(const char *path) {
    FILE *file = fopen(path, "rb");
    char *bytes = aligned_alloc(64, 1 << 22);
    CHECK(file && fread(bytes, 1, 1 << 22, file) < 1 << 22);
    fclose(file);
    return bytes;
}

void emit(const float *cells, size_t count) { fwrite(cells, sizeof(float), count, stdout); }
"""
QEMU_CPUS = {
    "x86-64-v3": "Haswell", "rpi4": "cortex-a72", "rpi5": "cortex-a76", "graviton2": "neoverse-n1",
    "graviton3": "max,sve256=on", "graviton4": "max,sve128=on", "riscv64": "rv64",
    "riscv64-v": "rv64,v=true,vlen=128", "s390x": "max",
}  # fmt: skip


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


class Toolchain:
    """Skips the test if this machine cannot build for `target`, or run what it builds."""

    def __init__(self, folder, target="host", cpu=None):
        self.folder, self.target = folder, resolve(target)
        machine = self.target.architecture
        native = machine == host().architecture
        self.compiler, self.emulator = tool("cc" if native else f"{machine}-linux-gnu-gcc"), []
        if cpu or lacking_here(self.target):
            root = [] if native else ["-L", f"/usr/{machine}-linux-gnu"]
            cpu = cpu or QEMU_CPUS.get(target) or pytest.skip(f"qemu cannot emulate {target}")
            self.emulator = [tool(f"qemu-{machine}"), "-cpu", cpu, *root]

    def run(self, model, source, shared=False, options=(), **arrays):
        """The floats that the program emits. It finds `arrays` in files of their names."""
        order = ">" if self.target.big_endian else "<"
        for name, array in arrays.items():
            array.astype(array.dtype.newbyteorder(order)).tofile(self.folder / name)
        library = tw.export(model, self.folder, "net", shared)[1]
        (self.folder / "main.c").write_text(PRELUDE + source)
        strict = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wl,--fatal-warnings"]
        linking = [library, "-lm", "-pthread", f"-Wl,-rpath,{self.folder}"]
        self._call([self.compiler, *strict, *options, "main.c", *linking, "-o", "main"])
        return np.frombuffer(self._call([*self.emulator, "./main"]), f"{order}f4").astype("float32")

    def _call(self, command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout
