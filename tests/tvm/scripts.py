"""Scheduling scripts in TVM's idiom. To run them in TVM, only the imports below change.

Each returns its schedule, and a NumPy function from the inputs to the last parameter's value.
"""

import numpy as np

import tilewright as tvm
from tilewright import s_tir, te
from tilewright.script import ir as I
from tilewright.script import tirx as T

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def run(name, wrap, unwrap):
    """What a script's compiled schedule gives on seeded inputs, and what NumPy gives."""
    sch, shapes, reference = SCRIPTS[name]()
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(-1, 1, shape).astype("float32") for shape in shapes]
    expected = reference(*inputs).astype("float32")
    arrays = [wrap(array) for array in (*inputs, np.ones(expected.shape, "float32"))]
    tvm.build(sch.mod, target="llvm")(*arrays)
    return unwrap(arrays[-1]), expected


def matmul(m, n, depth):
    @T.prim_func(s_tir=True)
    def main(a: T.handle, b: T.handle, c: T.handle) -> None:
        T.func_attr({"global_symbol": "main", "tirx.noalias": True})
        A = T.match_buffer(a, (m, depth), "float32")
        B = T.match_buffer(b, (depth, n), "float32")
        C = T.match_buffer(c, (m, n), "float32")
        for i, j, k in T.grid(m, n, depth):
            with T.sblock("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = T.float32(0)
                C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]

    return s_tir.Schedule(main, debug_mask="all"), [(m, depth), (depth, n)], np.matmul


@I.ir_module(s_tir=True)
class Chain:
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((32, 32), "float32"), D: T.Buffer((32, 32), "float32")):
        B = T.sblock_alloc_buffer((32, 32), "float32")
        C = T.sblock_alloc_buffer((32, 32), "float32")
        for i, j in T.grid(32, 32):
            with T.sblock("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                T.reads(A[vi, vj])
                T.writes(B[vi, vj])
                B[vi, vj] = A[vi, vj] * T.float32(2)
        for i, j in T.grid(32, 32):
            with T.sblock("C"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = T.exp(B[vi, vj])
        for i, j in T.grid(32, 32):
            with T.sblock("D"):
                vi = T.axis.spatial(32, i)
                vj = T.axis.S(32, j)
                D[vi, vj] = T.max(C[vi, vj], T.float32(1))


def chain():
    return s_tir.Schedule(Chain), [(32, 32)], lambda a: np.maximum(np.exp(a * 2), 1)


@script
def tile_a_matmul():
    sch, *rest = matmul(30, 32, 17)
    block = sch.get_sblock("C")
    i, j, k = sch.get_loops(block)
    io, ii = sch.split(i, factors=[None, 4])
    jo, ji = sch.split(loop=j, factors=[None, 8])
    sch.reorder(io, jo, k, ii, ji)
    sch.parallel(sch.fuse(io, jo))
    sch.unroll(ii)
    sch.vectorize(ji)
    sch.decompose_reduction(block, k)
    assert int(sch.get(ji).extent) == 8
    assert "C_update" in sch.mod["main"].script()
    return sch, *rest


@script
def sample_and_replay():
    sch, *rest = matmul(32, 32, 16)
    sch.seed(7)
    i, j, k = sch.get_loops(sch.get_sblock("C"))
    i0, i1 = sch.split(i, sch.sample_perfect_tile(i, n=2, max_innermost_factor=8))
    j0, j1 = sch.split(j, sch.sample_partitioned_tile(j, n=2, partition_pos=1, innerpart_factor=4))
    sch.reorder(i0, j0, k, i1, j1)
    steps = sch.sample_categorical(candidates=[0, 16, 64], probs=[0.25, 0.25, 0.5], decision=1)
    assert sch.get(steps) == 16
    sch.annotate(i0, ann_key="pragma_auto_unroll_max_step", ann_val=steps)
    replayed = matmul(32, 32, 16)[0]
    sch.trace.apply_to_schedule(replayed, remove_postproc=False)
    return replayed, *rest


@script
def place_a_sampled_producer():
    sch, *rest = chain()
    block = sch.get_sblock("C")
    sch.compute_at(block, sch.sample_compute_location(block, decision=0), preserve_unit_loops=True)
    return sch, *rest


@script
def inline_by_walking_the_blocks():
    sch, *rest = chain()
    sch.work_on("main")
    root = sch.get_sblock("root", func_name="main")
    assert [sch.get(block).name_hint for block in sch.get_child_blocks(root)] == ["B", "C", "D"]
    (output,) = sch.get_output_blocks(root)
    (middle,) = sch.get_producers(output)
    sch.compute_inline(*sch.get_producers(middle))
    sch.reverse_compute_inline(*sch.get_consumers(middle))
    return sch, *rest


@script
def stage_operands_and_result():
    sch, *rest = matmul(32, 32, 32)
    block = sch.get_sblock("C")
    i, j, k = sch.get_loops(block)
    jo, ji = sch.split(j, [None, 8])
    sch.reorder(jo, i, k, ji)
    panel = sch.cache_read(block, read_buffer_index=1, storage_scope="global")
    sch.compute_at(panel, jo)
    sch.storage_align(panel, 0, axis=0, factor=8, offset=1)
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), i)
    return sch, *rest


@script
def copy_at_a_loop():
    sch, *rest = matmul(16, 16, 16)
    block = sch.get_sblock("C")
    i, _, _ = sch.get_loops(block)
    sch.read_at(i, block, 0, "local")
    sch.write_at(i, block, 0, "local")
    return sch, *rest


@script
def reindex_operands():
    sch, *rest = matmul(8, 12, 16)
    block = sch.get_sblock("C")
    sch.reindex(block, ("read", 0))
    sch.reindex_cache_read(block, 1, "global", lambda i, j, k: (j, k))
    return sch, *rest


@script
def write_through_a_transposed_cache():
    sch, *rest = chain()
    sch.reindex_cache_write(sch.get_sblock("C"), 0, "global", lambda i, j: (j, i))
    sch.set_scope(sch.get_sblock("B"), 0, "local")
    return sch, *rest


@script
def update_in_a_cache():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((4, 16), "float32"), B: T.Buffer((4, 16), "float32")):
        with T.sblock("root"):
            T.reads()
            T.writes()
            with T.sblock("update"):
                T.reads(B[0:4, 0:16], A[0:4, 0:16])
                T.writes(B[0:4, 0:16])
                for i, j in T.grid(4, 16):
                    B[i, j] = B[i, j] * T.float32(3) + A[i, j]

    sch = s_tir.Schedule(main)
    sch.cache_inplace(sch.get_sblock("update"), 0, "local")
    return sch, [(4, 16)], lambda a: a + 3


@script
def tabulate_the_indices_of_an_upsampling():
    A = te.placeholder((8, 8), name="A")
    B = te.compute((24, 24), lambda i, j: A[i // 3, j // 3] * 2, name="B")
    sch = s_tir.Schedule(te.create_prim_func([A, B]))
    sch.cache_index(sch.get_sblock("B"), "global")
    return sch, [(8, 8)], lambda a: a.repeat(3, 0).repeat(3, 1) * 2


@script
def factor_a_sum_of_symbolic_rows():
    n = te.var("n")
    A = te.placeholder((n, 64), dtype="float32", name="A")
    k = te.reduce_axis((0, 64), name="k")
    B = te.compute((n,), lambda i: te.sum(A[i, k] * A[i, k], axis=k), name="B")
    sch = s_tir.Schedule(tvm.IRModule({"main": te.create_prim_func([A, B])}))
    _, terms = sch.get_loops(sch.get_sblock("B"))
    _, lane = sch.split(terms, [None, 8])
    partial = sch.rfactor(lane, factor_axis=1)
    sch.vectorize(sch.get_loops(partial)[-1])
    return sch, [(5, 64)], lambda a: (a * a).sum(1)


@script
def fuse_a_bias():
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((8, 16), "float32"),
        B: T.Buffer((8, 16), "float32"),
        bias: T.Buffer((8, 8), "float32"),
        D: T.Buffer((8, 8), "float32"),
    ):
        C = T.sblock_alloc_buffer((8, 8), "float32")
        for i, j, k in T.grid(8, 8, 16):
            with T.sblock("product"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = T.float32(0)
                C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vj, vk]
        for i, j in T.grid(8, 8):
            with T.sblock("add"):
                vi, vj = T.axis.remap("SS", [i, j])
                D[vi, vj] = C[vi, vj] + bias[vi, vj]

    sch = s_tir.Schedule(main)
    sch.fuse_reduction_epilogue("product", "add")
    return sch, [(8, 16), (8, 16), (8, 8)], lambda a, b, bias: a @ b.T + bias


@script
def merge_two_producers():
    A = te.placeholder((16, 16), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1, name="B")
    C = te.compute(A.shape, lambda i, j: te.tanh(A[i, j]), name="C")
    D = te.compute(A.shape, lambda i, j: B[i, j] * C[j, i], name="D")
    sch = s_tir.Schedule(te.create_prim_func([A, D]))
    sch.parallel(sch.merge(sch.get_loops("B")[0], sch.get_loops("C")[0]))
    return sch, [(16, 16)], lambda a: (a + 1) * np.tanh(a).T


@script
def partition_a_loop_written_by_a_macro():
    @T.inline
    def scaled(source, target, i, factor):
        target[i] = source[i] * T.float32(factor)

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((T.int64(37),), "float32"), B: T.Buffer((T.int64(37),), "float32")):
        for i in T.serial(T.int64(37)):
            with T.sblock("B"):
                vi = T.axis.spatial(T.int64(37), i)
                scaled(A, B, vi, 3)

    sch = s_tir.Schedule(main)
    (i,) = sch.get_loops("B")
    head, _ = sch.loop_partition(i, factors=[32, None])
    sch.vectorize(head)
    return sch, [(37,)], lambda a: a * 3


@script
def mark_and_bind_loops():
    original, *rest = chain()
    sch = original.copy()
    block = sch.get_sblock("D")
    i, j = sch.get_loops(block)
    sch.bind(sch.split(i, [2, None])[0], "vthread.x")
    sch.annotate(sch.add_unit_loop(j), "note", [1, 2])
    sch.annotate(block, "draft", "yes")
    sch.unannotate(block, "draft")
    sch.reorder_block_iter_var(sch.get_sblock("B"), [1, 0])
    assert "note" in sch.mod.script() and "note" not in original.mod.script()
    return sch, *rest


@script
def roll_a_stencil():
    A = te.placeholder((18,), name="A")
    B = te.compute((18,), lambda i: A[i] * A[i], name="B")
    r = te.reduce_axis((0, 3), name="r")
    C = te.compute((16,), lambda i: te.max(B[i + r], axis=r), name="C")
    sch = s_tir.Schedule(te.create_prim_func([A, C]))
    outer, _ = sch.split(sch.get_loops("C")[0], [None, 4])
    sch.compute_at("B", outer)
    sch.rolling_buffer("B", write_buffer_index=0)
    return sch, [(18,)], lambda a: np.lib.stride_tricks.sliding_window_view(a * a, 3).max(1)


@script
def tensorize_an_outer_product():
    @T.prim_func(s_tir=True)
    def desc(a: T.handle, b: T.handle, c: T.handle) -> None:
        A = T.match_buffer(a, (4, 1), "float32", offset_factor=1)
        B = T.match_buffer(b, (1, 4), "float32", offset_factor=1)
        C = T.match_buffer(c, (4, 4), "float32", offset_factor=1)
        with T.sblock("root"):
            T.reads(C[0:4, 0:4], A[0:4, 0], B[0, 0:4])
            T.writes(C[0:4, 0:4])
            for i, j in T.grid(4, 4):
                with T.sblock("update"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    C[vi, vj] = C[vi, vj] + A[vi, 0] * B[0, vj]

    @T.prim_func(s_tir=True)
    def impl(a: T.handle, b: T.handle, c: T.handle) -> None:
        sa, sb, sc = T.int32(), T.int32(), T.int32()
        A = T.match_buffer(a, (4, 1), "float32", offset_factor=1, strides=[sa, 1])
        B = T.match_buffer(b, (1, 4), "float32", offset_factor=1, strides=[sb, 1])
        C = T.match_buffer(c, (4, 4), "float32", offset_factor=1, strides=[sc, 1])
        with T.sblock("root"):
            T.reads(C[0:4, 0:4], A[0:4, 0], B[0, 0:4])
            T.writes(C[0:4, 0:4])
            for i in T.unroll(4):
                for j in T.vectorized(4):
                    C[i, j] = C[i, j] + A[i, 0] * B[0, j]

    s_tir.TensorIntrin.register("ported_outer_product", desc, impl, override=True)
    sch, *rest = matmul(16, 16, 8)
    i, j, k = sch.get_loops("C")
    io, ii = sch.split(i, [None, 4])
    jo, ji = sch.split(j, [None, 4])
    sch.reorder(io, jo, k, ii, ji)
    sch.decompose_reduction("C", k)
    sch.tensorize(sch.blockize(ii), "ported_outer_product")
    return sch, *rest


@script
def change_layouts():
    sch, *rest = chain()
    sch.transform_layout("B", ("write", 0), lambda i, j: (j // 8, i, j % 8))
    sch.transform_block_layout("B", lambda i, j: (j // 8, i, j % 8))
    sch.vectorize(sch.get_loops("B")[-1])
    sch.transform_layout("C", buffer=("write", 0), index_map=lambda i, j: (j, i))
    return sch, *rest


@script
def separate_padding():
    A = te.placeholder((14,), name="A")
    W = te.placeholder((3,), name="W")
    pad = te.compute(
        (16,), lambda i: te.if_then_else(te.all(i >= 1, i < 15), A[i - 1], 0.0), name="pad"
    )
    r = te.reduce_axis((0, 3), name="r")
    B = te.compute((14,), lambda i: te.sum(pad[i + r] * W[r], axis=[r]), name="B")
    sch = s_tir.Schedule(te.create_prim_func([A, W, B]))
    sch.decompose_padding("pad", sch.get_loops("pad")[0])
    return sch, [(14,), (3,)], lambda a, w: np.correlate(a, w, "same")


@script
def pad_a_ragged_matmul():
    sch, *rest = matmul(7, 13, 10)
    sch.pad_einsum("C", [4, 8, 4])
    _, j, k = sch.get_loops("C")
    jo, ji = sch.split(j, [None, 8])
    sch.reorder(jo, k, ji)
    sch.vectorize(ji)
    return sch, *rest
