"""Every case of ONNX's node tests passes, or is refused by name as `refusals.txt` expects."""

import re

import pytest

import tilewright as tw
from tests.relay_import.node_suite import cases, refusals, run_case


@pytest.mark.parametrize("name", sorted(cases()))
def test_node(name):
    if name in refusals():
        with pytest.raises(tw.Error, match=re.escape(refusals()[name])):
            run_case(cases()[name])
    else:
        run_case(cases()[name])


def test_every_refusal_names_a_case():
    assert refusals().keys() <= cases().keys()
