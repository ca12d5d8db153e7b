"""Forms of old opsets, and modes that ONNX's node tests lack, against ONNX Runtime."""

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

from _dp_nn.graphs import interpreter, onnx_file

CONSTANTS = """
    int64 one = {1}, int64 three = {3}, int64[1] last = {-1}, int64[1] step = {-2},
    int64[1] most = {9223372036854775807}, int64[1] least = {-9223372036854775808}, int64[2] space = {2, 3},
    float[0] empty = {}, float[4] scales = {1, 1, 1.7, 0.6}, float[4] twice = {1, 1, 2, 2},
    int64[4] ends = {1, 0, 2, 3}, int64[1] far_back = {-100}, int64[4] sizes = {2, 4, 9, 3},
    int64[8] pads = {0, 0, 2, -1, 0, 0, -1, 3},
    float[4] gain = {1, -2, 3, 0.5}, float[4] shift = {0.1, 0.2, 0.3, 0.4}, float[2] pair = {2, -1},
    float[4] mean = {4, 3, 2, 1}, float[4] variance = {1, 2, 3, 4}
"""
RESIZE = 'y = Resize<mode="{}", coordinate_transformation_mode="{}", nearest_mode="floor">(x, empty, {})'
# A convolution's result is held with its channels last. This one's is [2, 4, 4, 4], so no shape would tell.
AFTER_A_CONVOLUTION = [
    "y = Mul(c, gain)",
    "g = Unsqueeze<axes=[1, 2]>(gain) y = PRelu(c, g)",
    "g = Unsqueeze<axes=[1, 2, 3, 4]>(pair) y = Sub(c, g)",
    "t = Transpose<perm=[0, 2, 1, 3]>(c) y = Sub(t, c)",
    "g = GlobalAveragePool(c) y = Div(c, g)",
    "t = Transpose<perm=[0, 2, 1, 3]>(c) y = Concat<axis=1>(c, t)",
    "y = Concat<axis=-2>(c, c)",
    "y = Pad(c, pads)",
    "y = Softmax<axis=2>(c)",
    "y = Conv(c, c)",
    "d = Conv<group=2, dilations=[2, 1]>(x, kernel) s = Shape(d) y = Cast<to=1>(s)",
]
BODIES = {
    11: [
        "y = Softmax(x)",
        "y = Softmax<axis=-2>(x)",
        "y = LogSoftmax<axis=2>(x)",
        "y = ReduceMean<axes=[2, -1], keepdims=0>(x)",
        "y = ReduceSum<axes=[1]>(x)",
        "y = ReduceL2(x)",
        "u = Unsqueeze<axes=[0, -1]>(x) y = Squeeze<axes=[0]>(u)",
        "a, y = Split<axis=-1, split=[2, 4]>(x)",
        "y, mask = Dropout<ratio=0.5>(x)",
        "y, a, b, c, d = BatchNormalization(x, gain, shift, mean, variance)",
        "y = Conv<group=2, dilations=[2, 1], pads=[2, 0, 1, 1], strides=[1, 2]>(x, kernel, gain)",
        'y = Conv<group=2, auto_pad="SAME_UPPER", strides=[2, 2]>(x, kernel)',
        'y = Conv<group=2, auto_pad="VALID">(x, kernel)',
        "y = Conv<pads=[1, 0]>(line, line)",
        "y = Conv<pads=[0, 1, 1, 0, 1, 0], strides=[1, 2, 1]>(volume, volume)",
        "y, unused = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)",
        "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], dilations=[2, 2], pads=[1, 0, 0, 0],"
        " ceil_mode=1>(x)",
        *(f"c = Conv<group=2>(x, kernel) {reader}" for reader in AFTER_A_CONVOLUTION),
        "y = Slice(x, last, least, last, step)",
        "y = Slice(x, far_back, least, last, step)",
        "y = Slice(x, step, most, last)",
        "y = Pad(x, pads)",
        'y = Pad<mode="reflect">(x, pads)',
        RESIZE.format("nearest", "asymmetric", "twice"),
        RESIZE.format("nearest", "tf_half_pixel_for_nn", "empty, sizes"),
        RESIZE.format("linear", "pytorch_half_pixel", "scales"),
        RESIZE.format("linear", "align_corners", "scales"),
        RESIZE.format("cubic", "half_pixel", "scales"),
        RESIZE.format("cubic", "align_corners", "empty, sizes"),
        "s = SplitToSequence<axis=1>(x, three) y = SequenceAt(s, one)",
        "s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
        "n = Neg(x) s = SequenceConstruct(x, n) y = ConcatFromSequence<axis=2>(s)",
    ],
    19: [
        "y = ReduceMax<keepdims=0>(x, space)",
        'c = Conv<group=2>(x, kernel) y = Pad<mode="edge">(c, ends, , space)',
        "y = GroupNormalization<num_groups=2>(x, pair, pair)",
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)",
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1,"
        " count_include_pad=1>(x)",
        'y = Resize<mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5>(x, , , sizes)',
        "s = Shape<start=-1>(x) c = Greater(s, three) y = If(c) <"
        " then_branch = a () => (float[?, ?, ?, ?] p) { p = Relu(x) },"
        " else_branch = b () => (float[?, ?, ?, ?] q) { q = Neg(x) }>",
    ],
}
SHAPES = {"x": (2, 4, 5, 6), "kernel": (4, 2, 2, 3), "line": (2, 3, 4), "volume": (2, 2, 3, 3, 2)}


@pytest.mark.parametrize("opset", BODIES)
def test_outputs_are_those_of_onnx_runtime(opset):
    random = np.random.default_rng(0)
    values = {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in SHAPES.items())
    header = f'<ir_version: 9, opset_import: ["": {opset}]> g ({inputs}) => (float[] y) <{CONSTANTS}>'
    models = [onnx.parser.parse_model(f"{header} {{ {body} }}") for body in BODIES[opset]]
    graphs = [onnx_file.to_graph(model) for model in models]
    for graph in graphs:
        interpreter.require_supported(graph)
    outputs = jax.jit(lambda values: [interpreter.run(graph, values) for graph in graphs])(values)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for body, model, (output,) in zip(BODIES[opset], models, outputs, strict=True):
        (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, values)
        np.testing.assert_allclose(output, expected, rtol=1e-5, atol=1e-5, err_msg=body, strict=True)
