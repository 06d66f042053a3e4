"""Every case of ONNX's node tests passes, or is refused by name as `refusals.txt` expects.

The three cases whose expected numbers we dispute have tests of their own.
"""

import re
from dataclasses import replace

import pytest

import tilewright as tw
from tests.graph.models import reference
from tests.relay_import.node_suite import cases, refusals, run_case

# Where the true result is 0, these expect the 1.9e-7 that NumPy's float32 transform leaves.
NOISY = ["test_dft_inverse", "test_dft_inverse_opset19"]
# This one's divisor counts cells past the padding, which ONNX Runtime's does not.
OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.mark.parametrize("name", sorted(cases().keys() - {*NOISY, OVERHANG}))
def test_node(name):
    if name in refusals():
        with pytest.raises(tw.Error, match=re.escape(refusals()[name])):
            run_case(cases()[name])
    else:
        run_case(cases()[name])


@pytest.mark.parametrize("name", NOISY)
def test_where_the_expected_numbers_are_noise(name):
    run_case(replace(cases()[name], atol=1e-6))


def test_an_overhanging_average_is_onnx_runtime_s():
    case = cases()[OVERHANG]
    inputs = case.data_sets[0][0]
    run_case(replace(case, data_sets=[(inputs, reference(case.model, {"x": inputs[0]}))]))


def test_every_refusal_names_a_case():
    assert refusals().keys() <= cases().keys()
