"""Nothing outlives a run, however it ends."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tilewright as tw
from tests.rpc import farms
from tests.rpc.farms import ROOT, Kernels, is_running, until
from tests.rpc.programs import HANG
from tilewright.rpc.uploads import upload_folder

TUNE_A_HANG = """
import sys, tilewright as tw
from tests.rpc.programs import HANG
from tilewright.rpc.client import Lease
from tilewright.script import from_source

run = Lease.run
def announce(*arguments):
    print("running", flush=True)
    return run(*arguments)
Lease.run = announce
try:
    tw.tune(from_source(HANG), budget=600, device=sys.argv[1] or None)
except KeyboardInterrupt:
    print("interrupted")
"""


def tuning_a_hang(key, folder):
    process = subprocess.Popen(
        [sys.executable, "-c", TUNE_A_HANG, key],
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stdout.readline() == "running\n"
    return process


def test_a_private_pool_opens_no_port_and_leaves_no_child_thread_or_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    me = psutil.Process()
    threads, children, sockets = set(threading.enumerate()), me.children(), me.net_connections()
    with tw.rpc.open_pool(None) as pool:
        pool.send(pool.offer(farms.X))
        assert set(me.children()) - set(children)
        assert set(me.net_connections()) <= set(sockets)
        assert list(tmp_path.glob("*/*"))
    assert set(me.children()) <= set(children)
    assert set(threading.enumerate()) <= threads
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_tuning_leaves_no_process(ending, tmp_path):
    with tuning_a_hang("", tmp_path) as parent:
        started = psutil.Process(parent.pid).children()
        assert len(started) >= 2
        (os.killpg if ending == signal.SIGINT else os.kill)(parent.pid, ending)
        output, errors = parent.communicate(timeout=120)
    if ending == signal.SIGINT:
        assert (output, errors) == ("interrupted\n", "")
    until(lambda: not any(map(is_running, started)))
    with upload_folder(tmp_path) as folder:  # the next server removes what a killed one left
        assert list(tmp_path.glob("tilewright-*")) == [folder]


def test_a_client_that_dies_frees_its_device(lab, tmp_path):
    with tuning_a_hang(lab.key, tmp_path) as client:
        assert f"process {client.pid}" in lab.farm.status().devices[0].holder
        client.kill()
    with lab.farm.request(lab.key, wait=60) as session:
        assert session.array(farms.X).numpy().tolist() == farms.X.tolist()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_stuck_worker_does_not_outlive_its_server(ending, tmp_path):
    with (
        ThreadPoolExecutor(1) as threads,
        farms.Daemon(
            "serve", "--listen", "localhost:0", "--key", "k", "--cache-dir", tmp_path
        ) as s,
        tw.rpc.connect_tracker(s.address, token=farms.TOKEN) as farm,
    ):
        kernels, workers = Kernels(pool := farm.pool("k")), s.workers
        threads.submit(pool.run, kernels.job(HANG), 1000)
        until(lambda: len(list(tmp_path.glob("*/" + "?" * 64))) == 3)
        s.process.send_signal(ending)
        assert s.process.wait(120) == (0 if ending == signal.SIGTERM else -ending)
        assert workers
        until(lambda: not any(map(is_running, workers)))
        assert "Traceback" not in s.log
    assert bool(list(tmp_path.iterdir())) == (ending == signal.SIGKILL)
