"""How LLVM's text spells types, constants and names."""

import struct
from functools import cache

import numpy as np

from tilewright.tir import dtypes

# A bool is a byte in memory and a bit in a register. A bfloat16 is computed on as a float32.
_IN_REGISTER = {
    "float16": "half", "bfloat16": "float", "float32": "float", "float64": "double",
    "bool": "i1", "handle": "ptr",
}  # fmt: skip
_STORED_AS = {"bool": "uint8", "bfloat16": "uint16"}


@cache
def type_of(dtype: str) -> str:
    """The LLVM type of a value in a register."""
    name, lanes = dtypes.parse(dtype)
    return vector_of(_IN_REGISTER.get(name) or f"i{dtypes.bits(name)}", lanes)


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def stored_as(dtype: str) -> str:
    """The dtype whose LLVM type holds `dtype` in memory."""
    name, lanes = dtypes.parse(dtype)
    return dtypes.with_lanes(_STORED_AS.get(name, name), lanes)


def literal(value: float, dtype: str) -> str:
    """A constant, in every lane of `dtype`."""
    name, lanes = dtypes.parse(dtype)
    if dtypes.is_float(name):
        text = "0x" + struct.pack(">d", value).hex()
    elif dtypes.is_storage(name):
        text = str(np.array(value, name).view(np.int8))
    else:
        text = str(bool(value)).lower() if name == dtypes.BOOL else str(value)
    return text if lanes == 1 else f"splat ({type_of(name)} {text})"


def quoted(text: str) -> str:
    """Any text as an LLVM string or name."""
    data = text.encode(errors="backslashreplace")
    return (
        '"'
        + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
        + '"'
    )
