"""The weights, inputs and settings that all contestants of a race share. NumPy alone."""

import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

CLIP_NORM = 0.1
LEARNING_RATE = 1.0
# Drawing noise costs the same at any scale. At this one, the updates can still be compared.
NOISE_MULTIPLIER = 1e-9

TRAINING_BATCH = {"MLP": 256, "transformer": 256, "ResNeXt": 64, "LoRA": 16}
MLP_WIDTHS = (784, 512, 512, 10)
VOCABULARY, TOKENS, WIDTH, HEADS, BLOCKS = 2048, 32, 128, 4, 2
RESNEXT_WIDTHS, GROUPS = (64, 128, 256), 8
# LoRA adapts the queries and values of BERT-base.
BERT_BASE = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}
LORA_RANK, LORA_TOKENS = 8, 64
VIT_BASE = {
    "model_type": "vit",
    "image_size": 224,
    "patch_size": 16,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}
PRODUCT = (4096, 768, 3072)


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, 224, 224, 3), np.float32)


def training_weights(model: str) -> dict[str, np.ndarray]:
    """Each dense layer has NAME_w[inputs, outputs] and NAME_b; each layer norm NAME_scale and NAME_b.

    A convolution has NAME_kernel, as HWIO, and its group norm has NAMEnorm_gain and NAMEnorm_b.
    """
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
    if model == "ResNeXt":
        dense = {"head": (RESNEXT_WIDTHS[-1], 10)}
        for i, (before, width) in enumerate(itertools.pairwise((3, *RESNEXT_WIDTHS))):
            layers = {
                "entry": (1 if i else 3, before),
                "in": (1, width),
                "grouped": (3, width // GROUPS),
                "out": (1, width),
            }
            for name, (size, reads) in layers.items():
                shapes[f"{name}{i}_kernel"] = (size, size, reads, width)
                shapes |= {f"{name}{i}norm_{part}": (width,) for part in ("gain", "b")}
    if model == "LoRA":
        width = BERT_BASE["hidden_size"]
        dense = {"head": (width, 2)}
        for i, name in itertools.product(range(BERT_BASE["num_hidden_layers"]), ("query", "value")):
            shapes |= {f"{name}{i}_down": (width, LORA_RANK), f"{name}{i}_up": (LORA_RANK, width)}
    for name, shape in dense.items():
        shapes |= {f"{name}_w": shape, f"{name}_b": shape[1:]}
    return random_weights(shapes)


def random_weights(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Values that keep activations near 1, for tensors whose last axis is their output."""
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[:-1] or shape))
        + name.endswith(("scale", "gain"))
        for name, shape in sorted(shapes.items())
    }


def training_batch(model: str) -> tuple[np.ndarray, np.ndarray]:
    rng, size = np.random.default_rng(1), TRAINING_BATCH[model]
    if tokens := {"transformer": TOKENS, "LoRA": LORA_TOKENS}.get(model):
        return rng.integers(VOCABULARY, size=(size, tokens)), rng.integers(2, size=size)
    shape = (32, 32, 3) if model == "ResNeXt" else MLP_WIDTHS[:1]
    return rng.standard_normal((size, *shape), np.float32), rng.integers(10, size=size)


def update(before_and_after: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The change of all tensors, ordered by their first values, which frameworks share, unlike names."""
    pairs = sorted(before_and_after, key=lambda pair: pair[0].ravel()[:8].tolist())
    return np.concatenate([(after - before).ravel() for before, after in pairs])


def sentences(glue: str, count: int) -> list[str]:
    return [text for text, _ in labelled_sentences(glue, count)]


def labelled_sentences(glue: str, count: int) -> list[list[str]]:
    lines = Path(glue, "SST-2", "train.tsv").read_text("utf-8").splitlines()
    return [line.split("\t") for line in lines[1 : count + 1]]
