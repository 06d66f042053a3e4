"""Random programs for the fuzzer: chains of two-dimensional stages, written as script text."""

from tilewright.script import from_source

EXTENTS = [1, 2, 3, 4, 4, 5, 6, 7, 8, 9]  # one, primes, multiples of a factor, and one more


class Program:
    """Each method appends a stage that reads the newest tensor, and maybe earlier ones."""

    def __init__(self, rng):
        self.rng, self.dtype = rng, rng.choice(["int32", "int32", "float32"])
        self.params, self.shapes, self.lines = [], {}, []
        self.tensors = [
            self.parameter(("n" if rng.random() < 0.2 else self.extent(), self.extent()))
        ]

    def extent(self):
        return self.rng.choice(EXTENTS)

    def declare(self, shape):
        self.shapes[name := "ABCDEFGHJKLMNOPQRSUVW"[len(self.shapes)]] = shape
        return name

    def parameter(self, shape):
        self.params.append(name := self.declare(shape))
        return name

    def number(self, value):
        return f"T.{self.dtype}({value})"

    def block(self, name, extents, body, init=None, where=None, kinds=None):
        loops = list("ijkl"[: len(extents)])
        kinds = kinds or "SSRR"[: len(extents)]
        self.lines += [
            f"for {', '.join(loops)} in T.grid({', '.join(map(str, extents))}):",
            f"    with T.block({name!r}):",
            *(
                f"        v{x} = T.axis.{k}({n}, {x})"
                for x, k, n in zip(loops, kinds, extents, strict=True)
            ),
            *([f"        T.where({where})"] if where else []),
            *([f"        with T.init(): {init}"] if init else []),
            *(f"        {line}" for line in body.splitlines()),
        ]

    def define(self, shape, value):
        self.tensors.append(name := self.declare(shape))
        self.block(name, shape, f"{name}[vi, vj] = {value}")

    def reduce(self, shape, over, term, op="+"):
        self.tensors.append(name := self.declare(shape))
        cell = f"{name}[vi, vj]"
        value = f"T.{op}({cell}, {term})" if op in ("min", "max") else f"{cell} {op} {term}"
        start = self.number(self.rng.choice([0, 0, 1, 3]))
        self.block(name, (*shape, *over), f"{cell} = {value}", init=f"{cell} = {start}")

    def scale(self, x, rows, columns):
        self.define((rows, columns), f"{x}[vi, vj] * {self.number(2)} + {self.number(1)}")

    def combine(self, x, rows, columns):
        y = self.rng.choice([t for t in self.tensors if self.shapes[t][0] == rows])
        column = {1: "0", columns: "vj"}.get(self.shapes[y][1], f"vj % {self.shapes[y][1]}")
        self.define((rows, columns), f"{x}[vi, vj] - {y}[vi, {column}]")

    def bias(self, x, rows, columns):
        value = f"{x}[vi, vj] + {self.parameter((1, columns))}[0, vj]"
        self.define((rows, columns), self.rng.choice([value, f"T.max({value}, {self.number(0)})"]))

    def move(self, x, rows, columns):
        shape, cell = self.rng.choice(
            [
                ((rows, columns), f"vi, {columns - 1} - vj"),
                ((rows, (columns + 1) // 2), "vi, vj * 2"),
                ((rows, min(columns * 2, 9)), "vi, vj // 2"),
                ((rows, max(columns - 1, 1)), f"vi, vj + {min(columns - 1, 1)}"),
                *([((columns, rows), "vj, vi")] * 2 if isinstance(rows, int) else []),
                *(
                    [((1, rows * columns), f"vj // {columns}, vj % {columns}")]
                    if rows in (2, 3)
                    else []
                ),
            ]
        )
        self.define(shape, f"{x}[{cell}]")

    def product(self, x, rows, columns):
        weights = self.parameter((columns, width := self.extent()))
        self.reduce((rows, width), [columns], f"{x}[vi, vk] * {weights}[vk, vj]")
        if self.rng.random() < 0.5:
            self.bias(self.tensors[-1], rows, width)

    def summary(self, x, rows, columns):
        op = self.rng.choice(["+", "+", "max", "min", "*" if self.dtype == "int32" else "+"])
        if self.rng.random() < 0.3:
            self.reduce((1, columns), [rows], f"{x}[vk, vj]", op)
            return
        self.reduce((rows, 1), [columns], f"{x}[vi, vk]", op)
        if self.rng.random() < 0.5:
            self.define((rows, columns), f"{x}[vi, vj] - {self.tensors[-1]}[vi, 0]")

    def stencil(self, x, rows, columns):
        tall = f"{rows} + 2" if isinstance(rows, str) else rows + 2
        inside = f"1 <= vi and vi < {rows} + 1 and 1 <= vj and vj < {columns + 1}"
        padded = f"T.if_then_else({inside}, {x}[vi - 1, vj - 1], {self.number(0)})"
        self.define((tall, columns + 2), padded)
        p = self.tensors[-1]
        if self.rng.random() < 0.6:
            self.define((rows, columns), f"{p}[vi, vj + 1] + {p}[vi + 2, vj] - {p}[vi + 1, vj + 2]")
        else:
            step = self.rng.choice([1, 1, 2])
            shape = (rows, (columns + step - 1) // step)
            self.reduce(
                shape, [3, 2], f"{p}[vi + vk, vj * {step} + vl]", self.rng.choice(["+", "max"])
            )

    def pool(self, x, rows, columns):
        size = min(columns, 2)
        if size == 2 and self.rng.random() < 0.4:
            self.define((rows, columns // 2), f"{x}[vi, vj * 2] - {x}[vi, vj * 2 + 1]")
            return
        self.reduce((rows, columns // size), [size], f"{x}[vi, vj * {size} + vk]", "max")

    def irregular(self, x, rows, columns):
        """A stage whose body is more than a store, or whose data decides what it does."""
        self.tensors.append(name := self.declare((rows, columns)))
        cell, source, zero = f"{name}[vi, vj]", f"{x}[vi, vj]", self.number(0)
        position = f"T.Cast('int64', {source}) % {columns}" if self.dtype == "int32" else "0"
        bodies = [
            f"t = {source} + {source}\n{cell} = t - {x}[vi, 0]",
            f"if {source} > {zero}:\n    {cell} = {source}\nelse:\n    {cell} = {zero}",
            f"{cell} = {x}[vi, {position}]",
            f"{cell} = T.Select(vj > 0 and {source} > {zero}, {x}[vi, vj - 1], {source})",
            f"{cell} = {zero}\nfor t in range(vj + 1):\n    {cell} = {cell} + {x}[vi, t]",
        ]
        self.block(name, (rows, columns), self.rng.choice(bodies))

    def join(self, x, rows, columns):
        """Two blocks that each write a part of one tensor."""
        self.tensors.append(name := self.declare((rows, columns + 2)))
        self.block(f"{name}_left", (rows, 2), f"{name}[vi, vj] = {x}[vi, 0]")
        self.block(f"{name}_right", (rows, columns), f"{name}[vi, vj + 2] = {x}[vi, vj]")

    def ordered(self, x, rows, columns):
        """A reduction whose terms must keep their order."""
        self.tensors.append(name := self.declare((rows, 1)))
        cell = f"{name}[vi, vj]"
        body = f"{cell} = {x}[vi, vk] * T.Cast('{self.dtype}', vl + 1) - {cell}"
        self.block(name, (rows, 1, columns, 2), body, init=f"{cell} = {x}[vi, 0]")

    def argmax(self, x, rows, columns):
        """The position of an extreme value. Keys are exact, or rounding could change the winner."""
        exact = self.dtype == "int32"
        key = f"{x}[vi, vk] % 3" if exact else f"T.floor({self.parameter((rows, columns))}[vi, vk])"
        self.tensors += [self.declare((rows, 1)), self.declare((rows, 1))]
        best, at = (f"{name}[vi, vj]" for name in self.tensors[-2:])
        here = f"T.Cast('{self.dtype}', vk)"
        wins = f"{key} {self.rng.choice(['<', '<=', '>', '>='])} {best}"
        if self.rng.random() < 0.5:
            wins = f"{key} > {best} or ({key} == {best} and {here} < {at})"
        body = self.rng.choice(
            [
                f"if {wins}:\n    {best} = {key}\n    {at} = {here}",
                f"p = T.Select({wins}, {here}, {at})\nq = T.Select({wins}, {key}, {best})\n"
                f"{at} = p\n{best} = q",
            ]
        )
        init = f"{best} = {self.number(self.rng.choice([-9, 1]))}; {at} = {self.number(-1)}"
        self.block(self.tensors[-1], (rows, 1, columns), body, init=init)

    def moments(self, x, rows, columns):
        """Two accumulators in one block, of which the second may read the first."""
        self.tensors += [self.declare((rows, 1)), self.declare((rows, 1))]
        total, most = (f"{name}[vi, vj]" for name in self.tensors[-2:])
        term = self.rng.choice([f"{x}[vi, vk]"] * 3 + ["p", total])
        body = f"p = {total} + {x}[vi, vk]\nq = T.max({most}, {term})\n{total} = p\n{most} = q"
        init = f"{total} = {self.number(1)}; {most} = {self.number(0)}"
        self.block(self.tensors[-1], (rows, 1, columns), body, init=init)

    def update(self, x, rows, columns):
        """Change a tensor in place, perhaps one that earlier stages have read."""
        x = self.rng.choice([x, self.rng.choice(self.tensors)])
        (rows, columns), name = self.shapes[x], f"{x}_{len(self.lines)}"
        cell = f"{x}[vi, vj]"
        match self.rng.randrange(5):
            case 0:
                self.block(
                    name,
                    (rows, columns),
                    f"{cell} = {cell} + {x}[vi, vj - 1]",
                    where="j > 0",
                    kinds=["S", "scan"],
                )
            case 1:  # it declares its axes spatial, though they are not
                self.block(
                    name,
                    (rows, columns),
                    f"{cell} = {cell} - {x}[vi - 1, vj + 1]",
                    where=f"i > 0 and j < {columns - 1}",
                )
            case 2:
                self.block(
                    name,
                    (rows, columns, 3),
                    f"{cell} = {cell} * {self.number(2)} + T.Cast('{self.dtype}', vk)",
                )
            case _:
                where = self.rng.choice([None, None, "j <= i", "(i + j) % 2 == 0"])
                self.block(
                    name, (rows, columns), f"{cell} = {cell} * {self.number(3)}", where=where
                )

    def source(self, late=False):
        """With `late`, each temporary is declared just before the loops that first use it."""
        outputs = {self.tensors[-1], *(t for t in self.tensors if self.rng.random() < 0.1)}
        params = [name for name in self.shapes if name in self.params or name in outputs]
        declarations = {
            name: f"{name} = "
            f"T.{f'match_buffer({name.lower()}_, ' if name in params else 'alloc_buffer('}"
            f"({rows}, {columns}), '{self.dtype}')"
            for name, (rows, columns) in self.shapes.items()
        }
        lines = list(self.lines)
        for name in [name for name in self.shapes if late and name not in params]:
            use = next(at for at, line in enumerate(lines) if f"{name}[" in line)
            start = max(at for at in range(use + 1) if not lines[at].startswith(" "))
            lines.insert(start, declarations.pop(name))
        header = f"@T.prim_func\ndef main({', '.join(f'{p.lower()}_: T.handle' for p in params)}):"
        sizes = ["n = T.int64()"] if self.shapes["A"][0] == "n" else []
        return "\n    ".join([header, *sizes, *declarations.values(), *lines]) + "\n"


STAGES = {
    "scale": 4, "combine": 2, "move": 2, "product": 4, "summary": 2, "stencil": 4, "pool": 2,
    "update": 3, "irregular": 2, "join": 1, "ordered": 1, "argmax": 2, "moments": 1,
}  # fmt: skip


def random_program(rng):
    program = Program(rng)
    for stage in rng.choices(list(STAGES), list(STAGES.values()), k=rng.choice([1, 2, 2, 3])):
        newest = program.tensors[-1]
        getattr(program, stage)(newest, *program.shapes[newest])
    return from_source(program.source(late=rng.random() < 0.25))
