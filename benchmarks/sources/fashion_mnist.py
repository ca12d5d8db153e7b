"""Fashion-MNIST (Xiao et al., arXiv 1708.07747), shifts of it, and two small models trained on it.

The 70,000 images are cut once: 30,000 train the models, 11,200 are for tuning and 28,800 for scoring.
Tuning and scoring share neither images nor shifts.
"""

import functools
import gzip
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import traverse_util
from scipy import ndimage

from _dp_io import checkpoints, files, messages
from _dp_nn.layers import gelu
from tta_jax.models._architectures.convnext import ConvNeXt
from tta_jax.models._architectures.vit import ViT

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
PARTS = {"train": slice(0, 30_000), "tune": slice(30_000, 41_200), "score": slice(41_200, 70_000)}
PARTS |= {"official train": slice(0, 60_000), "official test": slice(60_000, 70_000)}
MODELS: dict[str, nn.Module] = {
    "vit": ViT(
        classes=10,
        patch=7,
        width=64,
        depth=4,
        heads=4,
        hidden=128,
        qkv_bias=True,
        norm_epsilon=1e-6,
        activation=gelu,
    ),
    "convnext": ConvNeXt(
        classes=10,
        patch=4,
        widths=(32, 64),
        depths=(1, 2),
        layer_scale=True,
        final_epsilon=1e-6,
        activation=gelu,
    ),
}

Shift = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def _impulses(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random(x.shape) < 0.15, rng.random(x.shape) < 0.5, x)


def _contrast(x: np.ndarray, _: np.random.Generator) -> np.ndarray:
    mean = x.mean(axis=(1, 2), keepdims=True)
    return mean + 0.4 * (x - mean)


def _fog(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return 0.6 * x + 0.4 * ndimage.zoom(rng.random((len(x), 4, 4)), (1, 7, 7), order=1)


def _pixelate(x: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return x.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).repeat(4, axis=1).repeat(4, axis=2)


SHIFTS: dict[str, dict[str, Shift]] = {
    "tune": {
        "speckle": lambda x, rng: x + x * rng.normal(0, 0.8, x.shape),
        "uniform noise": lambda x, rng: x + rng.uniform(0, 0.45, x.shape),
        "motion blur": lambda x, _: ndimage.uniform_filter1d(x, 9, axis=2),
        "darkness": lambda x, _: 0.4 * x,
        "stripes": lambda x, _: x + 0.5 * (np.arange(28) % 4 == 0),
        "dead pixels": lambda x, rng: x * (rng.random(x.shape) > 0.4),
        "translation": lambda x, _: ndimage.shift(x, (0, 2, 1), order=0),
        "gamma": lambda x, _: x**0.3,
    },
    "score": {
        "gaussian noise": lambda x, rng: x + rng.normal(0, 0.3, x.shape),
        "shot noise": lambda x, rng: rng.poisson(1.5 * x) / 1.5,
        "impulse noise": _impulses,
        "defocus blur": lambda x, _: ndimage.gaussian_filter(x, (0, 2, 2)),
        "fog": _fog,
        "brightness": lambda x, _: x + 0.3,
        "contrast": _contrast,
        "pixelate": _pixelate,
    },
}


@functools.cache
def load(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Images [N, 28, 28] in [0, 1] and their labels."""

    def read(kind: str, header: int) -> np.ndarray:
        raw = [
            gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes()) for name in ("train", "t10k")
        ]
        return np.concatenate([np.frombuffer(content, np.uint8, offset=header) for content in raw])

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    return images[PARTS[part]] / np.float32(255), labels[PARTS[part]].astype(np.int32)


def as_input(images: np.ndarray) -> np.ndarray:
    return (2 * np.clip(images, 0, 1) - 1).astype(np.float32)[..., None]


def trained(name: str, folder: Path, cache: Path) -> Any:
    """The parameters of a model in `MODELS`, trained on first use."""
    path = cache / f"{name}.safetensors"
    if not path.exists():
        params = _train(MODELS[name], *load(folder, "train"))
        with files.staged(path) as draft:
            checkpoints.write_tensors(draft, traverse_util.flatten_dict(params, sep="/"))
    return jax.device_put(traverse_util.unflatten_dict(checkpoints.read_tensors(path)[0], sep="/"))


def _train(
    model: nn.Module, images: np.ndarray, labels: np.ndarray, epochs: int = 6, batch: int = 100
) -> Any:
    inputs, rng = as_input(images), np.random.default_rng(0)
    order = np.concatenate([rng.permutation(len(inputs)) for _ in range(epochs)]).reshape(-1, batch)
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, 100, len(order)), weight_decay=0.05)

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit
    def step(params: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    params = jax.jit(model.init)(jax.random.key(0), inputs[:1])["params"]
    state = optimizer.init(params)
    for rows in messages.progress(order, "Training"):
        params, state = step(params, state, inputs[rows], labels[rows])
    return params
