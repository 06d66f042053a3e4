"""A mapping that never changes, and of which a changed copy is cheap."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
_SHARDS = 61  # a prime, since an object's hash is its address


@dataclass(slots=True, eq=False)
class Table(Generic[Key, Value]):
    """Its keys are dealt out among small dicts, and a copy shares those that stay the same."""

    shards: tuple[dict[Key, Value], ...] = ({},) * _SHARDS

    def get(self, key: Key, default: Value) -> Value:
        return self.shards[hash(key) % _SHARDS].get(key, default)

    def updated(self, changes: Mapping[Key, Value]) -> Table[Key, Value]:
        shards = list(self.shards)
        for key, value in changes.items():
            at = hash(key) % _SHARDS
            if shards[at] is self.shards[at]:
                shards[at] = shards[at].copy()
            shards[at][key] = value
        return Table(tuple(shards))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies of the keys hash differently, so they are dealt out again."""
        return _table, ({key: value for shard in self.shards for key, value in shard.items()},)


def _table(items: Mapping[Key, Value]) -> Table[Key, Value]:
    empty: Table[Key, Value] = Table()
    return empty.updated(items)
