"""Reading the image classifiers that transformers saves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tta_jax.models import _activations, _image_processors, _layout
from tta_jax.models._common import square_patch
from tta_jax.models._convnext import ConvNeXt
from tta_jax.models._layout import Blueprint, Layout, Stored
from tta_jax.models._preprocessing import pair
from tta_jax.models._vit import ViT

Config = Mapping[str, Any]

# A ViT's blocks, and their layers in the order of `_layout.vit_block`. `save_pretrained` writes the first
# names by default. The second are those of transformers 5's modules, and so of a `state_dict`.
_VIT_BLOCK_NAMES = {
    "vit.encoder.layer": (
        *(
            "layernorm_before",
            "attention.output.dense",
            "layernorm_after",
            "intermediate.dense",
            "output.dense",
        ),
        *("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    ),
    "vit.layers": (
        *("layernorm_before", "attention.o_proj", "layernorm_after", "mlp.fc1", "mlp.fc2"),
        *("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    ),
}


def vit(config: Config, folder: Path) -> Blueprint:
    labels = _labels(config)
    module = ViT(
        classes=len(labels),
        patch=square_patch(config["patch_size"]),
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        hidden=config["intermediate_size"],
        qkv_bias=config.get("qkv_bias", True),
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        activation=_activations.named(config.get("hidden_act", "gelu")),
    )
    layouts = tuple(_vit_layout(module.depth, *names) for names in _VIT_BLOCK_NAMES.items())
    preprocessing = _image_processors.read(
        folder, config, usual_class="ViT", shape=pair(config["image_size"])
    )
    return Blueprint(module, layouts, preprocessing, labels)


def _vit_layout(depth: int, blocks: str, layers: tuple[str, ...]) -> Layout:
    layout = {
        "class_token": Stored(("vit.embeddings.cls_token",)),
        "positions": Stored(("vit.embeddings.position_embeddings",)),
        **_layout.conv("patches", "vit.embeddings.patch_embeddings.projection"),
        **_layout.norm("final_norm", "vit.layernorm"),
        **_layout.dense("head", "classifier"),
    }
    for i in range(depth):
        layout |= _layout.vit_block(i, *(f"{blocks}.{i}.{layer}" for layer in layers))
    return layout


def convnext(config: Config, folder: Path) -> Blueprint:
    labels = _labels(config)
    module = ConvNeXt(
        classes=len(labels),
        patch=square_patch(config.get("patch_size", 4)),
        widths=tuple(config["hidden_sizes"]),
        depths=tuple(config["depths"]),
        layer_scale=config.get("layer_scale_init_value", 1e-6) > 0,
        final_epsilon=config.get("layer_norm_eps", 1e-12),
        activation=_activations.named(config.get("hidden_act", "gelu")),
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
    return Blueprint(
        module, (layout,), _image_processors.read(folder, config, usual_class="ConvNext"), labels
    )


def _labels(config: Config) -> tuple[str, ...]:
    # transformers leaves out a setting that has its default value, which here is two labels.
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return tuple(str(names[str(i)]) for i in range(len(names)))


ARCHITECTURES = {"vit": vit, "convnext": convnext}
