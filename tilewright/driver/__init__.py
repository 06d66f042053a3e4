"""Compiling and tuning whole models: the only code that knows both graphs and tuning."""

from tilewright.driver.compiling import compile
from tilewright.driver.tuning import tune

__all__ = ["compile", "tune"]
