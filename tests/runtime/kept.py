"""The modules that are kept for each format: `python -m tests.runtime.kept` writes the newest's.

Once a format is released its files must never be written again, only read.
"""

from pathlib import Path

import numpy as np

import tilewright as tw
from tests.runtime.stateful import TOTAL, accumulator
from tilewright.runtime.manifest import FORMAT

FOLDER = Path(__file__).parent / "data"

if __name__ == "__main__":
    start = {"total": np.float32([10, 20, 30])}
    for target in ("x86-64-v2", "aarch64"):
        model = tw.compile(accumulator(), target=target, state=TOTAL, initial_state=start)
        model.save(FOLDER / f"format{FORMAT}-{model.manifest.target.architecture}.twm")
