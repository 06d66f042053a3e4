"""Random nests of branches and loops over matrices whose heights vary, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.driver.texts import Compiled, floats

MATRIX = "float[?, 4]"
CONSTANTS = """<int64[1] rows = {0}, int64[1] from = {1}, int64[1] to = {9}, int64 column = {0},
    float level = {0.1}, float[1, 4] ones = {1, 1, 1, 1}>"""


class RandomFlow:
    def __init__(self, seed):
        self.rng, self.names = np.random.default_rng(seed), (f"v{n}" for n in itertools.count())

    def pick(self, values):
        return values[-1 - min(int(self.rng.exponential(2)), len(values) - 1)]

    def block(self, values, depth, outputs):
        """Nodes that may read `values`, and the names of `outputs` matrices that they give."""
        lines, values = [], list(values)

        def emit(call, count=1):
            names = [next(self.names) for _ in range(count)]
            lines.append(f"{', '.join(names)} = {call}")
            return names[0] if count == 1 else names

        def mean(x):
            return emit(f"ReduceMean({emit(f'Concat<axis = 0>(ones, {x})')}, rows)")

        def test(x):
            first = emit(f"Gather<axis = 1>({x}, column)")
            return emit(f"Greater({first}, level)")

        for _ in range(self.rng.integers(1, 5)):
            a, b = self.pick(values), self.pick(values)
            match self.rng.integers(8 if depth else 5):
                case 0:
                    values.append(emit(f"Sin({emit(f'MatMul({a}, w)')})"))
                case 1:
                    values.append(emit(f"Sub({a}, {mean(b)})"))
                case 2:
                    values.append(emit(f"Concat<axis = 0>({a}, {mean(b)})"))
                case 3:
                    values.append(emit(f"Slice({a}, from, to, rows)"))
                case 4:
                    values.append(emit(f"Compress<axis = 0>({a}, {test(a)})"))
                case 5:
                    sides = [self.body("", values, depth - 1, "", "") for _ in range(2)]
                    branches = f"then_branch = {sides[0]}, else_branch = {sides[1]}"
                    values += emit(f"If({test(mean(a))}) <{branches}>", 2)
                case _:
                    i, go, on, p, q = itertools.islice(self.names, 5)
                    inputs = f"int64 {i}, bool {go}, {MATRIX} {p}, {MATRIX} {q}"
                    keep = f"{on} = Identity({go})"
                    body = self.body(inputs, [*values, p, q], depth - 1, f"bool {on}, ", keep)
                    values += emit(f"Loop(trips, , {a}, {b}) <body = {body}>", 2)
        results = [emit(f"Identity({self.pick(values)})") for _ in range(outputs)]
        return "\n".join(lines), ", ".join(f"{MATRIX} {name}" for name in results)

    def body(self, inputs, values, depth, first_output, first_node):
        nodes, outputs = self.block(values, depth, 2)
        return f"g ({inputs}) => ({first_output}{outputs}) {{ {first_node}\n{nodes} }}"

    def text(self):
        nodes, outputs = self.block(["x", "y"], 2, 3)
        inputs = "float[n, 4] x, float[m, 4] y, float[4, 4] w, int64 trips"
        return f"({inputs}) => ({outputs}) {CONSTANTS} {{ {nodes} }}"


def check(seed):
    model = Compiled(RandomFlow(seed).text())
    for n, m, trips in [(3, 5, 2), (20, 1, 3), (2, 2, 0), (6, 0, 1)]:
        model.check(floats(n, 4), floats(m, 4), floats(4, 4), trips)


@pytest.mark.parametrize("seed", range(8))
def test_random_control_flow(seed):
    check(seed)
