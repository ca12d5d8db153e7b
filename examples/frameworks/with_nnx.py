"""Flax NNX with its Optimizer, and a frozen first layer."""

from typing import Any

import jax
import optax
from flax import nnx

import dp_jax
import tta_jax

import digits


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(64, 128, rngs=rngs)
        self.norm = nnx.LayerNorm(128, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(nnx.relu(self.norm(self.first(images))))


model = Model(nnx.Rngs(0))
# Freeze before differentiating: frozen weights then take none of the clip norm, and none of the noise.
trainable = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("first")))
plan = dp_jax.Plan(
    records=1000, batch_size=200, epochs=12, adjacency="add_remove", epsilon=8.0, delta=1e-5, clip_norm=1.0
)
private, optimizer = plan.private_mean(), nnx.Optimizer(model, optax.adam(0.03), wrt=trainable)


# nnx.Optimizer takes only ordinary gradients, so the noise is added before it and has a state of its own.
@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, noise: Any, batch: dp_jax.Batch) -> Any:
    graph, params, *frozen = nnx.split(model, trainable, ...)

    def loss(params: Any, example: Any) -> jax.Array:
        logits = nnx.merge(graph, params, *frozen)(example["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, example["label"])

    mean, noise = private.update(plan.clipped_grad(loss)(params, batch), noise)
    optimizer.update(model, mean)
    return noise


noise = private.init(nnx.state(model, trainable))
for batch in plan.batches(digits.TRAINING):
    noise = step(model, optimizer, noise, batch)
print(f"Trained at epsilon {plan.spent():.2f}")

graph, params = nnx.split(model)


def apply(params: Any, images: jax.Array) -> jax.Array:
    return nnx.merge(graph, params)(images)


adapter = tta_jax.default_adapter(apply, epsilon=10.0, delta=1e-6, records=768, classes=10, balanced=True)
digits.adapt_and_report(adapter, apply, params)
