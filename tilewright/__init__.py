"""Tilewright: a tensor compiler and autotuner."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from tilewright.errors import Error, ScheduleError

if TYPE_CHECKING:
    from tilewright.build import build
    from tilewright.driver.compiling import compile
    from tilewright.driver.stored_ir import stored_ir
    from tilewright.driver.tuning import tune
    from tilewright.export import export
    from tilewright.lower import PassContext, lower
    from tilewright.relay_import import register_operator, unregister_operator
    from tilewright.runtime.model import Model, load
    from tilewright.schedule import Schedule
    from tilewright.target import Target
    from tilewright.tir import IRModule

__all__ = [
    "Error",
    "IRModule",
    "Model",
    "PassContext",
    "Schedule",
    "ScheduleError",
    "Target",
    "build",
    "compile",
    "export",
    "load",
    "lower",
    "register_operator",
    "stored_ir",
    "tune",
    "unregister_operator",
]

_HOMES = {
    "IRModule": "tir",
    "Model": "runtime.model",
    "PassContext": "lower",
    "Schedule": "schedule",
    "Target": "target",
    "build": "build",
    "compile": "driver.compiling",
    "export": "export",
    "load": "runtime.model",
    "lower": "lower",
    "register_operator": "relay_import",
    "stored_ir": "driver.stored_ir",
    "tune": "driver.tuning",
    "unregister_operator": "relay_import",
}
_MODULES = ("rpc", "s_tir", "schedule", "script", "target", "te", "tir", "transform", "tuner")
_LENT_BY_TE = (
    "abs", "all", "any", "const", "erf", "exp", "floordiv", "floormod", "if_then_else", "indexdiv",
    "indexmod", "log", "max", "max_value", "min", "min_value", "power", "sigmoid", "sqrt", "tanh",
)  # fmt: skip


def _lent_to_tir(name: str) -> object:
    """TVM's scripts say `tir.Schedule` and `tir.exp`. The IR knows neither, so we lend them."""
    if name in ("Schedule", "ScheduleError", "TensorIntrin", "Trace"):
        return getattr(import_module("tilewright.s_tir"), name)
    if name in _LENT_BY_TE:
        return getattr(import_module("tilewright.te"), name)
    raise AttributeError(f"module 'tilewright.tir' has no attribute {name!r}")


class _Package(ModuleType):
    """Loads each name on first use, so that a device imports no compiler, and a script no ONNX."""

    def __getattr__(self, name: str) -> object:
        if name not in _HOMES and name not in _MODULES:
            raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
        module = import_module(f"tilewright.{_HOMES.get(name, name)}")
        value = vars(self)[name] = getattr(module, name) if name in _HOMES else module
        return value

    def __setattr__(self, name: str, value: object) -> None:
        if name == "tir":
            vars(value)["__getattr__"] = _lent_to_tir
        # Importing a module such as `build` must not hide the function of that name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*__all__, *_MODULES]


sys.modules[__name__].__class__ = _Package
