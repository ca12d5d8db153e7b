"""Flax linen with TrainState, Adam and dropout, on rows from tensorflow-datasets.

Pass the folder of a set that was prepared as array_record, with the features `image` (8 by 8, from 0 to 16)
and `label`. Without one, the same digits come from scikit-learn.
"""

import sys
from typing import Any

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState

import dp_jax
import tta_jax

import digits


class Model(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array, *, training: bool = False) -> jax.Array:
        hidden = nn.relu(nn.LayerNorm()(nn.Dense(64)(images)))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not training)(hidden))


data: Any = digits.TRAINING
if from_tfds := len(sys.argv) > 1:
    import tensorflow_datasets as tfds

    data = tfds.builder_from_directory(sys.argv[1]).as_data_source("train")


def loss(params: Any, example: Any, key: jax.Array) -> jax.Array:
    image = example["image"].reshape(64) / 8 - 1 if from_tfds else example["image"]
    logits = model.apply(params, image, training=True, rngs={"dropout": key})
    return optax.softmax_cross_entropy_with_integer_labels(logits, example["label"])


model: Any = Model()
params = model.init(jax.random.key(0), digits.TEST["image"])
plan = dp_jax.Plan(
    records=1000, batch_size=200, epochs=12, adjacency="add_remove", epsilon=8.0, delta=1e-5, clip_norm=1.0
)
grad, private = plan.clipped_grad(loss, with_key=True), plan.private_mean()


# TrainState takes only ordinary gradients, so the noise is added before it and has a state of its own.
# That leaves no secret in the TrainState.
@jax.jit
def step(state: TrainState, noise: Any, batch: dp_jax.Batch) -> tuple[TrainState, Any]:
    mean, noise = private.update(grad(state.params, batch), noise)
    return state.apply_gradients(grads=mean), noise


state, noise = (
    TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.01)),
    private.init(params),
)
for batch in plan.batches(data):
    state, noise = step(state, noise, batch)
print(f"Trained at epsilon {plan.spent():.2f}")

adapter = tta_jax.default_adapter(
    model.apply, epsilon=10.0, delta=1e-6, records=768, classes=10, balanced=True
)
digits.adapt_and_report(adapter, model.apply, state.params)
