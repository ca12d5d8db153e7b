"""What the examples share: scikit-learn's digits, and the stream that they adapt to."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_digits

_images, _labels = load_digits(return_X_y=True)
_order = np.random.default_rng(0).permutation(len(_labels))
_images, _labels = (_images[_order] / 8 - 1).astype(np.float32), _labels[_order]

TRAINING = {"image": _images[:1000], "label": _labels[:1000]}
TEST = {"image": _images[1000:], "label": _labels[1000:]}
SHIFTED = TEST | {"image": TEST["image"] + 1.5}  # brighter


def accuracy(apply_fn: Callable[..., Any], params: Any, data: dict[str, Any]) -> float:
    return float(np.mean(apply_fn(params, data["image"]).argmax(axis=1) == data["label"]))


def adapt_and_report(adapter: Any, apply_fn: Callable[..., Any], params: Any) -> None:
    """The adaptation loop is the same in every framework."""
    state, step = adapter.init(params), jax.jit(adapter.step)
    for batch in SHIFTED["image"][:768].reshape(12, 64, -1):
        state, _ = step(params, state, batch)
    adapted = adapter.merge(params, state)
    moved = jax.tree.leaves(jax.tree.map(lambda old, new: bool(np.any(old != new)), params, adapted))
    print(f"Adaptation moved {sum(moved)} of {len(moved)} tensors")
    print(f"Clean: {accuracy(apply_fn, params, TEST):.1%}")
    print(f"Shifted: {accuracy(apply_fn, params, SHIFTED):.1%}")
    print(
        f"Adapted: {accuracy(apply_fn, adapted, SHIFTED):.1%}, at epsilon {adapter.epsilon(delta=1e-6):.2f}"
    )
