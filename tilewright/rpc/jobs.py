"""Checking and timing code on the device."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from tilewright.rpc import messages
from tilewright.rpc.messages import Job, Output, ProfileModels, Reply, RunKernel, Stored
from tilewright.rpc.timing import device_seconds, typical_seconds
from tilewright.runtime.arrays import Array, agree, aligned_empty, on_huge_pages
from tilewright.runtime.function import Function, Functions
from tilewright.runtime.model import Model
from tilewright.runtime.module import Module
from tilewright.runtime.threads import thread_count
from tilewright.target import Target, resolve

KEPT_BYTES = 2 << 30  # of uploaded arrays, besides those of the running job
MAX_COLD_BYTES = 128 << 20  # more than any cache that one core reaches
MIN_ROUNDS = 3
MIN_MODEL_RUNS = 1 + 3 * MIN_ROUNDS  # of each model that is profiled


class Runner:
    """Runs the jobs that leave nothing behind. `array` gives their uploads."""

    def __init__(self, array: Callable[[Stored], Array]) -> None:
        self._array = array
        self._filler = np.empty(0, np.float32)
        self._filler_position = 0

    def run(self, job: Job) -> Reply:
        if isinstance(job, messages.Describe):
            return messages.Description(resolve(job.target), thread_count())
        return self._run_kernel(job) if isinstance(job, RunKernel) else self._profile(job)

    def _argument(self, argument: Stored | Output | float) -> Array | float:
        if not isinstance(argument, Output):
            return self._array(argument) if isinstance(argument, Stored) else argument
        initial = self._array(argument.initial)
        array = aligned_empty(initial.shape, initial.dtype)
        array[...] = initial
        return array

    def _run_kernel(self, job: RunKernel) -> Reply:
        function = Functions(job.code, job.target).get(job.signature, job.threads)
        described = list(zip(job.arguments, job.signature.parameters, strict=True))
        arguments = list(map(self._argument, job.arguments))
        function(*arguments)
        unchecked = []
        for (output, parameter), array in zip(described, arguments, strict=True):
            if isinstance(output, Output) and isinstance(array, np.ndarray):
                if output.expected is None:
                    unchecked.append(array.tobytes())
                elif not agree(array, self._array(output.expected), tf32=_in_tf32(job.target)):
                    return messages.Failed("wrong", f"{parameter.name} differs from the reference")
        if unchecked:
            return messages.Outputs(tuple(unchecked))
        if not isinstance(function, Function):
            return messages.Measured(device_seconds(function.timer(*arguments), job.hopeless))
        return messages.Measured(
            typical_seconds(self._calls(function, arguments, job), job.hopeless)
        )

    def _calls(
        self, function: Function, arguments: Sequence[Array | float], job: RunKernel
    ) -> Iterator[Callable[[], None]]:
        """Endless calls. What a kernel updates is put back, or it could decay to denormals."""
        updated = [
            (np.asarray(array), self._array(output.initial))
            for array, output in zip(arguments, job.arguments, strict=True)
            if isinstance(output, Output) and output.is_updated
        ]
        call = function.bind(*arguments)
        while True:
            for array, initial in updated:
                array[...] = initial
            yield function.bind(*self._chilled(arguments, job)) if job.cold else call

    def _chilled(self, arguments: Sequence[Array | float], job: RunKernel) -> list[Array | float]:
        """The arguments, with numbers that have left the caches in place of the weights.

        In a model each weight is read once in a run, and all the others pass through in between.
        """
        cells = min(job.cold_bytes, MAX_COLD_BYTES) // 4
        if len(self._filler) < cells:
            self._filler = on_huge_pages(cells * 4).view(np.float32)
            np.random.default_rng(0).random(dtype=np.float32, out=self._filler)
        result = list(arguments)
        for place in job.cold:
            weights = np.asarray(arguments[place])
            if weights.dtype == np.float32 and 2 * weights.size <= cells:
                start = (
                    self._filler_position if self._filler_position + weights.size <= cells else 0
                )
                result[place] = self._filler[start : start + weights.size].reshape(weights.shape)
                self._filler_position = start + (weights.size // 1024 + 1) * 1024
        return result

    def _module(self, parts: messages.ModelParts) -> Module:
        return Module(parts.manifest, {key: self._array(x) for key, x in parts.pieces.items()})

    def _profile(self, job: ProfileModels) -> Reply:
        deadline = time.perf_counter() + job.seconds
        inputs = {name: self._array(stored) for name, stored in job.inputs.items()}
        models = [Model(self._module(parts), job.threads) for parts in job.models]
        reference = models[0].run_tensors(inputs).values()
        tf32 = _in_tf32(models[0].manifest.target)
        right, same = models[:1], partial(agree, quantized=job.quantized, tf32=tf32)
        right += [
            m for m in models[1:] if all(map(same, m.run_tensors(inputs).values(), reference))
        ]
        runs: dict[Model, list[list[float]]] = {model: [] for model in right}
        while len(runs[right[0]]) < MIN_ROUNDS or time.perf_counter() < deadline:
            for model in right:
                model.run_tensors(inputs)  # so that caches hold what they would in a service
                runs[model] += [model.profile(inputs), model.profile(inputs)]
        medians = {model: tuple(np.median(times, axis=0).tolist()) for model, times in runs.items()}
        return messages.Profiles(tuple(map(medians.get, models)))


def _in_tf32(target: Target) -> bool:
    return target.gpu is not None and target.gpu.tf32
