"""The `I` of scripts: the `ir_module` decorator."""

from functools import partial
from typing import Any

from tilewright.errors import ScriptError
from tilewright.script.macros import Macro
from tilewright.tir.stmt import IRModule, PrimFunc
from tilewright.tir.verify import verify


def ir_module(cls: type | None = None, /, **options: bool) -> Any:
    """Gather the `@T.prim_func` members of the decorated class into an `IRModule`."""
    if cls is None:
        return partial(ir_module, **options)
    if not isinstance(cls, type):
        raise ScriptError("I.ir_module applies to a class")
    members = vars(cls).items()
    for name, member in members:
        if callable(member) and not isinstance(member, Macro):
            raise ScriptError(f"{cls.__name__}.{name} needs the decorator @T.prim_func")
    module = IRModule({name: member for name, member in members if isinstance(member, PrimFunc)})
    if options.get("check_well_formed", True):
        verify(module)  # the calls between its functions
    return module
