"""The weights, inputs and settings that all contestants of a race share. NumPy alone."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

CLIP_NORM = 0.1
LEARNING_RATE = 1.0
# Drawing noise costs the same at any scale. At this one, the updates can still be compared.
NOISE_MULTIPLIER = 1e-9

TRAINING_BATCH = 256
MLP_WIDTHS = (784, 512, 512, 10)
VOCABULARY, TOKENS, WIDTH, HEADS, BLOCKS = 2048, 32, 128, 4, 2
PRODUCT = (4096, 768, 3072)


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, 224, 224, 3), np.float32)


def training_weights(model: str) -> dict[str, np.ndarray]:
    """Each dense layer has NAME_w[inputs, outputs] and NAME_b; each norm NAME_scale and NAME_b."""
    dense = {f"layer{i}": MLP_WIDTHS[i : i + 2] for i in range(len(MLP_WIDTHS) - 1)}
    shapes: dict[str, tuple[int, ...]] = {}
    if model == "transformer":
        dense, shapes = {"head": (WIDTH, 2)}, {"words": (VOCABULARY, WIDTH), "places": (TOKENS, WIDTH)}
        for i in range(BLOCKS):
            sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
            dense |= {f"{name}{i}": (a * WIDTH, b * WIDTH) for name, (a, b) in sizes.items()}
            shapes |= {
                f"{name}{i}_{part}": (WIDTH,) for name in ("first", "second") for part in ("scale", "b")
            }
    for name, shape in dense.items():
        shapes |= {f"{name}_w": shape, f"{name}_b": shape[1:]}
    rng = np.random.default_rng(0)
    return {
        name: (rng.standard_normal(shape) / shape[0] ** 0.5 + name.endswith("scale")).astype(np.float32)
        for name, shape in sorted(shapes.items())
    }


def training_batch(model: str) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    if model == "transformer":
        return rng.integers(VOCABULARY, size=(TRAINING_BATCH, TOKENS)), rng.integers(2, size=TRAINING_BATCH)
    inputs = rng.standard_normal((TRAINING_BATCH, MLP_WIDTHS[0]), np.float32)
    return inputs, rng.integers(MLP_WIDTHS[-1], size=TRAINING_BATCH)


def update(before_and_after: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The change of all tensors, ordered by their first values, which frameworks share, unlike names."""
    pairs = sorted(before_and_after, key=lambda pair: pair[0].ravel()[:8].tolist())
    return np.concatenate([(after - before).ravel() for before, after in pairs])


def sentences(glue: str, count: int) -> list[str]:
    lines = Path(glue, "SST-2", "train.tsv").read_text("utf-8").splitlines()
    return [line.partition("\t")[0] for line in lines[1 : count + 1]]
