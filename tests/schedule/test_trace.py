"""Handles, errors, samplers, and traces that replay."""

import json
import math
import os
import pickle
import subprocess
import sys

import pytest

from tests.helpers import assert_same_ir
from tests.schedule.kernels import any_rows, assert_refused, blur, chain, dense, extents, start
from tilewright import tir
from tilewright.errors import Error, ScheduleError
from tilewright.schedule import Schedule, Trace


def sampled(seed=0, decide=None):
    sch = Schedule(dense(), seed=seed, decide=decide)
    i, j, k = sch.get_loops(block := sch.get_block("C"))
    width = sch.sample_categorical([2, 3], [0.5, 0.5])
    i0, i1 = sch.split(i, sch.sample_perfect_tile(i, 2))
    j0, j1 = sch.split(j, factors=[None, width * 2])
    sch.reorder(i0, j0, k, i1, j1)
    sch.transform_layout(block, "B", lambda k, n: (n // 4, k, n % 4), pad_value=-math.inf)
    sch.reverse_compute_at("D", j0)
    sch.annotate(k, "it's", {"handle": [width, "\n"]})
    cache = sch.cache_read(block, 0, "local")
    sch.compute_at(cache, sch.sample_compute_location(cache))
    return sch


def test_an_error_names_the_step_underlines_the_loop_and_says_what_to_try():
    sch, (_, _, k) = start(dense(), "C")
    with pytest.raises(ScheduleError) as caught:
        sch.vectorize(k)
    lines = str(caught.value).splitlines()
    assert lines[0].startswith("vectorize refused: different iterations of loop k")
    marked = next(number for number, line in enumerate(lines) if line.strip().startswith("^^^"))
    assert lines[marked - 1].strip() == "for k in range(8):"
    assert lines[-1] == "Try: choose a spatial loop, or rfactor the reduction first"
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_handles_follow_their_nodes_until_those_are_gone():
    sch, (i, j, k) = start(dense(), "C")
    block = sch.get_block("C")
    sch.split(j, [None, 4])
    sch.decompose_reduction(block, k)
    assert (sch.get(block).name, sch.get(i).var.name) == ("C_update", "i")
    assert_refused(sch, "stale: loop j", sch.unroll, j)
    assert_refused(sch, "not one of this schedule's loops", sch.unroll, block)
    assert_refused(sch, "not one of this schedule's loops", sch.unroll, start(dense(), "C")[1][0])
    assert_refused(sch, "no block called", sch.get_block, "E")


def test_a_new_block_does_not_revive_the_handle_of_its_namesake():
    sch = Schedule(chain())
    sch.compute_inline(first := sch.cache_read("B", 0, "local"))
    assert sch.get(sch.cache_read("B", 0, "local")).name == "A_local"
    assert_refused(sch, "stale", sch.get_loops, first)


def test_a_copy_is_independent_and_shares_handles():
    sch, (i,) = start(chain(), "B")
    twin = sch.copy()
    twin.split(i, [4, 4])
    assert (extents(sch, "B"), extents(twin, "B")) == ([16], [4, 4])
    assert len(twin.trace.steps) == len(sch.trace.steps) + 1


def test_steps_go_to_the_function_of_their_handles():
    module = tir.IRModule({"first": chain(), "second": blur})
    sch = Schedule(module)
    with pytest.raises(ScheduleError, match="work_on"):
        sch.get_block("B")
    sch.work_on("first")
    sch.compute_inline(sch.get_block("P", func_name="second"))
    sch.split(sch.get_loops("B")[0], [4, 4])
    assert extents(sch, "B") == [4, 4]
    assert "P[" not in sch.mod["second"].script()
    sch.trace.apply_to_schedule(again := Schedule(module))
    assert_same_ir(again.mod, sch.mod)


def test_a_seed_fixes_the_samples():
    assert str(sampled(3).trace) == str(sampled(3).trace)
    assert len({str(sampled(seed).trace) for seed in range(8)}) > 4


def test_decide_sees_every_choice():
    seen = []

    def last(name, options, weights):
        seen.append((list(options), list(weights)))
        return len(options) - 1

    assert extents(sampled(decide=last), "C") == [6, 2, 8, 1, 6]
    assert seen[:2] == [([2, 3], [0.5, 0.5]), ([(1, 6), (2, 3), (3, 2), (6, 1)], [1.0] * 4)]
    assert seen[2][0] == [-2, -1, 0, 1, 2, 3, 4]


def test_samplers_keep_their_limits():
    sch, (_, j, _) = start(dense(columns=48), "C")
    for _ in range(30):
        tiles = [sch.get(factor) for factor in sch.sample_perfect_tile(j, 3, 4)]
        assert math.prod(tiles) == 48 and tiles[-1] <= 4
        tiles = [sch.get(factor) for factor in sch.sample_partitioned_tile(j, 3, 1, 8)]
        assert math.prod(tiles) == 48 and math.prod(tiles[1:]) % 8 == 0
    assert sch.get(sch.sample_categorical(["a", [1, 2]], [1, 0], decision=1)) == [1, 2]
    assert_refused(sch, "not among the 2 options", sch.sample_categorical, [1, 2], [1, 1], 2)
    sch, (i, _, _) = start(any_rows, "C")
    assert [sch.get(factor) for factor in sch.sample_perfect_tile(i, 2)] == [None, 1]


@pytest.mark.parametrize("seed", range(4))
def test_a_trace_replays_from_json_and_from_python(seed):
    sch, names = sampled(seed), {}
    data = json.loads(json.dumps(sch.trace.as_json(), allow_nan=False))
    Trace.from_json(data).apply_to_schedule(from_json := Schedule(dense(), seed=99))
    exec(str(sch.trace), names)
    names["apply_trace"](from_text := Schedule(dense(), seed=99))
    for replayed in (from_json, from_text):
        assert_same_ir(replayed.func, sch.func)
        assert replayed.trace.as_json() == data


def test_a_trace_reads_like_a_script():
    sch, (i,) = start(chain(), "B")
    sch.vectorize(sch.split(i, factors=[None, 4])[1])
    assert str(sch.trace).splitlines() == [
        "def apply_trace(sch):",
        "    (i,) = sch.get_loops('B')",
        "    i_0, i_1 = sch.split(i, factors=[None, 4])",
        "    sch.vectorize(i_1)",
    ]


def test_another_process_replays_to_the_same_function(request):
    sch = sampled()
    code = (
        "import json, sys\n"
        "from tests.schedule.kernels import Schedule, dense, tir\n"
        "from tilewright.schedule import Trace\n"
        "Trace.apply_json_to_schedule(json.load(sys.stdin), sch := Schedule(dense()))\n"
        "print(tir.digest(sch.func))"
    )
    result = subprocess.run(
        [sys.executable, "-c", code],
        input=json.dumps(sch.trace.as_json()),
        env=os.environ | {"PYTHONHASHSEED": "7"},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.strip() == tir.digest(sch.func)


LOOPS = ["get_loops", ["B"], {}, ["i"]]


@pytest.mark.parametrize(
    "data",
    [
        {"steps": []},
        [["get_block"]],
        [["__init__", [], {}, None]],
        [["get_block", ["B"], {"x=print()": 1}, "b"]],
        [["get_block", [], {}, "b"]],
        [["get_block", [["B"]], {}, "b"]],
        [["unroll", [{"handle": "nobody"}], {}, None]],
        [["get_loops", ["B"], {}, ["i", "j"]]],
        [LOOPS, ["split", [{"handle": "i"}, 4], {}, ["a", "b"]]],
        [
            LOOPS,
            ["split", [{"handle": "i"}, [None, {"arithmetic": ["+", "i", 1]}]], {}, ["a", "b"]],
        ],
        [
            [
                "transform_layout",
                ["B", "B", {"index_map": {"inputs": ["i"], "outputs": ["j"]}}],
                {},
                None,
            ]
        ],
        [["transform_layout", ["B", "B", "lambda i: (i,)"], {}, None]],
    ],
)
def test_a_malformed_trace_is_an_error(data):
    with pytest.raises(Error):
        Trace.apply_json_to_schedule(data, Schedule(chain()))
