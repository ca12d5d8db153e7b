"""Tasks with rare classes made from Fashion-MNIST, and very small models trained on them.

A screen looks for one garment among the others. A collage holds four garments at half size, and has a label
for each of six kinds that may be among them.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import traverse_util

from _dp_io import checkpoints, files

from sources import fashion_mnist

# The share of collages that hold a bag, a pullover, a sneaker, a dress, a T-shirt and trousers.
PREVALENCES = {8: 0.02, 2: 0.04, 7: 0.07, 3: 0.12, 0: 0.2, 1: 0.3}
_TRAINING_IMAGES, _BATCH = 30_000, 100


class Network(nn.Module):
    """Dense layers with layer normalisation, or convolutions with batch normalisation."""

    outputs: int
    batch_norm: bool

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        if self.batch_norm:
            for i, (width, size) in enumerate([(16, 4), (32, 3), (48, 1)]):
                x = nn.Conv(width, (size, size), min(size, 2), "VALID", use_bias=False, name=f"conv{i}")(x)
                x = nn.relu(nn.BatchNorm(not training, momentum=0.9, name=f"norm{i}")(x))
            x = x.max(axis=(1, 2))
        else:
            x = x.reshape(len(x), -1)
            for i in range(3):
                x = nn.gelu(nn.LayerNorm(name=f"norm{i}")(nn.Dense(64, name=f"dense{i}")(x)))
        return nn.Dense(self.outputs, name="head")(x)


@dataclasses.dataclass(frozen=True)
class Screen:
    positive: int
    prevalence: float

    def draw(self, folder: Path, part: str, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Images [size, 28, 28], and bool[size, 1] for the positives."""
        images, classes = fashion_mnist.load(folder, part)
        truth = rng.permutation(size) < round(self.prevalence * size)
        rows = np.zeros(size, int)
        for side in (False, True):
            pool, count = np.flatnonzero((classes == self.positive) == side), np.sum(truth == side)
            rows[truth == side] = np.resize(rng.permutation(pool), count)
        return images[rows], truth[:, None]


@dataclasses.dataclass(frozen=True)
class Collage:
    def draw(self, folder: Path, part: str, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Images [size, 28, 28], and bool[size, labels]."""
        images, classes = fashion_mnist.load(folder, part)
        in_one_tile = {garment: 1 - (1 - share) ** 0.25 for garment, share in PREVALENCES.items()}
        other = (1 - sum(in_one_tile.values())) / (10 - len(PREVALENCES))
        chances = np.array([in_one_tile.get(garment, other) for garment in range(10)]) / np.bincount(classes)
        rows = rng.choice(len(classes), (size, 4), p=chances[classes])
        tiles = np.mean([images[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], axis=0)[rows]
        collages = tiles.reshape(size, 2, 2, 14, 14).swapaxes(2, 3).reshape(size, 28, 28)
        return collages, (classes[rows][..., None] == [*PREVALENCES]).any(axis=1)


@dataclasses.dataclass(frozen=True)
class LongTail:
    """All ten garments, in a fixed random order, of which the i-th has the weight 1 / i**power."""

    power: float

    @property
    def shares(self) -> np.ndarray:
        weights = np.random.default_rng(0).permutation(np.arange(1.0, 11) ** -self.power)
        return weights / weights.sum()

    def draw(self, folder: Path, part: str, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Images [size, 28, 28], and bool[size, 10]."""
        images, classes = fashion_mnist.load(folder, part)
        rows = rng.choice(len(classes), size, p=(self.shares / np.bincount(classes))[classes])
        return images[rows], classes[rows, None] == np.arange(10)


@functools.lru_cache(maxsize=20)
def stream(
    task: Screen | Collage | LongTail, folder: Path, part: str, shift: str, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """A task's model inputs under one of the part's shifts, or "clean", and their truth."""
    shifts = fashion_mnist.SHIFTS[part]
    rng = np.random.default_rng(["clean", *shifts].index(shift))
    images, truth = task.draw(folder, part, size, rng)
    return fashion_mnist.as_input(images if shift == "clean" else shifts[shift](images, rng)), truth


@functools.cache
def small_model(name: str) -> Callable[[Any, Any], Any]:
    return lambda params, images: fashion_mnist.MODELS[name].apply({"params": params}, images)


def margins(logits: Any, labels: int) -> Any:
    """The log odds of each label. A screen may have two logits for its one label."""
    return logits if logits.shape[-1] == labels else logits[..., 1:] - logits[..., :1]


def trained(network: Network, task: Screen | Collage, folder: Path, cache: Path) -> Any:
    """The network's variables, trained on first use."""
    path = cache / f"{task} {network.outputs} {network.batch_norm}.safetensors"
    if not path.exists():
        images, truth = task.draw(folder, "train", _TRAINING_IMAGES, np.random.default_rng(0))
        inputs = fashion_mnist.as_input(images).reshape(-1, _BATCH, 28, 28, 1)
        epochs = 6 if isinstance(task, Collage) else 2
        variables = _train(network, epochs, inputs, truth.reshape(len(inputs), _BATCH, -1))
        with files.staged(path) as draft:
            checkpoints.write_tensors(draft, traverse_util.flatten_dict(variables, sep="/"))
    return jax.device_put(traverse_util.unflatten_dict(checkpoints.read_tensors(path)[0], sep="/"))


def _optimizer(steps: int) -> optax.GradientTransformation:
    return optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-2, 50, steps), weight_decay=0.05)


@jax.jit(static_argnums=(0, 1))
def _step(network: Network, steps: int, variables: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
    def loss(params: Any) -> Any:
        logits, statistics = network.apply(variables | {"params": params}, x, True, mutable="batch_stats")
        return optax.sigmoid_binary_cross_entropy(margins(logits, y.shape[1]), y).mean(), statistics

    gradient, statistics = jax.grad(loss, has_aux=True)(variables["params"])
    updates, state = _optimizer(steps).update(gradient, state, variables["params"])
    return {"params": optax.apply_updates(variables["params"], updates), **statistics}, state


def _train(network: Network, epochs: int, inputs: np.ndarray, truth: np.ndarray) -> Any:
    variables, steps = jax.jit(network.init)(jax.random.key(0), inputs[0]), epochs * len(inputs)
    state = _optimizer(steps).init(variables["params"])
    for batch in np.arange(steps) % len(inputs):
        variables, state = _step(network, steps, variables, state, inputs[batch], truth[batch])
    return variables
