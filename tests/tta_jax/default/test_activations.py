"""The layers' outputs that are read from a traced program, against those that the model itself reports."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import tta_jax
from tta_jax._core import parameters
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default.alignment import distance

RNG = np.random.default_rng(0)


def read(apply, params, example):
    adapted = parameters.select(params, None)
    return jax.jit(lambda x: distance.statistics(PerExampleModel(apply, params), adapted, x))(example)


def moments(output):
    positions = np.reshape(output, (-1, output.shape[-1]))
    return np.r_[positions.mean(axis=0), positions.std(axis=0)] if len(positions) > 1 else positions[0]


class Norms(nn.Module):
    """Every axis has the length 4, so the channels cannot be told by their number."""

    @nn.compact
    def __call__(self, x):
        for norm in (nn.BatchNorm(True), nn.GroupNorm(2), nn.jit(nn.LayerNorm)()):
            x = norm(nn.Dense(4)(x))
            self.sow("intermediates", "outputs", x)
        x = nn.LayerNorm()(x.mean(axis=(1, 2)))
        self.sow("intermediates", "outputs", x)
        return nn.Dense(3)(x)


def test_each_kind_of_norm_is_read_along_its_channels():
    x = RNG.normal(size=(1, 4, 4, 4)).astype(np.float32)
    shapes = jax.eval_shape(Norms().init, jax.random.key(0), x)
    params = jax.tree.map(lambda like: RNG.uniform(0.5, 1.5, like.shape).astype(np.float32), shapes)
    logits, sown = jax.jit(lambda: Norms().apply(params, x, mutable="intermediates"))()
    layers, found_logits = read(Norms().apply, params, x[0])
    np.testing.assert_allclose(found_logits, logits[0], rtol=1e-4)
    for layer, output in zip(layers, sown["intermediates"]["outputs"], strict=True):
        np.testing.assert_allclose(layer, moments(output), rtol=1e-3, atol=1e-4)


def test_a_folded_convolution_is_read_with_its_channels_first(onnx_model):
    path = onnx_model(
        """(float[N, 3, 3, 3] x) => (float[N, 5] logits) {
            y = Conv(x, kernel, bias) z = Relu(y) flat = Flatten(z) logits = MatMul(flat, head)
        }""",
        kernel=(3, 3, 1, 1),
        bias=(3,),
        head=(27, 5),
    )
    classifier, x = tta_jax.load_classifier(path), RNG.normal(size=(3, 3, 3)).astype(np.float32)
    (layer,), _ = read(classifier.apply, classifier.params, x)
    output = x @ classifier.params["kernel"][..., 0, 0].T + classifier.params["bias"]
    np.testing.assert_allclose(layer, moments(output), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["hf_vit", "timm_convnext"])
def test_every_norm_of_the_tuned_models_is_found(golden, name):
    classifier = tta_jax.load_classifier(golden / name)
    adapted = parameters.select(classifier.params, None)
    model, x = (
        PerExampleModel(classifier.apply, classifier.params),
        np.zeros(classifier.input_shape, np.float32),
    )
    layers, _ = jax.eval_shape(lambda: distance.statistics(model, adapted, x))
    assert len(layers) == len(adapted) // 2 > 1


def test_a_model_that_adds_no_adapted_bias_is_refused():
    with pytest.raises(ValueError, match="adapt some biases too"):
        read(lambda params, x: x * params["norm"]["scale"], {"norm": {"scale": np.ones(3)}}, np.ones(3))
