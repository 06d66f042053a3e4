"""Comparing programs by structure.

The names of variables, buffers and lone functions do not count. The names of blocks do, because
traces find blocks by name, and so do the names under which a module holds its functions.
"""

import difflib
import hashlib
from operator import is_

from tilewright.tir.printer import script
from tilewright.tir.serialize import Serialized


def structural_equal(a: object, b: object, map_free_vars: bool = False) -> bool:
    """Whether two expressions, statements, functions or modules are the same but for names.

    What they take from outside must be the very same variables, unless `map_free_vars` is set.
    """
    first, second = Serialized(a), Serialized(b)
    return first.lines == second.lines and (map_free_vars or all(map(is_, first.free, second.free)))


def assert_structural_equal(a: object, b: object, map_free_vars: bool = False) -> None:
    """Raise an `AssertionError` with a diff of the two scripts, unless they are equal."""
    if not structural_equal(a, b, map_free_vars):
        first, second = script(a).splitlines(), script(b).splitlines()
        diff = "\n".join(difflib.unified_diff(first, second, "first", "second", lineterm=""))
        raise AssertionError(
            f"the programs differ:\n{diff or 'they print alike, but use different variables'}"
        )


def digest(node: object) -> str:
    """Hex text that identifies a program's structure, in every process."""
    return hashlib.blake2b("\n".join(Serialized(node).lines).encode(), digest_size=16).hexdigest()
