"""Activation functions, by the names that transformers and timm give them."""

import jax

from _dp_nn.layers import Activation, gelu


def _quick_gelu(x: jax.Array) -> jax.Array:
    return x * jax.nn.sigmoid(1.702 * x)  # Hendrycks and Gimpel, arXiv 1606.08415, section 2


_TANH_GELUS = ("gelu_accurate", "gelu_fast", "gelu_new", "gelu_python_tanh", "gelu_pytorch_tanh", "gelu_tanh")
_BY_NAME: dict[str, Activation] = {
    **dict.fromkeys(_TANH_GELUS, jax.nn.gelu),
    "gelu": gelu,
    "gelu_python": gelu,
    "quick_gelu": _quick_gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def named(name: str) -> Activation:
    if name not in _BY_NAME:
        raise ValueError(f"the activation '{name}' is not supported")
    return _BY_NAME[name]
