"""Checking and timing one kernel's candidates on a device."""

import json
import time
from contextlib import suppress

import numpy as np

from tilewright.errors import ScheduleError
from tilewright.rpc import Pool, Upload
from tilewright.rpc.messages import Failed, Measured, Output, Outputs, Reply, RunKernel, Stored
from tilewright.runtime.arrays import Array, sample_array
from tilewright.schedule import Schedule
from tilewright.tir import Buffer, Var
from tilewright.tuner.builders import OutOfTime
from tilewright.tuner.candidates import Binary, compile_schedule
from tilewright.tuner.stages import stages_of
from tilewright.tuner.task import Kernel, packed

HOPELESS = 1.5  # times the best so far
MIN_TIMEOUT_SECONDS = 3
GRACE_SECONDS = 0.5  # past the deadline, for a job under way: stopping it costs a new worker
REFERENCE_TIMEOUT_SECONDS = 120
MAX_SCALAR_CYCLES = 3e8  # past this, a reference with no vectors would eat the budget
KEPT_LAYOUTS = 6


class Bench:
    """A kernel's inputs, and the outputs that every schedule of it must give."""

    def __init__(self, kernel: Kernel, device: Pool, cold_bytes: int) -> None:
        self.kernel, self.device, self.cold_bytes = kernel, device, cold_bytes
        self._inputs: dict[int, Array] = {}
        self._uploads: dict[int, Upload] = {}
        self._repacked: dict[tuple[int, str], Upload] = {}
        self._expected: dict[int, Upload] = {}
        self._timeout: float = REFERENCE_TIMEOUT_SECONDS

    def run_reference(self, binary: Binary, deadline: float) -> Failed | None:
        """Make the inputs, and run on them what `compile_reference` gave."""
        kernel, rng = self.kernel, np.random.default_rng(0)
        for place, param in enumerate(kernel.func.params):
            if isinstance(param, Buffer):
                shape = tuple(map(kernel.context.typical, param.shape))
                given = kernel.constants.get(place)
                array = given().reshape(shape) if given else sample_array(rng, shape, param.dtype)
                self._inputs[place], self._uploads[place] = array, self.device.offer(array)
        started = time.monotonic()
        reply = self._run(binary, None, deadline)
        self._timeout = max(MIN_TIMEOUT_SECONDS, 10 * (time.monotonic() - started))
        if not isinstance(reply, Outputs):
            return reply if isinstance(reply, Failed) else Failed("error", "it writes nothing")
        written = [
            i for i, parameter in enumerate(binary.signature.parameters) if parameter.written
        ]
        for place, data in zip(written, reply.arrays, strict=True):
            like = self._inputs[place]
            self._expected[place] = self.device.offer(
                np.frombuffer(data, like.dtype).reshape(like.shape)
            )
        return None

    def measure(self, binary: Binary, best: float | None, deadline: float) -> Measured | Failed:
        reply = self._run(binary, best and best * HOPELESS, deadline)
        assert isinstance(reply, Measured | Failed)
        return reply

    def _run(self, binary: Binary, hopeless: float | None, deadline: float) -> Reply:
        context = self.kernel.context
        arguments: list[Stored | Output | int] = []
        for place, param in enumerate(self.kernel.func.params):
            if isinstance(param, Var):
                arguments.append(context.typical(param))
            elif binary.signature.parameters[place].written:
                expected = self._expected.get(place)
                arguments.append(
                    Output(self._uploads[place].stored, expected.stored if expected else None)
                )
            else:
                arguments.append(self._laid_out(place, binary).stored)
        cold = tuple(self.kernel.constants)
        job = RunKernel(
            binary.code,
            context.target,
            binary.signature,
            context.threads,
            tuple(arguments),
            cold,
            self.cold_bytes,
            hopeless,
        )
        if (left := deadline - time.monotonic()) <= 0:
            raise OutOfTime
        timeout = min(self._timeout, left + GRACE_SECONDS)
        reply = self.device.run(job, timeout)
        if isinstance(reply, Failed) and reply.cause == "timeout" and timeout < self._timeout:
            raise OutOfTime
        return reply

    def _laid_out(self, place: int, binary: Binary) -> Upload:
        if not (layouts := binary.layouts.get(place)):
            return self._uploads[place]
        key = place, json.dumps([layout.as_json() for layout in layouts])
        upload = self._repacked.pop(key, None) or self.device.offer(
            packed(self._inputs[place], layouts)
        )
        self._repacked = dict([*self._repacked.items(), (key, upload)][-KEPT_LAYOUTS:])
        return upload


def compile_reference(kernel: Kernel) -> Binary:
    """No schedule; for a very long kernel, only its rows moved innermost and vectorized."""
    sch = Schedule(kernel.func)
    for stage in stages_of(kernel.func, kernel.context):
        if stage.cycles * stage.lanes > MAX_SCALAR_CYCLES and stage.last_axis is not None:
            with suppress(ScheduleError):
                loops = sch.get_loops(sch.get_block(stage.name))
                drivers = next(a.value.vars for a in stage.block.axes if a.var is stage.last_axis)
                loops.sort(key=lambda loop: sch.get(loop).var in drivers)
                sch.reorder(*loops)
                sch.vectorize(loops[-1])
    return compile_schedule(kernel, sch)
