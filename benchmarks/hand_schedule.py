"""How good the first tutorial's last schedule is: `python -m benchmarks.hand_schedule`."""

import subprocess
import sys
import time
from importlib import import_module

import numpy as np

import tilewright as tw
from tilewright.tuner.ceilings import peak_flops

SIZE = 1024
ROUNDS = 10  # each figure is the best of these, since other work can only slow a run down

tutorial = import_module("tutorials.01_matmul")


def schedule_and_build():
    start = time.perf_counter()
    sch = tw.Schedule(tutorial.matmul(SIZE))
    tutorial.packed(sch)
    built = tw.build(sch.mod, threads=1)
    built["main"]  # loads the code
    return built, time.perf_counter() - start


def import_seconds(statement):
    code = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


def main():
    builds = [schedule_and_build() for _ in range(3)]
    built, first = builds[0]
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, SIZE, SIZE)).astype("float32")
    c = np.empty_like(a)
    timer = built.time_evaluator(number=1, repeat=10)
    rounds = [(2 * SIZE**3 / timer(a, b, c).min, peak_flops(1)) for _ in range(ROUNDS)]
    speed, peak = np.max(rounds, axis=0)
    np.testing.assert_allclose(c, a @ b, atol=1e-3)

    print(f"{SIZE}x{SIZE}x{SIZE} on one thread of {tw.target.host().cpu}, packing included")
    print(f"speed: {speed / 1e9:.1f} of {peak / 1e9:.1f} GFLOP/s, {speed / peak:.1%} of the peak")
    best = min(seconds for _, seconds in builds)
    print(f"schedule and build: {best:.3f} s ({first:.3f} s the first time)")
    for statement in ("import tilewright", "from tilewright import Schedule, build, script"):
        print(f"{statement}: {import_seconds(statement):.3f} s")


if __name__ == "__main__":
    main()
