"""Allocating buffers, and finding their cells."""

import math
from collections.abc import Callable, Sequence

from tilewright.codegen.arithmetic import number
from tilewright.codegen.builder import Builder, Value
from tilewright.codegen.spelling import stored_as, type_of
from tilewright.runtime.abi import ALIGNMENT, RESERVE
from tilewright.tir import Buffer, Const, Expr, dtypes
from tilewright.tir.dtypes import INDEX
from tilewright.tir.folding import cast, select
from tilewright.tir.intrinsics import product
from tilewright.tir.linear import Linear, constant, linear, sort_key

REGISTER_BYTES = 8192  # a buffer this small may become registers, which it cannot from the heap
STACK_BYTES = 128 * 1024  # for each function; the rest comes from the heap
SMALL_STACK_BYTES = 1024 * 1024  # the same for small buffers, few of which stay in memory
TOO_MANY_BYTES = 1 << 62


class Addresses:
    """Where the buffers that one function can reach lie."""

    def __init__(self, out: Builder, evaluate: Callable[[Expr], Value]) -> None:
        self._out, self._evaluate = out, evaluate
        self._stack_bytes = 0
        self._stack_cells: dict[Buffer, int] = {}
        self._strides: dict[Buffer, list[Linear]] = {}

    def allocate(self, buffer: Buffer) -> None:
        """Give `buffer` memory until the current scope ends."""
        out, itemsize = self._out, dtypes.itemsize(buffer.dtype)
        fixed = all(isinstance(extent, Const) for extent in buffer.shape)
        size = math.prod(map(int, buffer.shape)) * itemsize if fixed else TOO_MANY_BYTES
        room = SMALL_STACK_BYTES if size <= REGISTER_BYTES else STACK_BYTES
        if 0 <= size <= room - self._stack_bytes:
            self._stack_bytes += size
            self._stack_cells[buffer] = size // itemsize
            start = out.stack_slot(f"[{size + ALIGNMENT} x i8]", ALIGNMENT)
        else:
            self._stack_cells.pop(buffer, None)  # an earlier copy of this allocation may have fit
            held = out.stack_slot("{ptr, i64}", initial="zeroinitializer")
            out.free_on_exit(held)
            start = out.call("ptr", RESERVE, [held, self._evaluate(_bytes_of(buffer))])
            missing = out.binary("icmp eq", start, Value("ptr", "null"), "i1")
            out.fail_if(missing, out.module.message(f"out of memory for {buffer.name}"))
        out.remember(buffer, start)

    def _terms(self, form: Linear) -> list[Value]:
        """The terms of a sum, outermost first, so that partial sums move out of loops."""
        terms = []
        for atom in sorted(form.terms, key=sort_key):
            term, scale = self._evaluate(atom), form.terms[atom]
            terms.append(
                term if scale == 1 else self._out.binary("mul", term, number(scale, INDEX))
            )
        terms.sort(key=lambda term: term.depth)
        return [*terms, number(form.const, INDEX)] if form.const or not terms else terms

    def sum(self, form: Linear) -> Value:
        total, *terms = self._terms(form)
        for term in terms:
            total = self._out.binary("add", total, term)
        return total

    def _position(self, buffer: Buffer, indices: Sequence[Expr]) -> Linear:
        if buffer not in self._strides:
            axes = range(len(buffer.shape))
            self._strides[buffer] = [linear(product(buffer.shape[axis + 1 :])) for axis in axes]
        position = constant(0)
        for index, stride in zip(indices, self._strides[buffer], strict=True):
            form = linear(index)
            position = (
                position + form * stride if stride.terms else position.plus(form, stride.const)
            )
        return position

    def _step(self, buffer: Buffer, offsets: Sequence[Value]) -> Value:
        pointer, cell = self._out.known[buffer], type_of(stored_as(buffer.dtype))
        for offset in offsets:
            type = offset.type.replace("i64", "ptr")
            pointer = self._out.pure(
                type, f"getelementptr {cell}, {pointer}, {offset}", pointer, offset
            )
        return pointer

    def address(self, buffer: Buffer, indices: Sequence[Expr]) -> Value:
        return self._step(buffer, self._terms(self._position(buffer, indices)))

    def _is_ours(self, buffer: Buffer, position: Linear, lanes: int) -> bool:
        """Whether a vector has a fixed, aligned place on our stack, where LLVM makes it a register.

        Its masked-off lanes may then be read and written back.
        """
        return (
            not position.terms
            and 0 <= position.const < self._stack_cells.get(buffer, 0)
            and position.const % lanes == 0
            and lanes * dtypes.itemsize(buffer.dtype) <= ALIGNMENT
            and (len(buffer.shape) < 2 or int(buffer.shape[-1]) % lanes == 0)
        )


def _bytes_of(buffer: Buffer) -> Expr:
    """The size of `buffer`, or more than any machine has if that would overflow."""
    factors = [*buffer.shape, Const(dtypes.itemsize(buffer.dtype))]
    roughly = product(cast(factor, "float64") for factor in factors)
    return select(roughly < TOO_MANY_BYTES, product(factors), TOO_MANY_BYTES)
