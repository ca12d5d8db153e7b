"""Streams of shifted Fashion-MNIST, and the ways in which a model may have changed for better or worse."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from scipy import special

import tta_jax

from sources import fashion_mnist

LENGTH, BATCH, CLASSES = 3000, 60, 10
UNEVEN = ("long tail", "three classes", "rare class")
TENT_RATES = {"tent": 0.01, "runaway tent": 0.15, "collapsed tent": 2.0}
RETRAINED = ("default", "declared balanced", *TENT_RATES, "fine-tuned", "damaged")


class Stream(NamedTuple):
    """`LENGTH` images of one part of the data, under one shift, with one mix of classes."""

    model: str
    part: str
    shift: str
    mix: str
    seed: int

    @property
    def shares(self) -> np.ndarray:
        weights = {
            "even": np.ones(CLASSES),
            "long tail": 1 / np.arange(1, CLASSES + 1),
            "three classes": np.arange(CLASSES) < 3,
            "rare class": np.where(np.arange(CLASSES) < 1, 0.2, 1),
        }[self.mix]
        return np.random.default_rng(self.seed).permutation(weights / weights.sum())

    def images(self, data: Path, part: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Model inputs and labels; with `part`, of other images under the same shift."""
        images, labels = fashion_mnist.load(data, part or self.part)
        rng, chances = np.random.default_rng(self.seed), self.shares[labels]
        rows = rng.permutation(rng.choice(len(labels), LENGTH, replace=False, p=chances / chances.sum()))
        shift = (fashion_mnist.SHIFTS[self.part] | {"clean": lambda x, _: x})[self.shift]
        return fashion_mnist.as_input(shift(images[rows], rng)), labels[rows]


def streams(part: str) -> list[Stream]:
    """Each shift twice: with even classes for one model, and with uneven classes for the other."""
    models, first_seed = [*fashion_mnist.MODELS], 0 if part == "tune" else 1000
    return [
        Stream(models[(index + turn) % 2], part, shift, mix, first_seed + 2 * index + turn)
        for index, shift in enumerate([*fashion_mnist.SHIFTS[part], "clean"])
        for turn, mix in enumerate(("even", UNEVEN[index % len(UNEVEN)]))
    ]


def logit_edits(seed: int) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """Changes that a model's last layer could make."""
    rng = np.random.default_rng([seed, 1])
    favoured, starved = np.eye(CLASSES)[rng.permutation(CLASSES)[:2]]
    tilt = rng.normal(0, 2.0, CLASSES)
    return {
        "over-confident": lambda logits: 4 * logits,
        "favours a class": lambda logits: logits + 5 * favoured,
        "starves a class": lambda logits: logits - 8 * starved,
        "tilted": lambda logits: logits + tilt,
    }


def heads(stream: Stream) -> dict[str, np.ndarray | None]:
    """Other tasks on the same logits: bool[labels, CLASSES] says which classes make each label true."""
    rng, present = np.random.default_rng([stream.seed, 2]), np.flatnonzero(stream.shares)
    positives = rng.choice(present, 1 if stream.seed % 3 else min(4, len(present) - 1), replace=False)
    labels = (rng.random((5, CLASSES)) < 0.25) | np.eye(5, CLASSES, dtype=bool)
    labels[:, -1] = False
    screen = np.isin(np.arange(CLASSES), positives)[None]
    return {"ten classes": None, "one logit": screen, "five labels": labels}


def pooled(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The log odds [..., labels] of one of `heads`."""
    yes, no = (
        special.logsumexp(np.where(side, logits[..., None, :], -np.inf), axis=-1)
        for side in (labels, ~labels)
    )
    return yes - no


class Retrainer:
    """Changes one small model's parameters in each of the ways in `RETRAINED`."""

    def __init__(self, name: str, data: Path, cache: Path) -> None:
        self.name, self.data = name, data
        self.params = fashion_mnist.trained(name, data, cache)
        self._compiled = functools.cache(self._compile)
        self._tent = jax.jit(lambda rate, state, images: self._tent_at(rate).step(self.params, state, images))
        self._supervised = jax.jit(self._supervised_step)

    def apply(self, params: Any, images: Any) -> Any:
        return fashion_mnist.MODELS[self.name].apply({"params": params}, images)

    def changed(self, how: str, stream: Stream) -> Any:
        if how == "damaged":
            rng = np.random.default_rng(stream.seed)
            strength = rng.uniform(0.2, 0.6)
            return jax.tree.map(
                lambda x: x + np.float32(strength * np.std(x) * rng.normal(size=x.shape) * (x.ndim > 1)),
                jax.device_get(self.params),
            )
        if how == "fine-tuned":  # with labels, on training images under the stream's shift
            images, labels = stream.images(self.data, "train")
            params, state = self.params, optax.adam(3e-4).init(self.params)
            for start in range(0, LENGTH // 2, BATCH):
                rows = slice(start, start + BATCH)
                params, state = self._supervised(params, state, images[rows], labels[rows])
            return params
        batches = stream.images(self.data)[0].reshape(-1, BATCH, 28, 28, 1)
        if rate := TENT_RATES.get(how):
            state = self._tent_at(rate).init(self.params)
            for batch in batches:
                state, _ = self._tent(rate, state, batch)
            return self._tent_at(rate).merge(self.params, state)
        adapter, step = self._compiled(how == "declared balanced")
        state = adapter.init(self.params)
        for batch in batches:
            state, _ = step(self.params, state, batch)
        return adapter.merge(self.params, state)

    def _compile(self, balanced: bool) -> tuple[tta_jax.Adapter, Callable[..., Any]]:
        adapter = tta_jax.default_adapter(
            self.apply, epsilon=10.0, delta=1e-6, records=LENGTH, classes=CLASSES, balanced=balanced
        )
        return adapter, jax.jit(adapter.step)

    def _tent_at(self, rate: Any) -> tta_jax.Adapter:
        return tta_jax.adapter(self.apply, tta_jax.tent(), optax.sgd(rate, 0.9), privacy=None)

    def _supervised_step(self, params: Any, state: Any, images: Any, labels: Any) -> Any:
        def loss(params: Any) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(self.apply(params, images), labels).mean()

        updates, state = optax.adam(3e-4).update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state
