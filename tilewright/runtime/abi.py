"""What generated code and the runtime agree on.

An entry point is `const char *entry(int64_t threads, int64_t *slots)`. Each slot holds one
argument in its first bytes: the parameters in order, a buffer as its address, and then the sizes.
The result is null, or a message that says why the call stopped.
"""

import msgspec

ALIGNMENT = 64  # of every buffer that we allocate
MOST_EXTENT = 1 << 48  # of any array. Only an empty one could be longer

# The functions of `support.ll`.
COPY = "tilewright_copy"
RESET = "tilewright_reset"
PARALLEL_FOR = "tilewright_parallel_for"
RESERVE = "tilewright_reserve"
POLL = "tilewright_poll"
WATCHER = "tilewright_watcher"  # data, which `POLL` reads

INTERRUPTED = "the loop was interrupted"  # the message of a call that stopped on `POLL`


def function_symbol(name: str) -> str:
    return f"tw.function.{name}"


def entry_symbol(name: str) -> str:
    return f"tw.entry.{name}"


class Parameter(msgspec.Struct, frozen=True):
    """An array, or a scalar if it has no shape. An extent is a number or the name of a size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    written: bool = False


class Signature(msgspec.Struct, frozen=True):
    """How to call one entry point."""

    name: str
    parameters: tuple[Parameter, ...]
    sizes: tuple[str, ...]
