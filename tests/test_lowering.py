"""Every training step lowers for CUDA and TPU over eight devices, and classifiers keep their precision."""

import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import dp_jax
import nvdp_jax
import tta_jax
from tta_jax._commands.adapt_options import AdaptOptions
from tta_jax.models import _precision

ENCODER = Path(__file__).parent / "nvdp_jax" / "data" / "bert"
CLASSIFIERS = Path(__file__).parent / "tta_jax" / "golden"


@pytest.fixture(autouse=True)
def _accelerators_forms(monkeypatch):
    """Attention and noise are written differently for a CPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    yield
    jax.clear_caches()


def lowered(fn, *arguments):
    """Takes and returns plain arrays, so that no state's type needs registering."""
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda leaves: jax.tree.leaves(fn(*structure.unflatten(leaves))))
    return jax.export.export(flat, platforms=("cuda", "tpu"))(leaves)


def precisions(exported):
    """What each matrix product and convolution of a program asks for."""
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", exported.mlir_module())
    return ["float32" if line.count("HIGHEST") == 2 else "default" for line in products]


def test_lowering_fails_for_what_only_a_cpu_can_run():
    with pytest.raises(NotImplementedError, match="platform"):
        lowered(jax.scipy.linalg.schur, jnp.eye(2))


@pytest.mark.parametrize(("name", "method"), [("hf_vit", "default"), ("hf_convnext", "deyo")])
def test_float32_asks_for_full_float32_in_every_product(name, method):
    classifier = tta_jax.load_classifier(CLASSIFIERS / name)
    adapter = AdaptOptions(epsilon=8, method=method, batch_size=2).adapter_for(classifier, 64)
    params = _precision.cast(classifier.params, "float32")
    images = np.zeros((2, *classifier.input_shape), np.float32)
    predicting = precisions(lowered(classifier.apply, params, images))
    adapting = precisions(lowered(adapter.step, params, adapter.init(params), images))
    assert set(predicting) == set(adapting) == {"float32"}
    assert len(adapting) > len(predicting)  # the backward pass is among them


def test_bfloat16_keeps_its_fast_products():
    classifier = tta_jax.load_classifier(CLASSIFIERS / "hf_vit")
    params, images = _precision.cast(classifier.params, "bfloat16"), jnp.zeros((2, *classifier.input_shape))
    assert set(precisions(lowered(classifier.apply, params, images))) == {"default"}


def test_a_plans_step_lowers():
    plan = dp_jax.Plan(
        records=64, batch_size=16, epochs=1, adjacency="add_remove", epsilon=8, delta=1e-5, clip_norm=1
    )
    grad, tx = (
        plan.clipped_grad(jnp.vdot, microbatch_size=8),
        optax.chain(plan.private_mean(), optax.adam(0.1)),
    )
    mesh = jax.make_mesh((8,), ("data",))
    batch = next(
        plan.batches(np.ones((64, 3), np.float32), sharding=NamedSharding(mesh, PartitionSpec("data")))
    )
    params, state = dp_jax.replicate((jnp.zeros(3), tx.init(jnp.zeros(3))), mesh)
    assert lowered(lambda p, s, b: tx.update(grad(p, b), s), params, state, batch).nr_devices == 8


class Reached(Exception):
    pass


@pytest.mark.parametrize(
    ("step", "static", "options"),
    [
        ("frozen_encoder._step", 1, {"release_epsilon": 8, "mechanism": "nvib"}),
        (
            "dp_sgd._step",
            2,
            {"release_epsilon": 8, "train_epsilon": 8, "classes": ["0", "1"], "epochs": 1},
        ),
        ("fine_tuning._gradient", 2, {"mechanism": "paper", "mean_norm": 3, "alpha_max": 1}),
        ("fine_tuning._states_and_vjp", 2, {"release_epsilon": 8, "fine_tune": True}),
    ],
)
def test_each_nvdp_step_lowers(monkeypatch, on_every_device, step, static, options):
    module, name = step.split(".")
    real = getattr(importlib.import_module(f"nvdp_jax._training.{module}"), name)

    def intercept(*arguments, **keywords):
        def step(traced, keywords):
            return real(*arguments[:static], *traced, **keywords)

        assert lowered(step, arguments[static:], keywords).nr_devices == 8
        raise Reached

    monkeypatch.setattr(f"nvdp_jax._training.{step}", intercept)
    with on_every_device(), pytest.raises(Reached):
        nvdp_jax.train(
            [{"text": "good", "label": n % 2} for n in range(16)],
            encoder=ENCODER,
            text_columns=["text"],
            label_column="label",
            **options,
        )
