"""Small kernels and tasks for the tuner's tests."""

from tilewright.script import from_source
from tilewright.target import host
from tilewright.tuner.candidates import derive
from tilewright.tuner.functions import function_task
from tilewright.tuner.records import Run
from tilewright.tuner.session import new_record

PRODUCT = """
@T.prim_func
def product(A: T.Buffer(({m}, {k})), B: T.Buffer(({k}, {n})), C: T.Buffer(({m}, {n}))):
    for i, j in T.grid({m}, {n}):
        C[i, j] = T.float32(0)
        for k in range({k}):
            C[i, j] += A[i, k] * B[k, j]
"""


def product(m=40, k=24, n=48):
    return from_source(PRODUCT.format(m=m, k=k, n=n))


def task_of(func, target=None, threads=1):
    return function_task(func, target or host(), threads, None)


def run_of(kernel, name="test"):
    context = kernel.context
    return Run(
        device=context.target.identity, threads=context.threads, name=name, budget=1, tasks=[]
    )


def record_of(kernel, seconds, seed=None, run=None, **fields):
    """The default schedule, or with `seed` a random one, as if it had been measured."""
    point = derive(kernel, {}, seed)
    known = {name: getattr(point, name) for name in ("point", "trace", "decisions", "features")}
    return new_record(run or run_of(kernel), kernel, seconds=seconds, **known | fields)
