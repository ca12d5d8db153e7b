"""Haiku on every device, stopped halfway and resumed from a checkpoint without secrets."""

import itertools
from typing import Any

import flax.serialization
import haiku as hk
import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

import dp_jax
import tta_jax

import digits


def forward(images: jax.Array) -> jax.Array:
    norm = hk.LayerNorm(axis=-1, create_scale=True, create_offset=True)
    return hk.Linear(10)(jax.nn.relu(norm(hk.Linear(64)(images))))


model: Any = hk.without_apply_rng(hk.transform(forward))


def loss(params: Any, example: Any) -> jax.Array:
    logits = model.apply(params, example["image"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, example["label"])


def train(checkpoint: bytes | None, *, steps: int | None) -> tuple[Any, bytes]:
    """One life of a process: it starts afresh or from a checkpoint, and leaves another."""
    plan = dp_jax.Plan(
        records=1000,
        batch_size=200,
        epochs=12,
        adjacency="add_remove",
        epsilon=8.0,
        delta=1e-5,
        clip_norm=1.0,
    )
    grad, tx = plan.clipped_grad(loss), optax.chain(plan.private_mean(), optax.adam(0.01))
    params = model.init(jax.random.key(0), digits.TEST["image"])
    state = tx.init(params)
    if checkpoint:
        params, state = flax.serialization.from_bytes(dp_jax.without_secrets((params, state)), checkpoint)
        state = plan.resume(state)

    @jax.jit
    def step(params: Any, state: Any, batch: dp_jax.Batch) -> tuple[Any, Any]:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    params, state = dp_jax.replicate((params, state), mesh)
    batches = plan.batches(digits.TRAINING, sharding=NamedSharding(mesh, PartitionSpec("data")))
    for batch in itertools.islice(batches, steps):
        params, state = jax.block_until_ready(step(params, state, batch))
    print(f"Trained at epsilon {plan.spent():.2f}, after {plan.steps_drawn} steps")
    return jax.device_get(params), flax.serialization.to_bytes(dp_jax.without_secrets((params, state)))


_, saved = train(None, steps=30)
params, _ = train(saved, steps=None)

adapter = tta_jax.default_adapter(
    model.apply, epsilon=10.0, delta=1e-6, records=768, classes=10, balanced=True
)
digits.adapt_and_report(adapter, model.apply, params)
