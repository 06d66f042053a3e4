"""The jobs of a session, which leave arrays and code on the device for the later ones."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from tilewright.errors import RPCError
from tilewright.rpc.messages import Message, ModelParts, Stored, bytes_of
from tilewright.rpc.protocol import decode_reply, encode
from tilewright.rpc.store import Store
from tilewright.runtime.abi import ALIGNMENT, Signature
from tilewright.runtime.arrays import Array, numpy_dtype, on_huge_pages
from tilewright.runtime.benchmark import ModelTimes, repeatable, time_model
from tilewright.runtime.function import Functions, time_calls
from tilewright.runtime.loader import check_runnable
from tilewright.runtime.model import Model
from tilewright.runtime.module import Module
from tilewright.target import Target

_Kept = TypeVar("_Kept")
_LENGTH_BYTES = 4
_HEADS = msgspec.msgpack.Decoder(
    tuple[dict[str, tuple[tuple[int, ...], str]], tuple[float, ...], ModelTimes | None]
)


class Held(Message, frozen=True):
    """Something on the device, under a number that the client chose."""

    handle: int


class Repeats(Message, frozen=True):
    number: int
    repeat: int
    min_repeat_ms: float


class NewArray(Message, frozen=True):
    array: Held
    shape: tuple[int, ...]
    dtype: str
    contents: Stored | None  # None is zeros


class ReadArray(Message, frozen=True):
    array: Held


class LoadLibrary(Message, frozen=True):
    library: Held
    code: bytes
    target: Target


class CallFunction(Message, frozen=True):
    """It gives the times, or else what it wrote to uploaded arguments, by their places."""

    library: Held
    signature: Signature
    threads: int
    arguments: tuple[Held | Stored | bool | int | float, ...]
    repeats: Repeats | None


class LoadModel(Message, frozen=True):
    model: Held
    parts: ModelParts
    threads: int


class Profile(Message, frozen=True):
    pass


class Benchmark(Message, frozen=True):
    seconds: float
    profile: bool


class CallModel(Message, frozen=True):
    """It gives the outputs, or else the times that `timing` asks for."""

    model: Held
    function: str
    inputs: dict[str, Held | Stored]
    timing: Repeats | Profile | Benchmark | None


class ReadState(Message, frozen=True):
    model: Held


class RestoreState(Message, frozen=True):
    model: Held
    values: dict[str, Held | Stored]


SessionJob: TypeAlias = (
    NewArray | ReadArray | LoadLibrary | CallFunction | LoadModel | CallModel | ReadState
    | RestoreState
)  # fmt: skip


class InSession(Message, frozen=True):
    job: SessionJob
    dropped: tuple[int, ...]  # the handles that the client no longer has


@dataclass(frozen=True)
class SessionReply:
    """It travels as a length, a head, and the cells of each array, so that none is copied."""

    arrays: Mapping[str, Array] = field(default_factory=dict)
    seconds: tuple[float, ...] = ()
    benchmark: ModelTimes | None = None

    def parts(self) -> list[bytes | memoryview]:
        forms = {name: (array.shape, array.dtype.name) for name, array in self.arrays.items()}
        head = encode((forms, self.seconds, self.benchmark))
        parts: list[bytes | memoryview] = [len(head).to_bytes(_LENGTH_BYTES) + head]
        for array in self.arrays.values():
            parts += [bytes(-len(parts[-1]) % ALIGNMENT), bytes_of(array)]
        return parts

    @classmethod
    def parse(cls, data: memoryview) -> "SessionReply":
        """Its arrays lie in `data`."""
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
        forms, seconds, benchmark = decode_reply(_HEADS, data[_LENGTH_BYTES:end])
        arrays = {}
        for name, (shape, dtype) in forms.items():
            start = end + -end % ALIGNMENT
            cells = np.frombuffer(data[start:], numpy_dtype(dtype), math.prod(shape))
            arrays[name], end = cells.reshape(shape), start + cells.nbytes
        return cls(arrays, seconds, benchmark)


class SessionRunner:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: dict[int, Array | Functions | Model] = {}

    def run(self, request: InSession) -> SessionReply:
        for handle in request.dropped:
            self._held.pop(handle, None)
        match job := request.job:
            case NewArray():
                self._held[job.array.handle] = self._new_array(job)
            case ReadArray():
                return SessionReply({"": self._get(job.array, np.ndarray)})
            case LoadLibrary():
                self._held[job.library.handle] = Functions(job.code, job.target)
            case CallFunction():
                return self._call_function(job)
            case LoadModel():
                check_runnable(job.parts.manifest.target)
                pieces = {key: self._store.read(x) for key, x in job.parts.pieces.items()}
                self._held[job.model.handle] = Model(
                    Module(job.parts.manifest, pieces), job.threads
                )
            case CallModel():
                return self._call_model(job)
            case ReadState():
                return SessionReply(self._get(job.model, Model).state.read())
            case RestoreState():
                self._get(job.model, Model).state.restore(self._values(job.values))
        return SessionReply()

    def _get(self, held: Held, kind: type[_Kept]) -> _Kept:
        if not isinstance(found := self._held.get(held.handle), kind):
            raise RPCError("a crash or a timeout emptied the session: load code and arrays again")
        return found

    def _value(self, given: Held | Stored | float) -> Any:
        if isinstance(given, Held):
            return self._get(given, np.ndarray)
        return self._store.read(given) if isinstance(given, Stored) else given

    def _values(self, given: Mapping[str, Held | Stored]) -> dict[str, Array]:
        return {name: self._value(each) for name, each in given.items()}

    def _new_array(self, job: NewArray) -> Array:
        if job.contents:
            return self._store.read(job.contents)
        dtype = numpy_dtype(job.dtype)
        room = on_huge_pages(math.prod(job.shape) * dtype.itemsize)
        room.fill(0)
        return room.view(dtype).reshape(job.shape)

    def _call_function(self, job: CallFunction) -> SessionReply:
        arguments = list(map(self._value, job.arguments))
        function = self._get(job.library, Functions).get(job.signature, job.threads)
        if job.repeats:
            timing = function.time(arguments, *msgspec.structs.astuple(job.repeats))
            return SessionReply(seconds=timing.results)
        function(*arguments)
        return SessionReply({
            str(place): arguments[place]
            for place, parameter in enumerate(job.signature.parameters)
            if parameter.written and isinstance(job.arguments[place], Stored)
        })  # fmt: skip

    def _call_model(self, job: CallModel) -> SessionReply:
        model, inputs = self._get(job.model, Model)[job.function], self._values(job.inputs)
        match timing := job.timing:
            case Repeats():
                return _timed(partial(repeatable(model), inputs), timing)
            case Profile():
                return SessionReply(seconds=tuple(model.profile(inputs)))
            case Benchmark():
                times = time_model(model, inputs, timing.seconds, timing.profile)
                return SessionReply(benchmark=times)
        return SessionReply(model.run_tensors(inputs))


def _timed(call: Callable[[], object], repeats: Repeats) -> SessionReply:
    timing = time_calls(call, repeats.number, repeats.repeat, repeats.min_repeat_ms)
    return SessionReply(seconds=timing.results)
