"""Every training step lowers for CUDA and TPU, split over eight devices. Adaptation's are with its tests."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import dp_jax
import nvdp_jax

ENCODER = Path(__file__).parent / "nvdp_jax" / "data" / "bert"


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
    exported = jax.export.export(flat, platforms=("cuda", "tpu"))(leaves)
    assert exported.platforms == ("cuda", "tpu")
    return exported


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
        ("_optimise._step", 2, {"release_epsilon": 8, "mechanism": "nvib"}),
        (
            "_private_optimise._step",
            3,
            {"release_epsilon": 8, "train_epsilon": 8, "classes": ["0", "1"], "epochs": 1},
        ),
        ("_tuning._gradient", 2, {"mechanism": "paper", "mean_norm": 3, "alpha_max": 1}),
        ("_tuning._states_and_pull", 2, {"release_epsilon": 8, "fine_tune": True}),
    ],
)
def test_each_nvdp_step_lowers(monkeypatch, on_every_device, step, static, options):
    module, name = step.split(".")
    real = getattr(getattr(nvdp_jax, module), name)

    def intercept(*arguments):
        assert lowered(functools.partial(real, *arguments[:static]), *arguments[static:]).nr_devices == 8
        raise Reached

    monkeypatch.setattr(f"nvdp_jax.{step}", intercept)
    with on_every_device(), pytest.raises(Reached):
        nvdp_jax.train(
            [{"text": "good", "label": n % 2} for n in range(16)],
            encoder=ENCODER,
            text_columns=["text"],
            label_column="label",
            **options,
        )
