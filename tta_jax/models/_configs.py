"""Reading the settings that all architectures have: the activation, the patch size and the labels."""

from collections.abc import Mapping
from typing import Any

import jax

from _dp_io import messages
from _dp_nn.layers import Activation, gelu
from tta_jax.models._architecture import Config, OtherVariant
from tta_jax.models._preprocessing import pair


def _quick_gelu(x: jax.Array) -> jax.Array:
    return x * jax.nn.sigmoid(1.702 * x)  # Hendrycks and Gimpel, arXiv 1606.08415, section 2


_TANH_GELUS = ("gelu_accurate", "gelu_fast", "gelu_new", "gelu_python_tanh", "gelu_pytorch_tanh", "gelu_tanh")
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(_TANH_GELUS, jax.nn.gelu),
    "gelu": gelu,
    "gelu_python": gelu,
    "quick_gelu": _quick_gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def activation(name: str) -> Activation:
    """An activation function, by the name that transformers or timm gives it."""
    if name not in _ACTIVATIONS:
        raise OtherVariant
    return _ACTIVATIONS[name]


def square_patch(size: Any) -> int:
    """The side of a patch, from a configuration's one number or two."""
    height, width = pair(size)
    if height != width:
        raise OtherVariant
    return height


def is_multi_label(config: Config) -> bool:
    """Raises for a model that is no classifier."""
    problem = config.get("problem_type")
    if problem not in (None, "single_label_classification", "multi_label_classification"):
        raise ValueError(
            f"its problem_type is '{problem}', but only classifiers are supported; "
            "if it does classify images, remove problem_type from its config.json"
        )
    return problem == "multi_label_classification"


def transformers_labels(config: Config) -> tuple[str, ...]:
    # transformers leaves out a setting that has its default value, which here is two labels.
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return tuple(str(names[str(i)]) for i in range(len(names)))


def timm_labels(config: Config) -> tuple[str, ...]:
    """The class names, from a list or from a mapping by index. A class without a name gets its index."""
    indices = [str(i) for i in range(config["num_classes"])]
    names = config.get("label_names") or config.get("id2label") or config["pretrained_cfg"].get("label_names")
    if not names:
        return tuple(indices)
    if isinstance(names, Mapping) and names.keys() <= set(indices):
        return tuple(str(names.get(index, index)) for index in indices)
    if isinstance(names, list) and len(names) == len(indices):
        return tuple(map(str, names))
    # A model that was given a new head may keep the names of its old classes.
    messages.warn(
        f"the model's {len(names)} label_names do not fit its {len(indices)} classes; using indices"
    )
    return tuple(indices)
