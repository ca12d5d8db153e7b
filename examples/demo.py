"""Both methods on scikit-learn's digits, with secret noise, so each run's figures differ a little."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import nvdp_jax
import tta_jax

DELTA = 1e-6
ADAPT_EPSILON = 10.0
RELEASE_EPSILONS = (1.0, 2.0, 4.0, 8.0)
DIM = 8

Split = tuple[np.ndarray, np.ndarray]


def fit(loss: Callable[[Any, jax.Array], jax.Array], params: Any) -> Any:
    """Ordinary training, on the images that are public in this demo."""
    optimizer = optax.adamw(1e-2, weight_decay=0.1)

    def step(carry: Any, key: jax.Array) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(carry[0], key), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), jax.random.split(jax.random.key(0), 300))[0][
        0
    ]


def cross_entropy(logits: jax.Array, labels: np.ndarray) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def adapt(public: Split, shifted: Split) -> dict[str, float]:
    """Adapts to two thirds of the shifted images, without their labels, and scores on the other third."""
    model: Any = nn.Sequential([nn.Dense(64), nn.LayerNorm(), nn.relu, nn.Dense(10)])
    params = model.init(jax.random.key(0), public[0])
    params = fit(lambda p, _: cross_entropy(model.apply(p, public[0]), public[1]), params)

    stream, (images, labels) = shifted[0][:768], (part[768:] for part in shifted)
    adapter = tta_jax.default_adapter(
        model.apply, epsilon=ADAPT_EPSILON, delta=DELTA, records=len(stream), classes=10, balanced=True
    )
    state, step = adapter.init(params), jax.jit(adapter.step)
    for batch in stream.reshape(-1, 64, 64):
        state, _ = step(params, state, batch)

    scores = {
        name: float(np.mean(model.apply(weights, images).argmax(1) == labels))
        for name, weights in {"before": params, "after": adapter.merge(params, state)}.items()
    }
    epsilon = adapter.epsilon(delta=DELTA)
    print(f"Private adaptation to {len(stream)} shifted images, scored on {len(labels)} others")
    print(f"  accuracy before: {scores['before']:.1%}")
    print(f"  accuracy after:  {scores['after']:.1%} at epsilon {epsilon:.4g}, delta {DELTA:g}")
    return scores


def share(public: Split, private: Split) -> dict[float, float]:
    """The owner releases one noisy vector an image, and a receiver who sees nothing else classifies it."""
    encoder: Any = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(DIM)])
    head: Any = nn.Dense(10)

    def loss(params: Any, key: jax.Array) -> jax.Array:
        mean = encoder.apply(params[0], public[0])
        direction = mean / jnp.linalg.norm(mean, axis=1, keepdims=True)
        return cross_entropy(
            head.apply(params[1], direction + 0.2 * jax.random.normal(key, mean.shape)), public[1]
        )

    key = jax.random.key(0)
    weights, _ = fit(loss, (encoder.init(key, public[0]), head.init(key, jnp.ones(DIM))))
    embed = functools.partial(encoder.apply, weights)

    def release(images: np.ndarray, cap: nvdp_jax.Cap) -> np.ndarray:
        mean = embed(images)[:, None]
        return np.asarray(nvdp_jax.release(nvdp_jax.Posterior(mean, jnp.zeros_like(mean)), cap).z[:, 0])

    print(f"Private release of {len(private[1])} images, {DIM} numbers each (chance is 10%)")
    clean = (
        LogisticRegression(max_iter=1000)
        .fit(embed(public[0]), public[1])
        .score(embed(private[0]), private[1])
    )
    print(f"  accuracy without noise: {clean:.1%}")
    scores = {}
    for epsilon in RELEASE_EPSILONS:
        cap = nvdp_jax.Cap(slots=1, dim=DIM, epsilon=epsilon)
        receiver = LogisticRegression().fit(release(np.tile(public[0], (5, 1)), cap), np.tile(public[1], 5))
        certified = nvdp_jax.certified_epsilon(cap, delta=0)
        scores[certified] = receiver.score(release(private[0], cap), private[1])
        print(f"  receiver's accuracy:    {scores[certified]:.1%} at epsilon {certified:g}, delta 0")
    return scores


def plot(path: Path, adapted: dict[str, float], shared: dict[float, float]) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    left.bar_label(left.bar(list(adapted), list(adapted.values()), color=["grey", "C0"]), fmt="{:.1%}")
    left.set(title=f"Adapting to shifted digits, epsilon {ADAPT_EPSILON:g}", ylabel="accuracy", ylim=(0, 1))
    right.plot(list(shared), list(shared.values()), "o-", label="receiver")
    right.axhline(0.1, color="grey", linestyle="--", label="chance")
    right.set(title="Classifying private releases", xlabel="certified epsilon of one release")
    right.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("demo.png"), help="where to save the plot")
    path = parser.parse_args().plot
    images, labels = load_digits(return_X_y=True)
    x, held_out, y, held_out_labels = train_test_split(
        (images / 16).astype(np.float32), labels, train_size=600, stratify=labels, random_state=0
    )
    glare = np.linspace(0.4, 0, 8, dtype=np.float32).repeat(8)  # as from a scanner lit from the top
    adapted = adapt((x, y), (0.8 * held_out + glare, held_out_labels))
    plot(path, adapted, share((x, y), (held_out, held_out_labels)))
    print(f"Saved the plot as {path}")


if __name__ == "__main__":
    main()
