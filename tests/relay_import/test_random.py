"""The random operators, by their distributions. Each bound is over six standard errors wide."""

import numpy as np
import pytest
from onnx import TensorProto

import tilewright as tw
from tests.graph.models import Net

COUNT = 100_000
ZEROS = np.zeros(COUNT, "float32")


def draw(net, *outputs):
    return list(tw.compile(net.model(*outputs)).run(net.feeds).values())


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE])
def test_uniform_and_normal(dtype):
    net = Net()
    x = net.input(ZEROS, ["n"])
    unit, flat, bell = (
        result.astype("float64")
        for result in draw(
            net,
            net.RandomUniformLike(x, dtype=dtype, seed=1.0),
            net.RandomUniform(shape=[COUNT], dtype=dtype, low=-1.0, high=3.0, seed=2.0),
            net.RandomNormalLike(x, dtype=dtype, mean=2.0, scale=3.0, seed=3.0),
        )
    )
    assert 0 <= unit.min() < unit.max() < 1
    np.testing.assert_allclose(np.quantile(flat, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.04)
    shares = [np.mean(bell < 2 + 3 * z) for z in (-2, -1, 0, 1, 2)]
    np.testing.assert_allclose(shares, [0.0228, 0.1587, 0.5, 0.8413, 0.9772], atol=0.01)
    pairs = np.corrcoef([unit[1:], unit[:-1], flat[1:], bell[1:], bell[:-1]])
    np.testing.assert_allclose(pairs, np.eye(5), atol=0.02)


def test_only_a_seed_repeats_the_numbers():
    net = Net()
    seeded = net.RandomNormalLike(net.input(ZEROS[:9], ["n"]), seed=5.0)
    folded = net.RandomNormal(shape=[9], seed=5.0)
    model = tw.compile(net.model(seeded, folded, *(net.RandomNormal(shape=[9]) for _ in range(2))))
    first, second = (list(model.run(net.feeds).values()) for _ in range(2))
    np.testing.assert_array_equal(first[0], second[0])
    np.testing.assert_allclose(first[0], first[1], atol=1e-5)
    assert len({x.tobytes() for x in [*first[2:], *second[2:]]}) == 4


def test_choices():
    net = Net()
    chances = np.float32([0.1, 0, 0.6, 0.3])
    with np.errstate(divide="ignore"):
        logits = net.input(np.log(chances[None]) + 7)
    coins, classes = draw(
        net,
        net.Bernoulli(net.input(np.tile(chances, (COUNT, 1))), seed=1.0),
        net.Multinomial(logits, sample_size=COUNT, seed=2.0),
    )
    np.testing.assert_allclose(coins.mean(0), chances, atol=0.01)
    np.testing.assert_allclose(np.bincount(classes[0]) / COUNT, chances, atol=0.01)
    assert classes.dtype == "int32"


@pytest.mark.parametrize("training", [False, True])
def test_dropout_told_at_run_time(training):
    net = Net()
    y, kept = draw(net, *net.Dropout(net.input(ZEROS + 3), 0.25, net.input(training), outputs=2))
    assert kept.mean() == pytest.approx(0.75 if training else 1, abs=0.01)
    np.testing.assert_array_equal(y, kept * (4 if training else 3))


def test_tuning_can_compare_the_builds_of_a_random_model(tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.RandomNormalLike(net.input((16, 16))), net.random(16, 16)))
    options = {"database": tmp_path / "records.db", "threads": 1}
    assert not tw.tune(model, budget=600, trials=6, progress=False, **options).problems
    compiled = tw.compile(model, **options)
    first, second = (compiled.run(net.feeds).popitem()[1] for _ in range(2))
    assert not np.array_equal(first, second)
