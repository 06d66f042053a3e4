"""What a schedule hands out to name blocks, loops and sampled values across its steps."""

from dataclasses import dataclass
from typing import TypeAlias

from tilewright.tir.expr import Var


@dataclass(slots=True, eq=False)
class BlockRV:
    """Names a block."""

    name: str


@dataclass(slots=True, eq=False)
class LoopRV:
    """Names a loop."""

    name: str


ExprRV: TypeAlias = Var  # a sampled value, on which arithmetic can be done
Handle: TypeAlias = BlockRV | LoopRV | Var
