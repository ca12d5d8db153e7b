import jax
import numpy as np
import onnx
import pytest

from _dp_nn.graphs import interpreter, onnx_file, precision, protos
from _dp_nn.graphs.operators import NEWEST_OPSET


def parsed(body, constants="", inputs="float[N] x", opset=20):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]>'
    text = f"{header} g ({inputs}) => (float[] y) <{constants}> {{ {body} }}"
    return onnx_file.to_graph(onnx.parser.parse_model(text))


NETWORK = parsed(
    """
    big = Resize<mode="cubic">(x, , scales)
    conv = Conv<pads=[1, 0, 0, 1]>(big, kernel)
    norm = BatchNormalization(conv, gain, gain, gain, gain)
    pool = MaxPool<kernel_shape=[2, 2]>(norm)
    dilated = MaxPool<kernel_shape=[2, 2], dilations=[2, 1]>(pool)
    mean = AveragePool<kernel_shape=[2, 2]>(dilated)
    batch = Shape<end=1>(mean)
    shape = Concat<axis=0>(batch, rest)
    flat = Reshape(mean, shape)
    active = Gelu(flat)
    halved = Mul(active, half)
    y = LogSoftmax(halved)
    """,
    "float[4] scales = {1, 1, 1.5, 1.5}, float[2, 1, 2, 2] kernel = {1, -2, 3, 1, 0.5, 2, -1, -1},"
    "float[2] gain = {0.5, 2}, int64[1] rest = {-1}, float half = {0.5}",
    "float[1, 1, 4, 4] x",
)


def test_gradients_of_each_example_are_those_of_finite_differences():
    images = np.random.default_rng(0).standard_normal((3, 1, 1, 4, 4))
    with jax.enable_x64():
        weights = {name: NETWORK.constants[name].astype(float) for name in interpreter.weight_names(NETWORK)}

        def loss(weights, x):
            return interpreter.run(NETWORK, {"x": x, **weights})[0][0, 0]

        gradients = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(weights, images)
        loss = jax.jit(loss)
        for name in "kernel", "gain":
            direction = np.random.default_rng(1).standard_normal(weights[name].shape)
            for image, gradient in zip(images, np.asarray(gradients[name]), strict=True):
                up, down = (
                    float(loss(weights | {name: weights[name] + h * direction}, image)) for h in (1e-6, -1e-6)
                )
                assert np.vdot(gradient, direction) == pytest.approx((up - down) / 2e-6, rel=1e-5)


def test_gradients_at_kinks_are_those_of_pytorch():
    ties = "r = Reshape(x, line) m = Mod<fmod=1>(r, three)"
    expected = {
        "y = Relu(x)": [0, 0, 1, 1],
        "y = Abs(x)": [-1, 0, 1, 1],
        "y = Clip(x, zero, six)": [0, 0, 1, 0],
        "y = LeakyRelu<alpha=0.25>(x)": [0.25, 0.25, 1, 1],
        "y = HardSwish(x)": [0, 0.5, 1, 1],
        "z = Mul(x, x) d = Sub(z, z) y = ReduceL2(d)": [0, 0, 0, 0],
        f"{ties} y = MaxPool<kernel_shape=[2]>(m)": [1, 1, 1, 0],
        f"{ties} y = MaxPool<kernel_shape=[2], dilations=[2]>(m)": [1, 1, 0, 0],
    }
    constants = "float zero = {0}, float three = {3}, float six = {6}, int64[3] line = {1, 1, 4}"

    def gradient(body, x):
        return jax.grad(lambda x: interpreter.run(parsed(body, constants), {"x": x})[0].sum())(x)

    gradients = jax.jit(lambda x: {body: gradient(body, x) for body in expected})(np.float32([-3, 0, 3, 6]))
    assert {body: values.tolist() for body, values in gradients.items()} == expected


def test_constants_and_shapes_stay_in_numpy_while_tracing():
    graph = parsed(
        "s = Shape(x) big = Add(s, offset) p = MaxPool<kernel_shape=[2]>(line) e = Erf(p) y = Neg(x)",
        "int64 offset = {4611686018427387904}, float[1, 1, 3] line = {-1, 0, -2}",
    )

    def function(x):
        big, e = interpreter.run(graph.computing(["big", "e"]), {"x": x})
        assert (type(big), type(e)) == (np.ndarray, np.ndarray)
        assert (big.tolist(), e.tolist()) == ([2**62 + 3], [[[0, 0]]])

    assert not jax.make_jaxpr(function)(np.zeros(3, np.float32)).eqns


def test_weights_are_the_float_arrays_on_which_no_static_input_depends():
    assert interpreter.weight_names(NETWORK) == ["kernel", "gain"]
    graph = parsed(
        "twice = Add(size, size) shape = Cast<to=7>(twice) r = Reshape(x, shape)"
        "measured = Shape(w) e = Expand(r, measured) y = Mul(e, w)",
        "float[1] size = {1}, float[2] w = {1, 2}",
    )
    assert interpreter.weight_names(graph) == ["w"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = Cast<to=7>(x) y = Reshape(x, s)", "Reshape .* 'y' .* depends on the data"),
        ("y = MatMul(x, pair)", "MatMul .* 'y'"),
        ("i = Cast<to=7>(x) y = Add(i, huge)", "Add .* 32 bits"),
        ("y = ConstantOfShape(huge)", "ConstantOfShape .* limit"),
        ("y = Expand(zero, huge)", "Expand .* limit"),
        ("y = Tile(pair, huge)", "Tile .* limit"),
        ("end = Squeeze(huge) y = Range(zero, end, one)", "Range .* limit"),
        ("row = Expand(one, wide) column = Transpose(row) y = Add(row, column)", "Add .* limit"),
        ("no = Equal(one, one) y = Dropout(x, , no)", "Dropout .* training mode"),
        ("y = Det(x)", "Det .* not supported"),
    ],
)
def test_a_node_that_cannot_run_is_named(body, message):
    constants = (
        "float[2] pair = {1, 2}, int64[1] huge = {1099511627776}, int64[2] wide = {1, 1000000},"
        "int64 zero = {0}, int64 one = {1}"
    )
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: interpreter.run(parsed(body, constants), {"x": x}), np.zeros(3, np.float32))


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        (
            'a = RandomNormalLike(x) b = com.microsoft.FastGelu(a) y = Pad<mode="odd">(b, x)',
            20,
            "not supported: Pad with mode=odd, RandomNormalLike, com.microsoft.FastGelu; those of",
        ),
        ("y = Dropout(x, , yes)", 20, "Dropout in training mode"),
        ("y = Relu<leak=1>(x)", 20, "Relu with leak=1"),
        ("y = Loop(, yes) <body = b (int64 i, bool c) => (bool c, float[] r) { r = Neg(x) }>", 20, ": Loop$"),
        (
            "y = If(yes) <then_branch = a () => (float[] p) { p = Det(x) },"
            " else_branch = b () => (float[] q) { q = Neg(x) }>",
            20,
            ": Det$",
        ),
        ("y = Relu(x)", 10, "opset 10"),
        ("y = Relu(x)", NEWEST_OPSET + 100, f"Relu of opset {NEWEST_OPSET + 100}"),
        *[
            (f"y = {op}(x)", 20, rf"quantised \({op}\)")
            for op in ("DequantizeLinear", "QLinearConv", "MatMulInteger", "com.microsoft.MatMulNBits")
        ],
    ],
)
def test_one_message_names_all_that_is_unsupported(body, opset, message):
    with pytest.raises(ValueError, match=message):
        interpreter.require_supported(parsed(body, "bool yes = {1}", opset=opset))


def test_a_later_opset_is_refused_only_for_operators_that_changed(monkeypatch):
    monkeypatch.setattr(protos, "NEWEST_OPSET", 20)
    with pytest.raises(ValueError, match=r"not supported: Flatten of opset 21$"):
        interpreter.require_supported(parsed("r = Relu(x) y = Flatten(r)", opset=21))


def test_a_widened_graph_computes_in_float32():
    graph = parsed(
        "h = Cast<to=10>(x) s = Shape(h) c = ConstantOfShape<value=float16[1] {15360}>(s)"  # the bits of 1
        "m = Mul(h, h) a = Add(m, c) y = Max(a, floor)",
        "double floor = {-1.7e308}",
        "float16[1] x",
    )
    graph = precision.widened(graph)
    y, c = interpreter.run(graph.computing(["y", "c"]), {"x": np.float32([1000.25])})
    assert (graph.inputs[0].dtype, c.dtype, y.dtype) == (np.float32,) * 3
    assert y.tolist() == [1000.25**2 + 1]
    assert graph.constants["floor"] == np.finfo(np.float32).min
