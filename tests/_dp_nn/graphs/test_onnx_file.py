import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from _dp_nn.graphs import interpreter, onnx_file, protos
from _dp_nn.graphs.onnx_file import OnnxFile

X = np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)
KERNEL = np.float32([1, -2]).reshape(2, 1, 1, 1)


def small_model(dtype=np.float32, ir_version=8):
    """A convolution, a gain in a `Constant` node, and a side branch that we cannot run."""
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model = onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["": 13], producer_name: "maker", metadata_props: ["a": "b"]>
        g (float[N, 1, 2, 2] x) => (float[N, 2, 2, 2] y, int64[4, ?] side) {{
            cast = Cast<to={to}>(x)
            conv = Conv(cast, kernel)
            back = Cast<to=1>(conv)
            gain = Constant<value_floats=[1.0, 2.0]>()
            shift = Constant<value=float[1] {{0}}>()
            scaled = Mul(back, gain)
            y = Add(scaled, shift)
            side = NonZero(x)
        }}""")
    model.graph.node[4].attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32([0])))  # as raw bytes
    model.graph.initializer.append(numpy_helper.from_array(KERNEL.astype(dtype), "kernel"))
    if ir_version < 4:
        model.graph.input.append(onnx.helper.make_tensor_value_info("kernel", to, KERNEL.shape))
    return model


def saved(model, folder, external=False):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=external, location="weights", size_threshold=0)
    return path


def served(path):
    return onnxruntime.InferenceSession(path).run(["y"], {"x": X})[0]


def point_elsewhere(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("dtype", "ir_version", "external"),
    [(np.float32, 8, False), (np.float16, 8, True), (np.float32, 3, False)],
)
def test_onnx_runtime_serves_the_written_weights(tmp_path, dtype, ir_version, external):
    file = OnnxFile(saved(small_model(dtype, ir_version), tmp_path / "source", external))
    shutil.rmtree(tmp_path / "source")
    assert file.graph.inputs == (("x", (None, 1, 2, 2), np.float32),)
    tensors = {
        "kernel": 3 * KERNEL,
        "gain": np.array([4.0, 5]),
        "shift": np.ones(1),
        "bias": np.array([6.0, 7]),
    }
    path = tmp_path / "model.onnx"

    file.write(path, tensors, {("conv", 2): "bias"})

    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_array_equal(served(path), (X * [[[3]], [[-6]]] + [[[6]], [[7]]]) * [4, 5] + 1)
    assert {entry.name for entry in tmp_path.iterdir()} == {"model.onnx", *["model.onnx_data"] * external}
    assert len({entry.stat().st_mode for entry in tmp_path.iterdir()}) == 1
    assert OnnxFile(path).graph.constants["bias"].dtype == dtype

    file.write(path, {})
    again = onnx.load(path)
    again.graph.initializer[0].ClearField("data_location")
    assert again == small_model(dtype, ir_version)


@pytest.mark.parametrize(
    ("tensors", "new_inputs", "message"),
    [
        ({"kernel": 1e5 * KERNEL}, {}, "'kernel' do not fit in float16"),
        ({"kernel": np.nan * KERNEL}, {}, "NaN"),
        ({"kernel": KERNEL[0]}, {}, "no tensor 'kernel' of the shape"),
        ({"other": KERNEL}, {}, "no tensor 'other'"),
        ({"gain": np.ones(2)}, {("conv", 2): "gain"}, "already has a value named 'gain'"),
    ],
)
def test_unfit_weights_write_nothing(tmp_path, tensors, new_inputs, message):
    file = OnnxFile(saved(small_model(np.float16), tmp_path / "source", external=True))
    with pytest.raises(ValueError, match=message):
        file.write(tmp_path / "out.onnx", tensors, new_inputs)
    assert not list(tmp_path.glob("out*"))


FUNCTIONS = """
    <ir_version: 8, opset_import: ["": 13, "local": 1]>
    g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) {{ y = local.Scale(x) }}
    <domain: "local", opset_import: ["": 13, "local": 1]>
    Scale (a) => (b) {{ gain = Constant<value=float[1] {{2}}>() {} }}
"""


def test_a_constant_within_a_local_function_is_read_and_written(tmp_path):
    file = OnnxFile(saved(onnx.parser.parse_model(FUNCTIONS.format("b = Mul(a, gain)")), tmp_path))
    np.testing.assert_array_equal(interpreter.run(file.graph, {"x": X})[0], 2 * X)
    (name,) = interpreter.weight_names(file.graph)
    file.write(tmp_path / "out.onnx", {name: np.array([3.0])})
    np.testing.assert_array_equal(served(tmp_path / "out.onnx"), 3 * X)


def test_a_function_that_calls_itself_is_past_the_limit_on_nodes():
    with pytest.raises(ValueError, match="more than 200,000 nodes"):
        onnx_file.to_graph(onnx.parser.parse_model(FUNCTIONS.format("b = local.Scale(a)")))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (small_model().SerializeToString()[:100], "damaged"),
        (onnx.ModelProto(ir_version=8).SerializeToString(), "no graph"),
    ],
    ids=["empty", "pointer", "cut short", "no graph"],
)
def test_a_file_that_is_no_model_is_refused(tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.onnx: .*{message}"):
        OnnxFile(tmp_path / "bad.onnx")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda graph: graph.node.reverse(), "'scaled' is used before"),
        (lambda graph: graph.initializer.pop(), "'kernel' is used before"),
        (lambda graph: graph.node.append(graph.node[0]), "'cast' is defined twice"),
        (lambda graph: graph.initializer[0].dims.append(3), "'kernel' does not fit its shape"),
        (lambda graph: graph.initializer[0].dims.append(-1), "negative length"),
        (lambda graph: graph.initializer[0].dims.append(2**31), "limit is 8,589,934,592"),
        (lambda graph: setattr(graph.initializer[0], "data_type", 999), "damaged"),
        (lambda graph: setattr(graph.initializer[0], "raw_data", (np.nan * KERNEL).tobytes()), "holds NaN"),
    ],
)
def test_a_spoilt_graph_is_refused(tmp_path, spoil, message):
    model = small_model()
    spoil(model.graph)
    with pytest.raises(ValueError, match=message):
        OnnxFile(saved(model, tmp_path))


def test_infinite_constants_are_kept(tmp_path):
    model = small_model()
    model.graph.initializer[0].raw_data = (np.inf * KERNEL).tobytes()
    assert OnnxFile(saved(model, tmp_path)).graph.constants["kernel"].ravel().tolist() == [np.inf, -np.inf]


@pytest.mark.parametrize(("module", "limit"), [(onnx_file, "MAX_FILE_BYTES"), (protos, "MAX_NODES")])
def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 7)
    with pytest.raises(ValueError, match=r"limit is 7|more than 7 nodes"):
        OnnxFile(saved(small_model(), tmp_path))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../beside"}, "outside the model's folder"),
        ({"location": "{}/source/weights"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "up/beside"}, "outside the model's folder"),
        ({"location": "gone"}, "'gone' is missing"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"offset": "4"}, "too short"),
        ({"offset": "-4"}, "not a count of bytes"),
        ({"length": "4"}, "needs 8 bytes"),
    ],
)
def test_external_data_must_lie_whole_in_the_folder(tmp_path, entries, message):
    path = saved(small_model(), tmp_path / "source", external=True)
    shutil.copy(path.with_name("weights"), tmp_path / "beside")
    path.with_name("link").symlink_to(tmp_path / "beside")
    path.with_name("up").symlink_to(tmp_path)
    path.with_name("pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    point_elsewhere(path, **{key: value.format(tmp_path) for key, value in entries.items()})
    with pytest.raises(ValueError, match=message):
        OnnxFile(path)


@pytest.mark.parametrize("blobs", ["models--a--b/blobs", "blobs/3f"])
def test_a_hub_snapshot_may_link_into_its_blobs_only(tmp_path, blobs):
    source = saved(small_model(), tmp_path / blobs, external=True).parent
    snapshot = tmp_path / "models--a--b/snapshots/revision/onnx"
    snapshot.mkdir(parents=True)
    for name in "model.onnx", "weights":
        (snapshot / name).symlink_to(source / name)
    np.testing.assert_array_equal(OnnxFile(snapshot / "model.onnx").graph.constants["kernel"], KERNEL)

    (source / "weights").symlink_to((source / "weights").rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="outside the model's folder"):
        OnnxFile(snapshot / "model.onnx")
