"""What one tuning candidate costs: `python -m benchmarks.candidate`.

It takes random schedules of a 3x3 convolution (56x56, 64 channels) through each step.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from benchmarks.layers import FIXED
from tilewright import target
from tilewright.build import BuiltModule
from tilewright.driver.workload import load_workload
from tilewright.lower import lower_func
from tilewright.tuner.candidates import derive, start_builder
from tilewright.tuner.features import features

CANDIDATES = 40


def milliseconds(kernel, seed):
    trace = derive(kernel, [], range(20), seed).trace
    marks = [time.perf_counter()]

    def timed(result):
        marks.append(time.perf_counter())
        return result

    func = timed(kernel.replay(trace).func)
    lowered = timed(lower_func(func, target.host()))
    timed(BuiltModule({"main": lowered}, target.host(), threads=2))
    timed(features(func, kernel.context))
    steps = dict(zip(["replay", "lower", "compile", "features"], pairwise(marks), strict=True))
    steps["replay to compile"] = marks[0], marks[3]
    return {name: (end - start) * 1e3 for name, (start, end) in steps.items()}


def main():
    start_builder()
    with tempfile.TemporaryDirectory() as folder:
        FIXED["conv3x3_56x64"].write(path := Path(folder) / "conv.onnx")
        tasks = load_workload(path, None, target.host(), threads=2).tasks
    for kernel in max(tasks, key=lambda task: len(task.kernels)).kernels:
        milliseconds(kernel, 0)  # the first call starts LLVM
        times = defaultdict(list)
        for seed in range(CANDIDATES):
            for name, value in milliseconds(kernel, seed).items():
                times[name].append(value)
        medians = ", ".join(f"{name} {statistics.median(ms):.1f}" for name, ms in times.items())
        print(
            f"{kernel.variant}, median ms: {medians}; worst {max(times['replay to compile']):.1f}"
        )


if __name__ == "__main__":
    main()
