"""ONNX's own node tests. `python -m tests.relay_import.node_suite [REGEX]` counts the verdicts."""

import re
import sys
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tilewright as tw
from tilewright import onnx_backend

# These expect NumPy's own random draws, or more digits than their expansions can give.
NOT_COUNTED = r"test_(bernoulli|training_dropout|logsoftmax_small_log_probability.*expanded)"


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):  # making the cases overflows on purpose
        every = load_model_tests(kind="node")
    return {case.name: case for case in every if not re.match(NOT_COUNTED, case.name)}


@cache
def refusals():
    """For each case that must be refused, what the error must name."""
    lines = Path(__file__).with_name("refusals.txt").read_text().splitlines()
    return dict(line.split(maxsplit=1) for line in lines if not line.startswith("#"))


def _arrays(items):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]


def _flat(outputs):
    """ONNX's comparison fails on a scalar within a sequence, so give it the tensors one by one."""
    return [x for item in outputs for x in (item if isinstance(item, list) else [item])]


def run_case(case):
    """Compile once, feed every input at run time, and compare as ONNX's runner does."""
    model = onnx_backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        outputs = model.run(_arrays(inputs))
        Runner.assert_similar_outputs(
            _flat(_arrays(expected)), _flat(outputs), case.rtol, case.atol
        )


def main(pattern=""):
    verdicts = Counter()
    for name, case in cases().items():
        if re.search(pattern, name):
            try:
                run_case(case)
                verdicts["pass"] += 1
            except (tw.Error, AssertionError) as error:
                verdicts[verdict := "refused" if isinstance(error, tw.Error) else "wrong"] += 1
                print(verdict, name, " ".join(str(error).split())[:200])
    print(f"onnx {onnx.__version__}, {verdicts.total()} cases:", dict(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
