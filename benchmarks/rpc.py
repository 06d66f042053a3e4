"""What the farm costs, and how much it holds: `python -m benchmarks.rpc`.

The tracker is a process on loopback. Simulated devices are real servers whose workers only wait.
"""

import asyncio
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import tilewright as tw
from tilewright.rpc.addresses import Address
from tilewright.rpc.background import Background
from tilewright.rpc.credentials import Token
from tilewright.rpc.dialling import dial
from tilewright.rpc.jobs import Runner
from tilewright.rpc.messages import Description, Output, Outputs, RunKernel
from tilewright.rpc.protocol import Piece, encode
from tilewright.rpc.server import Limits, Server
from tilewright.rpc.uploads import UploadCache
from tilewright.runtime.abi import Signature
from tilewright.script import from_source
from tilewright.target import NAMED

DEVICES, CLIENTS, JOBS = 200, 20, 20_000
WAIT_SECONDS = 0.02  # of a device that only waits: about one measurement
TARGET = NAMED["aarch64"]
KERNEL = """
@T.prim_func
def main(x: T.Buffer((64,)), y: T.Buffer((64,))):
    for i in range(64):
        y[i] = x[i] * 2.0
"""


class Echo:
    """A worker that waits, and then gives the job back."""

    def __init__(self, seconds, threads):
        self._seconds, self._description = seconds, Description(TARGET, threads)

    async def start(self):
        return self._description

    async def run(self, run, timeout):
        await asyncio.sleep(self._seconds)
        reply = encode(Outputs((run.job,)))
        return Piece(memoryview(reply), len(reply))

    def end_lease(self):
        pass

    def stop(self):
        pass


@contextmanager
def simulated(address, token, key, count, seconds=0.0, threads=1):
    """`count` devices, which have all joined."""

    async def start(folder):
        reach = partial(dial, Address.parse(address), Token.parse(token))
        servers = [
            Server(key, name, Echo(seconds, threads), UploadCache(folder, 0), Limits())
            for name in names
        ]
        return [asyncio.create_task(server.run(reach)) for server in servers]

    names, background = {f"{key}-{secrets.token_hex(4)}" for _ in range(count)}, Background()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(background.close)
        tasks = background.call(start(folder))
        with tw.rpc.connect_tracker(address, token=token) as farm:
            while not names <= {each.device.name for each in farm.status().devices}:
                assert not any(task.done() for task in tasks)
                time.sleep(0.02)
        yield names


def echoes(pool, number):
    """Whether a job that is like no other comes back."""
    job = RunKernel(str(number).encode(), TARGET, Signature("main", (), ()), 1, ())
    return pool.run(job, 60) == Outputs((encode(job),))


@contextmanager
def command(*arguments):
    line = [sys.executable, "-m", "tilewright", *arguments]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as run:
        try:
            yield run
        finally:
            run.terminate()


@contextmanager
def own_tracker():
    """Its process, address and token. This process and its children use it from now on."""
    token = os.environ["TILEWRIGHT_TOKEN"] = secrets.token_urlsafe()
    with command("tracker", "--port", "0") as tracker:
        address = os.environ["TILEWRIGHT_TRACKER"] = tracker.stdout.readline().split()[-1]
        yield tracker, address, token


def overhead_ms(pool):
    """How much longer a small job takes on a device than in this process."""
    built = tw.build(from_source(KERNEL), threads=1)
    arrays = np.ones(64, "float32"), np.zeros(64, "float32"), np.full(64, 2, "float32")
    uploads = [pool.offer(array) for array in arrays]
    x, initial, expected = (upload.stored for upload in uploads)
    code = built.object_file.ljust(20_000, b"\0")  # the size of a real candidate
    arguments = x, Output(initial, expected)
    # Any time is hopeless, so the timing is short, and its noise does not hide the overhead.
    job = RunKernel(code, built.target, built.signature(None), 1, arguments, hopeless=1e-12)
    here = Runner({upload.stored: a for upload, a in zip(uploads, arrays, strict=True)}.__getitem__)

    def median_ms(run):
        times = []
        for _ in range(1000):
            start = time.perf_counter()
            assert run().seconds
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e3

    return median_ms(lambda: pool.run(job, 60)) - median_ms(lambda: here.run(job))


def jobs_a_second(address, token, count):
    key = f"waiting{count}"
    with (
        simulated(address, token, key, count, WAIT_SECONDS),
        tw.rpc.open_pool(key) as pool,
        ThreadPoolExecutor(pool.width) as threads,
    ):
        start, jobs = time.perf_counter(), range(75 * count)
        assert all(threads.map(partial(echoes, pool), jobs))
        return len(jobs) / (time.perf_counter() - start)


def crowd(address, token, tracker):
    """The jobs that came back, their rate, and the tracker's memory after each tenth of them."""
    with ExitStack() as stack:
        stack.enter_context(simulated(address, token, "crowd", DEVICES, WAIT_SECONDS))
        pools = [stack.enter_context(tw.rpc.open_pool("crowd")) for _ in range(CLIENTS)]
        threads = stack.enter_context(ThreadPoolExecutor(DEVICES + 2 * CLIENTS))  # so some queue
        start, answered, memory = time.perf_counter(), 0, []
        for tenth in np.array_split(np.arange(JOBS), 10):
            answered += sum(threads.map(lambda n: echoes(pools[n % CLIENTS], n), tenth.tolist()))
            memory.append(tracker.memory_info().rss / 2**20)
        return answered, JOBS / (time.perf_counter() - start), memory


def main():
    def row(what, figure):
        print(f"| {what} | {figure} |", flush=True)

    print("| Measure | Result |\n|---|---|")
    with tw.rpc.open_pool(None) as pool:
        row("Overhead of a measurement on this machine", f"{overhead_ms(pool):.2f} ms")
    with own_tracker() as (tracker, address, token):
        with command("serve", "--key", "real"), tw.rpc.open_pool("real") as pool:
            row("Overhead through a tracker on loopback", f"{overhead_ms(pool):.2f} ms")
            weights, start = np.ones(256 << 20, np.uint8), time.perf_counter()
            pool.send(pool.offer(weights))
            rate = weights.nbytes / 1e6 / (time.perf_counter() - start)
            row("Upload through it, hashed at both ends", f"{rate:.0f} MB/s")
        one, eight = (jobs_a_second(address, token, count) for count in (1, 8))
        row(
            f"8 devices against 1, with jobs that wait {WAIT_SECONDS * 1e3:g} ms",
            f"{eight / one:.2f}x",
        )
        answered, rate, memory = crowd(address, token, psutil.Process(tracker.pid))
        row(
            f"{DEVICES} devices and {CLIENTS} clients",
            f"{answered:,} of {JOBS:,} jobs answered, {rate:,.0f} a second",
        )
        row(
            f"The tracker's memory after {JOBS // 10:,} of them, after half, and after all",
            f"{memory[0]:.1f}, {memory[4]:.1f} and {memory[-1]:.1f} MiB",
        )


if __name__ == "__main__":
    main()
