"""The fast forms of the image models compute what the plain ones do."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import tta_jax
from tta_jax._cli import main
from tta_jax.models import _precision


def logits_and_gradient(classifier, params):
    images = np.random.default_rng(0).normal(size=(2, *classifier.input_shape)).astype(np.float32)

    def loss(params):
        logits = classifier.apply(params, images)
        return jnp.sin(logits).sum(), logits

    gradient, logits = jax.jit(jax.grad(loss, has_aux=True))(params)
    return logits, gradient


@pytest.fixture(scope="module")
def exact(golden):
    """A golden model's logits and gradient in float32, with the forms that a CPU uses."""

    @functools.cache
    def compute(name):
        classifier = tta_jax.load_classifier(golden / name)
        return logits_and_gradient(classifier, _precision.cast(classifier.params, "float32"))

    return compute


def gap(found, expected):
    found, expected = (np.concatenate(jax.tree.leaves(tree), axis=None) for tree in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["hf_vit", "hf_convnext"])
def test_the_cpu_forms_match_the_library_attention_and_convolution(golden, exact, monkeypatch, name):
    classifier = tta_jax.load_classifier(golden / name)
    ours = exact(name)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert 0 < gap(ours, logits_and_gradient(classifier, classifier.params)) < 1e-5


def test_bfloat16_rounds_logits_and_gradients_a_little(golden, exact):
    classifier = tta_jax.load_classifier(golden / "hf_vit")
    logits, gradient = exact("hf_vit")
    rounded = logits_and_gradient(classifier, _precision.cast(classifier.params, "bfloat16"))
    assert rounded[0].dtype == np.float32
    assert 1e-4 < gap(rounded[0], logits) < 0.03
    for norm in ("attention_norm", "mlp_norm"):
        assert 1e-4 < gap(rounded[1]["block_0"][norm], gradient["block_0"][norm]) < 0.05


@pytest.mark.parametrize(
    ("native", "least", "dtype"), [(True, 1, "bfloat16"), (False, 1, "float32"), (True, 10**6, "float32")]
)
def test_auto_needs_native_instructions_and_a_large_model(golden, monkeypatch, native, least, dtype):
    monkeypatch.setattr(_precision, "runs_bfloat16", lambda: native)
    monkeypatch.setattr(_precision, "_LEAST_PARAMETERS", least)
    assert (
        _precision.cast(tta_jax.load_classifier(golden / "hf_vit").params, "auto")["block_0"]["qkv"][
            "kernel"
        ].dtype
        == dtype
    )


def test_adapting_in_bfloat16_saves_the_frozen_weights_unrounded(run_command, golden, photos, tmp_path):
    options = ("adapt", photos, "--model", golden / "hf_vit", "--epsilon", 4, "--out", tmp_path / "out")
    refused = run_command(main, *options, "--precision", "half")
    assert (refused.status, "unknown precision 'half'" in refused.err) == (2, True)
    assert run_command(main, *options, "--precision", "bfloat16").status == 0
    source, saved = (
        load_file(folder / "model.safetensors") for folder in (golden / "hf_vit", tmp_path / "out")
    )
    changed = {name for name in source if not np.array_equal(source[name], saved[name])}
    assert changed == {name for name in source if "layernorm" in name}


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache")
def test_a_second_start_compiles_nothing_and_draws_new_noise(shallow_vit, photos, tmp_path):
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    programs, weights = [], []
    for out in (tmp_path / "first", tmp_path / "second"):
        arguments = ["adapt", photos, "--model", shallow_vit, "--epsilon", "4", "--out", out]
        command = [sys.executable, "-c", "from tta_jax._cli import main; main()", *arguments]
        finished = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
        ours = ("Adapting", "Judging", "Warning: ")  # and nothing from XLA about its cache
        assert [line for line in finished.stderr.splitlines() if not line.startswith(ours)] == []
        programs.append({path.name for path in (tmp_path / "dp-jax").glob("*-cache")})
        weights.append((out / "model.safetensors").read_bytes())
    assert any("step" in name for name in programs[0])
    assert programs[0] == programs[1]
    assert weights[0] != weights[1]
