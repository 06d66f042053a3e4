"""Checking users' arrays against a signature, and allocating our own."""

import ctypes
import math
import mmap
import operator
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.errors import ArgumentError, ExecutionError
from tilewright.runtime.abi import ALIGNMENT, MOST_EXTENT, Parameter

Array: TypeAlias = NDArray[Any]
OPEN = -1  # an extent that a user's shape leaves as the model has it
HUGE_PAGE = 2 << 20
SMALL_BYTES = 16384
UNMAPPED_BYTES = 32 << 20  # `free` returns this much to the system, which must then zero it again
MAX_CELLS = 1 << 48
_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
_FLIPS = 0.2  # a deep model's flipped roundings stay under this, and a scrambled layer does not
_ADDED_TO_NUMPY = 2
_DATA_FIELD = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import_module("ml_dtypes")  # teaches NumPy the name
    return np.dtype(name)


def file_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy's files have no name for types such as bfloat16, and hold them as raw bytes."""
    return np.dtype((np.void, dtype.itemsize)) if dtype.isbuiltin == _ADDED_TO_NUMPY else dtype


def as_array(value: object, name: str, dtype: np.dtype[Any] | None) -> Array:
    """A NumPy view of `value`, which must have this dtype, if one is given."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        try:
            array = np.from_dlpack(value)
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(f"cannot read {name}: {error}") from error
    else:
        raise ArgumentError(f"{name} must be a NumPy or DLPack array, not {type(value).__name__}")
    if dtype is not None and array.dtype != dtype:
        if array.dtype == file_dtype(dtype):
            return array.view(dtype)
        raise ArgumentError(f"{name} must have dtype {dtype}, not {array.dtype}")
    return array


def checked_shapes(shapes: object) -> dict[str, tuple[int, ...]]:
    """The shapes that a user gave, by name. An extent of None becomes `OPEN`."""
    if not isinstance(given := {} if shapes is None else shapes, Mapping):
        raise ArgumentError(f"shapes go by name, as in {{'ids': (1, 128)}}, not {shapes!r}")
    checked = {}
    for name, shape in given.items():
        try:
            checked[name] = extents = tuple(OPEN if n is None else operator.index(n) for n in shape)
        except TypeError:
            extents = (OPEN - 1,)
        if min(extents, default=0) < OPEN:
            raise ArgumentError(
                f"the shape of {name!r} must list non-negative integers, or None for an extent "
                f"that stays open, not {shape!r}"
            )
        if math.prod(n for n in extents if n > 0) > MAX_CELLS:
            raise ArgumentError(f"the shape of {name!r} has more than {MAX_CELLS} cells")
    return checked


def bind_shape(parameter: Parameter, actual: tuple[int, ...], sizes: dict[str, int]) -> None:
    """Check an array's shape against `parameter`, and add the sizes that it fixes to `sizes`."""
    shape, earlier = parameter.shape or (), dict(sizes)
    if len(shape) == len(actual):
        for extent, given in zip(shape, actual, strict=True):
            if isinstance(extent, str) and sizes.setdefault(extent, given) > MOST_EXTENT:
                raise ArgumentError(f"the shape {actual} of {parameter.name} is too large")
        if concrete(shape, sizes) == actual:
            return
    wanted = ", ".join(f"{e}={earlier[e]}" if e in earlier else str(e) for e in shape)
    raise ArgumentError(f"{parameter.name} must have shape ({wanted}), not {actual}")


def bind_shapes(
    parameters: Sequence[Parameter], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """The sizes that follow from the shapes of some of `parameters`."""
    by_name = {parameter.name: parameter for parameter in parameters}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in by_name:
            raise ArgumentError(f"{name!r} is not an input. The inputs are {list(by_name)}")
        if OPEN in shape:
            raise ArgumentError(f"the shape of {name!r} needs a number for each extent here")
        bind_shape(by_name[name], tuple(shape), sizes)
    return sizes


def concrete(shape: Sequence[int | str] | None, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[extent] if isinstance(extent, str) else extent for extent in shape or ())


def dense(array: Array) -> Array:
    """`array` itself if generated code can address it, else a copy."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def address(array: Array) -> int:
    # `array.ctypes.data` takes as long as a small kernel. NumPy's C interface fixes this place.
    return _pointer_at(id(array) + _DATA_FIELD).value


def allocator(
    shape: Sequence[int], dtype: DTypeLike, spare: deque[Array] | None = None
) -> Callable[[], Array]:
    """What makes arrays that start on a cache line, unless they are too small for it to matter.

    The memory of a very large one goes to `spare` once no array needs it, and is used again.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if 0 <= size < SMALL_BYTES:
        return partial(np.empty, shape, dtype)

    def allocate() -> Array:
        try:
            room = np.empty(size + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError) as error:
            raise ExecutionError(f"out of memory for an array of shape {tuple(shape)}") from error
        return np.ndarray(shape, dtype, room, -address(room) % ALIGNMENT)

    def recycle() -> Array:
        assert spare is not None
        try:
            room = spare.pop()
        except IndexError:
            room = aligned_empty([size], np.uint8)
        if not size <= len(room) <= 2 * size:
            room = aligned_empty([size], np.uint8)
        lent = np.frombuffer(room.data, np.uint8)  # every view of the result keeps this alive
        weakref.finalize(lent, spare.append, room)
        return np.ndarray(shape, dtype, lent)

    return allocate if spare is None or size < UNMAPPED_BYTES else recycle


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> Array:
    return allocator(shape, dtype)()


def on_huge_pages(size: int) -> Array:
    """Bytes for long-lived data, on huge pages where the system offers them."""
    if size < HUGE_PAGE // 2:
        return aligned_empty([size], np.uint8)
    try:
        pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ExecutionError(f"out of memory for {size} bytes") from error
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    room = np.frombuffer(pages, np.uint8)
    start = -address(room) % HUGE_PAGE
    return room[start : start + size]


def sample_array(rng: "np.random.Generator", shape: tuple[int, ...], dtype: str) -> Array:
    """Made-up data: no denormals, and integers that are valid as indices and as masks.

    Bytes are taken for quantized numbers, which run through their whole range.
    """
    if "float" in dtype:
        return rng.standard_normal(shape, np.float32).astype(numpy_dtype(dtype), copy=False)
    if dtype in ("int8", "uint8"):
        return rng.integers(0, 256, shape, np.uint8).view(dtype)
    return np.ones(shape, numpy_dtype(dtype))


def agree(actual: Array, expected: Array, quantized: bool = False, tf32: bool = False) -> bool:
    """Whether two results differ by no more than reordered sums explain.

    For float32 that is 1e-4 of the largest expected magnitude. Integers must be equal.
    In a `quantized` model such a difference flips roundings, which grows to its own noise. That
    is judged by the norm too, since a few large cells could hide a fault in all the others.
    """
    if actual.shape != expected.shape or np.array_equal(actual, expected):
        return actual.shape == expected.shape
    if quantized:
        actual, expected, tolerance = actual.astype(float), expected.astype(float), _FLIPS
    elif tf32 and expected.dtype == np.float32:
        tolerance = _TOLERANCES["float16"]  # which has as many digits
    elif not (tolerance := _TOLERANCES.get(expected.dtype.name, 0)):
        return False
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return False
        actual, expected = actual[finite], expected[finite]
    with np.errstate(over="ignore"):
        error = np.abs(actual - expected).max(initial=0)
    if quantized and np.linalg.norm(actual - expected) > tolerance * np.linalg.norm(expected):
        return False
    return bool(error <= tolerance * np.abs(expected).max(initial=0))
