"""Jobs on one device: their results, their uploads, their limits, and who is to blame."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

import tilewright as tw
from tests.rpc.farms import Kernels, Relay, X, until
from tests.rpc.programs import DOUBLE, GLUTTON, HANG, LEAK, NAP, SEGFAULT, TRIPLE
from tilewright.errors import RPCError
from tilewright.rpc import NoDevice, client
from tilewright.rpc.messages import Measured, Output, Outputs, RunKernel
from tilewright.rpc.protocol import WINDOW, Ping
from tilewright.script import from_source
from tilewright.target import NAMED, host

MIB = 1 << 20


@pytest.fixture
def pool(lab):
    return lab.farm.pool(lab.key)


@pytest.fixture
def kernels(pool):
    return Kernels(pool)


def noise(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def test_a_kernel_gives_its_outputs_or_is_checked_and_timed(pool, kernels):
    assert (pool.description.target, pool.width, pool.shares_cores) == (host(), 1, True)
    assert pool.run(kernels.job(DOUBLE, checked=False), 60).arrays == ((2 * X).tobytes(),)
    assert pool.run(kernels.job(DOUBLE), 60).seconds > 0
    assert pool.run(kernels.job(TRIPLE), 60).cause == "wrong"


def test_code_for_another_cpu_is_refused_before_it_runs(pool, kernels):
    foreign = NAMED["aarch64" if host().architecture != "aarch64" else "x86-64-v2"]
    failure = pool.run(msgspec.structs.replace(kernels.job(SEGFAULT), target=foreign), 60)
    assert failure.cause == "error"
    assert f"{foreign.architecture}, which this one lacks" in failure.message


def test_arrays_travel_once_even_across_a_crash_and_the_cache_is_bounded(lab):
    with Relay(lab.address) as relay, tw.rpc.connect_tracker(relay.address) as farm:
        pool = farm.pool(lab.key)

        def travels(upload):
            before = len(relay.sent)
            pool.send(upload)
            return len(relay.sent) - before > MIB

        first, second, third = (pool.offer(noise(3 * MIB, seed)) for seed in range(3))
        assert (travels(first), travels(first)) == (True, False)
        kernels = Kernels(pool)
        crash = pool.run(kernels.job(SEGFAULT), 60)
        assert (crash.cause, "Segmentation fault" in crash.message) == ("crash", True)
        assert not travels(pool.offer(noise(3 * MIB, 0)))
        assert [travels(each) for each in (second, third, third, first)] == [1, 1, 0, 1]
        assert isinstance(pool.run(kernels.job(DOUBLE), 60), Measured)


def test_an_upload_that_is_cut_goes_on_from_where_it_was(lab):
    with Relay(lab.address) as relay, tw.rpc.connect_tracker(relay.address) as farm:
        pool, relay.cut_at = farm.pool(lab.key), 12 * MIB
        pool.send(pool.offer(noise(16 * MIB, 7)))  # the device checks it against its hash
        assert relay.cuts == 1
        assert len(relay.sent) < 20 * MIB


def test_what_the_server_will_not_take_is_an_error_and_no_failure_of_the_job(lab, pool, kernels):
    with pytest.raises(RPCError, match="--max-upload is 67108864"):
        pool.send(pool.offer(np.zeros(65 * MIB, np.uint8)))
    upload = pool.offer(changing := noise(100, 1))
    changing += 1
    with pytest.raises(RPCError, match="does not match its hash"):
        pool.send(upload)
    job = kernels.job(DOUBLE)
    with pytest.raises(RPCError, match="the job is malformed"):
        pool.run(msgspec.structs.replace(job, threads="two"), 60)
    with pytest.raises(RPCError, match="not offered"):
        lab.farm.pool(lab.key).run(job, 60)


def test_a_job_names_no_file(pool, kernels):
    job = kernels.job(DOUBLE)
    path = msgspec.structs.replace(job.arguments[0], key="../" * 8 + "etc/hostname")
    request = msgspec.msgpack.encode(msgspec.structs.replace(job, arguments=(path,)))
    with pytest.raises(RPCError, match=r"malformed.*matching regex"):
        pool._farm.background.call(pool._run(request, [], 60, None))


def test_a_job_larger_than_a_message_runs(pool, kernels):
    job = kernels.job(DOUBLE)
    large = msgspec.structs.replace(job, code=job.code + bytes(5 * MIB))
    assert isinstance(pool.run(large, 60), Measured)


def test_a_hang_times_out_and_a_waiting_job_gets_its_whole_time(lab, pool, kernels):
    good, hang = kernels.job(DOUBLE), kernels.job(HANG)
    with ThreadPoolExecutor(1) as threads:
        stuck = threads.submit(pool.run, hang, 2.5)
        until(lambda: lab.farm.status().devices[0].holder or stuck.done())
        assert isinstance(pool.run(good, 2), Measured)
    assert stuck.result().cause == "timeout"
    assert "after 2.5 s" in stuck.result().message
    assert lab.farm.status().failures[0].cause == "timeout"


def test_memory_is_limited_and_the_next_job_is_not_blamed_for_a_leak(lab, pool, kernels):
    assert pool.run(kernels.job(GLUTTON), 120).cause == "crash"
    assert isinstance(pool.run(kernels.job(LEAK, checked=False), 60), Outputs)
    (starved,) = lab.server.workers
    hungry = msgspec.structs.replace(kernels.job(DOUBLE), cold=(0,), cold_bytes=64 * MIB)
    assert isinstance(pool.run(hungry, 60), Measured)
    assert lab.server.workers != [starved]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_is_not_blamed_for_what_is_done_to_its_worker(lab, pool, kernels, number):
    pool.run(good := kernels.job(DOUBLE), 60)
    lab.server.workers[0].send_signal(number)
    assert isinstance(pool.run(good, 60), Measured)


def test_a_job_is_not_charged_for_the_time_that_its_device_was_frozen(lab, pool, kernels):
    pool.run(kernels.job(DOUBLE), 60)
    nap, (worker,) = kernels.job(NAP, checked=False), lab.server.workers
    before = worker.num_ctx_switches().voluntary
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(pool.run, nap, 2)
        until(lambda: worker.num_ctx_switches().voluntary > before or reply.done())
        lab.server.signal_all(signal.SIGSTOP)
        time.sleep(2.2)
        lab.server.signal_all(signal.SIGCONT)
    assert isinstance(reply.result(), Outputs)


def test_a_job_waits_for_a_device_only_until_its_deadline(lab, pool, kernels):
    with lab.farm.request(lab.key), pytest.raises(NoDevice, match="was free within"):
        pool.run(kernels.job(DOUBLE), 60, time.monotonic())
    assert not lab.farm.status().queues


def test_a_frozen_device_does_not_hold_a_job_past_its_deadline(lab, pool, kernels):
    job = kernels.job(DOUBLE)
    lab.server.signal_all(signal.SIGSTOP)
    try:
        with pytest.raises(NoDevice, match="board had not answered when the time ran out"):
            pool.run(job, 0.1, time.monotonic())
    finally:
        lab.server.signal_all(signal.SIGCONT)
    assert isinstance(pool.run(job, 60), Measured)


def test_past_its_deadline_a_long_job_waits_for_a_working_device_but_not_a_frozen_one(
    lab, pool, kernels, monkeypatch
):
    nap = kernels.job(NAP, checked=False)
    with monkeypatch.context() as patch:
        patch.setattr(client, "PING_SECONDS", 0.01)
        lab.server.signal_all(signal.SIGSTOP)
        try:
            with pytest.raises(NoDevice, match="board stopped answering"):
                pool.run(nap, 600, time.monotonic(), patience=600)
            with pytest.raises(NoDevice, match="board stopped answering"):
                pool.send(*kernels.uploads, deadline=time.monotonic())
        finally:
            lab.server.signal_all(signal.SIGCONT)
    assert pool.loss == "board stopped answering"
    monkeypatch.setattr(client, "MISSED_PINGS", 10**6)  # the machine may be busy
    with lab.farm.request(lab.key) as session, ThreadPoolExecutor(1) as threads:
        reply = threads.submit(pool.run, nap, 600, time.monotonic(), patience=600)
        until(lambda: lab.farm.status().queues)
        time.sleep(1.1 * client.LEAST_WAIT_SECONDS)
        session.close()
    assert isinstance(reply.result(), Outputs)
    assert pool.loss is None


def test_a_device_answers_pings_during_a_job(lab, monkeypatch):
    monkeypatch.setattr(client, "PING_SECONDS", 0.01)
    monkeypatch.setattr(client, "MISSED_PINGS", 10**6)
    heard, deliver = [], client.Lease.deliver
    monkeypatch.setattr(client.Lease, "deliver", lambda *x: (heard.append(x[1]), deliver(*x)))
    with ThreadPoolExecutor(1) as threads, tw.rpc.open_pool(lab.key) as pool:
        kernels = Kernels(pool)
        threads.submit(pool.run, kernels.job(HANG), 1000, time.monotonic())
        until(lambda: sum(getattr(each, "response", None) == Ping() for each in heard) > 2 * WINDOW)


def test_a_reply_that_is_left_unread_does_not_reach_the_next_client(lab, pool, monkeypatch):
    large = tw.build(from_source(DOUBLE.replace("8", str(MIB))), threads=1)
    uploads = [pool.offer(np.full(MIB, n, "float32")) for n in (1, 0)]
    arguments = uploads[0].stored, Output(uploads[1].stored, None)
    job = RunKernel(large.object_file, large.target, large.signature(None), 1, arguments)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(client, "_filled", lambda *_: 1 / 0)
        pool.run(job, 60)
    assert pool.run(job, 60).arrays == (np.full(MIB, 2, "float32").tobytes(),)


def test_closing_a_pool_ends_the_waits_of_other_threads_and_frees_the_device(lab):
    with ThreadPoolExecutor(2) as threads:
        with tw.rpc.open_pool(lab.key) as pool:
            kernels = Kernels(pool)
            waits = [threads.submit(pool.run, kernels.job(HANG), 1000) for _ in range(2)]
            until(lambda: lab.farm.status().queues)
        assert all(isinstance(each.exception(60), NoDevice) for each in waits)
    with lab.farm.request(lab.key, wait=60) as session:
        assert not session.zeros([3]).numpy().any()


def test_the_device_side_imports_no_compiler():
    code = "import sys, tilewright.cli.daemons, tilewright.rpc.worker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tilewright.rpc.jobs" in modules
    assert not {"onnx", "xgboost", "loky", "tilewright.tir"} & set(modules)
