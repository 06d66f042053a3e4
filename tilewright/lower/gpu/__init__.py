"""Lowering for a GPU. A bound loop means what a serial one does, and these passes keep to that.

Each kernel comes out in one form, under whatever serial loops and allocations the host runs:

    for block in blockIdx...:
        (shared buffers)
        for thread in threadIdx.z, .y, .x:
            (what each thread runs, with barriers)
"""

from tilewright.lower.gpu.kernels import map_threads
from tilewright.lower.gpu.limits import check_limits
from tilewright.lower.gpu.pipelining import mark_pipelines, pipeline_loops
from tilewright.lower.gpu.reductions import reduce_across_threads
from tilewright.lower.gpu.scopes import place_by_scope, promote_far_accumulators
from tilewright.lower.gpu.vectors import transfer_vectors
from tilewright.lower.pipeline import PASSES as CPU_PASSES
from tilewright.lower.pipeline import Pass

_SAME = {step.name: step for step in CPU_PASSES}

PASSES = [
    Pass(1, "MarkPipelines", mark_pipelines),
    Pass(1, "ReduceAcrossThreads", reduce_across_threads),
    _SAME["BindBlockAxes"],
    _SAME["GuardOverflow"],
    _SAME["Simplify"],
    _SAME["CheckBounds"],
    Pass(1, "PlaceByScope", place_by_scope),
    _SAME["SinkAllocations"],
    _SAME["CompactBuffers"],
    Pass(1, "PipelineLoops", pipeline_loops),
    _SAME["LowerOpaqueBlock"],
    _SAME["MarkSmallLoops"],
    Pass(2, "PromoteAccumulators", promote_far_accumulators),
    Pass(2, "MapThreads", map_threads),
    _SAME["HoistGuards"],
    Pass(2, "TransferVectors", transfer_vectors),
    _SAME["UnrollLoops"],
    Pass(2, "CheckLimits", check_limits),
]
