"""Users' passes, instruments and the options of `PassContext`."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import tir, transform
from tilewright.errors import ArgumentError, ProgramError
from tilewright.lower import PASSES
from tilewright.script import tir as T

NAMES = [step.name for step in PASSES]


@T.prim_func
def increment(A: T.Buffer((4,))):
    for i in T.vectorized(4):
        with T.block("A"):
            vi = T.axis.remap("S", [i])
            A[vi] = A[vi] + 1.0


def adding(*passes):
    return tw.PassContext(config={"tir.add_lower_pass": list(passes)})


def test_users_passes_run_by_phase_and_then_in_the_order_given():
    seen = []

    def spy(label):
        def run(func):
            seen.append((label, "T.block" in func.script(), "T.vectorized" in func.script()))
            return func

        return run

    with adding((9, spy("e")), (2, spy("d")), (1, spy("b")), (0, spy("a")), (1, spy("c"))):
        tw.lower(increment)
    assert seen == [
        ("a", True, True),
        ("b", False, True),
        ("c", False, True),
        ("d", False, False),
        ("e", False, False),
    ]


@pytest.mark.parametrize("phase", range(4))
def test_a_users_pass_changes_what_is_built_inside_its_context_only(phase):
    def five_for_one(func):
        one, five = T.float32(1), T.float32(5)
        return func.with_body(tir.rewrite_expressions(func.body, lambda e: five if e is one else e))

    a = np.zeros(4, "float32")
    with adding((phase, five_for_one)):
        tw.build(increment)(a)
        with tw.PassContext(opt_level=3):
            tw.build(increment)(a)
    tw.build(increment)(a)
    assert a.tolist() == [7] * 4


def test_a_faulty_pass_is_named():
    def forgetful(func):
        pass

    def careless(func):
        return func.with_body(func.body.body)

    with adding((1, forgetful)), pytest.raises(ProgramError, match="forgetful must return"):
        tw.lower(increment)
    with adding((1, careless)), pytest.raises(ProgramError, match="careless returned a malformed"):
        tw.lower(increment)


def test_instruments_print_and_time_every_pass(capsys):
    timer = transform.PassTimer()
    with transform.PassContext(instruments=[timer, transform.PrintAfterAll()]):
        lowered = tw.lower(increment)["main"]
    printed = capsys.readouterr().out
    assert [line[8:] for line in printed.splitlines() if line.startswith("# after ")] == NAMES
    assert printed.endswith(f"{lowered.script()}\n")
    assert [line.split()[-1] for line in str(timer).splitlines()] == list(dict.fromkeys(NAMES))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"tir.disable_everything": 1}}, "unknown key 'tir.disable_everything'"),
        ({"config": {"tir.LowerOpaqueBlock": {"preserve": []}}}, "unknown key 'preserve'"),
        ({"config": {"tir.LowerOpaqueBlock": ["key"]}}, "must be a dict"),
        ({"config": {"tir.LowerOpaqueBlock": {"preserved_annotations": "key"}}}, "list of strings"),
        ({"config": {"tir.add_lower_pass": [print]}}, "pairs"),
        ({"config": {"tir.add_lower_pass": [(-1, print)]}}, "pairs"),
        ({"config": []}, "must be a dict"),
        ({"instruments": [transform.PassTimer]}, "instance"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ArgumentError, match=message):
        tw.PassContext(**options)


@pytest.mark.parametrize("name", NAMES)
def test_each_pass_runs_alone_on_a_function_or_a_module(name):
    step = getattr(transform, name)()
    module = step(tw.IRModule({"increment": increment}))
    tir.assert_structural_equal(module["increment"], step(increment))
    a = np.arange(4, dtype="float32")
    tw.build(module)(a)
    assert a.tolist() == [1, 2, 3, 4]


def test_an_unknown_pass_lists_the_known_ones():
    with pytest.raises(AttributeError, match=r"no pass 'Flatten'.*LowerOpaqueBlock"):
        transform.Flatten()
