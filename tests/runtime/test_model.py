import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.driver.networks import assert_runs_like_the_reference, dense, resized, transformer
from tests.runtime.quotas import QUOTAS, write_groups
from tilewright.errors import ArgumentError, ExecutionError
from tilewright.runtime import threads

MODEL, FEEDS = dense()
X = FEEDS["input0"]


@pytest.fixture(scope="module")
def compiled():
    return tw.compile(MODEL, threads=2)


def result(compiled, x):
    (y,) = compiled.run({"input0": x}).values()
    return y


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'input0' is missing"),
        ({"input0": X, "y": X}, "'y' is not an input"),
        ({"input0": X[:, :5]}, r"shape \(rows, 48\), not \(37, 5\)"),
        ({"input0": X[0]}, "must have shape"),
        ({"input0": X.astype("float64")}, "float32, not float64"),
        ({"input0": X.astype(">f4")}, "must have dtype"),
        ({"input0": X.tolist()}, "not list"),
        ([X], "dict"),
    ],
)
def test_wrong_inputs(compiled, inputs, message):
    with pytest.raises(ArgumentError, match=message):
        compiled.run(inputs)


def test_a_token_past_the_vocabulary_is_an_error_and_the_model_goes_on():
    model, feeds = transformer()
    compiled = tw.compile(model)
    for token in (50, -51, 2**62):
        with pytest.raises(ExecutionError):
            compiled.run({"input0": np.full((2, 7), token)})
    assert_runs_like_the_reference(compiled, model, feeds)


def test_any_strides_and_alignment(compiled):
    unaligned = np.frombuffer(b"." + X.tobytes(), "float32", offset=1).reshape(X.shape)
    for x in (X[::-2], np.asfortranarray(X), np.broadcast_to(X[0], X.shape), unaligned):
        np.testing.assert_array_equal(result(compiled, x), result(compiled, x.copy()))
    assert result(compiled, X[:0]).shape == (0, 40)


def test_threads_at_once_get_outputs_of_their_own():
    model, feeds = transformer(symbolic=True)
    compiled = tw.compile(model, threads=2)
    inputs = [resized(feeds, 2, tokens)["input0"] for tokens in range(1, 40)]
    expected = [result(compiled, x).copy() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: result(compiled, x), inputs * 3))
    for got, want in zip(actual, expected * 3, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_run(compiled):
    x = np.tile(X, (20, 1))
    expected = result(compiled, x)
    if (child := os.fork()) == 0:
        try:
            os._exit(int(not np.array_equal(result(compiled, x), expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("files", "count"), QUOTAS)
def test_the_default_thread_count_respects_quotas(tmp_path, monkeypatch, files, count):
    write_groups(tmp_path, files)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(threads, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert threads.thread_count() == count
