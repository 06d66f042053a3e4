"""Index arithmetic wraps in compiled code as in the interpreter, and never leaves a buffer."""

import numpy as np
import onnx.parser
import pytest

import tilewright as tw
from tests.helpers import parse
from tilewright import tir
from tilewright.errors import ArgumentError, ExecutionError
from tilewright.lower import lower_func
from tilewright.target import host

TOP = 2**63
FAR = [2**62, 2**62 - 1, 2**62 + 3, 2**61 + 5, TOP - 1, TOP - 3, -TOP, 2 - TOP, -(2**62) + 1]
BUFFERS = 'A: T.Buffer(("n",), "int64"), B: T.Buffer((16,), "int64")'
BODIES = {
    "multiple": ["B[0] = A[k * 4]"],
    "sum": ["for i in T.vectorized(8):", "    B[i] = A[k + i]"],
    "square": ["B[k * k] = 1"],
    "guarded": ["if k >= 0 and k * 4 < A.shape[0]:", "    B[0] = A[k * 4]"],
    "otherwise": ["if k >= A.shape[0] or k < 0:", "    B[0] = -1", "else:", "    B[0] = A[k]"],
    "window": [
        "for i in T.vectorized(16):",
        "    B[i] = A[k + i] if k >= 0 and k + i < A.shape[0] else -1",
    ],
    "limit": ["for i in range(16):", "    if i <= k:", "        B[i] = A[i]"],
    "clamped": ["B[0] = A[T.min(T.max(k, 0) * 2, 15)]"],
    "quotient": ["B[0] = A[k * 4 // 4 % 7] + (k + 2) // 3 // 5"],
    "hash": ["for i in range(16):", "    B[i] = A[(k + i) * 6364136223846793005 % 15]"],
    "extent": ["for i in range(T.min(k * 4, 16)):", "    B[i] = A[i]"],
    "temporary": [
        "C = T.alloc_buffer((k * 4 % 32,), 'int64')",
        "for i in range(4):",
        "    C[i] = A[i]",
        "B[0] = C[3]",
    ],
    "short temporary": [
        "if k >= 1 and k < 13:",
        "    B[1] = k",
        "    C = T.alloc_buffer((B[1],), 'int64')",
        "    C[B[1] - 1] = 5",
        "    B[0] = C[B[1] - 1]",
    ],
    "temporary whose size is overwritten": [
        "B[1] = k % 8 + 1",
        "C = T.alloc_buffer((B[1],), 'int64')",
        "C[0] = 7",
        "B[1] = 9 - B[1]",
        "C[3] = 5",
        "B[0] = C[0] + C[3]",
    ],
}


def outcome(run, *arguments):
    """What `run` leaves in its last argument, or None if it stops."""
    result = np.zeros(16, "int64")
    try:
        run(*arguments, np.arange(100, 116), result)
    except ExecutionError:
        return None
    return result.tolist()


@pytest.mark.parametrize("source", ["parameter", "memory"])
@pytest.mark.parametrize("name", BODIES)
def test_compiled_code_does_as_the_interpreter(name, source):
    if source == "parameter":
        func = parse(f"k: T.int64, {BUFFERS}", *BODIES[name])
    else:
        inner = (f"    {line}" for line in BODIES[name])
        func = parse(
            f'K: T.Buffer((1,), "int64"), {BUFFERS}', "for j in range(1):", "    k = K[j]", *inner
        )
    built = tw.build(func, quick=source == "memory")
    for k in [0, 1, 3, 12, -1, *FAR]:
        given = k if source == "parameter" else np.array([k])
        assert outcome(built, given) == outcome(lambda *x: tir.interpret(func, *x), given), k


@pytest.mark.parametrize("index", ["T.int64(k) * k * k", "i * 4611686018427387905", "k << 40"])
def test_narrow_values_and_counters_may_overflow_too(index):
    func = parse(
        f"k: T.int32, {BUFFERS}", "for i in range(3):", f"    B[i] = A[T.int64(k) * i * ({index})]"
    )
    built = tw.build(func)
    for k in [0, 1, 2, 2**21, 2**31 - 1, -(2**31)]:
        assert outcome(built, k) == outcome(lambda *x: tir.interpret(func, *x), k), k


def test_ordinary_values_run_the_loops_that_no_guard_would_have_changed():
    func = parse(f"k: T.int64, {BUFFERS}", *BODIES["window"])
    choice = tw.lower(func)["main"].body
    assert "uint64" in choice.otherwise.script()
    tir.assert_structural_equal(choice.body, lower_func(func, host()).body)


def test_sizes_that_no_memory_vouches_for_are_refused():
    func = parse(
        'A: T.Buffer(("z", "n"), "int8"), B: T.Buffer(("m",), "int8")',
        "B[A.shape[1] * A.shape[1]] = 1",
    )
    built, cells = tw.build(func), np.zeros(5, "int8")
    built(np.empty((0, 2), "int8"), cells)
    assert cells[4] == 1
    with pytest.raises(ExecutionError, match="would overflow"):
        built(np.empty((0, 3 * 2**30), "int8"), cells)
    with pytest.raises(ArgumentError, match="too large"):
        built(np.empty((0, 2**62), "int8"), cells)


def test_an_operator_of_a_model_is_guarded_too():
    func = parse(
        'K: T.Buffer((1,), "int64"), A: T.Buffer(("n",), "float32"), B: T.Buffer((1,), "float32")',
        "k = K[0]",
        "B[0] = A[k * 4]",
    )
    header = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]>'
    text = f"{header} net (int64[1] k, float[n] x) => (y) {{ y = my.Pick(k, x) }}"
    tw.register_operator("my.Pick", func)
    try:
        model, x = tw.compile(onnx.parser.parse_model(text)), np.arange(9, dtype="float32")
    finally:
        tw.unregister_operator("my.Pick")
    assert model.run({"k": np.array([2]), "x": x})["y"] == 8
    with pytest.raises(ExecutionError, match="out of range"):
        model.run({"k": np.array([2**61 + 2**40]), "x": x})


@pytest.mark.parametrize("size", ["k", "T.min(k, 16)", "T.min(K[0], 16)"])
def test_a_value_of_any_size_may_size_a_gpu_threads_temporary(size):
    func = parse(
        f'k: T.int64, K: T.Buffer((2,), "int64"), {BUFFERS}',
        "for t in T.thread_binding(16, thread='threadIdx.x'):",
        f"    C = T.alloc_buffer(({size},), 'int64', scope='local')",
        f"    for i in range({size}):",
        "        C[i] = A[i]",
        "    B[t] = C[K[1]]",
    )
    assert ".entry" in tw.build(func, "cuda-sm_90").get_source("asm")


def test_a_limit_on_a_hidden_extent_still_bounds_its_loop():
    func = parse(
        f"k: T.int64, {BUFFERS}",
        "for t in T.thread_binding(1, thread='threadIdx.x'):",
        "    for i in range(T.min(k, 16)):",
        "        B[i] = i",
    )
    text = tw.lower(func, "cuda-sm_90")["main"].script()
    assert "uint64" in text and "require" not in text
