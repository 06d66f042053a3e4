"""Random steps for the fuzzer. Each tries one primitive, perhaps after preparing for it."""

from tilewright.schedule import TensorIntrin
from tilewright.schedule.primitives.lookup import operands
from tilewright.script import from_source
from tilewright.tir import Block
from tilewright.tir.visit import find_all

INTRINSICS = {  # the statement for each x in range(m), and the extents of X, Y and Z
    "copy": ("Z[x] = X[x]", "m", None, "m"),
    "scale": ("Z[x] = X[x] * T.{0}(2) + T.{0}(1)", "m", None, "m"),
    "sum": ("Z[0] = Z[0] + X[x]", "m", None, "1"),
    "axpy": ("Z[x] = Z[x] + X[0] * Y[x]", "1", "m", "m"),
}


def intrinsic(name, dtype, index):
    statement, *extents = INTRINSICS[name]
    buffers = {buffer: extent for buffer, extent in zip("XYZ", extents, strict=True) if extent}
    lines = [
        f"@T.prim_func\ndef f({', '.join(f'{b}_: T.handle' for b in buffers)}):",
        "m = T.int64()",
        *(f"{b} = T.match_buffer({b}_, ({extent},), '{dtype}')" for b, extent in buffers.items()),
        "for x in range(m):",
        "    " + statement.format(dtype).replace("[x]", f"[{index}]"),
    ]
    return from_source("\n    ".join(lines))


def register_intrinsics():
    for name in INTRINSICS:
        for dtype in ("int32", "float32"):
            desc, impl = intrinsic(name, dtype, "x"), intrinsic(name, dtype, "m - 1 - x")
            TensorIntrin.register(f"fuzz_{name}_{dtype}", desc, impl, override=True)


class NoCandidate(Exception):
    """The program has nothing to try the step on."""


class Steps:
    """Every public method whose name starts with `try_` is a step."""

    def __init__(self, sch, rng):
        self.sch, self.rng = sch, rng

    def pick(self, options):
        if not options:
            raise NoCandidate
        return self.rng.choice(options)

    def block(self, wanted=lambda block: True):
        blocks = [b for b in find_all(self.sch.func.body, Block) if b.name != "root" and wanted(b)]
        return self.sch.get_block(self.pick(blocks).name)

    def loop(self, block=None):
        return self.pick(self.sch.get_loops(block or self.block()))

    def reduction(self):
        return self.block(lambda block: block.init)

    def operand(self, kind):
        block = self.block()
        return block, self.pick(range(len(getattr(self.sch.get(block), f"{kind}s"))))

    def scope(self):
        return self.pick(["global", "local", "shared"])

    def neighbour(self, block, related):
        """Usually one of the `related` blocks, and sometimes another."""
        if self.rng.random() < 0.85:
            return self.pick(related(block))
        return self.pick(self.pick([self.sch.get_child_blocks, self.sch.get_output_blocks])("root"))

    def index_map(self, rank, among=None):
        order = self.rng.sample(among or range(rank), len(among or range(rank)))
        kind, size = self.rng.randrange(6), self.pick([2, 3, 4])

        def mapped(*indices):
            first, *rest = [indices[at] for at in order] or [0]
            return [
                (first, *rest),
                (first // size, *rest, first % size),
                (*rest, first // size, first % size),
                (first + 1, *rest),
                (first * 9 + sum(rest[:1]), *rest[1:]),
                (first // size, *rest),
            ][kind]

        return mapped

    def try_split(self):
        factor = self.pick([1, 2, 2, 3, 4, 4, 5])
        factors = self.pick([[None, factor]] * 3 + [[factor, None], [None, 2, factor], [factor, 3]])
        self.sch.split(self.loop(), factors, preserve_unit_iters=self.rng.random() < 0.8)

    def try_tile(self):
        loops = self.sch.get_loops(self.block())[-3:]
        parts = [self.sch.split(loop, [None, self.pick([2, 3, 4])]) for loop in loops[:2]]
        self.sch.reorder(*(pair[0] for pair in parts), *loops[2:], *(pair[1] for pair in parts))

    def try_sampled_split(self):
        loop, count = self.loop(), self.pick([2, 3])
        factors = self.pick(
            [
                lambda: self.sch.sample_perfect_tile(loop, count, 4),
                lambda: self.sch.sample_partitioned_tile(loop, count, 1, 2),
                lambda: [None, self.sch.sample_categorical([1, 2, 3], [0.2, 0.4, 0.4]) + 1],
            ]
        )()
        self.sch.split(loop, factors)

    def try_fuse(self):
        loops = self.sch.get_loops(self.block())
        start = self.pick(range(len(loops) - 1))
        self.sch.fuse(*loops[start : start + self.pick([2, 2, 3])])

    def try_reorder(self):
        loops = self.sch.get_loops(self.block())
        self.sch.reorder(*self.rng.sample(loops, self.pick(range(2, len(loops) + 1))))

    def try_merge(self):
        first, second = (self.sch.get_loops(self.block()) for _ in range(2))
        self.sch.merge(*self.pick(list(zip(first, second, strict=False))))

    def try_loop_partition(self):
        self.sch.loop_partition(self.loop(), self.pick([[None, 1], [2, None], [1, 2], [3]]))

    def try_infer_blocks(self):
        self.sch.infer_blocks()

    def try_add_unit_loop(self):
        self.sch.add_unit_loop(self.pick([self.block, self.loop])())

    def try_reorder_block_iter_var(self):
        count = len(self.sch.get(block := self.block()).axes)
        self.sch.reorder_block_iter_var(block, self.rng.sample(range(count), count))

    def try_parallel(self):
        self.sch.parallel(self.loop())

    def try_vectorize(self):
        self.sch.vectorize(self.pick(self.sch.get_loops(self.block())[-self.pick([1, 1, 3]) :]))

    def try_unroll(self):
        self.sch.unroll(self.loop())

    def try_bind(self):
        self.sch.bind(self.loop(), self.pick(["blockIdx.x", "threadIdx.x"]))

    def try_annotate(self):
        target = self.pick([self.block, self.loop])()
        self.sch.annotate(target, "note", self.pick([1, "text", [1, 2]]))
        if self.rng.random() < 0.6:
            self.sch.unannotate(target, "note")

    def try_compute_at(self):
        loop = self.loop(self.neighbour(block := self.block(), self.sch.get_consumers))
        self.sch.compute_at(block, loop, self.rng.random() < 0.3, self.pick([-1, -1, -2, 0]))

    def try_sampled_compute_at(self):
        block = self.block()
        self.sch.compute_at(block, self.sch.sample_compute_location(block))

    def try_reverse_compute_at(self):
        loop = self.loop(self.neighbour(block := self.block(), self.sch.get_producers))
        self.sch.reverse_compute_at(block, loop, self.rng.random() < 0.3, self.pick([-1, -1, -2]))

    def try_compute_inline(self):
        self.sch.compute_inline(self.block())

    def try_reverse_compute_inline(self):
        self.sch.reverse_compute_inline(self.block())

    def try_fuse_reduction_epilogue(self):
        block = self.reduction()
        self.sch.fuse_reduction_epilogue(block, self.pick(self.sch.get_consumers(block)))

    def try_cache_read(self):
        block, index = self.operand("read")
        self.sch.cache_read(block, index, self.scope(), self.pick([None, None, [block]]))

    def try_cache_write(self):
        block, index = self.operand("write")
        chosen = self.sch.get_consumers(block)[: self.pick([0, 0, 1])]
        self.sch.cache_write(block, index, self.scope(), chosen)

    def try_cache_inplace(self):
        block = self.block(lambda b: set(operands(b, "read")) & set(operands(b, "write")))
        self.sch.cache_inplace(block, 0, self.scope())

    def try_cache_index(self):
        self.sch.cache_index(self.block(), self.scope(), self.pick([0, 1, 2]))

    def try_read_at(self):
        block, index = self.operand("read")
        self.sch.read_at(self.loop(block), block, index, self.scope())

    def try_write_at(self):
        block, index = self.operand("write")
        self.sch.write_at(self.loop(block), block, index, self.scope())

    def try_reindex(self):
        block, index = self.operand(kind := self.pick(["read", "write"]))
        self.sch.reindex(block, (kind, index))

    def reindex_cache(self, kind):
        block, index = self.operand(kind)
        count = len(self.sch.get(block).axes)
        among = self.rng.sample(range(count), min(count, 2)) if kind == "read" else range(count)[:2]
        step = getattr(self.sch, f"reindex_cache_{kind}")
        step(block, index, self.scope(), self.index_map(count, among))

    def try_reindex_cache_read(self):
        self.reindex_cache("read")

    def try_reindex_cache_write(self):
        self.reindex_cache("write")

    def try_decompose_reduction(self):
        block = self.reduction()
        self.sch.decompose_reduction(block, self.loop(block))

    def try_rfactor(self):
        loops = self.sch.get_loops(self.block(lambda b: len(b.axes) > 2))
        self.sch.rfactor(self.pick(loops[1:]), self.pick([0, 1, -1]))

    def try_as_matmul(self):
        tile = [self.pick([1, 2, 4]) for _ in range(3)]
        self.sch.as_matmul(self.reduction(), tile, self.pick([1, 1, 2]))

    def try_set_scope(self):
        self.sch.set_scope(*self.operand("write"), self.scope())

    def try_widen(self):
        self.sch.widen(*self.operand("write"), self.pick(["int16", "int64"]))

    def try_storage_align(self):
        self.sch.storage_align(*self.operand("write"), self.pick([0, -2]), self.pick([2, 8]), 1)

    def try_rolling_buffer(self):
        block = self.block(lambda b: "if_then_else" in b.script() or self.rng.random() < 0.1)
        if self.rng.random() < 0.8:
            self.sch.compute_at(block, self.loop(self.pick(self.sch.get_consumers(block))))
        self.sch.rolling_buffer(block, 0)

    def try_blockize(self):
        if self.rng.random() < 0.15:
            self.sch.blockize([self.block(), self.block()])
        else:
            self.sch.blockize(self.loop())

    def try_tensorize(self):
        text = {"scale": "(2", "axpy": "] * ", "sum": "] + ", "copy": ""}
        name = self.pick(list(INTRINSICS))
        loops = self.sch.get_loops(self.block(lambda b: text[name] in b.body.script()))
        if name == "axpy" and len(loops) == 3:
            self.sch.reorder(*(loops := [loops[0], loops[2], loops[1]]))
        self.sch.tensorize(self.pick(loops[-1:]), f"fuzz_{name}_{self.sch.func.buffers[0].dtype}")

    def try_transform_layout(self):
        block, index = self.operand(kind := self.pick(["read", "write"]))
        rank = len(getattr(self.sch.get(block), f"{kind}s")[index].extents)
        self.sch.transform_layout(block, (kind, index), self.index_map(rank), self.pick([None, 7]))

    def try_transform_block_layout(self):
        block = self.block()
        self.sch.transform_block_layout(block, self.index_map(len(self.sch.get(block).axes)))

    def try_decompose_padding(self):
        block = self.block(lambda b: "if_then_else" in b.script())
        self.sch.decompose_padding(block, self.loop(block))

    def try_pad_einsum(self):
        block = self.block()
        self.sch.pad_einsum(block, [self.pick([1, 2, 4]) for _ in self.sch.get(block).axes])


# Steps that reshape nests, or that are often refused, are tried more often.
WEIGHTS = {
    "split": 4, "tile": 2, "fuse": 3, "reorder": 4, "compute_at": 6, "reverse_compute_at": 6,
    "parallel": 2, "vectorize": 2, "merge": 2, "rfactor": 2, "decompose_reduction": 2,
    "cache_write": 2, "fuse_reduction_epilogue": 3, "tensorize": 3, "rolling_buffer": 2,
    "cache_inplace": 2, "reverse_compute_inline": 3, "decompose_padding": 2,
}  # fmt: skip
STEPS = [
    name for name in vars(Steps) if name.startswith("try_") for _ in range(WEIGHTS.get(name[4:], 1))
]
