import pytest

from tests.driver.networks import cnn
from tests.tuner.spaces import KINDS, check_space
from tilewright.driver.workload import load_workload
from tilewright.target import host
from tilewright.tuner import candidates


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_points_of_a_space_compute_what_the_kernel_does(kind, seed):
    check_space(kind, seed)


def test_features_tell_schedules_apart_with_no_lowering(monkeypatch):
    kernel = load_workload(cnn()[0], None, host(), 2).tasks[0].kernels[0]
    monkeypatch.delattr(candidates, "lower_func")
    rows = [candidates.derive(kernel, {}, seed).features for seed in range(6)]
    assert len(set(map(tuple, rows))) > 1
