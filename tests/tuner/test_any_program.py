"""The space of a hand-written program: every point builds, and computes what the program does."""

import random
from functools import partial

import pytest

import tilewright as tw
from tests.helpers import assert_same_arrays, outputs_of, random_arguments
from tests.schedule.programs import random_program
from tests.tuner.kernels import task_of
from tests.tuner.loose import loose_program
from tilewright.tuner.candidates import derive


def check(make, seed):
    func = make(random.Random(seed))
    kernel, arguments = task_of(func, threads=2).default, random_arguments(func)
    expected = outputs_of(partial(tw.tir.interpret, func), arguments)
    sch = kernel.replay(derive(kernel, {}, seed).trace)
    assert_same_arrays(outputs_of(tw.build(sch.mod), arguments), expected, 1e-4)


@pytest.mark.parametrize("first", range(0, 90, 30))
@pytest.mark.parametrize("make", [random_program, loose_program])
def test_random_programs(make, first):
    for seed in range(first, first + 30):
        check(make, seed)
