"""A module's globals, as its manifest describes them."""

from collections.abc import Iterable, Mapping

import numpy as np
from msgspec.structs import replace

from tilewright.errors import ArgumentError
from tilewright.graph import Graph
from tilewright.graph.state import appended
from tilewright.runtime.arrays import Array
from tilewright.runtime.manifest import FunctionInfo, GlobalInfo
from tilewright.runtime.module_file import add_piece
from tilewright.runtime.state import laid_out


def with_initializers(
    infos: Mapping[str, GlobalInfo],
    graphs: Iterable[Graph],
    given: Mapping[str, object] | None,
    pieces: dict[str, Array],
) -> dict[str, GlobalInfo]:
    """The globals with their first values, which are `given` or else come from the files."""
    if not isinstance(given := {} if given is None else given, Mapping):
        raise ArgumentError("initial_state must be a dict of arrays by name")
    defaults = {name: x.array for graph in graphs for name, x in graph.loads.items() if x}
    result = dict(infos)
    for name, value in {**defaults, **given}.items():
        if name not in infos:
            raise ArgumentError(f"{name!r} is not a state. The states are {list(infos)}")
        cells = laid_out(name, value, infos[name])
        words = cells.view(f"u{cells.itemsize}").astype(np.dtype(f"<u{cells.itemsize}"))
        key = add_piece(pieces, "weights", words.tobytes())
        result[name] = replace(infos[name], initializer=key, initial_shape=cells.shape)
    return result


def with_globals(info: FunctionInfo, graph: Graph) -> FunctionInfo:
    """`info`, with the graph's loads and stores taken out of its inputs and outputs."""
    return replace(
        info,
        inputs=tuple(p for p in info.inputs if p.name not in graph.loads),
        outputs=tuple(p for p in info.outputs if p.name not in graph.stores),
        loads={p.name: p for p in info.inputs if p.name in graph.loads},
        stores={graph.stores[p.name]: p for p in info.outputs if p.name in graph.stores},
        appends=tuple(appended(graph)),
    )
