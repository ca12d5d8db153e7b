"""Reading the ViTs and ConvNeXts that timm saves. Its config names an architecture, not its sizes."""

import math
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from PIL import Image

from dp_jax._layers import gelu
from tta_jax.models import _layout
from tta_jax.models._convnext import ConvNeXt
from tta_jax.models._layout import Blueprint, Layout, Stored
from tta_jax.models._preprocessing import Preprocessing, pair
from tta_jax.models._vit import ViT

Config = Mapping[str, Any]

# Width, depth and heads.
_VITS = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}
# The first stage's width and the third stage's depth.
_CONVNEXTS = {"tiny": (96, 9), "small": (96, 27), "base": (128, 27), "large": (192, 27), "xlarge": (256, 27)}
_VIT_NAME = re.compile(rf"(?:vit|deit)_({'|'.join(_VITS)})_patch(\d+)_\d+")
_CONVNEXT_NAME = re.compile(rf"convnext_({'|'.join(_CONVNEXTS)})")
_HARMLESS = {"num_classes", "in_chans", "img_size", "drop_rate", "drop_path_rate"}


def blueprint(config: Config) -> Blueprint:
    name, classes = config["architecture"], config["num_classes"]
    overrides = {"global_pool": config.get("global_pool"), **config.get("model_args", {})}
    overrides = {key: value for key, value in overrides.items() if key not in _HARMLESS and value is not None}
    if vit := _VIT_NAME.fullmatch(name):
        width, depth, heads = _VITS[vit[1]]
        sizes = {"patch_size": int(vit[2]), "embed_dim": width, "depth": depth, "num_heads": heads}
        module, layout = _vit(classes, _overridden(sizes | {"mlp_ratio": 4}, overrides, "token"))
    elif convnext := _CONVNEXT_NAME.fullmatch(name):
        width, depth = _CONVNEXTS[convnext[1]]
        stages = {"dims": [width, 2 * width, 4 * width, 8 * width], "depths": [3, 3, depth, 3]}
        module, layout = _convnext(classes, _overridden(stages, overrides, "avg"))
    else:
        raise ValueError(f"the architecture '{name}' is not supported; use a plain ViT or ConvNeXt")
    names = config.get("label_names") or range(classes)
    labels = [names[str(i)] for i in range(classes)] if isinstance(names, Mapping) else names
    return Blueprint(module, layout, _preprocessing(config["pretrained_cfg"]), tuple(map(str, labels)))


def _overridden(defaults: Config, overrides: Config, pooling: str) -> Config:
    for key, value in overrides.items():
        if key not in defaults and (key, value) != ("global_pool", pooling):
            raise ValueError(f"the model argument {key}={value!r} is not supported")
    return {**defaults, **overrides}


def _vit(classes: int, sizes: Config) -> tuple[nn.Module, Layout]:
    module = ViT(
        classes=classes,
        patch=sizes["patch_size"],
        width=sizes["embed_dim"],
        depth=sizes["depth"],
        heads=sizes["num_heads"],
        hidden=int(sizes["embed_dim"] * sizes["mlp_ratio"]),
        qkv_bias=True,
        norm_epsilon=1e-6,
        activation=gelu,
    )
    layout = {
        "class_token": Stored(("cls_token",)),
        "positions": Stored(("pos_embed",)),
        **_layout.conv("patches", "patch_embed.proj"),
        **_layout.norm("final_norm", "norm"),
        **_layout.dense("head", "head"),
    }
    for i in range(module.depth):
        parts = ("norm1", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2", "attn.qkv")
        layout |= _layout.vit_block(i, *(f"blocks.{i}.{part}" for part in parts))
    return module, layout


def _convnext(classes: int, sizes: Config) -> tuple[nn.Module, Layout]:
    module = ConvNeXt(
        classes=classes,
        patch=4,
        widths=tuple(sizes["dims"]),
        depths=tuple(sizes["depths"]),
        layer_scale=True,
        final_epsilon=1e-6,
        activation=gelu,
    )
    layout = {
        **_layout.conv("patches", "stem.0"),
        **_layout.norm("stem_norm", "stem.1"),
        **_layout.norm("final_norm", "head.norm"),
        **_layout.dense("head", "head.fc"),
    }
    for stage, depth in enumerate(module.depths):
        layout |= _layout.downsample(stage, f"stages.{stage}.downsample")
        for i in range(depth):
            parts = ("conv_dw", "norm", "mlp.fc1", "mlp.fc2", "gamma")
            layout |= _layout.convnext_block(stage, i, *(f"stages.{stage}.blocks.{i}.{p}" for p in parts))
    return module, layout


def _preprocessing(stored: Config) -> Preprocessing:
    channels, height, width = stored["input_size"]
    mode = stored.get("crop_mode", "center")
    if height != width or mode not in ("center", "squash"):
        raise ValueError(f"the crop mode '{mode}' with {height}x{width} inputs is not supported")
    side = math.floor(height / stored.get("crop_pct", 0.875))
    return Preprocessing(
        shape=(height, width),
        channels=channels,
        resize=side if mode == "center" else pair(side),
        resample=Image.Resampling[stored.get("interpolation", "bicubic").upper()],
        rescale=1 / 255,
        mean=stored["mean"],
        std=stored["std"],
        round_margins=True,
    )
