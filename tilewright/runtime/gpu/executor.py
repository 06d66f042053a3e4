"""Running the routines of one bundle on this machine's GPU."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

from tilewright.runtime.gpu.bundle import decode, shaders
from tilewright.runtime.gpu.device import Memory, Submit, device_for
from tilewright.runtime.gpu.plan import Plan
from tilewright.target import Target

KEPT_PLANS = 64


class Executor:
    """Its methods are called inside `with executor.device:`. All its plans share their scratch."""

    def __init__(self, code: bytes, target: Target) -> None:
        self.device, self.bundle = device_for(target), decode(code)
        kernels = [shader for routine in self.bundle.values() for shader in shaders(routine)]
        self._failures = {
            code: text for shader in kernels for code, text in shader.failures.items()
        }
        self._scratch: dict[int, tuple[int, Memory]] = {}
        self._recorded = lru_cache(KEPT_PLANS)(partial(_recorded, self.bundle, self.device.record))

    def starter(
        self, name: str, memories: Sequence[Memory], values: Sequence[Any]
    ) -> Callable[[], None]:
        """What starts a routine, with all its kernels as one piece of work."""
        plan, submit = self._recorded(name, len(memories), *values)
        return partial(submit, [*memories, *self._scratch_for(plan)])

    def finish(self) -> None:
        self.device.finish(self._failures)

    def profile(self, name: str, memories: Sequence[Memory], values: Sequence[Any]) -> list[float]:
        """Run a routine, and give the seconds of each routine that it invokes."""
        plan, _ = self._recorded(name, len(memories), *values)
        every, times = [*memories, *self._scratch_for(plan)], []
        for first, end in pairwise([*plan.starts, len(plan.dispatches)]):
            start = partial(self.device.record(plan.dispatches[first:end]), every)
            start()  # which loads the kernels. A model's steps may be repeated
            times.append(self.device.seconds(start))
        self.finish()
        return times

    def _scratch_for(self, plan: Plan) -> list[Memory]:
        for place, size in enumerate(plan.scratch):
            if self._scratch.get(place, (-1, None))[0] < size:
                self._scratch.pop(place, None)
                self._scratch[place] = size, self.device.allocate(size)
        return [self._scratch[place][1] for place in range(len(plan.scratch))]


def _recorded(
    bundle: Any, record: Callable[..., Submit], name: str, arguments: int, *values: Any
) -> tuple[Plan, Submit]:
    plan = Plan(bundle, name, arguments, values)
    return plan, record(plan.dispatches)
