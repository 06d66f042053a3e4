"""Changes of type."""

from tilewright.graph.ir import Value
from tilewright.relay_import.arithmetic import converted
from tilewright.relay_import.files import dtype_of
from tilewright.relay_import.registry import converts


@converts("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, dtype_of(to))  # the other attributes are for 8-bit floats


@converts("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype)
