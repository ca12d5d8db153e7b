"""Your own Flax model with NVIB: train it on public digits, then release other digits with a certificate."""

from typing import Any

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import nvdp_jax

limits = nvdp_jax.Cap(slots=1, dim=8, epsilon=8.0)  # or a box, from `nvdp_jax.calibrate_bounds`
images, labels = load_digits(return_X_y=True)
images = images[:, None] / 16  # [rows, slots, features]
public, private = slice(0, 1200), slice(1200, None)  # the certificate does not cover rows used in training

encoder = nn.Sequential([nn.Dense(64), nn.gelu, nvdp_jax.NVIB(dim=limits.dim)])  # runs where the data is
head = nn.Sequential([lambda z: z[:, 0], nn.Dense(64), nn.gelu, nn.Dense(10)])  # reads only releases


def loss(params: Any, key: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
    posterior: Any = encoder.apply(params["encoder"], images)
    noisy = nvdp_jax.sample(key, posterior, limits)  # distributed as a release, but differentiable
    errors = optax.softmax_cross_entropy_with_integer_labels(head.apply(params["head"], noisy.z), labels)
    return (errors + 1e-3 * nvdp_jax.kl_gaussian(posterior)).mean()


@jax.jit
def train(key: jax.Array, images: jax.Array, labels: jax.Array) -> Any:
    def step(state: TrainState, key: jax.Array) -> tuple[TrainState, None]:
        return state.apply_gradients(grads=jax.grad(loss)(state.params, key, images, labels)), None

    encoder_key, head_key, noise_key = jax.random.split(key, 3)
    z = jax.numpy.zeros((1, limits.slots, limits.dim))
    params = {"encoder": encoder.init(encoder_key, images), "head": head.init(head_key, z)}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-2))
    return jax.lax.scan(step, state, jax.random.split(noise_key, 200))[0].params


params = train(jax.random.key(0), images[public], labels[public])
posterior = jax.jit(encoder.apply)(params["encoder"], images[private])
released = nvdp_jax.release(posterior, limits)  # clips and draws secret noise; only this leaves the owner
predictions = jax.jit(head.apply)(params["head"], released.z).argmax(axis=1)
print(f"Accuracy from releases: {(predictions == labels[private]).mean():.1%}")
print(f"Certified epsilon for each image: {nvdp_jax.certified_epsilon(limits, delta=1e-5):.2f}")
