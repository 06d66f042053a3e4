"""Running a compiled model."""

import ctypes
import os
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.runtime.arrays import (
    Array,
    address,
    allocator,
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
    outputs: list[tuple[str, Callable[[], Array]]]
    arena_bytes: int


class Model:
    """A compiled model. It may be run from several threads at once."""

    def __init__(
        self, manifest: Manifest, code: bytes, weights: Array, threads: int | None = None
    ) -> None:
        self.manifest, self.code, self.weights = manifest, code, weights
        self.threads = thread_count(manifest.threads if threads is None else threads)
        self._names = dict.fromkeys(parameter.name for parameter in manifest.inputs).keys()
        self._dtypes = [(p.name, numpy_dtype(p.dtype)) for p in manifest.inputs]
        slots = len(manifest.inputs) + len(manifest.outputs) + len(manifest.sizes) + 4
        self._pack_slots = struct.Struct(f"{slots}q").pack
        self._weights_address = address(weights)
        self._arenas: list[Array] = []  # that no call is using
        self._plan = lru_cache(maxsize=1024)(self._make_plan)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        library = Library(self.code, self.manifest.target, [PLAN, WORK, RUN])
        return {name: library.entry(name) for name in (PLAN, WORK, RUN)}

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """The outputs by name, in the graph's order, as new arrays."""
        return self._call(inputs, 0)

    def profile(self, inputs: Mapping[str, object]) -> list[float]:
        """Run once, and give the seconds that each of `manifest.steps` took."""
        clock = np.zeros((len(self.manifest.steps) + 1, 2), np.int64)  # seconds, nanoseconds
        self._call(inputs, address(clock))
        return (np.diff(clock, axis=0) @ [1, 1e-9]).tolist()  # type: ignore[no-any-return]

    def work(self, inputs: Mapping[str, object]) -> list[tuple[int, int]]:
        """For each step, the floating-point operations and the bytes that it must touch."""
        sizes = self._prepare(inputs)[0].sizes
        numbers = self._evaluate(WORK, sizes, 2 * len(self.manifest.steps))
        return list(zip(numbers[::2], numbers[1::2], strict=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_module(path, self.manifest, self.code, self.weights)

    def _call(self, inputs: Mapping[str, object], clock: int) -> dict[str, Array]:
        plan, arrays = self._prepare(inputs)
        outputs = {}
        for name, allocate in plan.outputs:
            outputs[name] = output = allocate()
            arrays.append(output)
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = on_huge_pages(plan.arena_bytes)
        if len(arena) < plan.arena_bytes:
            arena = on_huge_pages(plan.arena_bytes)
        slots = self._pack_slots(
            *map(address, arrays),
            *plan.sizes,
            self._weights_address,
            address(arena),
            clock,
            clock != 0,
        )
        try:
            self._entries[RUN](self.threads, slots)
        finally:
            self._arenas.append(arena)
        return outputs

    def _prepare(self, inputs: Mapping[str, object]) -> tuple[_Plan, list[Array]]:
        """The plan for these inputs, and the inputs as generated code can read them."""
        try:
            matches = inputs.keys() == self._names
        except AttributeError:
            raise ArgumentError("inputs must be a dict of arrays by name") from None
        if not matches:
            problems = [f"{name!r} is not an input" for name in inputs if name not in self._names]
            problems += [f"{name!r} is missing" for name in self._names if name not in inputs]
            raise ArgumentError(f"{'; '.join(problems)}. The inputs are {list(self._names)}")
        arrays, shapes = [], []
        for name, dtype in self._dtypes:
            array = inputs[name]
            if not (type(array) is np.ndarray and array.dtype is dtype and array.flags.carray):
                array = dense(as_array(array, name, dtype))
            arrays.append(array)
            shapes.append(array.shape)
        return self._plan(*shapes), arrays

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
            (p.name, allocator(concrete(p.shape, known), numpy_dtype(p.dtype)))
            for p in manifest.outputs
        ]
        return _Plan(sizes, outputs, arena_bytes)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Open a module file. It holds native code, so trust it as you would a library."""
    return Model(*read_module(path), threads)
