"""One tuning run meets every fault of a farm, and loses nothing."""

import asyncio
import re
import signal
import time
from contextlib import ExitStack

import numpy as np
import pytest

import tilewright as tw
from tests.driver.networks import dense
from tests.rpc import farms
from tests.rpc.farms import Relay, built, is_running, until
from tests.rpc.programs import GLUTTON, HANG, SEGFAULT
from tilewright.driver import finals
from tilewright.rpc import Pool
from tilewright.rpc.client import Lease
from tilewright.rpc.messages import Measured
from tilewright.script import from_source
from tilewright.tuner import measure
from tilewright.tuner.database import Database

TRIALS = 16
MATMUL = """
@T.prim_func
def main(A: T.Buffer((512, 512)), B: T.Buffer((512, 32)), C: T.Buffer((512, 32))):
    for i, j, k in T.grid(512, 32, 512):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = T.float32(0)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
"""


class Scene:
    """A tracker and three devices, and the things that can happen to them."""

    def __init__(self, stack):
        self._stack, self.orphans = stack, []
        self.tracker = self._track(0)
        self.address = self.tracker.address
        self.servers = {
            name: stack.enter_context(farms.server(self.address, "k", name, "--max-memory", "400M"))
            for name in "abc"
        }
        for server in self.servers.values():
            server.after("serving")

    def _track(self, port):
        return self._stack.enter_context(farms.tracker("--heartbeat", 0.5, port=port))

    def kill(self, name):
        self.orphans += self.servers[name].workers
        self.servers[name].process.kill()

    def freeze(self, name):
        self.servers[name].signal_all(signal.SIGSTOP)
        self.frozen = name

    def restart_tracker(self, _):
        self.tracker.process.kill()
        self.tracker.process.wait()
        self.servers[self.frozen].signal_all(signal.SIGCONT)
        self.tracker = self._track(farms.endpoint(self.address)[1])


def test_a_tuning_run_survives_its_devices_its_tracker_and_its_candidates(tmp_path, monkeypatch):
    with ExitStack() as stack:
        scene = Scene(stack)
        relay = stack.enter_context(Relay(scene.address))
        relay.cut_at = 600_000  # in the middle of A
        monkeypatch.setenv("TILEWRIGHT_TRACKER", relay.address)
        monkeypatch.setenv("TILEWRIGHT_TOKEN", farms.TOKEN)
        monkeypatch.setattr(measure, "MIN_TIMEOUT_SECONDS", 120)  # the machine may be busy
        faults, jobs = [scene.kill, scene.freeze, scene.restart_tracker], iter(range(10**6))
        lease_run, pool_run, struck = Lease.run, Pool.run, []

        async def strike_under_a_job(lease, *arguments):
            """Each fault comes while a job is on its way, once the one before has been felt."""
            running = asyncio.ensure_future(lease_run(lease, *arguments))
            if next(jobs) < 5 or not faults or not all(each.done() for each in struck):
                return await running
            struck.append(running)
            await asyncio.sleep(0)
            faults.pop(0)(lease.granted.device.name)
            return await running

        bad, codes, timed = {2: SEGFAULT, 4: HANG, 6: GLUTTON}, {}, set()

        def spoil_three_candidates(pool, job, timeout, deadline=None):
            if source := bad.get(codes.setdefault(job.code, len(codes))):
                kernels = farms.Kernels(pool)
                return pool_run(pool, kernels.job(source), 1 if source is HANG else 120, deadline)
            reply = pool_run(pool, job, timeout, deadline)
            timed.update([job.code] * isinstance(reply, Measured))
            return reply

        monkeypatch.setattr(Lease, "run", strike_under_a_job)
        monkeypatch.setattr(Pool, "run", spoil_three_candidates)
        for source in bad.values():
            built(source)
        path, func = tmp_path / "tuning.db", from_source(MATMUL)
        best = tw.tune(func, budget=3000, trials=TRIALS, database=path, threads=1, device="k")

        assert (faults, relay.cuts) == ([], 1)
        assert struck[1].exception().cause == "silent"
        with Database(path, create=False) as database:
            records = list(database.records())
        assert len({record.point for record in records}) == TRIALS
        spoiled = {record.cause for record in records if record.cause}
        assert spoiled == {"crash", "timeout"}
        assert sum(record.seconds is None for record in records) == len(bad)
        assert len(timed) == len(codes) - len(bad) - 1  # all but the reference
        with tw.rpc.connect_tracker() as farm:
            until(lambda: len(farms.names(farm)) == 2)  # the frozen one has come back
        until(lambda: scene.orphans and not any(map(is_running, scene.orphans)))
    a, b = (np.random.default_rng(0).random(s, "float32") for s in ((512, 512), (512, 32)))
    tw.build(best.mod)(a, b, c := np.empty_like(b))
    np.testing.assert_allclose(c, a @ b, rtol=1e-4)


@pytest.mark.parametrize("measurements", [0, 3])
def test_a_model_tune_that_loses_its_only_device_says_so_and_keeps_its_records(
    lab, tmp_path, monkeypatch, measurements
):
    pool_run, measured = Pool.run, []

    def lose_the_device(pool, job, timeout, deadline, *patience):
        if len(measured) == measurements:
            server.process.kill()
            server.process.wait()
            deadline = time.monotonic()  # as when the wait has used up the budget
        reply = pool_run(pool, job, timeout, deadline, *patience)
        measured.extend([reply] * isinstance(reply, Measured))
        return reply

    monkeypatch.setattr(Pool, "run", lose_the_device)
    monkeypatch.setattr(measure, "MIN_TIMEOUT_SECONDS", 120)
    monkeypatch.setattr(finals, "DEVICE_PATIENCE_SECONDS", 10**6)  # it is not for a lost device
    with farms.server(lab.address, "only", "lonely") as server:
        server.after("serving")
        result = tw.tune(dense()[0], budget=3000, database=tmp_path / "x.db", device="only")
    assert re.search("lonely was lost|no device with the key 'only' is connected", str(result))
    with Database(tmp_path / "x.db", create=False) as database:
        assert any(record.seconds for record in database.records()) == bool(measurements)
