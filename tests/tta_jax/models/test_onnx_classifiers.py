"""Graphs as exporters leave them. ONNX Runtime and the exporting libraries give the expected values."""

import json

import jax
import numpy as np
import onnx
import onnxruntime
import optax
import pytest
from jax.flatten_util import ravel_pytree
from PIL import Image
from scipy.special import expit, log_softmax, softmax

import dp_jax
import tta_jax
from tta_jax._core import parameters

ENDINGS = {
    "folded_resnet": lambda logits: softmax(logits, axis=1),
    "vit_opset_11": lambda logits: logits,
    "group_norm": lambda logits: log_softmax(logits, axis=1),
    "keras": lambda logits: softmax(logits, axis=1),
}
IMAGES = np.random.default_rng(0).uniform(0.1, 1, (4, 6, 6, 3)).astype(np.float32)
HEAD = "p = GlobalAveragePool(h) f = Flatten(p) z = Gemm(f, v, c)"
WEIGHTS = {"w": (4, 3, 3, 3), "b": 4, "v": (4, 5), "c": 5}
CNN = f"(float[N, 3, 6, 6] x) => (float[N, 5] z) {{ a = Conv(x, w, b) h = Relu(a) {HEAD} }}"


def served(path, images):
    """ONNX Runtime's first output for each image, alone in its batch."""
    session = onnxruntime.InferenceSession(path)
    (port,) = session.get_inputs()
    images = images if port.shape[-1] == 3 else images.transpose(0, 3, 1, 2)
    images = images.astype(np.float16 if "16" in port.type else np.float32)
    rows = port.shape[0] if isinstance(port.shape[0], int) else 1
    return np.array([session.run(None, {port.name: np.stack([x] * rows)})[0][0].ravel() for x in images])


def moved(classifier):
    """The parameters after a large change to all that the default adapts."""
    rng, chosen = np.random.default_rng(1), parameters.select(classifier.params, None)
    changed = {name: np.asarray(x) + rng.normal(0, 0.2, x.shape) for name, x in chosen.items()}
    return parameters.merge(classifier.params, changed)


def adapted_names(classifier):
    return [
        name for (name,) in parameters.paths_of(classifier.params, parameters.select(classifier.params, None))
    ]


@pytest.mark.parametrize("name", ENDINGS)
def test_an_exported_model_agrees_with_its_source_and_is_served_as_we_adapted_it(golden, tmp_path, name):
    source, expected = golden / "onnx" / f"{name}.onnx", np.load(golden / "onnx" / f"{name}.npz")
    classifier = tta_jax.load_classifier(source)

    @jax.jit
    def logits_and_gradient(params, images):
        logits, pull_back = jax.vjp(lambda images: classifier.apply(params, images), images)
        return logits, pull_back(2 * logits)[0]

    logits, gradient = logits_and_gradient(classifier.params, expected["images"])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4 * np.abs(logits).max())
    assert np.linalg.norm(gradient - expected["gradient"]) < 1e-3 * np.linalg.norm(gradient)
    assert optax.tree.size(parameters.select(classifier.params, None)) == expected["norms"]

    classifier.save(params := moved(classifier), tmp_path / "out")
    after, _ = logits_and_gradient(params, expected["images"])
    assert np.abs(after - logits).max() > 0.01
    np.testing.assert_allclose(
        served(tmp_path / "out" / "model.onnx", expected["images"]), ENDINGS[name](after), atol=1e-5
    )
    before, saved = onnx.load(source).graph, onnx.load(tmp_path / "out" / "model.onnx").graph
    assert (saved.input, saved.output) == (before.input, before.output)
    assert [node.op_type for node in saved.node] == [node.op_type for node in before.node]


FORMS = {
    "batch of one, in the shapes too": (
        "(float[1, 3, 6, 6] x) => (float[1, 5] z) <int64[2] s = {1, 4}>"
        "{ a = Conv(x, w, b) h = Relu(a) p = GlobalAveragePool(h) f = Reshape(p, s) z = Gemm(f, v, c) }",
        WEIGHTS,
    ),
    "batch of three": (CNN.replace("N", "3"), WEIGHTS),
    "channels last": (
        "(float[N, 6, 6, 3] x) => (float[N, 5] z)"
        f"{{ t = Transpose<perm = [0, 3, 1, 2]>(x) a = Conv(t, w, b) h = Relu(a) {HEAD} }}",
        WEIGHTS,
    ),
    "float16": (CNN.replace("float", "float16"), WEIGHTS | {"dtype": np.float16}),
    "no bias": (CNN.replace("w, b", "w"), {"w": (4, 3, 3, 3), "v": (4, 5), "c": 5}),
    "one bias for two layers": (
        CNN.replace("h = Relu(a)", "r = Relu(a) d = Identity(b) e = Conv(r, u, d) h = Relu(e)"),
        WEIGHTS | {"u": (4, 4, 1, 1)},
    ),
    "batch norm as a product and a sum": (
        CNN.replace("h = Relu(a)", "r = Relu(a) m = Mul(r, g) h = Add(m, o)"),
        WEIGHTS | {"g": (4, 1, 1), "o": (4, 1, 1)},
    ),
    "a bias that is also a norm's": (
        CNN.replace("z = Gemm(f,", "n = LayerNormalization(f, s, b) z = Gemm(n,"),
        WEIGHTS | {"s": 4},
    ),
    "batch norm as arithmetic straight after a convolution": (
        CNN.replace("h = Relu(a)", "m = Mul(a, g) s = Add(m, o) h = Relu(s)"),
        WEIGHTS | {"g": (4, 1, 1), "o": (4, 1, 1)},
    ),
    "further outputs": (
        CNN.replace("] z)", "] z, int64[2, M] which, float[N, 4, 4, 4] h)").replace(
            " }", " which = NonZero(z) }"
        ),
        WEIGHTS,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_graph_is_adapted_and_keeps_its_form(onnx_model, tmp_path, form):
    text, weights = FORMS[form]
    classifier = tta_jax.load_classifier(source := onnx_model(text, **weights))
    apply, tolerance = jax.jit(classifier.apply), 0.03 if form == "float16" else 1e-4
    assert classifier.input_shape == (6, 6, 3)
    np.testing.assert_allclose(apply(classifier.params, IMAGES), served(source, IMAGES), atol=tolerance)
    folded = [name for name in ("g" if "straight after" in form else "wug") if name in weights]
    added = [f"{name}/{part}" for name in folded for part in ("scale", "shift")]
    assert adapted_names(classifier) == added + (["s", "b"] if "s" in weights else [])
    assert parameters.head_bias(classifier.params, 5).keys() == {"['c']"}

    classifier.save(params := moved(classifier), tmp_path / "out")
    after = served(tmp_path / "out" / "model.onnx", IMAGES)
    assert np.abs(after - served(source, IMAGES)).max() > max(0.1, 10 * tolerance)
    np.testing.assert_allclose(apply(params, IMAGES), after, atol=tolerance)


def test_a_model_without_norms_or_convolutions_adapts_its_hidden_biases(onnx_model):
    text = CNN.replace("a = Conv(x,", "i = Flatten(x) a = Gemm(i,").replace("GlobalAveragePool", "Identity")
    assert adapted_names(tta_jax.load_classifier(onnx_model(text, **WEIGHTS | {"w": (108, 4)}))) == ["b"]


def test_a_final_sigmoid_marks_a_multi_label_model(onnx_model, tmp_path):
    path = onnx_model(CNN.replace("] z)", "] y)").replace(" }", " y = Sigmoid(z) }"), **WEIGHTS)
    classifier = tta_jax.load_classifier(path)
    assert classifier.multi_label
    np.testing.assert_allclose(
        expit(classifier.apply(classifier.params, IMAGES)), served(path, IMAGES), atol=1e-5
    )


def test_a_graph_that_mixes_its_batch_cannot_mix_examples(onnx_model):
    mixing = "m = ReduceMean<axes = [0]>(a) h = Add(a, m)"
    classifier = tta_jax.load_classifier(path := onnx_model(CNN.replace("h = Relu(a)", mixing), **WEIGHTS))
    apply, others = jax.jit(classifier.apply), np.concatenate([IMAGES[:1], np.nan * IMAGES[1:]])
    np.testing.assert_allclose(apply(classifier.params, IMAGES), served(path, IMAGES), atol=1e-4)
    np.testing.assert_array_equal(apply(classifier.params, others)[0], apply(classifier.params, IMAGES)[0])


def test_a_black_image_changes_no_other_images_contribution_through_a_graph(onnx_model, leak):
    text = CNN.replace(
        "a = Conv(x, w, b)", "m = ReduceMax<axes = [1, 2, 3]>(x) n = Div(x, m) a = Conv<group = 3>(n, w, b)"
    )
    classifier = tta_jax.load_classifier(onnx_model(text, w=(6, 1, 3, 3), b=6, v=(6, 5), c=5))
    adapter = tta_jax.adapter(
        # The planted leak stands for a compiler that lets one lane's NaN into the others.
        lambda params, images: classifier.apply(params, leak(images / images.max())),
        tta_jax.tent(),
        optax.sgd(0.1),
        privacy=dp_jax.Gaussian(clip_norm=0.01, noise_multiplier=1.0, batch_size=8),
        window=2,
        trainable=lambda _: True,
    )
    step, start, is_black = jax.jit(adapter.step), adapter.init(classifier.params), np.arange(4) == 2
    expected, logits = step(classifier.params, start, IMAGES, ~is_black)
    found, beside_black = step(
        classifier.params, start, IMAGES * ~is_black[:, None, None, None], np.ones(4, bool)
    )
    found, expected = (ravel_pytree(state.window.secret_window_sum)[0] for state in (found, expected))
    assert np.linalg.norm(found - expected) < 1e-5 * np.linalg.norm(expected)
    assert np.isnan(beside_black[2]).all()
    np.testing.assert_array_equal(beside_black[~is_black], logits[~is_black])


def test_the_settings_of_a_bare_file_are_saved_with_it(onnx_model, tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffa\r\nb\r\nc\r\nd\r\né \r\n\r\n".encode())
    path = onnx_model(CNN.replace("6, 6", "H, W"), **WEIGHTS)
    settings = {
        "mean": "100, 110, 120",
        "std": 2,
        "rescale": 1,
        "image_size": "4,6",
        "resize": 8,
        "bgr": True,
    }
    bare = tta_jax.load_classifier(path, labels=tmp_path / "names.txt", multi_label=True, **settings)
    bare.save(bare.params, tmp_path / "out")
    pixels = np.random.default_rng(0).integers(0, 256, (8, 10, 3), np.uint8)
    for classifier in (
        bare,
        *map(tta_jax.load_classifier, (tmp_path / "out", tmp_path / "out" / "model.onnx")),
    ):
        assert (classifier.labels, classifier.multi_label) == (tuple("abcdé"), True)
        expected = (pixels[2:6, 2:8, ::-1] - np.array([100, 110, 120])) / 2
        np.testing.assert_array_equal(classifier.preprocess(Image.fromarray(pixels)), expected)


def test_a_folder_may_have_timms_settings(onnx_model, golden):
    config = json.loads((golden / "timm_vit" / "config.json").read_text())
    source = tta_jax.load_classifier(golden / "timm_vit")
    classes, image = len(source.labels), Image.open(golden / "wide.png")
    path = onnx_model(
        CNN.replace("6, 6", "H, W").replace("5]", "K]"), **WEIGHTS | {"v": (4, classes), "c": classes}
    )
    (path.parent / "config.json").write_text(json.dumps(config))
    classifier = tta_jax.load_classifier(path.parent)
    assert classifier.labels == source.labels
    np.testing.assert_array_equal(classifier.preprocess(image), source.preprocess(image))


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("Relu(a)", "Det(a)", {}, "not supported: Det"),
        ("h = Relu(a)", "q, s, o = DynamicQuantizeLinear(a) h = DequantizeLinear(q, s, o)", {}, "quantised"),
        (
            "(float[N, 5] z)",
            "(float[N, 4, 4, 4] h)",
            {},
            r"no classifier: its output 'h' is float32\[1, 4, 4, 4\]",
        ),
        ("(float[N, 5] z)", "(float[N, 5] z, float[N, 4] f)", {}, "several of its outputs"),
        ("float[N, 3, 6, 6] x", "int64[N, 9] x", {}, "no image classifier: its input 'x'"),
        ("] x)", "] x, float[N] mask)", {}, "its inputs are: x, mask"),
        ("6, 6", "H, W", {}, "give --image-size"),
        ("z = Gemm(f, v, c)", "g = Gemm(f, v, c) s = Softmax(g) z = Add(s, s)", {}, "from a Softmax"),
        ("3, 6, 6", "4, 6, 6", {}, "with 1 or 3 channels"),
        ("(float[N, 3, 6, 6] x)", "(uint8[N, 3, 6, 6] x)", {"mean": 0, "std": 1}, "takes raw pixels"),
        ("", "", {"labels": ["a", "b"]}, "2 labels but 5 outputs"),
        ("", "", {"mean": 0.5}, "both --mean and --std"),
        ("", "", {"mean": "0,5;0,5", "std": 1}, "--mean takes numbers"),
        ("", "", {"mean": 0, "std": 1, "image_size": 8}, r"the model takes \(6, 6\)"),
    ],
)
def test_what_cannot_be_adapted_is_refused_by_name(onnx_model, old, new, options, message):
    with pytest.raises(ValueError, match=rf"cannot load the model .*model.onnx: .*{message}"):
        tta_jax.load_classifier(onnx_model(CNN.replace(old, new), **WEIGHTS), **options)
