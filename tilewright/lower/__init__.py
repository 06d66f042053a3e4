"""Lowering: from scheduled blocks down to plain loops of vector operations."""

from tilewright.lower.context import Instrument, PassContext, PassTimer, PrintAfterAll
from tilewright.lower.pipeline import PASSES, Pass, lower, lower_func

__all__ = [
    "PASSES",
    "Instrument",
    "Pass",
    "PassContext",
    "PassTimer",
    "PrintAfterAll",
    "lower",
    "lower_func",
]
