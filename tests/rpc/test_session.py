"""A script's session on a device."""

import gc

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.driver.networks import assert_runs_like_the_reference, dense, resized
from tests.graph.models import assert_close
from tests.rpc import farms
from tests.rpc.farms import X, built
from tests.rpc.programs import DOUBLE, HANG, SEGFAULT
from tests.runtime.stateful import CACHE, decoded, decoder, prompts
from tilewright.errors import ArgumentError, RPCError
from tilewright.runtime import arrays
from tilewright.script import from_source
from tilewright.target import host

TWO_FUNCTIONS = """
@I.ir_module
class Module:
    @T.prim_func
    def scale(a: T.handle, factor: T.float32):
        n = T.int64()
        x = T.match_buffer(a, (n,))
        for i in range(n):
            x[i] = x[i] * factor

    @T.prim_func
    def clear(x: T.Buffer((2,), "int32")):
        x[0] = 0
"""
LISTS = """
<ir_version: 10, opset_import: ["" : 21]>
lists (seq(float[2]) given, float[2] x) => (seq(float[2]) longer) {
    longer = SequenceInsert(given, x)
}
"""


@pytest.fixture
def session(lab):
    with lab.farm.request(lab.key) as session:
        yield session


def test_arrays_stay_on_the_device_between_calls(session):
    assert (session.target, session.name) == (host(), "board")
    double, x, y = session.load_module(built(DOUBLE)), session.array(X), session.zeros([8])
    double(x, y)
    double(y, x)
    np.testing.assert_array_equal(x.numpy(), 4 * X)
    x.copyfrom(-X)
    double(x, strided := np.zeros(16, "float32")[::2])
    np.testing.assert_array_equal(strided, -2 * X)
    timing = double.time_evaluator(number=3, repeat=4)(x, y)
    assert len(timing.results) == 4
    assert timing.min > 0

    large = np.random.default_rng(0).random((1500, 1000), "float32").T  # many pieces each way
    for array in (large, np.float64(3), np.zeros((0, 2), "int8"), np.array([True, False])):
        np.testing.assert_array_equal(session.array(array).numpy(), array, strict=True)

    module = session.load_module(tw.build(from_source(TWO_FUNCTIONS)))
    module["scale"](three := X[:3].copy(), np.float32(0.5))
    assert three.tolist() == [0, 0.5, 1]
    assert module.time_evaluator("clear")(session.zeros([2], "int32")).mean > 0

    for _ in range(12):  # more than the worker's memory, unless each is freed
        session.zeros([16 << 20])


def test_a_reply_keeps_its_memory_while_any_view_of_it_lives(session, monkeypatch):
    monkeypatch.setattr(arrays, "UNMAPPED_BYTES", arrays.SMALL_BYTES)
    remote = [session.array(np.full(100_000, n, "int32")) for n in range(3)]
    held = remote[0].numpy()[::2]
    for n in (1, 2, 1):
        assert (remote[n].numpy() == n).all()
        gc.collect()
    assert not held.any()


def test_bad_arguments_are_errors_that_leave_the_session_whole(lab, session):
    double, x = session.load_module(built(DOUBLE)), session.array(X)
    frozen = np.broadcast_to(X, X.shape)
    foreign = "aarch64" if host().architecture != "aarch64" else "x86-64-v2"
    for message, call in {
        "expected 2 arguments": lambda: double(x),
        r"y must have shape \(8\)": lambda: double(x, X[:3].copy()),
        "must have dtype float32": lambda: double(X.astype(int), x),
        "NumPy or DLPack": lambda: double("x", x),
        "read-only": lambda: double(x, frozen),
        "no function 'other'": lambda: double["other"],
        "cannot be sent": lambda: session.array(np.array(["text"])),
        "cannot make an array": lambda: session.zeros([-1]),
        "out of memory": lambda: session.zeros([1 << 30]),
        "build or compile it first": lambda: session.load_module(from_source(DOUBLE)),
        "at least 1": lambda: double.time_evaluator(number=0)(x, X.copy()),
        "which this one lacks": lambda: session.load_module(tw.build(from_source(DOUBLE), foreign)),
        "a priority is": lambda: lab.farm.request(lab.key, priority="high"),
        "printable": lambda: lab.farm.request("a\nb"),
    }.items():
        with pytest.raises(tw.Error, match=message):
            call()
    np.testing.assert_array_equal(x.numpy(), X)


def test_a_crash_or_a_timeout_is_named_and_empties_the_session(lab):
    with lab.farm.request(lab.key, call_timeout=1.5) as session:
        for source, message in [(SEGFAULT, "Segmentation fault"), (HANG, "still running")]:
            x = session.array(X)
            with pytest.raises(RPCError, match=message):
                session.load_module(built(source))(x, X.copy())
            with pytest.raises(RPCError, match="emptied the session"):
                x.numpy()
    with pytest.raises(RPCError, match="the session is closed"):
        session.array(X)
    with lab.farm.request(lab.key) as later, pytest.raises(ArgumentError, match="another session"):
        later.load_module(built(DOUBLE))(x, x)


def test_models_run_and_are_timed_on_the_device(session, tmp_path):
    model, feeds = dense()
    (compiled := tw.compile(model)).save(tmp_path / "model.twm")
    remote = session.load_module(tmp_path / "model.twm")
    assert_runs_like_the_reference(remote, model, resized(feeds, 5))
    held = {name: session.array(x) for name, x in feeds.items()}
    assert len(remote.time_evaluator(repeat=2)(held).results) == 2
    assert len(remote.profile(held)) == len(compiled.info.steps)
    with pytest.raises(ArgumentError, match="is missing"):
        remote.run({})

    lists = session.load_module(tw.compile(onnx.parser.parse_model(LISTS)))
    longer = lists.run({"given": [X[:2]], "x": X[2:4]})["longer"]
    assert [each.tolist() for each in longer] == [[0, 1], [2, 3]]


def test_a_models_state_lives_on_the_device(session):
    remote, (first, second) = session.load_module(tw.compile(decoder(), state=CACHE)), prompts(3, 1)
    logits, cache = decoded([first, second])
    remote.run({"ids": first})
    remote.time_evaluator(number=2)({"ids": second})
    kept = remote.state.read()
    assert_close(remote["main"].run({"ids": second}).values(), logits[1:], 1e-4)
    assert_close([remote.state.read()[name] for name in cache], list(cache.values()), 1e-4)
    remote.state.restore(kept)
    assert_close(remote.run({"ids": second}).values(), logits[1:], 1e-4)
    remote.state.reset()
    assert_close(remote.run({"ids": first}).values(), logits[:1], 1e-4)


def test_a_session_that_is_dropped_gives_its_device_back(lab):
    session = tw.rpc.connect_tracker().request(lab.key)
    gc.collect()
    assert session.array(X).numpy()[1] == 1
    del session
    lab.farm.request(lab.key, wait=120).close()


def test_a_server_listens_by_itself_under_its_own_limit_of_time():
    with (
        farms.Daemon("serve", "--listen", "localhost:0", "--max-seconds", 1.5) as server,
        tw.rpc.connect(server.address, token=farms.TOKEN, call_timeout=1000) as session,
        pytest.raises(RPCError, match=r"still running after 1\.5 s"),
    ):
        session.load_module(built(HANG))(X, X.copy())
