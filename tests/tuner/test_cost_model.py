from types import SimpleNamespace

import numpy as np

from tilewright.tuner.cost_model import MAX_SAMPLES, TreeRanker
from tilewright.tuner.features import LIKELIHOOD, WIDTH


def points(rng, digest, count, scale=1.0):
    """Stand-ins for candidates and for their records."""
    rows = np.zeros((count, WIDTH))
    rows[:, 1:7] = rng.random((count, 6))
    times = (1 + 4 * (rows[:, 1] - 0.5) ** 2 + rows[:, 4]) * scale
    return [
        SimpleNamespace(digest=digest, run="", features=list(row), seconds=seconds)
        for row, seconds in zip(rows, times, strict=True)
    ]


def agreement(model, unseen):
    return -np.corrcoef(model.scores(unseen), [point.seconds for point in unseen])[0, 1]


def test_at_first_the_space_is_believed():
    unseen = points(np.random.default_rng(0), "a", 3)
    for point, likelihood in zip(unseen, (-1, 0, -2), strict=True):
        point.features[LIKELIHOOD] = likelihood
    assert list(np.argsort(TreeRanker().scores(unseen))) == [2, 0, 1]
    assert TreeRanker().scores([]) == []


def test_a_ranking_carries_over_from_kernels_of_any_scale():
    rng, model = np.random.default_rng(0), TreeRanker()
    failure = SimpleNamespace(digest="broken", run="", features=[0] * WIDTH, seconds=None)
    for record in (*points(rng, "small", 80, 1e-6), *points(rng, "large", 80, 1e-1), failure):
        model.learn(record)
    assert agreement(model, points(rng, "new", 60)) > 0.8


def test_a_kernel_of_its_own_kind_is_learned_and_old_samples_go():
    rng, model = np.random.default_rng(0), TreeRanker()
    for record in points(rng, "only", MAX_SAMPLES + 10):
        model.learn(record)
    assert agreement(model, points(rng, "only", 60)) > 0.8
    assert len(model._samples) == MAX_SAMPLES
