from collections import Counter

from tests.gpu.fuzz import check


def test_lowered_random_schedules_have_no_races_and_keep_their_meaning():
    seen = Counter(feature for seed in range(160) for feature in check(seed))
    wanted = ["barriers", "several kernels", "reductions across threads", "vectors", "pipelines"]
    assert all(seen[feature] >= 2 for feature in wanted), seen
    assert seen["refused"] < seen["threads"] / 4


def test_random_schedules_on_a_device(target):
    seen = Counter(feature for seed in range(1000, 1020) for feature in check(seed, target))
    assert seen["barriers"]
