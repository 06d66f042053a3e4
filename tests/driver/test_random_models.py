"""The first of the random models. `python -m tests.driver.fuzz` runs any number."""

import pytest

from tests.driver.fuzz import check


@pytest.mark.parametrize("seed", range(100))
def test_a_random_model_matches_onnx_runtime(seed):
    check(seed)
