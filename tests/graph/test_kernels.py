"""What the passes make of everyday layers. Each program is also compared with ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.graph.models import (
    Net,
    assert_close,
    assert_matches,
    blocks,
    compile_program,
    extents,
    reference,
    run_program,
)
from tests.graph.random_graphs import RandomNet
from tilewright import graph, tir
from tilewright.build import build
from tilewright.errors import ArgumentError
from tilewright.relay_import import import_model


def names(program):
    return [step.name for step in program.steps]


def conv(net, x, inputs, outputs, size=3, **attrs):
    weights = net.random(outputs, inputs, size, size)
    return net.Conv(x, weights, net.random(outputs), **{"pads": [size // 2] * 4} | attrs)


def test_a_residual_network_has_no_transposes_and_one_epilogue_a_layer():
    net = Net()
    x = net.Pad(net.input((1, 3, 5, 5)), [0, 0, 1, 1, 0, 0, 1, 1])
    statistics = [net.random(4) + 2 for _ in range(4)]
    x = net.Relu(net.BatchNormalization(conv(net, x, 3, 4, pads=[0] * 4), *statistics))
    x = net.Relu(net.Add(conv(net, x, 4, 4, size=1), x))
    x = net.Flatten(net.GlobalAveragePool(net.MaxPool(x, kernel_shape=[2, 2])))
    program = net.check(net.Gemm(x, net.random(2, 4), net.random(2), transB=1))
    assert names(program) == ["conv_add_relu", "conv_add_relu", "max_pool", "mean", "matmul_add"]
    first, pointwise, _, mean, last = program.steps
    assert first.sources == ["Pad0", "Conv1", "BatchNormalization2", "Relu3"]
    assert list(blocks(first)) == ["pad", "conv", "out"]
    assert extents(blocks(first)["conv"]) == [5, 5, 4, 3, 3, 3]
    assert first.variants[0].func.attrs["layout_free_buffers"] == [1, 2]
    assert [extents(block) for block in blocks(pointwise).values()] == [[25, 4, 4], [25, 4]]
    assert extents(blocks(mean)["sum"]) == [4, 16]
    assert extents(blocks(last)["matmul"]) == [2, 4]


def test_winograd_variants_differ_only_in_their_constants():
    net = Net()
    (step,) = net.check(net.Relu(conv(net, net.input((2, 2, 5, 7)), 2, 3))).steps
    names = ["direct", "winograd2", "winograd4", "planar"]
    assert [variant.name for variant in step.variants] == names
    assert len({tuple(x for x in v.arguments if not x.is_constant) for v in step.variants}) == 1
    assert {name: extents(block) for name, block in blocks(step, 2).items()} == {
        "pad": [2, 10, 10, 2],
        "input_rows": [8, 6, 6, 2],
        "input_tiles": [8, 6, 6, 2],
        "product": [8, 6, 6, 3, 2],
        "output_rows": [8, 4, 6, 3],
        "output_tiles": [8, 4, 4, 3],
        "out": [2, 3, 5, 7],
    }


def test_a_grouped_convolution_divides_no_index():
    net = Net()
    (step,) = net.check(conv(net, net.input((1, 4, 5, 5)), 2, 6, group=2)).steps
    assert extents(blocks(step)["conv"]) == [5, 5, 2, 3, 3, 3, 2]
    assert "//" not in step.variants[0].func.script()


def test_elementwise_work_collapses_to_two_axes():
    net = Net()
    x = net.Add(net.input((2, 3, 1, 4), ["a", "b", 1, 4]), net.random(4))
    (step,) = net.check(net.Reshape(net.Mul(x, net.Sigmoid(x)), [-1, 2])).steps
    assert len(blocks(step)) == 1
    (step,) = net.check(net.Mul(x, 2.0)).steps
    assert extents(blocks(step)["out"]) == ["?", 4]
    assert len(step.variants[0].arguments) == 3


def spelled_norm(net, x, width):
    centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    variance = net.ReduceMean(net.Pow(centred, 2.0), axes=[-1])
    unit = net.Div(centred, net.Sqrt(net.Add(variance, 1e-5)))
    return net.Add(net.Mul(unit, net.random(width)), net.random(width))


def encoder(layers, width=4):
    """A transformer as PyTorch exports it at opset 11, with symbolic sizes."""
    net = Net(opset=11)
    ids, mask = (net.input(np.ones((2, 3), "int64"), ["batch", "length"]) for _ in range(2))

    def linear(x):
        return net.Add(net.random(width), net.MatMul(x, net.random(width, width)))

    def shaped(x, *tail):
        leading = [net.Unsqueeze(net.Gather(net.Shape(x), axis), axes=[0]) for axis in (0, 1)]
        return net.Reshape(x, net.Concat(*leading, list(tail), axis=0))

    positions = net.Slice(np.arange(6)[None], [0], net.Gather(net.Shape(ids), [1]), [1])
    x = net.Add(net.Gather(net.random(9, width), ids), net.Gather(net.random(6, width), positions))
    x = spelled_norm(net, x, width)
    bias = net.Mul(
        net.Sub(1.0, net.Cast(net.Unsqueeze(mask, axes=[1, 2]), to=TensorProto.FLOAT)), -1e4
    )
    for _ in range(layers):
        perms = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]]
        q, k, v = (net.Transpose(shaped(linear(x), 2, width // 2), perm=perm) for perm in perms)
        shares = net.Softmax(net.Add(net.Div(net.MatMul(q, k), 1.7), bias), axis=3)
        mixed = linear(shaped(net.Transpose(net.MatMul(shares, v), perm=perms[0]), width))
        gelu = net.Mul(mixed, net.Add(net.Erf(net.Div(mixed, 1.4142)), 1.0))
        x = spelled_norm(net, net.Add(gelu, x), width)
    return net.model(x)


def test_a_transformer_layer_is_four_kernels_that_equal_layers_share():
    program = compile_program(encoder(3))
    assert len(program.steps) == 2 + 3 * 4
    assert len({tir.digest(step.variants[0].func) for step in program.steps}) == 2 + 4
    siblings, attention, dense, norm = program.steps[-4:]
    assert extents(blocks(siblings)["matmul"]) == ["?", 12, 4]
    assert " ".join(blocks(attention)) == "copy matmul add max exp sum reciprocal matmul_1 out"
    assert extents(blocks(attention)["copy"]) == ["?", 2, 2, "?"]
    assert list(blocks(dense)) == ["matmul", "out"]
    assert " ".join(blocks(norm)) == "sum mean subtract sum_1 reciprocal out"
    assert not any("//" in step.variants[0].func.script() for step in program.steps)


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (3, 6)])
def test_one_program_serves_every_size(shape):
    model, rng = encoder(1), np.random.default_rng(0)
    feeds = {"input0": rng.integers(-9, 9, shape), "input1": rng.integers(0, 2, shape)}
    feeds["input1"][:, 0] = 1
    results = run_program(compile_program(model), feeds, execute=lambda f, *args: build(f)(*args))
    assert_close(results, reference(model, feeds))


def test_sizes_at_and_past_the_limits():
    program = compile_program(encoder(1))

    def run(*shape):
        return run_program(program, dict.fromkeys(["input0", "input1"], np.ones(shape, "int64")))

    assert run(0, 3)[0].shape == (0, 3, 4)
    assert run(2, 0)[0].shape == (2, 0, 4)
    with pytest.raises(ArgumentError, match="length must be at most 6"):
        run(1, 7)


def test_attention_clears_rows_that_see_no_key_if_the_model_does():
    net = Net()
    q, k, v = net.input((2, 3, 4)), net.input((2, 4, 5)), net.input((2, 5, 2))
    scores = net.MatMul(net.Mul(q, 0.5), net.Mul(k, 0.3))
    shares = net.Softmax(net.Where(np.tri(3, 5, -1, dtype=bool), scores, -np.inf))
    assert len(net.check(net.MatMul(net.Where(net.IsNaN(shares), 0.0, shares), v)).steps) == 1
    assert len(net.check(net.MatMul(shares, v)).steps) == 1


def test_patches_reach_a_transformer_with_rows_innermost():
    net = Net()
    x = conv(net, net.input((1, 3, 4, 4)), 3, 5, size=2, strides=[2, 2], pads=[0] * 4)
    x = net.Concat(
        net.random(1, 1, 5), net.Transpose(net.Reshape(x, [1, 5, 4]), perm=[0, 2, 1]), axis=1
    )
    _, norm = net.check(net.LayerNormalization(x, net.random(5))).steps
    assert extents(blocks(norm)["out"]) == [5, 5]


def test_a_norm_stays_whole_when_its_reader_mixes_rows():
    net = Net()
    x = net.LayerNormalization(net.input((4, 3, 5)), net.random(5), net.random(5))
    assert len(net.check(net.Pad(net.Transpose(x, perm=[1, 0, 2]), [1, 0, 0, 0, 0, 0])).steps) == 2


def test_idle_and_repeated_nodes_cost_nothing():
    net = Net()
    x = net.input((2, 3))
    same = net.Pad(net.Slice(net.Expand(x, [1, 3]), [0], [9]), [0] * 4)
    model = net.model(net.Add(net.Mul(x, 0.0), net.Mul(same, 0.0)), net.Mul(x, -0.0))
    nodes = [value.op.name for value in graph.optimize(import_model(model)).values() if value.op]
    assert nodes == ["multiply", "add", "multiply"]


@pytest.mark.parametrize("token", [0, -1])
def test_only_the_token_that_is_read_goes_through_the_last_layer(token):
    model = encoder(2)
    last = model.graph.output[0].name
    model.graph.initializer.append(numpy_helper.from_array(np.array(token), "token"))
    model.graph.node.append(helper.make_node("Gather", [last, "token"], ["picked"], axis=1))
    model.graph.output[0].name = "picked"
    feeds = {"input0": np.arange(8).reshape(2, 4), "input1": np.ones((2, 4), "int64")}
    program = assert_matches(model, feeds)
    written = [step.variants[0].arguments[-1] for step in program.steps]
    assert [program.sizes[1] in value.shape for value in written[-3:]] == [False] * 3


def test_a_division_that_is_then_rounded_stays_a_division():
    net = Net()
    x = net.input(np.arange(1, 200, dtype="float32") * 41)
    net.check(net.Floor(net.Div(x, 41.0)), tolerance=0)


def test_shapes_become_data_at_run_time():
    net = Net()
    x = net.input((3, 2), ["n", 2])
    count = net.Gather(net.Shape(x), 0)
    steps = net.Cast(net.Unsqueeze(net.Range(0, count, 1), [1]), to=TensorProto.FLOAT)
    scaled = net.Div(net.Add(x, steps), net.Sqrt(net.Cast(count, to=TensorProto.FLOAT)))
    ones = net.ConstantOfShape(net.Where(net.Equal(net.Shape(x), -1), 1, net.Shape(x)))
    net.check(scaled, net.Shape(x), ones, net.ReduceProd(net.Shape(x)))


@pytest.mark.parametrize("layer", ["square", "stencil", "transpose", "softmax"])
def test_long_chains_make_kernels_of_a_bounded_size(layer):
    net = Net()
    x = net.input((2, 2))
    for _ in range(150):
        if layer == "square":
            x = net.Cos(net.Mul(x, x))
        elif layer == "stencil":
            x = net.Mul(net.Add(x, net.Transpose(x)), 0.5)
        else:
            x = net.Softmax(x) if layer == "softmax" else net.Transpose(net.Reshape(x, [2, 2]))
    program = net.check(x, tolerance=1e-4)
    assert max(len(step.variants[0].func.script()) for step in program.steps) < 50_000


def test_moving_a_weight_copies_nothing():
    net = Net()
    weights = net.Slice(net.Transpose(net.Unsqueeze(net.random(20, 30), [0])), [1], [9], [0], [2])
    ((_, folded),) = import_model(net.model(weights)).outputs
    assert folded.array.shape == (4, 20, 1)
    assert folded.array.strides[:2] == (8, 120)


@pytest.mark.parametrize("rows", [5, "n"])
def test_a_chain_of_layers_takes_turns_in_two_slots(rows):
    net = Net()
    x = net.input((5, 16), [rows, 16])
    for _ in range(6):
        x = net.MatMul(x, net.random(16, 16))
    program = net.check(x)
    plan = graph.plan_memory(program)
    assert len(plan.offsets) == 5
    assert plan.total is program.inputs[0].shape[0] * 128


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs(seed):
    random = RandomNet(seed)
    random.net.check(*random.outputs, tolerance=1e-4)


@pytest.mark.parametrize(
    ("inputs", "outputs", "variants"),
    [
        (1, 1, []),
        (1, 2, ["narrow"]),
        (3, 2, ["narrow"]),
        (8, 3, ["winograd2", "winograd4", "narrow"]),
        (9, 8, ["winograd2", "winograd4"]),
    ],
)
def test_groups_have_the_variants_that_suit_their_width(inputs, outputs, variants):
    net = Net()
    y = conv(net, net.input((1, 2 * inputs, 3, 5)), inputs, 2 * outputs, group=2)
    (step,) = net.check(y).steps
    assert [variant.name for variant in step.variants] == ["direct", *variants, "planar"]


@pytest.mark.parametrize(("taps", "stride"), [((3, 3, 3), 1), ((2, 3, 3), 2), ((1, 5, 5), 1)])
def test_winograd_works_on_the_planes_of_a_volume(taps, stride):
    net = Net()
    x, attrs = net.input((1, 2, 3, 6, 5)), {"pads": [1] * 6, "strides": [stride, 1, 1]}
    (step,) = net.check(net.Conv(x, net.random(2, 2, *taps), **attrs)).steps
    assert "winograd2" in [variant.name for variant in step.variants]


def test_a_narrow_group_keeps_its_nan_to_itself():
    net, x = Net(), np.ones((1, 4, 3, 3), "float32")
    x[0, 0, 1, 1] = np.nan
    program = compile_program(net.model(conv(net, net.input(x), 2, 4, group=2)))
    (y,) = run_program(program, net.feeds, "narrow")
    assert np.isnan(y).any((0, 2, 3)).tolist() == [True, True, False, False]


def test_channels_stay_innermost_while_they_are_split_and_shuffled():
    net = Net()
    x = conv(net, net.input((2, 3, 4, 5)), 3, 6, size=1)
    halves = net.Reshape(x, net.constant(np.array([2, 2, 3, 4, 5])))
    gated = net.Mul(net.Softmax(halves, axis=1), net.random(2, 3, 1, 1))
    shuffled = net.Transpose(gated, perm=[0, 2, 1, 3, 4])
    y = conv(net, net.Reshape(shuffled, net.constant(np.array([2, 6, 4, 5]))), 6, 2, size=1)
    net.check(y)
    values = graph.optimize(import_model(net.model(y))).values()
    perms = [value.attrs["perm"] for value in values if "perm" in value.attrs]
    assert perms == [(0, 2, 3, 1), (0, 1, 2, 4, 3), (0, 3, 1, 2)]
