"""Reading the image classifiers that transformers saves."""

from collections.abc import Mapping
from typing import Any

import jax
from PIL import Image

from dp_jax._layers import Activation, gelu
from tta_jax.models import _layout
from tta_jax.models._convnext import ConvNeXt
from tta_jax.models._layout import Blueprint, Stored
from tta_jax.models._preprocessing import Preprocessing, pair
from tta_jax.models._vit import ViT

Config = Mapping[str, Any]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def vit(config: Config, preprocessor: Config) -> Blueprint:
    labels = _labels(config)
    module = ViT(
        classes=len(labels),
        patch=config["patch_size"],
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        hidden=config["intermediate_size"],
        qkv_bias=config.get("qkv_bias", True),
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        activation=_activation(config),
    )
    layout = {
        "class_token": Stored(("vit.embeddings.cls_token",)),
        "positions": Stored(("vit.embeddings.position_embeddings",)),
        **_layout.conv("patches", "vit.embeddings.patch_embeddings.projection"),
        **_layout.norm("final_norm", "vit.layernorm"),
        **_layout.dense("head", "classifier"),
    }
    for i in range(module.depth):
        parts = ["layernorm_before", "attention.output.dense", "layernorm_after"]
        parts += ["intermediate.dense", "output.dense"]
        parts += [f"attention.attention.{part}" for part in ("query", "key", "value")]
        layout |= _layout.vit_block(i, *(f"vit.encoder.layer.{i}.{part}" for part in parts))
    shape = pair(config["image_size"])
    resize = _size(preprocessor.get("size", 224)) if preprocessor.get("do_resize", True) else shape
    output = _size(preprocessor.get("crop_size", 224)) if preprocessor.get("do_center_crop") else resize
    if output != shape:
        raise ValueError(f"its preprocessing gives images of size {output}, but the model takes {shape}")
    preprocessing = _preprocessing(config, preprocessor, shape, resize, Image.Resampling.BILINEAR)
    return Blueprint(module, layout, preprocessing, labels)


def convnext(config: Config, preprocessor: Config) -> Blueprint:
    labels = _labels(config)
    module = ConvNeXt(
        classes=len(labels),
        patch=config.get("patch_size", 4),
        widths=tuple(config["hidden_sizes"]),
        depths=tuple(config["depths"]),
        layer_scale=config.get("layer_scale_init_value", 1e-6) > 0,
        final_epsilon=config.get("layer_norm_eps", 1e-12),
        activation=_activation(config),
    )
    layout = {
        **_layout.conv("patches", "convnext.embeddings.patch_embeddings"),
        **_layout.norm("stem_norm", "convnext.embeddings.layernorm"),
        **_layout.norm("final_norm", "convnext.layernorm"),
        **_layout.dense("head", "classifier"),
    }
    for stage, depth in enumerate(module.depths):
        prefix = f"convnext.encoder.stages.{stage}"
        layout |= _layout.downsample(stage, f"{prefix}.downsampling_layer")
        for i in range(depth):
            parts = ("dwconv", "layernorm", "pwconv1", "pwconv2", "layer_scale_parameter")
            layout |= _layout.convnext_block(stage, i, *(f"{prefix}.layers.{i}.{part}" for part in parts))
    size = preprocessor.get("size", 384)
    side = size["shortest_edge"] if isinstance(size, Mapping) else size
    # From 384 pixels up, the processor squashes the whole image instead of cropping it.
    resize = int(side / (preprocessor.get("crop_pct") or 0.875)) if side < 384 else pair(side)
    resize = resize if preprocessor.get("do_resize", True) else pair(side)
    preprocessing = _preprocessing(config, preprocessor, pair(side), resize, Image.Resampling.BICUBIC)
    return Blueprint(module, layout, preprocessing, labels)


def _size(size: Any) -> tuple[int, int] | int:
    if isinstance(size, Mapping):
        return size.get("shortest_edge") or (size["height"], size["width"])
    return pair(size)


def _preprocessing(
    config: Config, stored: Config, shape: tuple[int, int], resize: tuple[int, int] | int, resample: int
) -> Preprocessing:
    normalise = stored.get("do_normalize", True)
    return Preprocessing(
        shape=shape,
        channels=config.get("num_channels", 3),
        resize=resize,
        resample=stored.get("resample", resample),
        rescale=stored.get("rescale_factor", 1 / 255) if stored.get("do_rescale", True) else 1.0,
        mean=stored.get("image_mean", 0.5) if normalise else 0.0,
        std=stored.get("image_std", 0.5) if normalise else 1.0,
    )


def _labels(config: Config) -> tuple[str, ...]:
    # transformers leaves out a setting that has its default value, which here is two labels.
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return tuple(str(names[str(i)]) for i in range(len(names)))


def _activation(config: Config) -> Activation:
    name = config.get("hidden_act", "gelu")
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation '{name}' is not supported")
    return _ACTIVATIONS[name]


ARCHITECTURES = {"vit": vit, "convnext": convnext}
