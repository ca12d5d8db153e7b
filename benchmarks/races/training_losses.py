"""One example's loss, for each model of the training races."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from races import inputs

Weights = dict[str, jax.Array]


def loss(weights: Weights, example: tuple[jax.Array, jax.Array]) -> jax.Array:
    """The names of the weights tell which model it is."""
    model = next((model for name, model in _MODELS.items() if name in weights), _mlp)
    return optax.softmax_cross_entropy_with_integer_labels(model(weights, example[0]), example[1])


def frozen_weights(model: str) -> dict[str, np.ndarray]:
    """Those that are not trained: for LoRA, all of BERT-base."""
    if model != "LoRA":
        return {}
    width, hidden = inputs.BERT_BASE["hidden_size"], inputs.BERT_BASE["intermediate_size"]
    shapes: dict[str, tuple[int, ...]] = {
        "words": (inputs.BERT_BASE["vocab_size"], width),
        "places": (inputs.LORA_TOKENS, width),
    }
    dense = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    for i in range(inputs.BERT_BASE["num_hidden_layers"]):
        for name, shape in (dense | {"up": (width, hidden), "down": (hidden, width)}).items():
            shapes |= {f"{name}{i}_w": shape, f"{name}{i}_b": shape[1:]}
        shapes |= {f"{name}{i}_{part}": (width,) for name in ("first", "second") for part in ("scale", "b")}
    return inputs.random_weights(shapes)


def _dense(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    y = x @ weights[f"{name}_w"] + weights[f"{name}_b"]
    return y + x @ weights[f"{name}_down"] @ weights[f"{name}_up"] if f"{name}_down" in weights else y


def _norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x) * weights[f"{name}_scale"] + weights[f"{name}_b"]


def _mlp(weights: Weights, x: jax.Array) -> jax.Array:
    for i in range(len(inputs.MLP_WIDTHS) - 1):
        x = _dense(weights, f"layer{i}", jax.nn.relu(x) if i else x)
    return x


def _transformer(weights: Weights, tokens: jax.Array) -> jax.Array:
    x = weights["words"][tokens] + weights["places"]
    for i in range(inputs.BLOCKS):
        qkv = _dense(weights, f"qkv{i}", _norm(weights, f"first{i}", x)).reshape(len(x), 3, inputs.HEADS, -1)
        x += _dense(weights, f"out{i}", jax.nn.dot_product_attention(*qkv.swapaxes(0, 1)).reshape(x.shape))
        hidden = jax.nn.relu(_dense(weights, f"up{i}", _norm(weights, f"second{i}", x)))
        x += _dense(weights, f"down{i}", hidden)
    return _dense(weights, "head", x.mean(axis=0))


def _bert(weights: Weights, tokens: jax.Array) -> jax.Array:
    x = weights["words"][tokens] + weights["places"]
    heads = (len(x), inputs.BERT_BASE["num_attention_heads"], -1)
    for i in range(inputs.BERT_BASE["num_hidden_layers"]):
        query, key, value = (_dense(weights, f"{n}{i}", x).reshape(heads) for n in ("query", "key", "value"))
        attended = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = _norm(weights, f"first{i}", x + _dense(weights, f"out{i}", attended))
        hidden = jax.nn.gelu(_dense(weights, f"up{i}", x))
        x = _norm(weights, f"second{i}", x + _dense(weights, f"down{i}", hidden))
    return _dense(weights, "head", x[0])


def _resnext(weights: Weights, x: jax.Array) -> jax.Array:
    def normed(name: str, x: jax.Array, groups: int = 1) -> jax.Array:
        layouts = ("NHWC", "HWIO", "NHWC")
        kernel = weights[f"{name}_kernel"]
        y = jax.lax.conv_general_dilated(x[None], kernel, (1, 1), "SAME", None, None, layouts, groups)[0]
        grouped = jax.nn.standardize(y.reshape(-1, inputs.GROUPS, y.shape[-1] // inputs.GROUPS), (0, 2))
        return grouped.reshape(y.shape) * weights[f"{name}norm_gain"] + weights[f"{name}norm_b"]

    for i in range(len(inputs.RESNEXT_WIDTHS)):
        x = (x[::2, ::2] + x[::2, 1::2] + x[1::2, ::2] + x[1::2, 1::2]) / 4 if i else x
        x = jax.nn.relu(normed(f"entry{i}", x))
        branch = jax.nn.relu(normed(f"grouped{i}", jax.nn.relu(normed(f"in{i}", x)), inputs.GROUPS))
        x = jax.nn.relu(x + normed(f"out{i}", branch))
    return _dense(weights, "head", jnp.mean(x, axis=(0, 1)))


_MODELS = {"qkv0_w": _transformer, "query0_w": _bert, "entry0_kernel": _resnext}
