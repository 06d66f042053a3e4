"""Tuning whole models. Searches end after a number of rounds, so no test depends on the clock."""

import math
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.driver.networks import (
    assert_runs_like_the_reference,
    cnn,
    dense,
    resized,
    transformer,
)
from tests.graph.models import Net
from tests.helpers import assert_same_output
from tests.rpc.programs import SEGFAULT
from tilewright import te
from tilewright.driver import finals
from tilewright.errors import ArgumentError
from tilewright.rpc.messages import Failed, Profiles
from tilewright.script import from_source


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.setattr(finals, "PROFILE_SHARE", 0)
    monkeypatch.setattr(finals, "MAX_CHALLENGERS", 2)

    def tune(model, budget=600, **options):
        return tw.tune(model, budget=budget, database=tune.database, search=one_round, **options)

    tune.database = tmp_path / "tuning.db"
    return tune


def one_round(space):
    yield space.sample(8)[:3]


def tuned_flags(compiled):
    return {step.origin == "tuned" for step in compiled.info.steps}


def rig_finals(monkeypatch, answer):
    """Let `answer` rewrite what the device says about the builds."""
    profile = finals.Finals._profile_on
    monkeypatch.setattr(finals.Finals, "_profile_on", lambda *args: answer(profile(*args)))


def last_build_wins(reply):
    return Profiles((*reply.steps[:-1], (1e-12,) * len(reply.steps[0])))


@pytest.mark.parametrize(
    ("network", "symbolic", "sizes"),
    [(cnn, False, [(2,)]), (transformer, True, [(1, 1), (3, 19)])],
)
def test_compile_uses_every_tuned_kernel(tune, monkeypatch, network, symbolic, sizes):
    rig_finals(monkeypatch, last_build_wins)
    model, feeds = network(symbolic)
    result = tune(model, typical={"input0": feeds["input0"].shape})
    assert result.problems == ()
    assert result.trials > result.kernels
    assert result.tuned_ms < result.untuned_ms
    compiled = tw.compile(model, database=tune.database)
    assert tuned_flags(compiled) == {True}
    assert compiled.info.code != tw.compile(model).info.code
    for leading in sizes:
        assert_runs_like_the_reference(compiled, model, resized(feeds, *leading))


def test_constants_that_are_sliced_or_shared_survive_repacking(tune, monkeypatch):
    rig_finals(monkeypatch, last_build_wins)
    net = Net()
    weights, x = net.constant(net.random(24, 70)), net.input((9, 24))
    whole = net.MatMul(x, weights)
    part = net.Slice(net.MatMul(net.Tanh(x), weights), [3], [44], [1])
    model = net.model(whole, part, net.Gather(weights, net.input(np.array([2, 5]))))
    assert tune(model).problems == ()
    assert_runs_like_the_reference(tw.compile(model, database=tune.database), model, net.feeds)


def test_winners_that_lose_when_they_are_timed_afresh_are_not_used(tune, monkeypatch):
    def slow_champion(reply):
        return Profiles((reply.steps[0], (1.0,) * len(reply.steps[0])))

    answers = iter([last_build_wins, slow_champion])
    rig_finals(monkeypatch, lambda reply: next(answers)(reply))
    model, _ = dense(37)
    result = tune(model)
    assert result.tuned_ms == result.untuned_ms
    assert tw.compile(model, database=tune.database).info.code == tw.compile(model).info.code


def test_kernels_that_were_never_measured_are_not_tuned(tune):
    model, _ = dense()
    result = tune(model, budget=1e-3)
    assert result.problems == ("the run ended before 1 of 1 kernels were measured",)
    assert tuned_flags(tw.compile(model, database=tune.database)) == {False}


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (lambda r: Profiles((r.steps[0], *[None] * len(r.steps[1:]))), "gave other outputs"),
        (lambda r: Failed("crash", "") if len(r.steps) > 1 else r, "the defaults stay"),
    ],
)
def test_schedules_that_go_wrong_in_the_model_are_not_used(tune, monkeypatch, answer, problem):
    rig_finals(monkeypatch, answer)
    model, _ = dense(37)
    assert problem in str(tune(model))
    assert tw.compile(model, database=tune.database).info.code == tw.compile(model).info.code


@pytest.mark.parametrize(("offset", "problems"), [(3, 0), (9, 1)])
def test_a_model_that_refuses_made_up_inputs_keeps_its_tuning(tune, offset, problems):
    net = Net()
    ids = net.input(np.full(5, -offset))
    rows = net.Gather(net.random(4, 16), net.Add(ids, np.array(offset)))
    model = net.model(rows, net.MatMul(net.input((20, 16)), net.random(16, 40)))
    result = tune(model)
    assert sum("made-up inputs" in line for line in result.problems) == problems
    compiled = tw.compile(model, database=tune.database)
    assert True in tuned_flags(compiled)
    assert_runs_like_the_reference(compiled, model, net.feeds)


def test_a_function_gives_a_schedule(tune):
    n, k = te.var("n"), te.reduce_axis((0, 12), "k")
    a, b = te.placeholder((n, 12), name="a"), te.placeholder((12, 20), name="b")
    c = te.compute((n, 20), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    func = te.create_prim_func([a, b, c])
    sch = tune(func, typical={"n": 30})
    assert sch.trace.steps
    assert_same_output(func, sch.func, {"n": 7})
    for typical in ({"m": 3}, {"n": "many"}):
        with pytest.raises(ArgumentError):
            tune(func, typical=typical)


def test_a_function_that_always_crashes_is_warned_about(tune):
    with pytest.warns(UserWarning, match="no schedule worked"):
        assert isinstance(tune(replace(from_source(SEGFAULT), name="crash")), tw.Schedule)


@pytest.mark.parametrize("budget", [0, -1, math.inf, math.nan, "2m"])
def test_bad_budgets(budget):
    with pytest.raises(ArgumentError, match="budget"):
        tw.tune(dense()[0], budget=budget)
