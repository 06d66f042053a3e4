import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.graph.models import Net, assert_close
from tests.runtime.stateful import (
    CACHE,
    TOTAL,
    VOCABULARY,
    accumulator,
    decoded,
    decoder,
    prompts,
    renamed,
)
from tilewright.errors import ArgumentError, Error, ExecutionError

X = np.float32([1, 2, 4])


@pytest.fixture(scope="module")
def compiled_decoder():
    return tw.compile(decoder(), state=CACHE)


@pytest.fixture
def model(compiled_decoder):
    return compiled_decoder.instance()


def logits(model, *inputs):
    return [model.run({"ids": ids})["logits"] for ids in inputs]


def add(model, x=X, index=0):
    return model.run({"x": x, "index": np.array([index])})["y"].item()


def test_a_cache_as_state_gives_what_an_explicit_one_does(model, tmp_path):
    inputs = prompts(5, 1, 1, 0, 3, *[1] * 20)
    expected, cache = decoded(inputs)
    model.save(tmp_path / "decoder.twm")
    for instance in (model, tw.load(tmp_path / "decoder.twm")):
        assert_close(logits(instance, *inputs), expected, 1e-4)
        assert_close(instance.state.read().values(), cache.values(), 1e-4)
    assert [p.name for p in (*model.info.inputs, *model.info.outputs)] == ["ids", "logits"]


def test_the_graph_loads_and_stores_explicitly(model):
    graph = tw.stored_ir(model).graph
    assert all(part in graph for part in ('= load("keys")', 'store("values", ', ".append("))


def test_a_growing_cache_moves_only_when_it_has_doubled(model):
    places = []
    for ids in prompts(*[1] * 100):
        logits(model, ids)
        places.append(model.state._globals["keys"].value.ctypes.data)
    assert np.count_nonzero(np.diff(places)) <= np.log2(100)


def test_instances_have_their_own_state_which_can_be_reset_and_restored(model):
    first, second, third = prompts(4, 1, 2)
    blank = model.state.read()
    assert blank["keys"].shape == (0, 2, 0, 8)
    logits(model, first)
    snapshot, other = model.state.read(), model.instance()
    expected = logits(model, second, third)
    assert_close(logits(other, second), decoded([second])[0], 1e-4)
    other.state.restore(snapshot)
    snapshot["keys"][:] = np.nan
    np.testing.assert_equal(logits(other, second, third), expected)
    for start_again in (model.state.reset, lambda: model.state.restore(blank)):
        start_again()
        assert_close(logits(model, third[:1]), decoded([third[:1]])[0], 1e-4)


def test_a_failed_call_leaves_a_cache_unchanged(model):
    inputs = prompts(3, 1, 1)
    logits(model, inputs[0])
    for wrong in (np.full((2, 1), VOCABULARY), np.zeros((3, 1), "int64"), np.zeros((2, 1))):
        with pytest.raises(Error):
            logits(model, wrong)
    with pytest.raises(ArgumentError, match="logits has shape"):
        model.run({"ids": inputs[1]}, {"logits": np.empty((2, 1, 1), "float32")})
    with pytest.raises(ArgumentError, match="'keys' is not an input"):
        model.run({"ids": inputs[1], "keys": np.empty((2, 2, 0, 8), "float32")})
    assert len(model.profile({"ids": inputs[2]})) == len(model.work({"ids": inputs[2]}))
    assert_close(logits(model, *inputs[1:]), decoded(inputs)[0][1:], 1e-4)


@pytest.mark.parametrize("dims", [(3,), ("n",)])
def test_a_failure_after_the_store_leaves_the_old_value(dims):
    model = tw.compile(accumulator(dims), state=TOTAL)
    assert [add(model), add(model)] == [1, 5]
    with pytest.raises(ExecutionError):
        add(model, index=3)
    assert model.state.read()["total"].tolist() == [5, 4, 5]
    assert add(model, index=2) == 9


def test_initial_values_come_from_the_caller_or_the_file(tmp_path):
    start, with_default = np.float32([10, 20, 30]), accumulator()
    with_default.graph.initializer.append(numpy_helper.from_array(start, "total"))
    tw.compile(accumulator(), state=TOTAL, initial_state={"total": start}).save(tmp_path / "a.twm")
    for model in (tw.load(tmp_path / "a.twm"), tw.compile(with_default, state=TOTAL)):
        assert [add(model), add(model)] == [31, 15]
        model.state.reset()
        assert model.state.read()["total"].tolist() == start.tolist()


def test_materializing_finds_a_damaged_initial_value(tmp_path):
    start, path = np.float32([10, 20, 30]), tmp_path / "a.twm"
    tw.compile(accumulator(), state=TOTAL, initial_state={"total": start}).save(path)
    path.write_bytes(path.read_bytes().replace(start.tobytes(), (-start).tobytes()))
    with pytest.raises(Error, match="does not match its checksum"):
        tw.load(path).materialize()


def test_functions_share_globals_and_constants(tmp_path):
    functions = {"prefill": decoder(cached=False), "decode": decoder()}
    model = tw.compile(functions, {"decode": {"ids": (2, 1)}}, state=CACHE)
    inputs = prompts(6, 1, 1)
    for _ in range(2):  # a prefill replaces the cache
        actual = logits(model["prefill"], inputs[0]) + logits(model["decode"], *inputs[1:])
        assert_close(actual, decoded(inputs)[0], 1e-4)
    prefill, decode = (set(info.constants) for info in model.manifest.functions.values())
    assert prefill & decode
    model.extract("decode", tmp_path / "decode.twm")
    assert_close(logits(tw.load(tmp_path / "decode.twm"), inputs[1]), decoded(inputs[1:2])[0], 1e-4)


def test_globals_may_trade_places_and_be_scalars():
    net = Net()
    a, b = (net.input(np.int64(0)) for _ in range(2))
    total, previous, y = net.Add(a, b), net.Identity(b), net.Identity(a)
    fibonacci = renamed(net.model(y, total, previous), a=a, b=b, y=y, total=total, last=previous)
    state = {"a": "last", "b": "total"}
    model = tw.compile(fibonacci, state=state, initial_state={"b": np.int64(1)})
    assert [model.run({})["y"].item() for _ in range(8)] == [0, 1, 1, 2, 3, 5, 8, 13]


def test_calls_from_several_threads_take_turns_and_futures_keep_their_order(model):
    counter = tw.compile(accumulator(), state=TOTAL)
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda _: add(counter, np.ones(3, "float32")), range(200))
    assert sorted(totals) == list(range(1, 201))
    inputs = prompts(2, *[1] * 10)
    futures = [model.run_async({"ids": ids}) for ids in inputs]
    assert_close([future.result()["logits"] for future in futures], decoded(inputs)[0], 1e-4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_call_goes_on_from_the_last_state():
    model, inputs = tw.compile(accumulator(), state=TOTAL), {"x": X, "index": np.array([0])}
    model.run_async(inputs).result()
    with model.state.lock:
        if (child := os.fork()) == 0:
            try:
                os._exit(int(model.run_async(inputs).result(timeout=60)["y"].item()))
            finally:
                os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5


def test_the_size_of_a_store_may_be_data():
    net = Net()
    x, seen = net.input(X, ["n"]), net.input(X, ["seen"])
    both = net.Concat(seen, x, axis=0)
    kept = net.Compress(both, net.Greater(both, 1.5))
    y = net.ReduceSum(both)
    source = renamed(net.model(y, kept), x=x, seen=seen, y=y, kept=kept)
    model = tw.compile(source, state={"seen": "kept"})
    assert [model.run({"x": X})["y"].item() for _ in range(3)] == [7, 13, 19]
    assert model.state.read()["seen"].tolist() == [2, 4] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"sum": "summed"}}, "'sum' is not an input"),
        ({"state": {"total": "sum"}}, "'sum' is not an output"),
        ({"state": {"index": "summed"}}, "cannot also be"),
        ({"state": {"total": "y"}}, "fixed extent 3"),
        ({"state": {"total": "summed", "x": "summed"}}, "two states"),
        ({"state": ["total"]}, "dict"),
        ({"state": TOTAL, "initial_state": {"x": X}}, "'x' is not"),
        ({"state": TOTAL, "initial_state": {"total": X[:2]}}, r"shape \(3\)"),
    ],
)
def test_wrong_declarations(options, message):
    with pytest.raises(Error, match=message):
        tw.compile(accumulator(), **options)


def test_a_wrong_state_is_not_restored_even_in_part(model):
    logits(model, *prompts(2))
    before = model.state.read()
    for wrong in ({"other": X}, {"values": X}, {"values": before["values"].astype("float64")}):
        with pytest.raises(ArgumentError):
            model.state.restore({"keys": before["keys"] * 2} | wrong)
    np.testing.assert_equal(model.state.read(), before)
