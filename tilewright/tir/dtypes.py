"""Element types, named as in NumPy. A suffix makes a vector: `float32x8` has eight lanes."""

from functools import cache

from tilewright.errors import ProgramError

INDEX = "int64"  # the one type of loop variables, extents and indices
BOOL = "bool"
HANDLE = "handle"  # an address
MOST_LANES = 1024  # LLVM takes ever longer over wider vectors

FLOATS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}
SIGNED = {f"int{width}": width for width in (8, 16, 32, 64)}
UNSIGNED = {f"uint{width}": width for width in (8, 16, 32, 64)}
# Types that only hold values, in this many bits of a byte. Arithmetic converts them first.
STORAGE = {
    **{f"float8_{kind}": 8 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float6_e2m3fn": 6, "float6_e3m2fn": 6, "float4_e2m1fn": 4,
    "int4": 4, "uint4": 4, "int2": 2, "uint2": 2,
}  # fmt: skip
SCALARS = {**FLOATS, **SIGNED, **UNSIGNED, **dict.fromkeys(STORAGE, 8), BOOL: 8, HANDLE: 64}


@cache
def parse(dtype: str) -> tuple[str, int]:
    """The scalar type and the number of lanes."""
    name, vector, count = dtype.partition("x")
    if name not in SCALARS or (vector and not (count.isdecimal() and int(count) > 1)):
        raise ProgramError(f"unknown dtype {dtype!r}; the dtypes are {', '.join(SCALARS)}")
    if vector and int(count) > MOST_LANES:
        raise ProgramError(f"a vector has at most {MOST_LANES} lanes, not {count}; use a loop")
    if name == "bfloat16" or name in STORAGE:  # NumPy learns these from the import
        import ml_dtypes  # noqa: F401
    return name, int(count or 1)


@cache
def scalar(dtype: str) -> str:
    return parse(dtype)[0]


@cache
def lanes(dtype: str) -> int:
    return parse(dtype)[1]


@cache
def with_lanes(dtype: str, count: int) -> str:
    return scalar(dtype) if count == 1 else f"{scalar(dtype)}x{count}"


@cache
def like(model: str, dtype: str) -> str:
    """`dtype` with as many lanes as `model` has."""
    return with_lanes(dtype, lanes(model))


def bits(dtype: str) -> int:
    """The bits that one lane takes in memory."""
    return SCALARS[scalar(dtype)]


@cache
def itemsize(dtype: str) -> int:
    return bits(dtype) // 8 * lanes(dtype)


@cache
def is_float(dtype: str) -> bool:
    return scalar(dtype) in FLOATS


def is_signed(dtype: str) -> bool:
    return scalar(dtype) in SIGNED


@cache
def is_integer(dtype: str) -> bool:
    return scalar(dtype) in SIGNED or scalar(dtype) in UNSIGNED


@cache
def is_storage(dtype: str) -> bool:
    return scalar(dtype) in STORAGE


@cache
def computed_as(dtype: str) -> str:
    """The scalar type in which arithmetic on `dtype` is done."""
    if (name := scalar(dtype)) not in STORAGE:
        return name
    return "float32" if name.startswith("float") else "int32"


@cache
def integer_range(dtype: str) -> tuple[int, int]:
    """The least and greatest value."""
    span = 1 << STORAGE.get(scalar(dtype), bits(dtype))
    return (-span // 2, span // 2 - 1) if dtype.startswith("int") else (0, span - 1)


def wrapped(value: int, dtype: str) -> int:
    """The integer of `dtype` that has the same low bits."""
    least, most = integer_range(dtype)
    return (value - least) % (most - least + 1) + least


def common(first: str, second: str) -> str:
    """The scalar type in which two operands meet: floats over integers, then the wider."""
    first, second = computed_as(first), computed_as(second)
    if {first, second} == {"float16", "bfloat16"}:
        return "float32"
    return max(first, second, key=lambda t: (t in FLOATS, t != BOOL, SCALARS[t], t in UNSIGNED))
