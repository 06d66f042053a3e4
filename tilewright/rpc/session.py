"""One device for a script: it holds arrays and code there, calls the code, and times it."""

import copy
import itertools
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import DTypeLike

from tilewright.errors import ArgumentError, RPCError
from tilewright.rpc import session_jobs as jobs
from tilewright.rpc.background import Background
from tilewright.rpc.client import Lease, Upload
from tilewright.rpc.messages import Failed, ModelParts, Stored
from tilewright.rpc.protocol import encode
from tilewright.rpc.session_jobs import Held, Repeats, SessionJob, SessionReply
from tilewright.runtime.abi import Parameter, Signature
from tilewright.runtime.arrays import Array, as_array, numpy_dtype
from tilewright.runtime.benchmark import ModelTimes
from tilewright.runtime.call import Inputs, check_names
from tilewright.runtime.function import Timing, check_count, put_scalar
from tilewright.runtime.model import Model, load
from tilewright.runtime.packing import pack_inputs, unpack_outputs
from tilewright.runtime.threads import thread_count

if TYPE_CHECKING:
    from tilewright.build import BuiltModule


class Session:
    """The lease of one device. Closing it, or dropping it, gives the device back."""

    def __init__(
        self, background: Background, lease: Lease, timeout: float | None, farm: object
    ) -> None:
        self._background, self._lease, self._timeout = background, lease, timeout
        self._farm: object = farm  # which keeps its connection for as long as anyone refers to it
        device = lease.granted.device
        self.name = device.name
        self.target, self.threads = device.description.target, device.description.threads
        self._handles, self._dropped = itertools.count(), deque[int]()
        self._release = weakref.finalize(self, background.soon, lease.release)

    def close(self) -> None:
        self._release()
        self._farm = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def array(self, value: object) -> "RemoteArray":
        """A copy on the device of a NumPy or DLPack array."""
        host = _host_array(value, "the array")
        remote = RemoteArray(self, host.shape, host.dtype)
        remote.copyfrom(host)
        return remote

    def zeros(self, shape: Sequence[int], dtype: DTypeLike = "float32") -> "RemoteArray":
        try:
            extents = tuple(map(operator.index, shape))
            kind = numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
            _host_array(np.broadcast_to(np.zeros((), kind), extents), "the array")
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"cannot make an array of {shape!r}, {dtype!r}: {error}") from error
        remote = RemoteArray(self, extents, kind)
        self.run(jobs.NewArray(remote.held, extents, kind.name, None))
        return remote

    empty = zeros

    @overload
    def load_module(self, program: "BuiltModule", threads: int | None = None) -> "RemoteModule": ...
    @overload
    def load_module(
        self, program: Model | str | os.PathLike[str], threads: int | None = None
    ) -> "RemoteModel": ...
    def load_module(
        self, program: "BuiltModule | Model | str | os.PathLike[str]", threads: int | None = None
    ) -> "RemoteModule | RemoteModel":
        """Load what `tw.build` or `tw.compile` gave for `self.target`, or a module file."""
        if isinstance(program, str | os.PathLike):
            program = load(program)
        if isinstance(program, Model):
            threads = (program.manifest.threads or self.threads) if threads is None else threads
            return RemoteModel(self, program, thread_count(threads))
        if not hasattr(program, "object_file"):
            raise ArgumentError(
                f"cannot load a {type(program).__name__}: build or compile it first"
            )
        threads = min(program.threads, self.threads) if threads is None else threads
        return RemoteModule(self, program, thread_count(threads))

    def run(self, job: SessionJob, uploads: Sequence[Upload] = ()) -> SessionReply:
        dropped = tuple(self._dropped.popleft() for _ in range(len(self._dropped)))
        if not self._release.alive:
            raise RPCError("the session is closed")
        request = encode(jobs.InSession(job, dropped))
        outcome = self._background.call(self._lease.run(request, uploads, self._timeout, True))
        if isinstance(outcome, Failed):
            raise RPCError(f"on {self.name}: {outcome.message}")
        return SessionReply.parse(outcome)

    def new_handle(self) -> "_Handle":
        handle = _Handle(next(self._handles))
        weakref.finalize(handle, self._dropped.append, handle.held.handle)
        return handle

    def refer_to(self, value: object, parameter: str, uploads: list[Upload]) -> Held | Stored:
        """An array as a job names it. One that is not on the device is added to `uploads`."""
        if not isinstance(value, RemoteArray):
            uploads.append(Upload(_host_array(value, parameter)))
            return uploads[-1].stored
        if value.session is not self:
            raise ArgumentError(f"{parameter} belongs to another session")
        return value.held


class _Handle:
    """While this lives, the device keeps what `held` names."""

    def __init__(self, number: int) -> None:
        self.held = Held(number)


class RemoteArray:
    def __init__(self, session: Session, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.session, self.shape, self.dtype = session, shape, dtype
        self._handle = session.new_handle()
        self.held = self._handle.held

    def numpy(self) -> Array:
        return self.session.run(jobs.ReadArray(self.held)).arrays[""]

    def copyfrom(self, value: object) -> None:
        host = as_array(value, "the array", self.dtype)
        if host.shape != self.shape:
            raise ArgumentError(f"the array must have shape {self.shape}, not {host.shape}")
        upload = Upload(host)
        job = jobs.NewArray(self.held, self.shape, self.dtype.name, upload.stored)
        self.session.run(job, [upload])


class RemoteModule:
    """Built functions on a device. Host arrays are copied there, and written ones back."""

    entry_name = None

    def __init__(self, session: Session, built: "BuiltModule", threads: int) -> None:
        self.session, self.threads = session, threads
        self._built, self._handle = built, session.new_handle()
        self._chosen: str | None = None
        session.run(jobs.LoadLibrary(self._handle.held, built.object_file, built.target))

    def __getitem__(self, name: str) -> "RemoteModule":
        view = copy.copy(self)
        view._chosen = name
        self._built.signature(name)
        return view

    def __call__(self, *arguments: object) -> None:
        signature = self._built.signature(self._chosen)
        for place, written in self._call(signature, arguments, None).arrays.items():
            _host_array(arguments[int(place)], place)[...] = written

    def time_evaluator(
        self,
        func_name: str | None = None,
        dev: object = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., Timing]:
        """A function of the same arguments that times the call on the device. `dev` is ignored."""
        signature = self._built.signature(func_name or self._chosen)
        repeats = _repeats(number, repeat, min_repeat_ms)
        return lambda *arguments: Timing(self._call(signature, arguments, repeats).seconds)

    def _call(
        self, signature: Signature, arguments: Sequence[object], repeats: Repeats | None
    ) -> SessionReply:
        check_count(signature, arguments)
        uploads: list[Upload] = []
        given = tuple(
            self._argument(parameter, argument, uploads)
            for parameter, argument in zip(signature.parameters, arguments, strict=True)
        )
        job = jobs.CallFunction(self._handle.held, signature, self.threads, given, repeats)
        return self.session.run(job, uploads)

    def _argument(
        self, parameter: Parameter, argument: object, uploads: list[Upload]
    ) -> Held | Stored | float:
        name = parameter.name
        if parameter.shape is None:
            cell = np.zeros(1, np.int64)
            put_scalar(cell, parameter, argument)
            number: float = cell.view(numpy_dtype(parameter.dtype))[0].item()
            return number
        on_host = not isinstance(argument, RemoteArray)
        if on_host and parameter.written and not _host_array(argument, name).flags.writeable:
            raise ArgumentError(f"{name} is written, but the array is read-only")
        return self.session.refer_to(argument, name, uploads)


class RemoteModel:
    """A compiled model on a device, with state of its own. Inputs may be on either side."""

    def __init__(self, session: Session, model: Model, threads: int) -> None:
        self.session, self.threads = session, threads
        self._model, self._handle = model, session.new_handle()
        self.state = RemoteState(session, self._handle)
        manifest = model.manifest.stripped()
        uploads = {key: Upload(model.module.pieces[key]) for key in manifest.pieces()}
        parts = ModelParts(manifest, {key: upload.stored for key, upload in uploads.items()})
        session.run(jobs.LoadModel(self._handle.held, parts, threads), list(uploads.values()))

    def __getitem__(self, name: str) -> "RemoteModel":
        view = copy.copy(self)
        view._model = self._model[name]
        return view

    def run(self, inputs: Inputs) -> dict[str, Array]:
        return unpack_outputs(self._model.info.containers, self.run_tensors(inputs))

    def run_tensors(self, inputs: Inputs) -> dict[str, Array]:
        """`run`, with sequences and optionals left as the tensors that stand for them."""
        return dict(self._call(inputs, None).arrays)

    def profile(self, inputs: Inputs) -> list[float]:
        """Run once, and give the seconds that each step took."""
        return list(self._call(inputs, jobs.Profile()).seconds)

    def time_evaluator(
        self, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0
    ) -> Callable[[Inputs], Timing]:
        """A function of the inputs that times `run` on the device. The state stays."""
        repeats = _repeats(number, repeat, min_repeat_ms)
        return lambda inputs: Timing(self._call(inputs, repeats).seconds)

    def benchmark(self, inputs: Inputs, seconds: float, profile: bool) -> ModelTimes:
        times = self._call(inputs, jobs.Benchmark(seconds, profile)).benchmark
        assert times
        return times

    def _call(
        self, inputs: Inputs, timing: Repeats | jobs.Profile | jobs.Benchmark | None
    ) -> SessionReply:
        names = [parameter.name for parameter in self._model.info.inputs]
        check_names(inputs := pack_inputs(self._model.info.containers, names, inputs), names)
        uploads: list[Upload] = []
        given = {name: self.session.refer_to(x, name, uploads) for name, x in inputs.items()}
        job = jobs.CallModel(self._handle.held, self._model.name, given, timing)
        return self.session.run(job, uploads)


class RemoteState:
    def __init__(self, session: Session, model: _Handle) -> None:
        self._session, self._model = session, model

    def reset(self) -> None:
        self.restore({})

    def read(self) -> dict[str, Array]:
        return dict(self._session.run(jobs.ReadState(self._model.held)).arrays)

    def restore(self, values: Mapping[str, object]) -> None:
        uploads: list[Upload] = []
        given = {name: self._session.refer_to(x, name, uploads) for name, x in values.items()}
        self._session.run(jobs.RestoreState(self._model.held, given), uploads)


def _host_array(value: object, name: str) -> Array:
    array = as_array(value, name, None)
    if array.dtype.kind in "OSUMm" or array.dtype.names or not array.dtype.isnative:
        raise ArgumentError(f"{name} cannot be sent to a device with the dtype {array.dtype}")
    return array


def _repeats(number: int, repeat: int, min_repeat_ms: float) -> Repeats:
    return Repeats(int(number), int(repeat), float(min_repeat_ms))
