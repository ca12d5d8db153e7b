"""Plain JAX, with a schedule and gradients accumulated over the parts of a batch."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import dp_jax
import tta_jax

import digits

PARTS = 4


def apply(params: Any, images: jax.Array) -> jax.Array:
    hidden = jax.nn.standardize(images @ params["first"]) * params["norm"]["scale"] + params["norm"]["bias"]
    return jax.nn.relu(hidden) @ params["head"]["kernel"] + params["head"]["bias"]


def loss(params: Any, example: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(apply(params, example["image"]), example["label"])


params: Any = {
    "first": jax.random.normal(jax.random.key(0), (64, 64)) / 8,
    "norm": {"scale": jnp.ones(64), "bias": jnp.zeros(64)},
    "head": {"kernel": jnp.zeros((64, 10)), "bias": jnp.zeros(10)},
}
plan = dp_jax.Plan(
    records=1000, batch_size=200, epochs=12, adjacency="add_remove", epsilon=8.0, delta=1e-5, clip_norm=1.0
)
tx = optax.chain(plan.private_mean(), optax.sgd(optax.cosine_decay_schedule(1.0, plan.steps)))
grad, update, state = jax.jit(plan.clipped_grad(loss)), jax.jit(tx.update), tx.init(params)

for batch in plan.batches(digits.TRAINING):
    # The same update as grad(params, batch). `microbatch_size` does this for you, if the batch fits a device.
    parts = (jax.tree.map(lambda x, start=start: x[start::PARTS], batch) for start in range(PARTS))
    total = grad(params, next(parts))
    for part in parts:
        total = jax.tree.map(jnp.add, total, grad(params, part))
    updates, state = update(total, state, params)
    params = optax.apply_updates(params, updates)
print(f"Trained at epsilon {plan.spent():.2f}")

adapter = tta_jax.default_adapter(apply, epsilon=10.0, delta=1e-6, records=768, classes=10, balanced=True)
digits.adapt_and_report(adapter, apply, params)
