"""The type in which a model's large matrices are multiplied. Everything else stays in float32."""

import functools
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

PyTree = Any

NAMES = ("auto", "float32", "bfloat16")
_LEAST_PARAMETERS = 5_000_000  # in a smaller model the conversions cost what the products save
_NARROWED = {"qkv", "attention_out", "mlp_in", "mlp_out"}


def check(precision: str) -> None:
    if precision not in NAMES:
        raise ValueError(f"unknown precision '{precision}'; choose from {', '.join(NAMES)}")


def cast(params: PyTree, precision: str) -> PyTree:
    """`params` with the blocks' matrices in that type, which the layers then compute in."""
    check(precision)
    if precision == "auto":
        narrow = optax.tree.size(params) >= _LEAST_PARAMETERS and runs_bfloat16()
    else:
        narrow = precision == "bfloat16"

    def one(path: Any, value: jax.Array) -> jax.Array:
        matrix = value.ndim == 2 and path[-2].key in _NARROWED
        return value.astype(jnp.bfloat16) if narrow and matrix else value

    return jax.tree.map_with_path(one, params)


@functools.cache
def runs_bfloat16() -> bool:
    """Whether the default device has instructions for bfloat16 products."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        listing = Path("/proc/cpuinfo")
        return listing.exists() and bool(re.search(rb"\b(avx512|amx)_bf16\b", listing.read_bytes()))
    return device.platform == "tpu" or bool(
        re.fullmatch(r"([89]|\d\d)\.\d+", getattr(device, "compute_capability", ""))
    )
