"""Between a caller's lists and Nones, and the tensors that stand for them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.runtime.arrays import Array, as_array, numpy_dtype
from tilewright.runtime.call import Inputs, check_names
from tilewright.runtime.containers import COLUMNS, MOST_AXES, Container


def pack_inputs(containers: Sequence[Container], names: Sequence[str], inputs: Inputs) -> Inputs:
    """The tensors `names` for a caller's inputs. An optional that is left out is empty."""
    containers = [container for container in containers if not container.written]
    helpers = {name for container in containers for name in container.helpers}
    if not containers or not isinstance(inputs, Mapping) or helpers <= inputs.keys():
        return inputs
    tensors = {container.name: None for container in containers if container.optional} | {**inputs}
    check_names(tensors, [name for name in names if name not in helpers])
    for container in containers:
        given = inputs.get(container.name)
        if container.optional:
            tensors[container.present] = np.ones(int(given is not None), bool)
            if given is None:
                extents = [extent or 0 for extent in container.shape or ()]
                given = (
                    [] if container.sequence else np.zeros(extents, numpy_dtype(container.dtype))
                )
        if container.sequence:
            given, tensors[container.index] = _packed(container, given)
        tensors[container.name] = given
    return tensors


def _packed(container: Container, given: object) -> tuple[Array, Array]:
    if not isinstance(given, list | tuple):
        raise ArgumentError(
            f"{container.name} must be a list of arrays, not {type(given).__name__}"
        )
    dtype, wanted = numpy_dtype(container.dtype), container.shape
    parts, index, start = [np.empty(0, dtype)], np.zeros((len(given), COLUMNS), np.int64), 0
    for place, item in enumerate(given):
        array = as_array(item, name := f"{container.name}[{place}]", dtype)
        if array.ndim > MOST_AXES:
            raise ArgumentError(f"{name} has more than {MOST_AXES} axes")
        if wanted is not None and not (
            len(wanted) == array.ndim
            and all(a in (None, b) for a, b in zip(wanted, array.shape, strict=True))
        ):
            raise ArgumentError(f"{name} must have shape {wanted}, not {array.shape}")
        index[place, : 2 + array.ndim] = start, array.ndim, *array.shape
        parts.append(array.ravel())
        start += array.size
    return np.concatenate(parts), index


def unpack_outputs(containers: Sequence[Container], tensors: Mapping[str, Array]) -> dict[str, Any]:
    outputs: dict[str, Any] = dict(tensors)
    for container in (container for container in containers if container.written):
        if container.sequence:
            cells = tensors[container.name]
            outputs[container.name] = [
                cells[start : start + math.prod(extents[:rank])].reshape(extents[:rank])
                for start, rank, *extents in outputs.pop(container.index).tolist()
            ]
        if container.optional and not outputs.pop(container.present).size:
            outputs[container.name] = None
    return outputs
