"""The pages on lowering say what is true."""

import re
import runpy
from pathlib import Path

import pytest

from tilewright.lower import PASSES

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["lowering.md", "annotations.md"])
def test_the_example_passes_its_own_assertions(page, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    runpy.run_path(str(tmp_path / "example.py"))


def test_the_table_lists_the_passes_in_order():
    rows = re.findall(r"^\| (\d) \| `(\w+)` \|", (DOCS / "lowering.md").read_text(), re.MULTILINE)
    assert rows == [(str(step.phase), step.name) for step in PASSES]
