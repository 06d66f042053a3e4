"""Calling one entry function of a module, as `driver/host.py` wrote it."""

import ctypes
import struct
from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import TypeAlias

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.runtime.arrays import (
    Array,
    address,
    allocator,
    as_array,
    bind_shapes,
    dense,
    numpy_dtype,
    on_huge_pages,
)
from tilewright.runtime.blocks import Blocks
from tilewright.runtime.broadcasts import repeated_shapes
from tilewright.runtime.loader import Library
from tilewright.runtime.manifest import FunctionInfo

# The entry points of a function's code, and their slots.
PLAN = "plan"  # results, sizes...: checks the sizes, then gives the arena's bytes and derived sizes
RUN = "run"  # inputs..., outputs..., sizes..., weights, arena, blocks, tallies, profiling
# An output with one of `data_sizes` stays in a block: its slot is for its address and extents.
TALLIES = 3  # nanoseconds, floating-point operations and bytes: for each step, and two spare rows
Shape: TypeAlias = tuple[int, ...]
Inputs: TypeAlias = Mapping[str, object]
# Given an output's name and shape, the dense array to write it to, or None for a new one.
Placement: TypeAlias = Callable[[str, Shape], Array | None]
_Output: TypeAlias = tuple[str, Shape | None, Callable[[], Array]]  # no shape if data decides it
_Plan: TypeAlias = tuple[list[int], list[_Output], int]  # the sizes, the outputs, the arena's bytes


class _Planner:
    """What follows from the inputs' shapes. With state that grows, every call has new ones."""

    def __init__(self, info: FunctionInfo, library: Library, reported: Container[str]) -> None:
        self._info, self._entry = info, library.entry(PLAN)
        self._pack_slots = struct.Struct(f"{1 + len(info.sizes)}q").pack
        self._new_results = ctypes.c_int64 * (1 + len(info.derived_sizes))
        self._ranks = [len(p.shape or ()) for p in info.parameters]
        self._extents = [n for p in info.parameters for n in p.shape or ()]
        declared = (n for p in (*info.parameters, *info.results) for n in p.shape or ())
        self._numbers: dict[int | str, int] = {n: n for n in declared if isinstance(n, int)}
        self._results = [
            (
                result.name,
                result.shape or (),
                None if result.name in reported else numpy_dtype(result.dtype),
                deque[Array](maxlen=1),
            )
            for result in info.results
        ]

    def plan(self, *shapes: Shape) -> _Plan:
        info, given = self._info, list(chain(*shapes))
        known = dict(zip(self._extents, given, strict=False))
        known.update(self._numbers)
        extent = known.__getitem__
        if list(map(len, shapes)) != self._ranks or list(map(extent, self._extents)) != given:
            names = [parameter.name for parameter in info.parameters]
            bind_shapes(info.parameters, dict(zip(names, shapes, strict=True)))  # for its error
        sizes, results = list(map(extent, info.sizes)), self._new_results()
        self._entry(1, self._pack_slots(ctypes.addressof(results), *sizes))
        known.update(zip(info.derived_sizes, results[1:], strict=True))
        outputs: list[_Output] = []
        for name, declared, dtype, spare in self._results:
            if dtype is None:
                outputs.append((name, None, partial(np.empty, 1 + len(declared), np.int64)))
            else:
                shape = tuple(map(extent, declared))
                outputs.append((name, shape, allocator(shape, dtype, spare)))
        return sizes, outputs, results[0]


def check_names(inputs: Inputs, names: Sequence[str]) -> None:
    if not hasattr(inputs, "keys"):
        raise ArgumentError("inputs must be a dict of arrays by name")
    known = set(names)
    problems = [f"{name!r} is not an input" for name in inputs if name not in known]
    problems += [f"{name!r} is missing" for name in names if name not in inputs]
    if problems:
        raise ArgumentError(f"{'; '.join(problems)}. The inputs are {list(names)}")


class Caller:
    """A function in memory. It keeps no state: loads are inputs here, and stores are outputs."""

    def __init__(self, info: FunctionInfo, library: Library, constants: Sequence[Array]) -> None:
        self.info, self._constants = info, constants
        self._entry = library.entry(RUN)
        self._names = dict.fromkeys(parameter.name for parameter in info.parameters).keys()
        self._dtypes = [(p.name, numpy_dtype(p.dtype)) for p in info.parameters]
        slots = len(info.parameters) + len(info.results) + len(info.sizes) + 5
        self._pack_slots = struct.Struct(f"{slots}q").pack
        self._weights = np.array([address(constant) for constant in constants], np.int64)
        self._weights_address = address(self._weights)
        self._arenas: list[Array] = []  # that no call is using
        self._blocks: list[Blocks] = []  # likewise
        self._reported = {
            result.name: numpy_dtype(result.dtype)
            for result in info.results
            if not set(info.data_sizes).isdisjoint(result.shape or ())
        }
        self._plan = lru_cache(maxsize=1024)(_Planner(info, library, self._reported).plan)

    def call(
        self, inputs: Inputs, threads: int, place: Placement | None = None, tallies: int = 0
    ) -> dict[str, Array]:
        """The outputs by name. Given the address of `tallies`, each step adds to its own."""
        (sizes, planned, arena_bytes), arrays = self._prepare(inputs)
        outputs = {}
        for name, shape, allocate in planned:
            if place is None or shape is None or (output := place(name, shape)) is None:
                output = allocate()
            outputs[name] = output
            arrays.append(output)
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = on_huge_pages(arena_bytes)
        if len(arena) < arena_bytes:  # with room to spare, since sizes may creep up
            arena = on_huge_pages(max(arena_bytes, len(arena) * 3 // 2))
        blocks = self._idle_blocks() if self.info.blocks else None
        slots = self._pack_slots(
            *map(address, arrays),
            *sizes,
            self._weights_address,
            address(arena),
            blocks.address if blocks else 0,
            tallies,
            tallies != 0,
        )
        try:
            self._entry(threads, slots)
            if blocks:
                for name, dtype in self._reported.items():
                    outputs[name] = blocks.output(outputs[name], dtype)
                self._blocks.append(blocks)  # a call that fails may have reserved far too much
        finally:
            self._arenas.append(arena)
        return outputs

    def _idle_blocks(self) -> Blocks:
        try:
            return self._blocks.pop()
        except IndexError:
            return Blocks(self.info.blocks)

    def tally(self, inputs: Inputs, threads: int, place: Placement | None = None) -> Array:
        """Run once. A step's row has sums over all the times that it ran, as `TALLIES` says."""
        tallies = np.zeros((len(self.info.steps) + 2, TALLIES), np.int64)
        self.call(inputs, threads, place, address(tallies))
        return tallies[:-2]

    def _prepare(self, inputs: Inputs) -> tuple[_Plan, list[Array]]:
        """The plan for these inputs, and the inputs as generated code can read them."""
        try:
            matches = inputs.keys() == self._names
        except AttributeError:
            matches = False
        if not matches:
            check_names(inputs, list(self._names))
        arrays, shapes = [], []
        for name, dtype in self._dtypes:
            array = inputs[name]
            if not (type(array) is np.ndarray and array.dtype is dtype and array.flags.carray):
                array = dense(as_array(array, name, dtype))
            arrays.append(array)
            shapes.append(array.shape)
        try:
            return self._plan(*shapes), arrays
        except ArgumentError:
            given = dict(zip(self._names, shapes, strict=True))
            if (
                full := repeated_shapes(self.info.parameters, self.info.broadcasts, given)
            ) == shapes:
                raise
        return self._plan(*full), list(map(dense, map(np.broadcast_to, arrays, full)))
