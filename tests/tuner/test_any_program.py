"""The space of a hand-written program: every point builds, and computes what the program does."""

import random
from functools import partial

import pytest

import tilewright as tw
from tests.helpers import assert_same_arrays, outputs_of, random_arguments
from tests.schedule.programs import random_program
from tilewright.tuner.candidates import derive
from tilewright.tuner.stages import Context
from tilewright.tuner.task import Kernel


def check(seed):
    func = random_program(random.Random(seed))
    kernel = Kernel("direct", func, Context(tw.target.host(), threads=2))
    arguments = random_arguments(func)
    expected = outputs_of(partial(tw.tir.interpret, func), arguments)
    sch = kernel.replay(derive(kernel, {}, seed).trace)
    assert_same_arrays(outputs_of(tw.build(sch.mod), arguments), expected, 1e-4)


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_programs(first):
    for seed in range(first, first + 30):
        check(seed)
