import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest

import tilewright as tw
from tests.rpc.programs import DOUBLE, HANG, SEGFAULT, TRIPLE
from tilewright.errors import RPCError
from tilewright.rpc import Device, private_device
from tilewright.rpc.messages import PATH, Measured, Output, RunKernel, Stored
from tilewright.script import from_source

X = np.arange(8, dtype="float32")


@pytest.fixture(scope="module")
def device():
    with private_device() as device:
        yield device


@pytest.fixture
def uploads(device):
    return [device.offer(array) for array in (X, np.zeros_like(X), 2 * X)]


def job(source, uploads, checked=True):
    built = tw.build(from_source(source))
    x, initial, expected = (upload.stored for upload in uploads)
    arguments = x, Output(initial, expected if checked else None)
    return RunKernel(built.object_file, built.target, built.signatures["main"], 1, arguments)


def post(device, body, headers):
    connection = HTTPConnection(device.host, device.port)
    try:
        connection.request("POST", PATH, body, headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_a_kernel_gives_its_outputs_or_is_checked_and_timed(device, uploads):
    assert device.run(job(DOUBLE, uploads, checked=False), 60).arrays == ((2 * X).tobytes(),)
    assert device.run(job(DOUBLE, uploads), 60).seconds > 0
    assert device.run(job(TRIPLE, uploads), 60).cause == "wrong"


def test_the_token_is_needed(device):
    assert device.host == "127.0.0.1"
    assert post(device, b"", {}) == 401
    with pytest.raises(RPCError, match="the token is wrong"):
        _ = Device(device.host, device.port, "guess").description


@pytest.mark.parametrize("body", [b"", b"\xc1 noise", b"\x81\xa3job\x01"])
def test_a_malformed_body_is_refused(device, uploads, body):
    assert post(device, body, {"Authorization": f"Bearer {device.token}"}) == 400
    assert isinstance(device.run(job(DOUBLE, uploads), 60), Measured)


def test_an_enormous_length_closes_only_that_connection(device, uploads):
    head = f"Host: x\r\nAuthorization: Bearer {device.token}\r\nContent-Length: {2**60}"
    with socket.create_connection((device.host, device.port), 60) as connection:
        connection.sendall(f"POST {PATH} HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert b" 400 " in connection.makefile("rb").read()
    assert isinstance(device.run(job(DOUBLE, uploads), 60), Measured)


def test_arrays_travel_once_and_again_after_a_crash(device, uploads, monkeypatch):
    good, sent, send = job(DOUBLE, uploads), [], device._post
    device.run(good, 60)
    monkeypatch.setattr(device, "_post", lambda r: sent.extend(r.uploads) or send(r))
    crash = device.run(job(SEGFAULT, uploads), 60)
    assert (crash.cause, sent) == ("crash", [])
    assert "Segmentation fault" in crash.message
    for _ in range(2):
        assert isinstance(device.run(good, 60), Measured)
    assert sorted(sent) == sorted(upload.stored.key for upload in uploads)


def test_a_hang_times_out_and_the_waiting_job_gets_its_whole_time(device, uploads):
    other = Device(device.host, device.port, device.token)
    own = [other.offer(array) for array in (X, np.zeros_like(X), 2 * X)]
    good, hang = job(DOUBLE, own), job(HANG, uploads)
    device.run(good, 60)
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(device.run, hang, 1.5)
        while not stuck.done():
            assert isinstance(other.run(good, 1.4), Measured)
    assert stuck.result().cause == "timeout"
    assert "1.5 s" in stuck.result().message
    assert isinstance(device.run(good, 60), Measured)
    other.close()


def test_arrays_that_do_not_fit_the_job_are_errors(device, uploads):
    short = device.offer(X[:3])
    assert "must have shape" in device.run(job(DOUBLE, [short, *uploads[1:]]), 60).message
    short.stored = Stored(short.stored.key, (8,), "float32")
    assert "not the array" in device.run(job(DOUBLE, [short, *uploads[1:]]), 60).message
    unknown = job(DOUBLE, [device.offer(X + 5), *uploads[1:]])
    with pytest.raises(RPCError, match="not offered"):
        device.run(unknown, 60)


def test_the_device_side_imports_no_compiler():
    code = "import sys, tilewright.rpc.worker, tilewright.runtime.model; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tilewright.rpc.jobs" in modules
    assert not {"onnx", "xgboost", "tilewright.tir"} & set(modules)
