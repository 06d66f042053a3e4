"""The C functions that a module's signatures give rise to, which the header and the code share."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from tilewright.runtime.abi import Parameter
from tilewright.runtime.arrays import numpy_dtype
from tilewright.runtime.manifest import MAIN, FunctionInfo, GlobalInfo, Manifest

_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_WEIGHTS = 2
    WRONG_CPU = 3
    OUT_OF_MEMORY = 4
    FAILED = 5


class Action(Enum):
    RUN = auto()  # sizes..., inputs..., outputs...
    SHAPES = auto()  # sizes..., a shape for each output that varies...
    RESET = auto()
    READ = auto()  # shape, cells, capacity
    RESTORE = auto()  # shape, cells


@dataclass(frozen=True)
class Argument:
    declaration: str
    is_pointer: bool = True
    remark: str = ""


@dataclass(frozen=True)
class Routine:
    """A function of the library that takes an instance, then `arguments`, and gives a status."""

    name: str  # without the library's prefix
    action: Action
    subject: str  # the module's function or global
    arguments: Sequence[Argument]
    summary: str
    uses_state: bool = True


def routines(manifest: Manifest) -> list[Routine]:
    found = []
    labels = identifiers(manifest.functions)
    for name, info in manifest.functions.items():
        found += _function_routines(name, "" if name == MAIN else f"_{labels[name]}", info)
    if manifest.globals:
        found.append(Routine("reset", Action.RESET, "", [], "Go back to the initial state."))
    for name, label in identifiers(manifest.globals).items():
        found += _global_routines(name, label, manifest.globals[name])
    return found


def given_sizes(info: FunctionInfo) -> list[str]:
    """The sizes that a caller names. The others follow from the state."""
    used = {extent for parameter in info.inputs for extent in parameter.shape or ()}
    return [size for size in info.sizes if size in used]


def varying_outputs(info: FunctionInfo) -> list[Parameter]:
    return [p for p in info.outputs if not all(isinstance(n, int) for n in p.shape or ())]


def stored_shape(info: GlobalInfo) -> list[int | None]:
    return [info.shape[axis] for axis in info.order]


def identifiers(names: Iterable[str]) -> dict[str, str]:
    """A different C identifier's tail for each name."""
    labels: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        label = stem = re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_") or "x"
        while label in taken:
            label = f"{stem}_{len(taken)}" if label == stem else f"{label}x"
        taken.add(labels.setdefault(name, label))
    return labels


def _function_routines(name: str, suffix: str, info: FunctionInfo) -> list[Routine]:
    extents = {size: f"n_{label}" for size, label in identifiers(given_sizes(info)).items()}
    sizes = [Argument(f"int64_t {label}", is_pointer=False) for label in extents.values()]
    inputs, outputs = (identifiers(p.name for p in side) for side in (info.inputs, info.outputs))

    def array(qualifier: str, label: str, p: Parameter) -> Argument:
        shape = [n if isinstance(n, int) else extents.get(n) for n in p.shape or ()]
        cells = math.prod(n if isinstance(n, int) else 0 for n in shape)
        declarator = f"{label}[{cells}]" if cells else f"*{label}"
        remark = f"{_quoted(p.name)}: {_described(p.dtype, shape)}"
        return Argument(f"{qualifier}{_c_type(p.dtype)} {declarator}", remark=remark)

    arrays = [array("const ", f"in_{inputs[p.name]}", p) for p in info.inputs]
    arrays += [array("", f"out_{outputs[p.name]}", p) for p in info.outputs]
    summary, uses_state = f"Call {_quoted(name)}.", bool(info.loads or info.stores)
    found = [Routine(f"run{suffix}", Action.RUN, name, sizes + arrays, summary, uses_state)]
    if shapes := [
        Argument(f"int64_t shape_{outputs[p.name]}[{len(p.shape or ())}]")
        for p in varying_outputs(info)
    ]:
        summary = f"The shapes that such a call of {_quoted(name)} would give its outputs now."
        found += [
            Routine(f"shapes{suffix}", Action.SHAPES, name, sizes + shapes, summary, uses_state)
        ]
    return found


def _global_routines(name: str, label: str, info: GlobalInfo) -> list[Routine]:
    shape, cells = f"int64_t shape[{max(len(info.shape), 1)}]", f"{_c_type(info.dtype)} *cells"
    what = f"{_quoted(name)}: {_described(info.dtype, stored_shape(info))}"
    what += f", its axis {info.axis} first" if info.axis else ""
    room = Argument("int64_t capacity", is_pointer=False, remark="in cells")
    reading = [Argument(shape), Argument(cells, remark="or NULL, for the shape alone"), room]
    restoring = [Argument(f"const {shape}"), Argument(f"const {cells}")]
    return [
        Routine(f"read_{label}", Action.READ, name, reading, f"Copy the global {what}."),
        Routine(f"restore_{label}", Action.RESTORE, name, restoring, "Set it to a copy of these."),
    ]


def _c_type(dtype: str) -> str:
    """Numbers that C has no portable type for are passed as their bits."""
    return _C_TYPES.get(dtype) or f"uint{numpy_dtype(dtype).itemsize * 8}_t"


def _described(dtype: str, shape: Iterable[int | str | None]) -> str:
    return f"{dtype}[{', '.join('?' if n is None else str(n) for n in shape)}]"


def _quoted(name: str) -> str:
    """A user's name as text that cannot end a comment, or start one."""
    return json.dumps(name).replace("*", r"\u002a").replace("?", r"\u003f")
