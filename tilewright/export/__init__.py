"""A compiled model as a C library: an object file, its weights and a header."""

from tilewright.export.files import export

__all__ = ["export"]
