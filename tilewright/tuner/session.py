"""One tuning run: it proposes, builds and measures, and shares its time among the tasks."""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.rpc import Pool
from tilewright.rpc.messages import Failed
from tilewright.tuner.builders import Builders, OutOfTime
from tilewright.tuner.candidates import Candidate, compile_candidate
from tilewright.tuner.cost_model import MAX_SAMPLES, CostModel, TreeRanker
from tilewright.tuner.database import Database
from tilewright.tuner.exploration import Exploration, Trial
from tilewright.tuner.measure import Bench, compile_reference
from tilewright.tuner.records import Decisions, Record, Run, TaskSummary
from tilewright.tuner.rounds import Timekeeper
from tilewright.tuner.search import Batches, Search, guided_search
from tilewright.tuner.standing import Arm, Standing
from tilewright.tuner.task import Kernel, Task

BATCH, MAX_BATCH = 4, 10  # a short round learns sooner, and a long one keeps the builders busier
STARTING_SHARE = 0.3  # of the time; past it, starting on kernels takes turns with searching


@dataclass(frozen=True)
class Method:
    """How to search."""

    search: Search | None = None
    cost_model: CostModel | None = None
    trials: int | None = None  # at most
    seed: int = 0

    def __post_init__(self) -> None:
        if self.trials is not None and not (isinstance(self.trials, int) and self.trials > 0):
            raise ArgumentError(f"trials must be a positive whole number, not {self.trials!r}")
        if not isinstance(self.seed, int):
            raise ArgumentError(f"seed must be a whole number, not {self.seed!r}")
        if self.search is not None and not callable(self.search):
            raise ArgumentError("search must be a function that yields lists of candidates")
        methods = (getattr(self.cost_model, name, None) for name in ("learn", "scores"))
        if self.cost_model is not None and (
            isinstance(self.cost_model, type) or not all(map(callable, methods))
        ):
            raise ArgumentError(
                "cost_model must be an object with the methods `learn` and `scores`"
            )


class Session:
    """Devices elsewhere measure one round while the next is built. On this machine, they wait."""

    def __init__(
        self,
        run: Run,
        tasks: Sequence[Task],
        devices: Pool,
        builders: Builders,
        database: Database,
        method: Method,
        cold_bytes: int = 0,
    ) -> None:
        self._run, self._devices, self._builders, self._database = run, devices, builders, database
        self._search, self._trials_left = method.search or guided_search, method.trials or math.inf
        self._timing: deque[tuple[Standing, Arm, Future[list[Trial]]]] = deque()
        self._threads = ThreadPoolExecutor(2, "tilewright-round")
        self._stopped: list[str] = []
        model = TreeRanker() if method.cost_model is None else method.cost_model
        rng = random.Random(method.seed)
        self.standings = [Standing(task) for task in tasks]
        for standing in self.standings:
            for kernel in sorted(standing.task.kernels, key=lambda kernel: kernel.estimate):
                refused = partial(self._record_failure, standing, kernel)
                space = Exploration(kernel, builders, database, model, rng, refused)
                timekeeper = Timekeeper(Bench(kernel, devices, cold_bytes), database)
                standing.arms.append(Arm(space, timekeeper))
        run.tasks = list(map(_summary, self.standings))
        database.add([run])
        kernels = [kernel for task in tasks for kernel in task.kernels]
        for record in reversed(database.lessons(kernels, MAX_SAMPLES // 2) if kernels else []):
            model.learn(record)

    def problems(self) -> list[str]:
        lines = [line for each in self.standings for line in each.problems()] + self._stopped
        if (loss := self._devices.loss) and loss not in lines:
            lines.append(loss)
        if unreached := sum(not each.trials and not each.failures for each in self.standings):
            total = len(self.standings)
            lines.append(f"the run ended before {unreached} of {total} kernels were measured")
        return lines

    def crown_leaders(self) -> None:
        """In place of finals: let each task's fastest schedule so far be the one that is used."""
        leaders = []
        for standing in self.standings:
            holder = next(self._database.best(standing.task.kernels), None)
            raced = [arm.space.kernel.digest for arm in standing.arms if arm.space.leaders]
            if holder and holder.digest in raced:  # an earlier winner is not deposed unseen
                leaders += standing.finalists(1)
        self._database.crown(leaders)

    def run(self, deadline: float, report: Callable[[], None] = lambda: None) -> None:
        """Search until `deadline` on the monotonic clock, or until the gains stop."""
        self._builders.deadline = self._deadline = deadline
        try:
            try:
                self._take_turns(report)
            finally:
                self._threads.shutdown(wait=False)
        except OutOfTime as error:
            self._stopped += error.args
        self._settle(leaving=0)
        report()

    def _take_turns(self, report: Callable[[], None]) -> None:
        allowance = (self._deadline - time.monotonic()) * STARTING_SHARE
        starting = searching = 0.0
        everything = [(standing, arm) for standing in self.standings for arm in standing.arms]
        while self._trials_left and not self._stopped:
            now = time.monotonic()
            pairs = [(standing, arm) for standing, arm in everything if not arm.is_finished]
            if not pairs or now >= self._deadline:
                return
            if starting > max(allowance, searching):
                pairs = [pair for pair in pairs if pair[1].started] or pairs
            standing, arm = max(pairs, key=lambda pair: pair[0].priority(pair[1]))
            if arm.started:
                self._next_round(standing, arm)
                arm.seconds_spent += (spent := time.monotonic() - now)
                searching += spent
            else:
                self._start(standing, arm)
                starting += time.monotonic() - now
            report()

    def _start(self, standing: Standing, arm: Arm) -> None:
        """Run the reference, and then measure the default and the best of earlier runs."""
        kernel, arm.started = arm.space.kernel, True
        (reference,) = self._builders.run([partial(compile_reference, kernel)])
        bench = arm.timekeeper.bench
        failure = (
            reference
            if isinstance(reference, Failed)
            else bench.run_reference(reference, self._deadline)
        )
        if failure:
            self._record_failure(standing, kernel, {}, failure)
            return
        self._launch(standing, arm, arm.space.founders())
        self._settle(leaving=0)  # a search starts from these
        arm.batches = _batches(self._search, arm.space)

    def _next_round(self, standing: Standing, arm: Arm) -> None:
        assert arm.batches
        grown = min(BATCH + arm.space.trials // 16 * 2, MAX_BATCH)
        arm.space.batch = max(grown, self._builders.width, 2 * self._devices.width)
        if (batch := next(arm.batches, None)) is None:
            arm.batches = None
        elif batch := arm.space.unseen(batch):
            self._launch(standing, arm, batch)
            self._settle(leaving=0 if self._devices.shares_cores else 1)

    def _launch(self, standing: Standing, arm: Arm, candidates: Sequence[Candidate]) -> None:
        """Build these, and start to measure them."""
        space, candidates = arm.space, candidates[: int(min(len(candidates), self._trials_left))]
        self._trials_left -= len(candidates)
        predictions = space.enter(candidates)
        calls = [partial(compile_candidate, space.kernel, each.trace) for each in candidates]
        trials = []
        for each, predicted, built in zip(
            candidates, predictions, self._builders.run(calls), strict=True
        ):
            record = self._record(space.kernel, each.decisions, predicted=predicted)
            record.point, record.trace, record.features = each.point, each.trace, each.features
            if isinstance(built, Failed):
                record.cause, record.message = built.cause, built.message
            trials.append(Trial(each, record, None if isinstance(built, Failed) else built))
        leader, width = next(iter(space.leaders), None), max(self._devices.width, 1)
        timed = self._threads.submit(arm.timekeeper.round, trials, leader, width, self._deadline)
        self._timing.append((standing, arm, timed))

    def _settle(self, leaving: int) -> None:
        """Wait for the oldest rounds, and learn from them."""
        while len(self._timing) > leaving:
            standing, arm, timed = self._timing.popleft()
            try:
                trials = timed.result()
            except OutOfTime as error:
                self._stopped = list(error.args)
                continue
            if not arm.space.trials and trials and not trials[0].candidate.decisions:
                arm.default = trials[0]
            arm.observe(trials)
            for trial in trials:
                standing.note(trial.record)

    def _record_failure(
        self, standing: Standing, kernel: Kernel, decisions: Decisions, failure: Failed
    ) -> None:
        record = self._record(kernel, decisions, cause=failure.cause, message=failure.message)
        self._database.add([record])
        standing.note(record)

    def _record(self, kernel: Kernel, decisions: Decisions, **fields: Any) -> Record:
        return new_record(self._run, kernel, decisions=decisions, **fields)


def _batches(search: Search, space: Exploration) -> Batches:
    """A user's search may give anything."""

    def iterated(given: Any) -> Iterable[Any]:
        if not isinstance(given, Iterable):
            raise refusal(given)
        return given

    def refusal(given: object) -> ArgumentError:
        kind = type(given).__name__
        return ArgumentError(
            f"a search must yield lists of its space's candidates, but gave a {kind}"
        )

    for batch in map(list, map(iterated, iterated(search(space)))):
        for each in batch:
            if not (isinstance(each, Candidate) and each.digest == space.kernel.digest):
                raise refusal(each)
        yield batch


def new_record(run: Run, kernel: Kernel, **fields: Any) -> Record:
    return Record(
        device=run.device,
        threads=run.threads,
        run=run.id,
        digest=kernel.digest,
        family=kernel.family,
        extents=kernel.extents,
        **fields,
    )


def _summary(standing: Standing) -> TaskSummary:
    task, kernels = standing.task, [arm.space.kernel for arm in standing.arms]
    flops, size = map(task.kernels[0].context.typical, task.kernels[0].work)
    return TaskSummary(task.name, task.calls, {k.digest: k.variant for k in kernels}, flops, size)
