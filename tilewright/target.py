"""What a device is: its instruction set, registers and caches."""

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tilewright.errors import ArgumentError

KIB = 1024


@dataclass(frozen=True)
class Target:
    """A CPU to generate code for."""

    triple: str
    cpu: str
    features: tuple[str, ...]  # LLVM's names, sorted
    l1_bytes: int = 32 * KIB  # data cache of one core
    l2_bytes: int = 512 * KIB

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if "avx512f" in self.features or self.architecture == "aarch64" else 16

    @property
    def identity(self) -> str:
        """Text that is equal for devices whose measured times can stand for each other."""
        return f"{self.architecture} {self.cpu} {self.l1_bytes} {self.l2_bytes} " + ",".join(
            self.features
        )

    def lacks(self, needed: "Target") -> list[str]:
        """What code built for `needed` may use that this CPU does not have."""
        if needed.architecture != self.architecture:
            return [needed.architecture]
        return sorted(set(needed.features) - set(self.features))


_X86_V2 = ("cx16", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_X86_V3 = (*_X86_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_X86_V4 = (*_X86_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
NAMED = {
    "x86-64-v2": Target("x86_64-unknown-linux-gnu", "x86-64-v2", tuple(sorted(_X86_V2))),
    "x86-64-v3": Target("x86_64-unknown-linux-gnu", "x86-64-v3", tuple(sorted(_X86_V3))),
    "x86-64-v4": Target(
        "x86_64-unknown-linux-gnu", "x86-64-v4", tuple(sorted(_X86_V4)), l2_bytes=1024 * KIB
    ),
    "aarch64": Target("aarch64-unknown-linux-gnu", "generic", ("neon",)),
}


@cache
def host() -> Target:
    """The CPU of this machine."""
    import llvmlite.binding as llvm

    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if platform.machine() in ("aarch64", "arm64"):
        features.add("neon")  # part of the architecture, even where the system does not list it
    caches = _data_caches()
    return Target(
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        tuple(sorted(features)),
        caches.get(1, Target.l1_bytes),
        caches.get(2, Target.l2_bytes),
    )


def _data_caches() -> dict[int, int]:
    """Bytes by cache level, where the system tells."""
    return {
        int((size.parent / "level").read_text()): int(size.read_text().strip("K\n")) * KIB
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if (size.parent / "type").read_text().strip() != "Instruction"
    }


def resolve(target: "Target | str | None") -> Target:
    """The target that a user named. None, "host" and "llvm" mean this machine."""
    if isinstance(target, Target):
        return target
    if target in (None, "host", "llvm"):
        return host()
    if target not in NAMED:
        raise ArgumentError(f"unknown target {target!r}; the targets are host, {', '.join(NAMED)}")
    return NAMED[target]
