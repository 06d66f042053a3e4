"""Running the routines of one bundle on this machine's GPU."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from tilewright.runtime.gpu.bundle import decode, shaders
from tilewright.runtime.gpu.device import Device, Memory, Submit, device_for
from tilewright.runtime.gpu.plan import Plan
from tilewright.target import Target

KEPT_PLANS = 64
BRIEF_SECONDS, BRIEF_CALLS = 5e-4, 8  # a step this short is timed in a row, to hide its submission


class _Recording:
    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self._device = plan, device

    @cached_property
    def whole(self) -> Submit:
        return self._device.record(self.plan.dispatches)

    @cached_property
    def parts(self) -> list[Submit]:
        """One for each routine that is invoked."""
        dispatches = self.plan.dispatches
        ranges = pairwise([*self.plan.starts, len(dispatches)])
        return [self._device.record(dispatches[first:end]) for first, end in ranges]


class Executor:
    """Its methods are called inside `with executor.device:`. All its plans share their scratch."""

    def __init__(self, code: bytes, target: Target) -> None:
        self.device, self.bundle = device_for(target), decode(code)
        kernels = [shader for routine in self.bundle.values() for shader in shaders(routine)]
        self._failures = {
            code: text for shader in kernels for code, text in shader.failures.items()
        }
        self._scratch: dict[int, tuple[int, Memory]] = {}
        self._recordings: dict[str, _Recording] = {}

    def starter(
        self, name: str, memories: Sequence[Memory], values: Sequence[Any]
    ) -> Callable[[], None]:
        """What starts a routine, with all its kernels as one piece of work."""
        recording = self._recording(name, len(memories), values)
        return partial(recording.whole, [*memories, *self._scratch_for(recording.plan)])

    def finish(self) -> None:
        self.device.finish(self._failures)

    def profile(self, name: str, memories: Sequence[Memory], values: Sequence[Any]) -> list[float]:
        """Run a routine, and give the seconds of each routine that it invokes."""
        recording, times = self._recording(name, len(memories), values), []
        every = [*memories, *self._scratch_for(recording.plan)]
        for submit in recording.parts:
            start = partial(submit, every)
            if (seconds := self.seconds(start, 1)) < BRIEF_SECONDS:
                seconds = self.seconds(start, BRIEF_CALLS)
            times.append(seconds)
        self.finish()
        return times

    def seconds(self, start: Callable[[], None], calls: int) -> float:
        """The device's time for each of so many calls in a row."""

        def start_all() -> None:
            for _ in range(calls):
                start()

        return self.device.seconds(start_all) / calls

    def _recording(self, name: str, slots: int, values: Sequence[Any]) -> _Recording:
        key = f"{name} {values}"  # text, since Python equates 0.0 with -0.0
        found = self._recordings.pop(key, None)
        self._recordings[key] = found or _Recording(
            Plan(self.bundle, name, slots, values), self.device
        )
        if len(self._recordings) > KEPT_PLANS:
            del self._recordings[next(iter(self._recordings))]
        return self._recordings[key]

    def _scratch_for(self, plan: Plan) -> list[Memory]:
        for place, size in enumerate(plan.scratch):
            if self._scratch.get(place, (-1, None))[0] < size:
                self._scratch.pop(place, None)
                self._scratch[place] = size, self.device.allocate(size)
        return [self._scratch[place][1] for place in range(len(plan.scratch))]
