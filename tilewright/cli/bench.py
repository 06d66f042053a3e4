"""Timing a model, and each of its kernels against what the machine can do."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.runtime.arrays import Array, bind_shapes, concrete, sample_array
from tilewright.runtime.benchmark import ModelTimes, time_model
from tilewright.runtime.model import Model

if TYPE_CHECKING:
    from tilewright.rpc import RemoteModel, Session


def made_up_inputs(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    parameters = model.info.inputs
    sizes = bind_shapes(parameters, shapes)
    extents = dict.fromkeys(n for p in parameters for n in p.shape or () if isinstance(n, str))
    if unknown := [name for name in extents if name not in sizes]:
        raise ArgumentError(f"the sizes {unknown} are symbolic: give --shape or --inputs")
    rng = np.random.default_rng(0)
    return {p.name: sample_array(rng, concrete(p.shape, sizes), p.dtype) for p in parameters}


def benchmark(
    model: Model,
    inputs: Mapping[str, Array],
    seconds: float,
    profile: bool,
    remote: "RemoteModel | None" = None,
) -> dict[str, Any]:
    """The times of `model`, or of its copy on a device."""
    timer = remote.benchmark if remote else partial(time_model, model)
    times, threads = timer(inputs, seconds, profile), (remote or model).threads
    facts = {
        "median_ms": times.median * 1e3,
        "min_ms": times.least * 1e3,
        "runs": times.runs,
        "threads": threads,
    }
    device = remote.session if remote else None
    return facts | (_profile(model, times, threads, device) if profile else {})


def _profile(
    model: Model, times: ModelTimes, threads: int, device: "Session | None"
) -> dict[str, Any]:
    from tilewright.tuner.ceilings import peak_flops, read_bandwidth

    if model.manifest.target.gpu:
        from tilewright.tuner.gpu.ceilings import ceilings

        peak, bandwidth = ceilings(model.manifest.target, device)
    else:
        peak = peak_flops(threads, device)
        bandwidth = read_bandwidth(threads, model.module.weight_bytes(model.name), device)
    calls = defaultdict(list)
    for step, time_taken, (flops, size) in zip(
        model.info.steps, times.steps, times.work, strict=True
    ):
        calls[step.kernel].append((step, time_taken, flops, size))
    kernels = []
    for name, entries in calls.items():
        steps, *columns = zip(*entries, strict=True)
        total, flops, size = map(sum, columns)
        floors = {"compute": flops / peak, "memory": size / bandwidth}
        bound = max(floors, key=floors.__getitem__)
        kernels.append({
            "kernel": name, "variant": steps[0].variant, "origin": steps[0].origin,
            "calls": len(steps), "ms": total * 1e3, "flops": flops, "bytes": size,
            "bound": bound, "share_of_ceiling": floors[bound] / max(total, 1e-9),
            "nodes": [source for step in steps for source in step.sources],
        })  # fmt: skip
    kernels.sort(key=lambda kernel: -kernel["ms"])
    return {"peak_gflops": peak / 1e9, "bandwidth_gb_s": bandwidth / 1e9, "kernels": kernels}


def describe_benchmark(facts: Mapping[str, Any]) -> str:
    lines = [
        "{median_ms:.4g} ms median, {min_ms:.4g} ms least; {runs} runs, {threads} threads".format(
            **facts
        )
    ]
    if "kernels" in facts:
        width = max((len(kernel["kernel"]) for kernel in facts["kernels"]), default=0)
        lines += [
            "ceilings: {peak_gflops:.0f} GFLOP/s, {bandwidth_gb_s:.0f} GB/s\n".format(**facts),
            f"{'kernel':{width}}  variant    calls        ms     MFLOP        MB  "
            "of ceiling    nodes",
        ]
        for k in facts["kernels"]:
            nodes = ", ".join(map(repr, k["nodes"][:2])) + f" and {len(k['nodes']) - 2} more" * (
                len(k["nodes"]) > 2
            )
            lines.append(
                f"{k['kernel']:{width}}  {k['variant']:9}  {k['calls']:5}  {k['ms']:8.3f}  "
                f"{k['flops'] / 1e6:8.1f}  {k['bytes'] / 1e6:8.2f}  "
                f"{k['share_of_ceiling']:4.0%} {k['bound']:7}  {nodes}"
            )
    return "\n".join(lines)
