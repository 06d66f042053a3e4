"""What becomes of annotations, from the removal of blocks to LLVM."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.helpers import assert_same_ir, assert_same_output, outputs_of, random_arguments
from tilewright import tir, transform
from tilewright.codegen import emit_module
from tilewright.errors import ProgramError
from tilewright.script import from_source
from tilewright.script import tir as T

VALUES = {"number": 3, "real": 0.5, "text": "x", "list": [1, ["a"]], "dict": {"k": [2]}}
lower_blocks = transform.LowerOpaqueBlock()


def annotated(loop=None, block=None, extent=4, kind=T.serial):
    @T.prim_func
    def func(A: T.Buffer((32,))):
        for i in kind(extent, annotations=loop or {}):
            with T.block("A"):
                vi = T.axis.spatial(32, i)
                T.block_attr(block or {})
                A[vi] = A[vi] + 1.0

    return func


def preserving(*keys, **options):
    return tw.PassContext({"tir.LowerOpaqueBlock": {"preserved_annotations": [*keys]}}, **options)


def marks(func):
    """The annotations on all the loops, and the attributes, by key."""
    loops, attrs = (tir.find_all(func.body, kind) for kind in (tir.For, tir.Attr))
    on_loops = {key: value for loop in loops for key, value in loop.annotations.items()}
    return on_loops | {attr.key: attr.value for attr in attrs}


class RoundTrip(transform.Instrument):
    """Checks the program after every pass, and that `keys` are still in it."""

    def __init__(self, original, keys):
        self.original, self.keys = original, keys

    def run_after_pass(self, func, name):
        assert_same_ir(from_source(func.script()), func)
        assert_same_output(self.original, func)
        assert all(f'"{key}"' in func.script() for key in self.keys), name


def test_pragmas_nest_in_key_order_around_their_loop_or_block():
    before = annotated({"pragma_b": "two", "pragma_a": 1}, {"pragma_d": 0.5, "pragma_c": 3})

    @T.prim_func
    def func(A: T.Buffer((32,))):
        with T.attr(0, "pragma_a", 1), T.attr(0, "pragma_b", "two"):
            for i in range(4):
                with T.attr(0, "pragma_c", 3), T.attr(0, "pragma_d", 0.5):
                    A[i] = A[i] + 1.0

    assert_same_ir(lower_blocks(before), func)
    with preserving():
        assert_same_ir(lower_blocks(before), func)
    assert_same_output(before, func)


def test_a_pragma_may_mention_the_axes_of_its_block():
    @T.prim_func
    def before(A: T.Buffer((4,))):
        for i in range(4):
            with T.block("A"):
                vi = T.axis.spatial(4, 3 - i)
                T.block_attr({"pragma_cell": vi * 2})
                A[vi] = 0.0

    @T.prim_func(name="before")
    def after(A: T.Buffer((4,))):
        for i in range(4):
            with T.attr(0, "pragma_cell", (3 - i) * 2):
                A[3 - i] = 0.0

    assert_same_ir(lower_blocks(before), after)


@pytest.mark.parametrize("place", ["loop", "block"])
@pytest.mark.parametrize("value", [[1], {"a": 1}])
def test_a_pragma_of_another_type_is_an_error_that_names_the_key(place, value):
    with pytest.raises(ProgramError, match="pragma_odd"):
        tw.lower(annotated(**{place: {"pragma_odd": value}}))


def test_by_default_loops_keep_their_annotations_and_blocks_lose_theirs():
    @T.prim_func
    def func(A: T.Buffer((32,))):
        for i in T.serial(4, annotations=VALUES):
            A[i] = A[i] + 1.0

    lowered = lower_blocks(annotated(VALUES, {"on_block": 1}))
    assert_same_ir(lowered, func)
    assert marks(lowered) == VALUES


def test_exactly_the_listed_annotations_are_preserved():
    @T.prim_func
    def func(A: T.Buffer((32,))):
        for i in T.serial(4, annotations={"list": [1, ["a"]]}):
            for _ in T.serial(1, annotations={"kept": {"k": 1}}):
                A[i] = A[i] + 1.0

    before = annotated(VALUES, {"kept": {"k": 1}, "dropped": 1})
    with preserving("list", "kept", "unused"):
        assert_same_ir(lower_blocks(before), func)
    with preserving():
        assert marks(lower_blocks(before)) == {}
    assert_same_output(before, func)


@pytest.mark.parametrize("annotations", [{}, {"note": 1}, {"pragma_note": 1}])
def test_a_one_iteration_loop_goes_only_if_it_is_bare(annotations):
    lowered = tw.lower(annotated(annotations, extent=1))["main"]
    assert len(tir.find_all(lowered.body, tir.For)) == len(annotations)
    assert marks(lowered) == annotations


@pytest.mark.parametrize("extent", [1, 4, 19])
@pytest.mark.parametrize("kind", ["serial", "parallel", "vectorized", "unroll"])
def test_kept_annotations_survive_every_pass(kind, extent):
    loop, block = {**VALUES, "pragma_loop": 1}, {"on_block": [7], "pragma_block": "x"}
    func = annotated(loop, block, extent, getattr(T, kind))
    with preserving(*VALUES, "on_block", instruments=[RoundTrip(func, loop | block)]):
        assert marks(tw.lower(func)["main"]) == loop | block
        built = tw.build(func)
    (a,) = arguments = random_arguments(func)
    np.testing.assert_array_equal(outputs_of(built, arguments)[0], a + (np.arange(32) < extent))


@pytest.mark.parametrize("key", ["cell", "pragma_cell"])
@pytest.mark.parametrize("kind", ["vectorized", "unroll"])
def test_an_annotation_may_mention_the_variable_of_a_loop_that_goes(kind, key):
    @T.prim_func
    def func(A: T.Buffer((4,))):
        for i in getattr(T, kind)(4):
            for _ in T.serial(1, annotations={key: i + 1}):
                A[i] = 1.0

    with tw.PassContext(instruments=[RoundTrip(func, [key])]):
        assert key in marks(tw.lower(func)["main"])


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "aarch64"])
def test_every_loop_of_a_ragged_register_tile_keeps_its_annotation(target):
    @T.prim_func
    def func(A: T.Buffer((5, 3)), B: T.Buffer((3, 11)), C: T.Buffer((5, 11))):
        for i, j, k in T.grid(5, 11, 3):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = 0.0
                C[vi, vj] += A[vi, vk] * B[vk, vj]

    sch = tw.Schedule(func)
    i, j, k = sch.get_loops("C")
    (i_tile, row), (j_tile, column) = sch.split(i, [None, 2]), sch.split(j, [None, 8])
    sch.reorder(i_tile, j_tile, k, row, column)
    sch.unroll(row)
    sch.vectorize(column)
    init = sch.decompose_reduction("C", k)
    loops = [*sch.get_loops("C_update"), *sch.get_loops(init)[2:]]
    keys = {f"mark{place}": place for place in range(len(loops))}
    for loop, (key, value) in zip(loops, keys.items(), strict=True):
        sch.annotate(loop, key, value)
    sch.annotate(j_tile, "software_prefetch", 1)
    with tw.PassContext(instruments=[RoundTrip(func, keys)]):
        assert marks(tw.lower(sch.mod, target)["main"]) == keys | {"software_prefetch": 1}


def test_llvm_loop_annotations_become_metadata():
    hints = {
        "llvm.loop.unroll.count": 2,
        "llvm.loop.vectorize.enable": False,
        "llvm.loop.licm_versioning.disable": True,
        "llvm.loop.unroll.full": False,
    }
    text = emit_module(tw.lower(annotated(hints, extent=32)), tw.target.host(), ["main"])
    assert re.search(r"br .*!llvm\.loop !\d+", text)
    assert re.findall(r'!\{!"llvm\.loop\.(.*)\}', text) == [
        'unroll.count", i32 2',
        'vectorize.enable", i1 0',
        'licm_versioning.disable"',
    ]


@pytest.mark.parametrize("count", [2, 4])
def test_llvm_obeys_a_hint(count):
    hints = {"llvm.loop.unroll.count": count, "llvm.loop.vectorize.width": 1}
    hints["llvm.loop.interleave.count"] = 1
    text = tw.build(annotated(hints, extent=32)).get_source("ll")
    assert max(body.count("fadd") for body in text.split("\n\n")) == count


@pytest.mark.parametrize(
    "key", ["llvm.loop.unroll.count", "pragma_auto_unroll_max_step", "software_prefetch"]
)
def test_a_bad_value_for_a_key_that_we_read_names_the_key(key):
    with pytest.raises(ProgramError, match=key):
        tw.build(annotated({key: "many"}))
