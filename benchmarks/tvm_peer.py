"""TVM's MetaSchedule as an engine. This runs in the Python that TILEWRIGHT_TVM_PYTHON names.

Tuning takes long, so it happens once: a folder keeps the records, and the seconds that they took.
"""

import os
import runpy
import time
from contextlib import contextmanager

import numpy as np

RESPELLED = {
    "@T.prim_func": "from tvm.script import tirx as T\n\n@T.prim_func(s_tir=True)",
    "T.block(": "T.sblock(",
    "T.alloc_buffer(": "T.sblock_alloc_buffer(",
    "3.4028235e+38": "3.4028234e+38",  # the same float32, but TVM checks the range before rounding
}


def _target(threads):
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm

    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": threads})


def tuning_seconds(folder):
    return float((folder / "seconds").read_text())


@contextmanager
def _first_time(folder):
    """Gives whether there is tuning to do, and then notes how long it took."""
    folder.mkdir(parents=True, exist_ok=True)
    started, fresh = time.perf_counter(), not (folder / "seconds").exists()
    yield fresh
    if fresh:
        (folder / "seconds").write_text(f"{time.perf_counter() - started:.1f}")


def _calling(function, *last):
    """Inputs are copied to TVM's own tensors once, outside the timing."""
    import tvm

    given, tensors = None, []

    def run(inputs):
        nonlocal given, tensors
        if inputs is not given:
            given, tensors = inputs, [tvm.runtime.tensor(x) for x in inputs.values()]
        result = function(*tensors, *last)
        return np.from_dlpack(last[-1] if result is None else result)

    return run


def model(path, shapes, threads, folder, trials, trials_per_kernel):
    """An ONNX model, through the pipeline for static shapes, with its weights packed ahead."""
    target = _target(threads)
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    imported = from_onnx(onnx.load(path), shapes, keep_params_in_input=True)
    module, parameters = relax.frontend.detach_params(imported)
    weights = parameters.get("main", [])
    with _first_time(folder) as fresh:
        module = relax.get_pipeline(
            "static_shape_tuning",
            total_trials=trials if fresh else 0,
            max_trials_per_task=trials_per_kernel,
            target=target,
            work_dir=str(folder),
            cpu_weight_prepack=bool(weights),
        )(module)
    machine = relax.VirtualMachine(tvm.compile(module, target=target), tvm.cpu())
    return _calling(machine["main"], *(weights and machine["main_transform_params"](weights)))


def kernel(name, script, result, threads, folder, trials):
    """A function in blocks, whose last parameter has the shape and dtype of `result`."""
    target = _target(threads)
    import tvm
    from tvm.s_tir import meta_schedule

    with _first_time(folder) as fresh:
        for ours, theirs in RESPELLED.items():
            script = script.replace(ours, theirs)
        (folder / "kernel.py").write_text(script)
        func = runpy.run_path(str(folder / "kernel.py"))[name].with_attr("tirx.noalias", True)
        if fresh:
            meta_schedule.tune_tir(func, target, str(folder), trials)
    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    schedule = meta_schedule.tir_integration.compile_tir(database, func, target)
    return _calling(tvm.compile(schedule.mod, target=target), tvm.runtime.tensor(result))
