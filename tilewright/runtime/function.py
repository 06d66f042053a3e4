"""Calling one compiled function on arrays."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.runtime.abi import Parameter, Signature
from tilewright.runtime.arrays import Array, address, as_array, bind_shape, dense, numpy_dtype
from tilewright.runtime.loader import Library
from tilewright.target import Target

if TYPE_CHECKING:
    from tilewright.runtime.gpu.executor import Executor
    from tilewright.runtime.gpu.function import GpuFunction


@dataclass(frozen=True)
class Timing:
    """The seconds that one call took, in each repeat."""

    results: tuple[float, ...]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.results)

    @property
    def median(self) -> float:
        return statistics.median(self.results)

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.results)

    def __str__(self) -> str:
        names = ("mean", "median", "min", "max", "std")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4f} ms" for name in names)


def time_calls(
    call: Callable[[], object], number: int, repeat: int, min_repeat_ms: float = 0
) -> Timing:
    """After one warm-up call, time `repeat` runs of at least `number` calls and `min_repeat_ms`."""
    if number < 1 or repeat < 1:
        raise ArgumentError("number and repeat must be at least 1")
    call()
    results = []
    for _ in range(repeat):
        start, calls, elapsed = time.perf_counter(), 0, 0.0
        while calls < number or elapsed * 1e3 < min_repeat_ms:
            call()
            calls, elapsed = calls + 1, time.perf_counter() - start
        results.append(elapsed / calls)
    return Timing(tuple(results))


class Function:
    """An entry point of a library. Outputs are written in place."""

    def __init__(self, library: Library, signature: Signature, threads: int) -> None:
        self.signature, self._threads = signature, threads
        self._entry = library.entry(signature.name)

    def __call__(self, *arguments: object) -> None:
        self.bind(*arguments)()

    def time(
        self, arguments: Sequence[object], number: int, repeat: int, min_repeat_ms: float
    ) -> Timing:
        return time_calls(self.bind(*arguments), number, repeat, min_repeat_ms)

    def bind(self, *arguments: object) -> Callable[[], None]:
        """Check the arguments once, and return what makes the call."""
        parameters = self.signature.parameters
        check_count(self.signature, arguments)
        slots = np.zeros(len(parameters) + len(self.signature.sizes), np.int64)
        sizes: dict[str, int] = {}
        given: dict[int, Array] = {}
        for place, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True)):
            if parameter.shape is None:
                put_scalar(slots[place : place + 1], parameter, argument)
                sizes[parameter.name] = int(slots[place])
        for place, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True)):
            if parameter.shape is not None:
                given[place] = as_array(argument, parameter.name, numpy_dtype(parameter.dtype))
                bind_shape(parameter, given[place].shape, sizes)
        passed = _addressable(parameters, given)
        for place, array in passed.items():
            slots[place] = address(array)
        slots[len(parameters) :] = [sizes[name] for name in self.signature.sizes]
        copied = [p for p in given if parameters[p].written and passed[p] is not given[p]]
        entry, threads, start = self._entry, self._threads, address(slots)

        def call(_keep_alive: object = slots) -> None:
            entry(threads, start)
            for place in copied:
                given[place][...] = passed[place]

        return call


class Functions:
    """Compiled code, loaded for a CPU or a GPU."""

    def __init__(self, code: bytes, target: Target) -> None:
        self._loaded: Library | Executor
        if target.gpu:
            self._loaded = import_module("tilewright.runtime.gpu.executor").Executor(code, target)
        else:
            self._loaded = Library(code, target)

    def get(self, signature: Signature, threads: int) -> "Function | GpuFunction":
        if isinstance(self._loaded, Library):
            return Function(self._loaded, signature, threads)
        from tilewright.runtime.gpu.function import GpuFunction

        return GpuFunction(self._loaded, signature)


def check_count(signature: Signature, arguments: Sequence[object]) -> None:
    if len(arguments) != len(parameters := signature.parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise ArgumentError(f"expected {len(parameters)} arguments ({names}), not {len(arguments)}")


def put_scalar(slot: Array, parameter: Parameter, argument: object) -> None:
    cell = slot.view(numpy_dtype(parameter.dtype))
    try:
        np.copyto(cell[:1], argument, casting="same_kind")  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"{parameter.name} must be one {parameter.dtype}: {error}") from error


def _addressable(parameters: Sequence[Parameter], given: dict[int, Array]) -> dict[int, Array]:
    """The arrays as generated code assumes them: dense, and no output overlapping another array."""
    passed = {place: dense(array) for place, array in given.items()}
    for place, output in given.items():
        if not parameters[place].written:
            continue
        if not output.flags.writeable:
            raise ArgumentError(f"{parameters[place].name} is written, but the array is read-only")
        for other, array in given.items():
            if other != place and np.may_share_memory(output, array):
                if not parameters[other].written:
                    passed[other] = array.copy()
                elif np.shares_memory(output, array):
                    names = f"{parameters[place].name} and {parameters[other].name}"
                    raise ArgumentError(f"{names} are both written, so they must not overlap")
    return passed
