"""The layers of random models. Each takes the model so far and a value, and gives a new value.

A layer need not fit its operand: one that ONNX Runtime refuses, or that raises `Unfit`, is dropped.
"""

import math

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

LAYERS = []
DTYPES = ["float32"] * 12 + ["float64", "float16", "bool", "int8", "uint8", "int16", "uint16"]
DTYPES += ["int32", "int32", "uint32", "int64", "int64", "uint64"]


class Unfit(Exception):
    pass


def need(condition):
    if not condition:
        raise Unfit


def layer(weight=1, *, rank=0, empty=False, floats=False, jumps=False):
    """`empty`: it takes tensors without cells. `jumps`: a rounding error could flip its result."""

    def register(build):
        def guarded(m, x):
            need(x.ndim >= rank and (empty or x.array.size))
            need(x.exact or not jumps)
            need(x.dtype.kind == "f" or not floats)
            return build(m, x)

        guarded.takes_empty = empty
        LAYERS.extend([guarded] * weight)

    return register


def partner(m, x):
    """Something that broadcasts to `x`: an earlier value, or a new operand."""
    earlier = [y for y in m.values if (y.shape, y.dtype) == (x.shape, x.dtype)]
    if earlier and m.chance(0.35):
        return m.pick(earlier)
    shape = [n if m.chance(0.2 if m.symbolic else 0.6) else 1 for n in x.shape]
    return m.operand(shape[m.integer(0, x.ndim) :], x.dtype)


def positive(m, x):
    return m.Add(m.Abs(x), np.ones((), x.dtype))


def cast(m, x, dtype):
    return m.Cast(x, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))


def with_axes(m, op, x, axes, since, **attrs):
    """`axes` became an input at the opset `since`."""
    return m.node(op, x, axes, **attrs) if m.opset >= since else m.node(op, x, axes=axes, **attrs)


@layer(3, empty=True)
def exact_unary(m, x):
    return m.node(m.pick(["Neg", "Abs", "Relu", "Identity", "Not", "BitwiseNot"]), x)


@layer(3, empty=True, floats=True)
def smooth_unary(m, x):
    ops = ["Tanh", "Sigmoid", "Erf", "Exp", "Sin", "Cos", "Atan", "Asinh", "Sinh", "Cosh", "Gelu"]
    ops += ["Softplus", "Softsign", "Elu", "Selu", "Celu", "LeakyRelu", "HardSigmoid", "HardSwish"]
    op = m.pick([*ops, "Mish", "Log", "Sqrt", "Reciprocal"])
    return m.node(op, positive(m, x) if op in ("Log", "Sqrt", "Reciprocal") else x, exact=False)


@layer(empty=True, jumps=True)
def stepping_unary(m, x):
    return m.node(m.pick(["Floor", "Ceil", "Round", "Sign", "ThresholdedRelu", "IsNaN"]), x)


@layer(6, empty=True)
def binary(m, x):
    logic = ["And", "Or", "Xor"] if x.dtype == bool else ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]
    ops = ["Add", "Add", "Sub", "Mul", "Mul", "Min", "Max", "PRelu"]
    op, pair = m.pick(ops + logic * (x.dtype.kind != "f")), [x, partner(m, x)]
    return m.node(op, *(pair if op == "PRelu" or m.chance(0.5) else pair[::-1]))


@layer(empty=True)
def stretch(m, x):
    need(x.ndim < 5)
    return m.Add(x, m.operand([m.integer(1, 3), *[1] * x.ndim], x.dtype))


@layer(empty=True)
def variadic(m, x):
    op = m.pick(["Sum", "Mean", "Max", "Min"])
    return m.node(op, x, *(partner(m, x) for _ in range(m.integer(0, 3))), exact=op != "Mean")


@layer(2, empty=True)
def divide(m, x):
    divisor = np.array(m.pick([1, 2, 3, 7] + [-2, -5] * (x.dtype.kind in "if")), x.dtype)
    if x.dtype.kind == "f" and m.chance(0.7):
        return m.Div(x, positive(m, partner(m, x)) if m.chance(0.5) else divisor, exact=False)
    need(x.exact)
    if m.chance(0.5):
        return m.Mod(x, divisor, fmod=int(x.dtype.kind == "f" or m.chance(0.5)))
    return m.Div(x, divisor, exact=x.dtype.kind != "f")


@layer(empty=True)
def power(m, x):
    if x.dtype.kind == "f" and m.chance(0.5):
        return m.Pow(positive(m, x), np.array(m.pick([0.5, -1, 1.5]), x.dtype), exact=False)
    return m.Pow(x, np.array(m.integer(0, 3), x.dtype), exact=x.dtype.kind != "f")


@layer(empty=True)
def clip(m, x):
    low, high = (np.array(bound, x.dtype) for bound in (m.integer(0, 1), m.integer(1, 3)))
    return m.Clip(x, low if m.chance(0.7) else None, high)


@layer(2, empty=True, jumps=True)
def compare(m, x):
    need((other := partner(m, x)).exact)
    test = m.node(m.pick(["Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"]), x, other)
    return m.Where(test, x, partner(m, x)) if m.chance(0.7) else test


@layer(3, empty=True)
def convert(m, x):
    dtype = np.dtype(m.pick(DTYPES))
    need(x.exact or dtype.kind == "f")
    return cast(m, m.Abs(x) if dtype.kind == "u" and x.dtype.kind == "f" else x, dtype)


@layer(3, rank=2, empty=True)
def transpose(m, x):
    return m.Transpose(x, perm=m.rng.permutation(x.ndim).tolist())


@layer(3)
def reshape(m, x):
    rest, new = x.array.size, []
    if x.ndim and m.chance(0.5):
        rest, new = rest // x.shape[0], [0]
    for _ in range(m.integer(0, 3)):
        new.append(m.pick([n for n in range(1, 20) if rest % n == 0]))
        rest //= new[-1]
    new.insert(m.integer(new[:1] == [0], len(new)), -1)
    return m.Reshape(x, new)


@layer(empty=True)
def unit_axes(m, x):
    if m.chance(0.3):
        return m.Flatten(x, axis=m.integer(0, x.ndim))
    if 1 in x.shape and not m.symbolic:
        return with_axes(m, "Squeeze", x, [x.shape.index(1)], 13)
    need(x.ndim < 5)
    return with_axes(m, "Unsqueeze", x, [m.integer(-x.ndim - 1, x.ndim)], 13)


@layer(2, rank=1, empty=True)
def slices(m, x):
    axis, step = m.axis(x), m.pick([1, 1, 1, 2, 3, -1, -2])
    start, stop = m.pick([(0, 2**63 - 1), (1, 99), (0, -1), (-2, 5), (m.integer(-4, 4), 3)])
    if step < 0:
        start, stop = m.pick([(-1, -99), (99, 0), (-2, -(2**63))])
    return m.Slice(x, [start], [stop], [axis], [step])


@layer(rank=1, empty=True)
def split(m, x):
    axis = m.axis(x)
    cut = m.integer(0, x.shape[axis])
    sizes = [cut, x.shape[axis] - cut]
    if m.opset >= 13:
        return m.pick(m.Split(x, sizes, axis=axis, outputs=2))
    return m.pick(m.Split(x, split=sizes, axis=axis, outputs=2))


@layer(2, rank=1, empty=True)
def concat(m, x):
    axis, shape = m.axis(x), list(x.shape)
    shape[axis] = m.integer(0, 3)
    other = m.pick([y for y in m.values if (y.shape, y.dtype) == (x.shape, x.dtype)])
    parts = [
        x,
        other,
        *[m.operand(shape, x.dtype) for _ in range(m.chance(0.4) and not m.symbolic)],
    ]
    return m.Concat(*(parts if m.chance(0.5) else parts[::-1]), axis=axis)


@layer(rank=1)
def pad(m, x):
    mode = m.pick(["constant", "constant", "edge", "reflect", "wrap"][: 4 + (m.opset >= 19)])
    most = {"reflect": [n - 1 for n in x.shape], "wrap": x.shape}.get(mode, [2] * x.ndim)
    pads = [m.integer(0, min(limit, 2)) * m.chance(0.5) for limit in [*most, *most]]
    if mode == "constant" and m.chance(0.2):
        pads[m.axis(x)] = -1
    need(not m.symbolic or mode in ("constant", "edge"))  # at other sizes, the rest are undefined
    return m.Pad(x, pads, m.operand((), x.dtype) if m.chance(0.5) else None, mode=mode)


@layer(empty=True)
def repeat(m, x):
    if m.chance(0.5):
        return m.Tile(x, [m.pick([1, 1, 2, 3]) for _ in x.shape])
    need(x.ndim < 5)
    return m.Expand(x, [2, *(3 if n == 1 and not m.symbolic else 1 for n in x.shape)])


@layer(empty=True, rank=1)
def shape_arithmetic(m, x):
    shape = m.Shape(x)
    match m.integer(0, 2):
        case 0:
            return m.Add(x, cast(m, m.ConstantOfShape(shape), x.dtype))
        case 1:
            count = m.Gather(shape, m.constant(x.ndim - 1))
            return m.Add(x, cast(m, m.Range(m.constant(0), count, m.constant(1)), x.dtype))
    need(x.array.size)
    return m.Reshape(x, m.Slice(shape, *map(m.constant, ([-1], [-99], [0], [-1]))))


def indices(m, extent, shape, dtype="int64"):
    return m.rng.integers(-extent, extent, shape).astype(dtype)


@layer(2, rank=1)
def gather(m, x):
    axis, dtype = m.axis(x), m.pick(["int64", "int32"])
    match m.integer(0, 3):
        case 0:
            shape = [m.integer(1, n) for n in x.shape]
            return m.GatherElements(x, indices(m, x.shape[axis], shape, dtype), axis=axis)
        case 1:
            places = [indices(m, n, 3) for n in x.shape[: m.integer(1, x.ndim)]]
            return m.GatherND(x, np.stack(places, -1))
    shape = m.pick([(), (1,), (3,), (2, 2)])
    return m.Gather(x, indices(m, x.shape[axis], shape, dtype), axis=axis)


@layer(2, rank=1)
def scatter(m, x):
    attrs = {"reduction": m.pick(["none", "add", "mul", "max", "min"])} if m.opset >= 18 else {}
    if m.chance(0.5):
        axis, shape = m.axis(x), [m.integer(1, n) for n in x.shape]
        places = indices(m, x.shape[axis], shape)
        return m.ScatterElements(x, places, m.operand(shape, x.dtype), axis=axis, **attrs)
    depth = m.integer(1, x.ndim)
    places = np.stack([indices(m, n, 3) for n in x.shape[:depth]], -1)
    return m.ScatterND(x, places, m.operand([3, *x.shape[depth:]], x.dtype), **attrs)


@layer(rank=2)
def triangle(m, x):
    return m.Trilu(x, m.parameter(m.integer(-2, 2)), upper=m.integer(0, 1))


@layer(rank=4)
def blocks(m, x):
    if m.chance(0.5):
        return m.SpaceToDepth(x, blocksize=2)
    return m.DepthToSpace(x, blocksize=2, mode=m.pick(["DCR", "CRD"]))


@layer(4, rank=1, empty=True)
def reduce(m, x):
    ops = ["Sum", "Sum", "SumSquare", "L1", "Max", "Min", "Mean", "L2", "LogSumExp", "Prod"]
    op = m.pick(
        ops[: 4 if not x.array.size or m.may_be_empty else 10 if x.dtype.kind == "f" else 6]
    )
    axes = sorted({m.axis(x) % x.ndim for _ in range(m.integer(1, 3))})
    keep = m.integer(0, 1)
    y = with_axes(
        m, f"Reduce{op}", x, axes, 13 if op == "Sum" else 18, keepdims=keep, exact=op in ops[:6]
    )
    return m.Sub(x, y) if keep and m.chance(0.4) else y


@layer(rank=1, jumps=True)
def extremes(m, x):
    axis = m.axis(x)
    match m.integer(0, 3):
        case 0:
            return m.Hardmax(x, axis=axis)
        case 1:
            attrs = {"select_last_index": m.integer(0, 1)} if m.opset >= 12 else {}
            op = m.pick(["ArgMax", "ArgMin"])
            return m.node(op, x, axis=axis, keepdims=m.integer(0, 1), **attrs)
    k = m.integer(1, x.shape[axis])
    return m.pick(m.TopK(x, [k], axis=axis, largest=m.integer(0, 1), outputs=2))


@layer(rank=1, empty=True)
def running_sum(m, x):
    flags = {"exclusive": m.integer(0, 1), "reverse": m.integer(0, 1)}
    return m.CumSum(x, m.parameter(m.axis(x)), **flags)


@layer(rank=1, jumps=True)
def selection(m, x):
    """Shapes that depend on the data."""
    match m.integer(0, 2):
        case 0:
            return m.NonZero(x)
        case 1:
            return m.pick(m.Unique(x, outputs=4))
    axis = m.axis(x)
    return m.Compress(x, m.operand([x.shape[axis]], "bool"), axis=axis)


@layer(rank=1)
def one_hot(m, x):
    need(x.dtype == "int64" and x.ndim < 4)
    return m.OneHot(x, m.parameter(4), m.operand([2], "float32"), axis=m.integer(-1, x.ndim))


@layer(2, rank=1, floats=True)
def softmax(m, x):
    return m.node(m.pick(["Softmax", "Softmax", "LogSoftmax"]), x, axis=m.axis(x), exact=False)


@layer(3, rank=2, floats=True)
def normalize(m, x):
    def channels():
        return m.operand([x.shape[1]], x.dtype)

    match m.integer(0, 4):
        case 0:
            statistics = channels(), positive(m, channels())
            return m.BatchNormalization(x, channels(), channels(), *statistics, exact=False)
        case 1:
            return m.InstanceNormalization(x, channels(), channels(), epsilon=0.1, exact=False)
        case 2:
            return m.LRN(x, size=3, alpha=0.1, exact=False)
    axis = m.pick([-1, -1, -2])
    weights = [m.operand(x.shape[axis:], x.dtype) for _ in range(m.integer(1, 2))]
    return m.LayerNormalization(x, *weights, axis=axis, epsilon=0.1, exact=False)


@layer(4, rank=1)
def product(m, x):
    width = m.extent()
    if x.ndim == 2 and m.chance(0.4):
        a, b = m.integer(0, 1), m.integer(0, 1)
        weights = m.operand((x.shape[1 - a], width)[:: 1 - 2 * b], x.dtype)
        bias = m.operand(m.pick([(), (width,), (1, width)]), x.dtype)
        return m.Gemm(x, weights, bias, transA=a, transB=b, alpha=0.5, beta=m.pick([1.0, 2.0]))
    if x.ndim > 1 and m.chance(0.2):
        return m.MatMul(m.operand((width, x.shape[-2]), x.dtype), x)
    batch = [n if m.chance(0.5) else 1 for n in x.shape[:-2]] if m.chance(0.3) else []
    shape = [*batch, x.shape[-1], width] if m.chance(0.9) else x.shape[-1:]
    return m.MatMul(x, m.operand(shape, x.dtype))


@layer(rank=2)
def einsum(m, x):
    letters = "abcdefg"[: x.ndim]
    shared = [axis for axis in range(x.ndim) if m.chance(0.5)]
    theirs = "".join(letters[axis] for axis in shared) + "z"
    kept = "".join(c for c in m.rng.permutation([*letters, "z"]) if m.chance(0.6))
    other = m.operand([*(x.shape[axis] for axis in shared), 2], x.dtype)
    return m.Einsum(x, other, equation=f"{letters},{theirs}->{kept}")


@layer(rank=2, floats=True)
def attention(m, x):
    keys = m.Transpose(x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
    scores = m.MatMul(m.Mul(x, m.constant(np.array(0.125, x.dtype))), keys)
    scores = m.Add(scores, partner(m, scores)) if m.chance(0.5) else scores
    return m.MatMul(m.Softmax(scores, axis=-1, exact=False), x)


def window(m, x, dilates=True):
    sizes = [m.pick([1, 2, 3, 3]) for _ in x.shape[2:]]
    attrs = {"kernel_shape": sizes, "strides": [m.pick([1, 1, 2]) for _ in sizes]}
    if m.chance(0.15):
        return attrs | {
            "auto_pad": m.pick(["SAME_UPPER", "SAME_LOWER"]),
            "strides": [1] * len(sizes),
        }
    attrs["pads"] = [m.pick([size // 2, m.integer(0, size - 1)]) for size in sizes * 2]
    if dilates and m.chance(0.15):
        attrs["dilations"] = [2] * len(sizes)
    for axis, (extent, size) in enumerate(zip(x.shape[2:], sizes, strict=True)):
        span = (size - 1) * (1 + ("dilations" in attrs)) + 1
        need(extent + sum(attrs["pads"][axis :: len(sizes)]) >= span)
    return attrs


@layer(6, rank=3, floats=True)
def convolve(m, x):
    attrs, channels = window(m, x), x.shape[1]
    group = m.pick([1, 1, *(n for n in (2, channels) if channels % n == 0)])
    each = m.extent() if group == 1 else m.pick([1, 1, 2])
    bias = m.operand([each * group], x.dtype) if m.chance(0.7) else None
    if m.chance(0.25):
        weights = m.operand([channels, each, *attrs["kernel_shape"]], x.dtype)
        return m.ConvTranspose(x, weights, bias, group=group, **attrs)
    weights = m.operand([each * group, channels // group, *attrs["kernel_shape"]], x.dtype)
    return m.Conv(x, weights, bias, group=group, exact=False, **attrs)  # Winograd's rounds


@layer(3, rank=3, floats=True)
def pool(m, x):
    match m.integer(0, 4):
        case 0:
            return m.node(m.pick(["GlobalAveragePool", "GlobalMaxPool"]), x, exact=False)
        case 1 | 2:
            return m.MaxPool(x, **window(m, x, dilates=False))
    attrs = window(m, x, dilates=False) | {"count_include_pad": m.integer(0, 1)}
    return m.AveragePool(x, exact=False, **attrs)


@layer(2, rank=3, floats=True)
def resize(m, x):
    need(x.ndim <= 4 and m.opset >= 13)
    scales = np.array([1, 1, *(m.pick([0.5, 1, 2, 4]) for _ in x.shape[2:])], "float32")
    need(math.prod((x.shape * scales).astype(int)))
    mode = m.pick(["nearest", "linear", "cubic"][: x.ndim - 1])
    places = m.pick(["half_pixel", "asymmetric"])
    attrs = {"mode": mode, "coordinate_transformation_mode": places}
    attrs["nearest_mode"] = m.pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    return m.Resize(x, None, m.parameter(scales), exact=mode == "nearest", **attrs)


@layer(rank=4, floats=True)
def grid_sample(m, x):
    grid = m.operand([x.shape[0], 2, 3, 2], x.dtype)
    attrs = {"padding_mode": m.pick(["zeros", "border"]), "align_corners": m.integer(0, 1)}
    return m.GridSample(x, grid, exact=False, **attrs)


@layer(2, rank=3, floats=True)
def recurrent(m, x):
    op, gates = m.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction, width = m.pick(["forward", "reverse", "bidirectional"]), m.extent()
    count, rows = 1 + (direction == "bidirectional"), gates * width

    def small(*shape):  # or errors would grow from step to step
        return (m.cells(shape, x.dtype) / 16).astype(x.dtype)

    need(x.ndim == 3 and x.dtype == "float32")
    weights = small(count, rows, x.shape[2]), small(count, rows, width), small(count, 2 * rows)
    lengths = m.rng.integers(1, x.shape[0] + 1, x.shape[1], "int32") if m.chance(0.3) else None
    attrs = {"linear_before_reset": m.integer(0, 1)} if op == "GRU" else {}
    attrs |= {"direction": direction, "hidden_size": width}
    return m.pick(m.node(op, x, *weights, lengths, outputs=2, exact=False, **attrs))


@layer(2, rank=1, jumps=True)
def quantize(m, x):
    need(x.dtype == "float32")
    scale, zero = np.array(0.25, "float32"), m.cells((), m.pick(["uint8", "int8"]))
    codes = m.QuantizeLinear(x, scale, zero)
    if m.chance(0.5):
        return m.DequantizeLinear(codes, scale, zero)
    weights = m.cells((x.shape[-1], m.extent()), zero.dtype)
    sums = m.MatMulInteger(codes, weights, zero, m.cells((), zero.dtype))
    return m.Mul(cast(m, sums, "float32"), np.array(1 / 16, "float32"))
