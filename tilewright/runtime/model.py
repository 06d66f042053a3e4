"""Running a compiled model."""

import ctypes
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.runtime.arrays import (
    Array,
    address,
    aligned_empty,
    as_array,
    bind_shapes,
    concrete,
    dense,
    numpy_dtype,
    on_huge_pages,
)
from tilewright.runtime.jit import Entry, Library
from tilewright.runtime.module_file import Manifest, read_module, write_module
from tilewright.runtime.threads import thread_count

# The entry points of a model's code, and their slots.
PLAN = "plan"  # results, sizes...: checks the sizes, then gives the arena's bytes and derived sizes
WORK = "work"  # results, sizes...: gives each step's floating-point operations and bytes
RUN = "run"  # inputs..., outputs..., sizes..., weights, arena, clock, profiling
Shape = tuple[int, ...]


@dataclass(slots=True)
class _Plan:
    """What follows from the inputs' shapes."""

    sizes: list[int]
    outputs: list[tuple[str, Shape, np.dtype[np.generic]]]
    arena_bytes: int


class _Frame:
    """The memory that one call has to itself."""

    def __init__(self, slots: int, arena_bytes: int) -> None:
        self.slots = (ctypes.c_int64 * slots)()
        self.arena = on_huge_pages(arena_bytes)
        self.arena_address = address(self.arena)


class Model:
    """A compiled model. It may be run from several threads at once."""

    def __init__(
        self, manifest: Manifest, code: bytes, weights: Array, threads: int | None = None
    ) -> None:
        self.manifest, self.code, self.weights = manifest, code, weights
        self.threads = thread_count(manifest.threads if threads is None else threads)
        self._names = dict.fromkeys(parameter.name for parameter in manifest.inputs).keys()
        self._dtypes = [numpy_dtype(parameter.dtype) for parameter in manifest.inputs]
        self._weights_address = address(weights)
        self._idle: list[_Frame] = []
        self._plan = lru_cache(maxsize=1024)(self._make_plan)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        library = Library(self.code, self.manifest.target, [PLAN, WORK, RUN])
        return {name: library.entry(name) for name in (PLAN, WORK, RUN)}

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """The outputs by name, in the graph's order, as new arrays."""
        return self._call(inputs, clock=0)

    def profile(self, inputs: Mapping[str, object]) -> list[float]:
        """Run once, and give the seconds that each of `manifest.steps` took."""
        clock = np.zeros((len(self.manifest.steps) + 1, 2), np.int64)  # seconds, nanoseconds
        self._call(inputs, address(clock))
        return (np.diff(clock, axis=0) @ [1, 1e-9]).tolist()  # type: ignore[no-any-return]

    def work(self, inputs: Mapping[str, object]) -> list[tuple[int, int]]:
        """For each step, the floating-point operations and the bytes that it must touch."""
        sizes = self._plan(*[array.shape for array in self._arrays(inputs)]).sizes
        numbers = self._evaluate(WORK, sizes, 2 * len(self.manifest.steps))
        return list(zip(numbers[::2], numbers[1::2], strict=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_module(path, self.manifest, self.code, self.weights)

    def _call(self, inputs: Mapping[str, object], clock: int) -> dict[str, Array]:
        arrays = self._arrays(inputs)
        plan = self._plan(*[array.shape for array in arrays])
        outputs = {name: aligned_empty(shape, dtype) for name, shape, dtype in plan.outputs}
        slots = [*map(address, arrays), *map(address, outputs.values()), *plan.sizes]
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = None
        if frame is None or len(frame.arena) < plan.arena_bytes:
            frame = _Frame(len(slots) + 4, plan.arena_bytes)
        frame.slots[:] = [*slots, self._weights_address, frame.arena_address, clock, bool(clock)]
        try:
            self._entries[RUN](self.threads, frame.slots)
        finally:
            self._idle.append(frame)
        return outputs

    def _arrays(self, inputs: Mapping[str, object]) -> list[Array]:
        try:
            matches = inputs.keys() == self._names
        except AttributeError:
            raise ArgumentError("inputs must be a dict of arrays by name") from None
        if not matches:
            problems = [f"{name!r} is not an input" for name in inputs if name not in self._names]
            problems += [f"{name!r} is missing" for name in self._names if name not in inputs]
            raise ArgumentError(f"{'; '.join(problems)}. The inputs are {list(self._names)}")
        return [
            dense(as_array(inputs[parameter.name], parameter.name, dtype))
            for parameter, dtype in zip(self.manifest.inputs, self._dtypes, strict=True)
        ]

    def _evaluate(self, entry: str, sizes: list[int], count: int) -> list[int]:
        results = (ctypes.c_int64 * count)()
        self._entries[entry](
            1, (ctypes.c_int64 * (1 + len(sizes)))(ctypes.addressof(results), *sizes)
        )
        return list(results)

    def _make_plan(self, *shapes: Shape) -> _Plan:
        manifest = self.manifest
        known = bind_shapes(manifest.inputs, dict(zip(self._names, shapes, strict=True)))
        sizes = [known[name] for name in manifest.sizes]
        arena_bytes, *derived = self._evaluate(PLAN, sizes, 1 + len(manifest.derived_sizes))
        known.update(zip(manifest.derived_sizes, derived, strict=True))
        outputs = [
            (p.name, concrete(p.shape, known), numpy_dtype(p.dtype)) for p in manifest.outputs
        ]
        return _Plan(sizes, outputs, arena_bytes)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Open a module file. It holds native code, so trust it as you would a library."""
    return Model(*read_module(path), threads)
