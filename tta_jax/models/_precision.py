"""The type in which a model's large matrices are multiplied. Everything else stays in float32."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

PyTree = Any

NAMES = ("auto", "float32", "bfloat16")
_LEAST_PARAMETERS = 5_000_000  # in a smaller model the conversions cost what the products save
_BFLOAT16_LAYERS = {"qkv", "attention_out", "mlp_in", "mlp_out"}


def check(precision: str) -> None:
    if precision not in NAMES:
        raise ValueError(f"unknown precision '{precision}'; choose from {', '.join(NAMES)}")


def cast(params: PyTree, precision: str) -> PyTree:
    """`params` with the kernels of the blocks' dense layers in that type, which those layers then compute in.

    Kernels in bfloat16 get no gradient. An adapted model is saved from the unrounded `params`.
    """
    check(precision)
    if precision == "auto":
        narrow = optax.tree.size(params) >= _LEAST_PARAMETERS and runs_bfloat16()
    else:
        narrow = precision == "bfloat16"
    if not narrow:
        return params
    flat = traverse_util.flatten_dict(params)
    for *layer, name in list(flat):
        if name == "kernel" and layer[-1] in _BFLOAT16_LAYERS:
            kernel = flat[*layer, name] = flat[*layer, name].astype(jnp.bfloat16)
            flat[*layer, "transposed"] = kernel.T
    return traverse_util.unflatten_dict(flat)


def products_for(params: PyTree) -> contextlib.AbstractContextManager[Any]:
    """The context to trace a model in: full float32 products, unless `cast` has rounded its matrices.

    By default a GPU or TPU rounds the factors of a float32 product. A product keeps the precision that it
    was traced with, and passes it on to its derivatives.
    """
    rounded = any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(params))
    return contextlib.nullcontext() if rounded else jax.default_matmul_precision("highest")


@functools.cache
def runs_bfloat16() -> bool:
    """Whether the default device has instructions for bfloat16 products."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        listing = Path("/proc/cpuinfo")
        return listing.exists() and bool(re.search(rb"\b(avx512|amx)_bf16\b", listing.read_bytes()))
    capability = getattr(device, "compute_capability", "")  # NVIDIA's GPUs have them from 8.0 on
    return device.platform == "tpu" or bool(re.fullmatch(r"([89]|\d\d)\.\d+", capability))
