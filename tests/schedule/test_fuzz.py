"""A short run of the fuzzer. `fuzz.py` says how to make a long one."""

from collections import Counter

from tests.schedule.fuzz import check
from tests.schedule.steps import register_intrinsics
from tilewright.schedule.trace import PRIMITIVES


def test_random_schedules_keep_their_programs_meaning():
    register_intrinsics()
    accepted = Counter()
    for seed in range(1200):
        sch = check(seed, compiled=seed < 300)
        accepted.update(step.primitive for step in sch.trace.steps)
    never_tried = {"work_on", "enter_postproc"}
    assert {name for name in PRIMITIVES if accepted[name] < 5} == never_tried
