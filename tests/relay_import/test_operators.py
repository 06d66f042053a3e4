"""Each operator against ONNX Runtime: on run-time inputs, on symbolic sizes, and folded."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.graph.models import Net

RNG = np.random.default_rng(0)
INT_MIN, INT_MAX = -(2**63), 2**63 - 1


def floats(*shape, low=-2.0, high=2.0):
    return RNG.uniform(low, high, shape).astype("float32")


def case(op_type, *operands, opset=18, **attrs):
    """Arrays are data. Lists and numbers, such as axes and shapes, are always constants."""
    return pytest.param(op_type, operands, opset, attrs, id=f"{op_type}-{opset}")


X, Y, POSITIVE = floats(2, 3, 4), floats(3, 1), floats(2, 3, low=0.1, high=0.9)
IMAGE, CHANNELS = floats(2, 4, 6, 5), [floats(4, low=0.5) for _ in range(4)]
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, 1.5, 2.5, -2.5], "float32")
A, B = np.array([7, -7, 7, -7, 0], "int32"), np.array([2, 2, -2, -2, 3], "int32")
P, Q = X > 0, Y > 0
POOLS = [
    {"kernel_shape": [2, 2]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "strides": [2, 3], "pads": [0, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [2, 2], "dilations": [2, 2], "pads": [1, 0, 1, 1]},
]
TRANSPOSED = [
    ([floats(4, 2, 3, 3), floats(2)], {"strides": [2, 3], "pads": [1, 0, 2, 1]}),
    ([floats(4, 2, 2, 1), floats(4)], {"strides": [3, 2], "group": 2, "output_padding": [2, 1]}),
    ([floats(4, 1, 3, 2)], {"strides": [2, 1], "group": 4, "auto_pad": "SAME_LOWER"}),
    ([floats(4, 1, 2, 2)], {"strides": [2, 1], "dilations": [3, 2], "pads": [4, 0, 0, 3]}),
    ([floats(4, 1, 3, 3)], {"strides": [2, 2], "output_shape": [12, 10]}),
]
LABELS, GRID = RNG.integers(0, 3, (2, 4)), floats(2, 3, 2, 2, low=-3, high=3)
BOXES = np.float32([[0.5, 1, 4, 4.5], [-3, 2, 12, 9], [2, 2, 2.2, 2.1]])
REDUCTIONS = ["Sum", "Max", "Min", "Prod", "Mean", "SumSquare", "L1", "L2", "LogSumExp"]

CASES = [
    *(case(name, X) for name in ["Atan", "Asinh", "Cos", "Cosh", "Erf", "Sin", "Sinh", "Tan"]),
    *(case(name, X) for name in ["Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Selu"]),
    *(case(name, X * 50) for name in ["Sigmoid", "Softplus", "Softsign", "Sign", "Identity"]),
    *(case(name, SPECIAL) for name in ["Abs", "Ceil", "Floor", "Round", "Exp", "Tanh", "Neg"]),
    *(case(name, SPECIAL) for name in ["IsNaN", "IsInf", "Reciprocal", "Relu", "Sqrt", "Log"]),
    *(case(name, POSITIVE) for name in ["Acos", "Asin", "Atanh"]),
    case("Acosh", POSITIVE + 1),
    case("IsInf", SPECIAL, detect_negative=0),
    case("Swish", X, alpha=0.5, opset=24),
    *(case("Gelu", X, approximate=form, opset=20) for form in ["none", "tanh"]),
    *(case(name, X, Y) for name in ["Add", "Sub", "Mul", "Div", "PRelu", "Min", "Max", "Mean"]),
    *(case(name, A, B) for name in ["Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor"]),
    *(
        case(name, A % 3, B)
        for name in ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
    ),
    *(case(name, P, Q) for name in ["And", "Or", "Xor"]),
    case("Not", P),
    case("BitwiseNot", A),
    case("Mod", X, Y, fmod=1),
    case("Sum", X, Y, X, Y, X),
    case("Where", P, X, Y),
    *(case("Pow", POSITIVE, exponent) for exponent in [2.0, 3.0, -0.7]),
    case("Pow", A, abs(B)),
    case("Clip", X, "", 0.5),
    case("Clip", X, 1.0, -1.0),
    case("Clip", SPECIAL[1:], min=-1.0, opset=9),
    *(
        case("Cast", X * 9, to=to)
        for to in [TensorProto.INT32, TensorProto.BOOL, TensorProto.DOUBLE]
    ),
    case("CastLike", A, X),
    *(case(f"Reduce{name}", X, [0, -1], keepdims=0) for name in REDUCTIONS),
    *(case(f"Reduce{name}", X, axes=[1], opset=11) for name in REDUCTIONS),
    *(case(f"Reduce{name}", floats(2, 0), [1]) for name in ["Sum", "Max", "Prod"]),
    case("ReduceLogSum", POSITIVE),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("ReduceMean", A),
    case("ReduceSum", floats(2, 4099), [1]),
    *(case("CumSum", X, 1, exclusive=n % 2, reverse=n // 2) for n in range(4)),
    *(case(name, X, opset=opset) for name in ["Softmax", "LogSoftmax"] for opset in [11, 13]),
    case("Softmax", X * 100, axis=0),
    case("Constant", value_ints=[1, 2]),
    case("Constant", value_float=0.5),
    case("Constant", value=numpy_helper.from_array(X)),
    case("ConstantOfShape", [2, 3], value=numpy_helper.from_array(A[:1])),
    case("Range", 9, -2, -3),
    case("Range", 1.0, 2.0, 0.3),
    case("Shape", X, start=-2),
    case("Size", X),
    case("Reshape", X, [0, -1, 3]),
    case("Reshape", floats(0, 3), [3, 0], allowzero=1),
    *(case("Flatten", X, axis=axis) for axis in [0, -1, 3]),
    case("Squeeze", Y),
    case("Squeeze", Y, [-1]),
    case("Unsqueeze", X, axes=[4, 0], opset=11),
    case("Unsqueeze", X, [-1, 1]),
    case("Transpose", X),
    case("Transpose", IMAGE, perm=[1, 3, 0, 2]),
    case("Concat", X, floats(2, 0, 4), floats(2, 1, 4), X + 1, axis=-2),
    case("Expand", Y, [2, 1, 4]),
    case("Tile", Y, [2, 3]),
    case("Slice", X, starts=[1, -3], ends=[9, -1], axes=[1, 2], opset=9),
    case("Slice", X, [-1, 1], [INT_MIN, INT_MAX], [2, 1], [-2, 1]),
    case("Slice", X, [2], [1], [1]),
    case("Split", X, [1, 3], axis=2, outputs=2),
    case("Split", X, axis=1, num_outputs=2, outputs=2),
    case("Split", X, axis=2, split=[3, 1], outputs=2, opset=11),
    case("Gather", X, np.array([[-1, 0], [2, -3]]), axis=1),
    case("Gather", X, -1, axis=2),
    case("Gather", floats(1, 4), np.array([0, -1], "int32")),
    case("GatherElements", X, RNG.integers(-3, 3, (2, 5, 3)), axis=1),
    case("GatherND", X, np.array([[[1, -1]], [[0, 2]]])),
    case("GatherND", X, np.array([[2], [-3]]), batch_dims=1),
    *(case("Trilu", X, 1, upper=upper) for upper in [0, 1]),
    case("Pad", X, [0, 1, -1, 1, 0, 2], 1.5),
    *(
        case("Pad", X, [2, 1], "", [-1], mode=mode, opset=19)
        for mode in ["edge", "reflect", "wrap"]
    ),
    case("Pad", Y, pads=[1, 0, 0, 2], value=2.0, opset=9),
    case("MatMul", floats(2, 1, 3, 4), floats(3, 4, 2)),
    case("MatMul", floats(3), X),
    case("MatMul", X, floats(4)),
    case("MatMul", floats(2, 0), floats(0, 3)),
    case("Gemm", floats(4, 3), floats(2, 4), Y, transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Conv", IMAGE, floats(3, 4, 3, 2), floats(3), strides=[2, 1], pads=[1, 0, 2, 1]),
    case("Conv", IMAGE, floats(6, 2, 2, 2), group=2, dilations=[2, 1], kernel_shape=[2, 2]),
    case("Conv", IMAGE, floats(8, 1, 2, 2), group=4, auto_pad="SAME_UPPER", kernel_shape=[2, 2]),
    case("Conv", X, floats(2, 3, 2), strides=[2], auto_pad="VALID"),
    case("Conv", floats(1, 2, 3, 4, 3), floats(2, 2, 2, 3, 1), pads=[0, 1, 0, 1, 1, 0]),
    *(
        case(name, IMAGE, opset=19, **attrs)
        for name in ["MaxPool", "AveragePool"]
        for attrs in POOLS
    ),
    *(case("AveragePool", IMAGE, count_include_pad=1, opset=19, **attrs) for attrs in POOLS[1:]),
    *(case(name, IMAGE) for name in ["GlobalAveragePool", "GlobalMaxPool"]),
    case("BatchNormalization", IMAGE, *CHANNELS, epsilon=0.1),
    case("InstanceNormalization", IMAGE, *CHANNELS[:2]),
    case("GroupNormalization", IMAGE, *CHANNELS[:2], num_groups=2, opset=21),
    case("LayerNormalization", X, floats(3, 4), floats(3, 4), axis=1, outputs=3),
    case("RMSNormalization", X, floats(4), opset=23),
    case("SimplifiedLayerNormalization", X, floats(4)),
    case("Dropout", X, 0.5, outputs=2),
    case("Dropout", X, ratio=0.5, opset=10),
    *(case(name, X) for name in ["Celu", "Shrink", "ThresholdedRelu"]),  # by ONNX's functions
    case("Pow", SPECIAL[[0, 1, 3, 5]], 0.5),
    case("Pow", np.array([3, -3, 1, -1, 0, 5]), np.array([20, 7, -4, -3, 64, 0])),
    *(
        case("BitShift", abs(A).astype("uint32"), abs(B).astype("uint32"), direction=direction)
        for direction in ["LEFT", "RIGHT"]
    ),
    *(
        case(name, np.round(X), axis=1, keepdims=last, select_last_index=last)
        for name in ["ArgMax", "ArgMin"]
        for last in [0, 1]
    ),
    *(case("Hardmax", np.round(X), opset=opset) for opset in [11, 13]),
    case("LogSoftmax", np.round(X), axis=1),
    case("EyeLike", POSITIVE, k=1, dtype=TensorProto.INT32),
    case("OneHot", np.array([[1, -1], [5, 0]]), 3, floats(2), axis=1),
    case("ReverseSequence", X, np.array([3, 1]), batch_axis=0, time_axis=1),
    case("CenterCropPad", X, [1, 7], axes=[1, -1]),
    case("Pad", X, [-1, 2], "", [-1], mode="edge"),
    *(case("DepthToSpace", floats(2, 8, 2, 3), blocksize=2, mode=m) for m in ["DCR", "CRD"]),
    case("SpaceToDepth", floats(2, 3, 4, 2), blocksize=2),
    *(
        case("MaxPool", np.round(IMAGE), outputs=2, storage_order=n % 2, **attrs)
        for n, attrs in enumerate(POOLS)
    ),
    *(case("LpPool", IMAGE, p=n + 1, **attrs) for n, attrs in enumerate(POOLS)),
    case("GlobalLpPool", IMAGE, p=3),
    *(case("LpNormalization", X, axis=1, p=p) for p in [1, 2]),
    case("LRN", IMAGE, size=3, alpha=0.5, beta=0.6, bias=2.0),
    case("MeanVarianceNormalization", IMAGE, opset=13),
    case("BatchNormalization", IMAGE, *CHANNELS, training_mode=1, outputs=3),
    *(
        case(name, X, LABELS, floats(3, low=0.5), ignore_index=1, reduction=reduction)
        for name in ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]
        for reduction in ["none", "mean"]
    ),
    case("SoftmaxCrossEntropyLoss", X, LABELS, reduction="sum", outputs=2),
    case("Einsum", X, floats(2, 5, 4), equation="bqd,bkd->bqk"),
    case("Einsum", X, floats(1, 4, 2), equation="...ij,...jk"),
    case("Einsum", floats(2, 3, 3), equation="bii->ib"),
    case("Einsum", X, floats(3), floats(5, 4), equation="abc,b,dc->d"),
    case("Einsum", floats(2), floats(3), equation="i,j"),
    *(case("ConvTranspose", IMAGE, *rest, **attrs) for rest, attrs in TRANSPOSED),
    case("ConvTranspose", X, floats(3, 2, 8), floats(2), strides=[4], pads=[2, 2]),
    case("Col2Im", floats(2, 8, 6), [4, 5], [2, 2], strides=[2, 2], pads=[0, 1, 0, 0]),
    case("Col2Im", floats(1, 3, 3), [7], [3], dilations=[2]),
    case("Resize", IMAGE, "", [1.0, 1.0, 2.0, 3.0], mode="nearest"),
    case("Resize", IMAGE, "", "", [4, 7], axes=[2, 3], mode="linear", antialias=1),
    case("Resize", IMAGE, "", "", [4, 7], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
    case("Resize", IMAGE, "", [1.0, 1.0, 0.5, 1.5], mode="cubic", exclude_outside=1),
    case("Resize", IMAGE, [1.0, 1.0, 0.6, 1.5], opset=10),
    case("Upsample", IMAGE, [1.0, 1.0, 2.0, 1.5], mode="linear", opset=9),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 2.5], opset=7),
    *(
        case("GridSample", IMAGE, GRID, mode=mode, padding_mode=edge, align_corners=n % 2, opset=20)
        for mode in ["nearest", "linear", "cubic"]
        for n, edge in enumerate(["zeros", "border", "reflection", "reflection"])
    ),
    case("GridSample", floats(1, 8, 2, 3, 2), floats(1, 2, 1, 2, 3), opset=20),
    *(case("AffineGrid", floats(2, 2, 3), [2, 1, 3, 4], align_corners=n, opset=20) for n in [0, 1]),
    case("RoiAlign", IMAGE, BOXES, np.array([1, 0, 1]), output_height=2, spatial_scale=0.5),
    case("RoiAlign", IMAGE, BOXES, np.array([1, 0, 1]), mode="max", sampling_ratio=2, opset=10),
    case("MaxRoiPool", IMAGE, np.insert(BOXES, 0, [1, 0, 1], axis=1), pooled_shape=[2, 3]),
    case("DFT", floats(2, 6, 1), 4, inverse=1),
    case("DFT", floats(2, 3, 5, 1), 8, 2, onesided=1, opset=20),
    case("STFT", floats(2, 12, 1), 3, floats(4), 4),
    *(case(name, 7, periodic=0) for name in ["HannWindow", "HammingWindow", "BlackmanWindow"]),
    case("MelWeightMatrix", 5, 32, 8000, 100.0, 4000.0),
]


@pytest.mark.parametrize("mode", ["inputs", "symbolic", "constants"])
@pytest.mark.parametrize(("op_type", "operands", "opset", "attrs"), CASES)
def test_operator(op_type, operands, opset, attrs, mode):
    net, operands = Net(opset), list(operands)
    for place, x in enumerate(operands):
        if isinstance(x, list) and isinstance(x[0], float):
            operands[place] = np.float32(x)
        if isinstance(x, np.ndarray) and mode != "constants":
            free = mode == "symbolic" and place == 0
            operands[place] = net.input(x, [None if free and n != 1 else n for n in x.shape])
    results = net.node(op_type, *operands, **attrs)
    program = net.check(*([results] if isinstance(results, str) else results))
    if mode == "constants":
        assert {step.name for step in program.steps} == {"copy"}
