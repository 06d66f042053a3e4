"""The `I` of scripts: the `ir_module` decorator."""

from typing import Any

from tilewright.errors import ScriptError
from tilewright.tir.stmt import IRModule, PrimFunc


def ir_module(cls: type | None = None, /, **options: bool) -> Any:
    """Gather the `@T.prim_func` members of the decorated class into an `IRModule`."""
    if cls is None:
        return ir_module
    if not isinstance(cls, type):
        raise ScriptError("I.ir_module applies to a class")
    members = vars(cls).items()
    for name, member in members:
        if callable(member):
            raise ScriptError(f"{cls.__name__}.{name} needs the decorator @T.prim_func")
    return IRModule({name: member for name, member in members if isinstance(member, PrimFunc)})
