"""Expressions and buffers.

Expressions are immutable and interned, so two are the same exactly when `a is b`. Variables and
buffers are never merged by name. The operators `+`, `<`, `==` and so on build expressions,
through `folding.py`.
"""

from __future__ import annotations

import itertools
import numbers
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from tilewright.errors import ProgramError
from tilewright.tir import dtypes
from tilewright.tir.dtypes import BOOL, HANDLE, INDEX

if TYPE_CHECKING:
    from tilewright.tir.linear import Linear

ExprLike: TypeAlias = "Expr | int | float"
COMPARISONS = frozenset({"==", "!=", "<", "<="})
DIVISIONS = frozenset({"//", "%", "truncdiv", "truncmod"})

_Node = TypeVar("_Node", bound="Expr")
_NOTHING: frozenset[Any] = frozenset()
_serials = itertools.count()


class _Entry(weakref.ref[Any]):
    """In the table of nodes. A `WeakValueDictionary` would do, but is slower."""

    __slots__ = ("key",)
    key: tuple[object, ...]


_interned: dict[tuple[object, ...], _Entry] = {}  # calling an entry gives a node or None


def _enter(key: tuple[object, ...], node: _Node) -> _Node:
    """`node`, or its equal if another thread has entered one first."""
    entry = _Entry(node, _forget)
    entry.key = key
    while (kept := (found := _interned.setdefault(key, entry))()) is None:
        _forget(found)  # its node has died, and its own call of this is yet to come
    return kept  # type: ignore[no-any-return]


def _forget(entry: _Entry, table: dict[tuple[object, ...], Any] = _interned) -> None:
    """It makes no call, so no other thread can put a new node there between test and deletion."""
    if entry.key in table and table[entry.key] is entry:
        del table[entry.key]


def _operator(op: str, *, swap: bool = False) -> Callable[[Expr, ExprLike], Expr]:
    if swap:
        return lambda self, other: binary(op, other, self)
    return lambda self, other: binary(op, self, other)


class Expr:
    """A value. `vars` and `buffers` hold every variable and buffer that it mentions."""

    __slots__ = ("dtype", "operands", "vars", "buffers", "form", "order", "__weakref__")
    __array_ufunc__ = None  # so that `np.float32(2) * expr` comes to `__rmul__`

    dtype: str
    operands: tuple[Expr, ...]
    vars: frozenset[Var]
    buffers: frozenset[Buffer]
    form: Linear | None  # kept by `linear.linear`
    order: tuple[Any, ...] | None  # kept by `linear.sort_key`

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        """The same kind of node over other operands, with constants folded."""
        return self

    __add__, __radd__ = _operator("+"), _operator("+", swap=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swap=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swap=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swap=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swap=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swap=True)
    __and__, __rand__ = _operator("&"), _operator("&", swap=True)
    __or__, __ror__ = _operator("|"), _operator("|", swap=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", swap=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", swap=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", swap=True)
    __lt__, __gt__ = _operator("<"), _operator("<", swap=True)
    __le__, __ge__ = _operator("<="), _operator("<=", swap=True)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Expr:  # type: ignore[override]
        return binary("==", self, other) if _is_operand(other) else NotImplemented  # type: ignore

    def __ne__(self, other: object) -> Expr:  # type: ignore[override]
        return binary("!=", self, other) if _is_operand(other) else NotImplemented  # type: ignore

    def __neg__(self) -> Expr:
        return self * -1 if dtypes.is_float(self.dtype) else 0 - self

    def __invert__(self) -> Expr:
        if dtypes.scalar(self.dtype) == BOOL:
            return negate(self)
        return self ^ Const(-1, dtypes.scalar(self.dtype))

    def __bool__(self) -> bool:
        """`==` and `!=` test identity, which lets expressions sit in lists and tuples."""
        if isinstance(self, Const):
            return bool(self.value)
        if isinstance(self, Binary) and self.op in ("==", "!="):
            return (self.a is self.b) == (self.op == "==")
        raise ProgramError(
            f"`{self}` has no truth value until the program runs; use if_then_else, all or any"
        )

    def __int__(self) -> int:
        raise ProgramError(f"`{self}` has no value until the program runs; use a cast")

    def __repr__(self) -> str:
        from tilewright.tir.printer import script

        return script(self)

    def astype(self, dtype: str) -> Expr:
        return cast(self, dtype)


def _is_operand(value: object) -> bool:
    return isinstance(value, Expr | numbers.Real | np.bool_)


def _new(kind: type[_Node], dtype: str, operands: tuple[Expr, ...]) -> _Node:
    node = object.__new__(kind)
    variables = buffers = _NOTHING
    for operand in operands:
        if not (more := operand.vars) <= variables:  # share a set wherever one will do
            variables = more if variables <= more else variables | more
        if not (others := operand.buffers) <= buffers:
            buffers = others if buffers <= others else buffers | others
    node.dtype, node.operands, node.vars, node.buffers = dtype, operands, variables, buffers
    node.form = node.order = None
    return node


class Var(Expr):
    """A loop variable, block axis, size, scalar parameter or local binding."""

    __slots__ = ("name", "serial")
    name: str
    serial: int

    def __new__(cls, name: str, dtype: str = INDEX) -> Var:
        node = _new(cls, dtype, ())
        node.name, node.serial, node.vars = name, next(_serials), frozenset((node,))
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name, self.dtype)


class Const(Expr):
    """A scalar, rounded or wrapped to its dtype."""

    __slots__ = ("value",)
    __match_args__ = ("value",)
    value: Any  # an int, a float or a bool, as the dtype says

    def __new__(cls, value: float, dtype: str = INDEX) -> Const:
        if dtype == INDEX and type(value) is int and -(1 << 63) <= value < 1 << 63:
            key: tuple[object, ...] = (dtype, value)  # by far the commonest
        elif dtypes.is_float(dtypes.computed_as(dtype)):
            with np.errstate(over="ignore"):
                value = float(np.dtype(dtypes.scalar(dtype)).type(value))
            key = (dtype, value.hex())  # Python equates 0.0 with -0.0
        else:
            value = bool(value) if dtype == BOOL else dtypes.wrapped(int(value), dtype)
            key = (dtype, value)
        node: Const | None = _interned.get(key, NoneType)()
        if node is None:
            node = _new(cls, dtype, ())
            node.value = value
            node = _enter(key, node)
        return node

    def __int__(self) -> int:
        return int(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Const, (self.value, self.dtype)


class Binary(Expr):
    """`a op b`, on operands of one dtype.

    `+ - *` wrap on integers, and `/` is for floats. `//` and `%` round down; `truncdiv` and
    `truncmod` round toward zero. Integer division by zero stops the program. `min` and `max`
    pass on a NaN. A zero from a float `min`, `max` or `%` may have either sign. `and` and `or`
    evaluate `b` only if it decides. `& | ^` work on bits. `<<` and `>>` by a negative count, or by
    the width or more, shift every bit out.
    """

    __slots__ = ("op", "a", "b")
    __match_args__ = ("op", "a", "b")
    op: str
    a: Expr
    b: Expr

    def __new__(cls, op: str, a: Expr, b: Expr) -> Binary:
        key = (op, id(a), id(b))  # a node keeps its operands, and so their ids, alive
        node: Binary | None = _interned.get(key, NoneType)()
        if node is None:
            dtype = dtypes.like(a.dtype, BOOL) if op in COMPARISONS else a.dtype
            node = _new(cls, dtype, (a, b))
            node.op, node.a, node.b = op, a, b
            node = _enter(key, node)
        return node

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return binary(self.op, operands[0], operands[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Binary, (self.op, self.a, self.b)


def _intern(
    kind: type[_Node],
    dtype: str,
    operands: tuple[Expr, ...],
    mentions: Buffer | None = None,
    **fields: object,
) -> _Node:
    key = (kind, dtype, *map(id, operands), *fields.values())
    node: _Node | None = _interned.get(key, NoneType)()
    if node is None:
        node = _new(kind, dtype, operands)
        for name, value in fields.items():
            setattr(node, name, value)
        if mentions:
            node.buffers |= {mentions}
        node = _enter(key, node)
    return node


class Cast(Expr):
    """`value` as another dtype. A float becomes an integer toward zero, saturating, NaN as 0.

    A storage type is cast only to and from the type that it is computed as.
    """

    __slots__ = ()

    def __new__(cls, value: Expr, dtype: str) -> Cast:
        if isinstance(value, str):  # in TVM's order
            return cast(dtype, value)
        return _intern(cls, dtype, (value,))

    @property
    def value(self) -> Expr:
        return self.operands[0]

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return cast(operands[0], dtypes.scalar(self.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return Cast, (self.value, self.dtype)


class Select(Expr):
    """`then if condition else otherwise`. Only the chosen side is evaluated, lane by lane."""

    __slots__ = ()

    def __new__(cls, condition: Expr, then: Expr, otherwise: Expr) -> Select:
        if not (isinstance(then, Expr) and isinstance(otherwise, Expr)):  # as TVM's users write it
            return select(condition, then, otherwise)
        return _intern(cls, then.dtype, (condition, then, otherwise))

    @property
    def condition(self) -> Expr:
        return self.operands[0]

    @property
    def then(self) -> Expr:
        return self.operands[1]

    @property
    def otherwise(self) -> Expr:
        return self.operands[2]

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return select(*operands)

    def __reduce__(self) -> tuple[Any, ...]:
        return Select, self.operands


class Call(Expr):
    """A named operation on `operands`; `intrinsics.py` lists them.

    `text` is the symbol of an external call, or the message of a check. A call that may have
    effects has a `serial`, so that two such calls are never one node, and it mentions
    `OUTSIDE_WORLD`, so that it is handled as carefully as a load.
    """

    __slots__ = ("op", "text", "serial")
    __match_args__ = ("op", "operands")
    op: str
    text: str
    serial: int | None

    def __new__(
        cls,
        op: str,
        operands: Sequence[Expr],
        dtype: str,
        text: str = "",
        serial: int | None = None,
    ) -> Call:
        takes_address = op == "llvm" and any(operand.dtype == HANDLE for operand in operands)
        if serial is None and (takes_address or op in ("extern", "kernel")):
            serial = next(_serials)
        mentions = None if serial is None else OUTSIDE_WORLD
        return _intern(cls, dtype, tuple(operands), mentions, op=op, text=text, serial=serial)

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        if self.op == "require" and operands[1] is TRUE:
            return operands[0]
        return Call(self.op, operands, self.dtype, self.text, self.serial)

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.op, self.operands, self.dtype, self.text)


class Load(Expr):
    """`buffer[indices]`. A vector index loads one cell for each lane."""

    __slots__ = ("buffer",)
    __match_args__ = ("buffer", "operands")
    buffer: Buffer

    def __new__(cls, buffer: Buffer, indices: Sequence[Expr]) -> Load:
        dtype = buffer.dtype
        for index in indices:
            if index.dtype != INDEX:
                dtype = dtypes.like(index.dtype, dtype)
        return _intern(cls, dtype, tuple(indices), buffer, buffer=buffer)

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.operands

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Load(self.buffer, operands)

    def __reduce__(self) -> tuple[Any, ...]:
        return Load, (self.buffer, self.operands)


class Address(Expr):
    """The address of a cell, for a call that may read, or also write, any cell of the buffer."""

    __slots__ = ("buffer", "writable")
    buffer: Buffer
    writable: bool

    def __new__(cls, buffer: Buffer, indices: Sequence[Expr], writable: bool = True) -> Address:
        return _intern(cls, HANDLE, tuple(indices), buffer, buffer=buffer, writable=writable)

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.operands

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Address(self.buffer, operands, self.writable)

    def __reduce__(self) -> tuple[Any, ...]:
        return Address, (self.buffer, self.operands, self.writable)


class Ramp(Expr):
    """The vector `base, base + stride, base + 2 * stride, ...`."""

    __slots__ = ()

    def __new__(cls, base: Expr, stride: Expr, lanes: int) -> Ramp:
        return _intern(cls, dtypes.with_lanes(base.dtype, lanes), (base, stride))

    @property
    def base(self) -> Expr:
        return self.operands[0]

    @property
    def stride(self) -> Expr:
        return self.operands[1]

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Ramp(operands[0], operands[1], dtypes.lanes(self.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ramp, (self.base, self.stride, dtypes.lanes(self.dtype))


class Broadcast(Expr):
    """The vector that has one scalar in every lane."""

    __slots__ = ()

    def __new__(cls, value: Expr, lanes: int) -> Broadcast:
        return _intern(cls, dtypes.with_lanes(value.dtype, lanes), (value,))

    @property
    def value(self) -> Expr:
        return self.operands[0]

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Broadcast(operands[0], dtypes.lanes(self.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return Broadcast, (self.value, dtypes.lanes(self.dtype))


class Buffer:
    """A dense, row-major array of scalars. `scope` names the kind of memory that holds it."""

    __slots__ = ("name", "shape", "dtype", "scope")

    def __init__(
        self, name: str, shape: Iterable[ExprLike], dtype: str = "float32", scope: str = "global"
    ) -> None:
        if dtypes.lanes(dtype) > 1:
            raise ProgramError(f"buffer {name} must hold scalars, not {dtype}")
        self.name, self.dtype, self.scope = name, dtype, scope
        self.shape = tuple(as_index(extent) for extent in shape)

    def cell(self, indices: ExprLike | Sequence[ExprLike]) -> tuple[Expr, ...]:
        """Subscripts as a tuple of indices, one for each axis."""
        given = indices if isinstance(indices, Sequence) else (indices,)
        if len(given) != len(self.shape):
            raise ProgramError(f"{self.name} takes {len(self.shape)} indices, not {len(given)}")
        return tuple(map(as_index, given))

    def __getitem__(self, indices: ExprLike | Sequence[ExprLike]) -> Load:
        return Load(self, self.cell(indices))

    def __repr__(self) -> str:
        return f"Buffer({self.name!r}, {self.shape}, {self.dtype!r})"


TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
ZERO, ONE = Const(0), Const(1)
# Stands for whatever a call that we cannot see into may read or change.
OUTSIDE_WORLD = Buffer("the state behind an external call", ())

# Last, because operators and `rebuild` fold, and folding in turn makes these nodes.
from tilewright.tir.folding import as_index, binary, cast, negate, select  # noqa: E402
