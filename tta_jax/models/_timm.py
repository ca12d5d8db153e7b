"""Reading the ViTs and ConvNeXts that timm saves. Its config names an architecture, not its sizes."""

import math
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from PIL import Image

from _dp_io import messages
from tta_jax.models import _activations, _layout
from tta_jax.models._common import square_patch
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

# Model arguments that leave a trained model's function as it is, or that `_preprocessing` reads.
_HARMLESS = {
    *("drop_rate", "drop_path_rate", "attn_drop_rate", "patch_drop_rate", "pos_drop_rate", "proj_drop_rate"),
    *("fix_init", "head_init_scale", "weight_init"),
    *("device", "dtype", "exportable", "no_jit", "out_indices", "scriptable"),
    *("dynamic_img_size", "pool_include_prefix"),
    *("img_size", "in_chans", "num_classes"),
}
# Model arguments that select variants, with the values that select the plain architecture.
_PLAIN_VIT: Config = {
    **dict.fromkeys(("class_token", "final_norm", "proj_bias"), (True,)),
    **dict.fromkeys(("dynamic_img_pad", "fc_norm", "no_embed_class", "pre_norm", "use_naflex"), (False,)),
    **dict.fromkeys(("qk_norm", "scale_attn_norm", "scale_mlp_norm"), (False,)),
    "global_pool": ("token",),
    "init_values": (0,),
    "norm_layer": ("layernorm",),
    "pos_embed": ("learn",),
    "reg_tokens": (0,),
}
_PLAIN_CONVNEXT: Config = {
    **dict.fromkeys(("conv_mlp", "head_norm_first", "use_grn"), (False,)),
    "conv_bias": (True,),
    "global_pool": ("avg", "fast", "fastavg"),
    "head_hidden_size": (0,),
    "kernel_sizes": (7, [7, 7, 7, 7]),
    "norm_eps": (1e-6,),
    "norm_layer": ("layernorm",),
    "output_stride": (32,),
    "patch_size": (4,),
    "stem_type": ("patch",),
}
_WRAPPER_PREFIX = "timm_model."  # on the tensors of a timm model inside transformers' TimmWrapper


def blueprint(config: Config) -> Blueprint:
    name, classes = config["architecture"], config["num_classes"]
    arguments = {"global_pool": config.get("global_pool"), **(config.get("model_args") or {})}
    if vit := _VIT_NAME.fullmatch(name):
        width, depth, heads = _VITS[vit[1]]
        defaults = {"patch_size": int(vit[2]), "embed_dim": width, "depth": depth, "num_heads": heads}
        defaults |= {"mlp_ratio": 4, "qkv_bias": True}
        module, layout = _vit(classes, _overridden(defaults, arguments, _PLAIN_VIT))
    elif convnext := _CONVNEXT_NAME.fullmatch(name):
        width, depth = _CONVNEXTS[convnext[1]]
        stages = {"dims": [width, 2 * width, 4 * width, 8 * width], "depths": [3, 3, depth, 3]}
        # Only for this argument does an explicit null differ from the default: it drops the layer scales.
        layer_scale = arguments.pop("ls_init_value", 1e-6) is not None
        module, layout = _convnext(classes, _overridden(stages, arguments, _PLAIN_CONVNEXT), layer_scale)
    else:
        raise ValueError(f"the architecture '{name}' is not supported; use a plain ViT or ConvNeXt")
    layouts = (layout, _layout.prefixed(layout, _WRAPPER_PREFIX))
    return Blueprint(module, layouts, _preprocessing(config["pretrained_cfg"], arguments), _labels(config))


def _overridden(defaults: Config, arguments: Config, plain: Config) -> Config:
    """The settings that we implement, as `arguments` change them. Raises if they ask for a variant."""
    given = {key: value for key, value in arguments.items() if value is not None and key not in _HARMLESS}
    defaults = {"act_layer": "gelu", **defaults}
    for key, value in given.items():
        if key not in defaults and value not in plain.get(key, ()):
            raise ValueError(f"the model argument {key}={value!r} is not supported")
    return {**defaults, **given}


def _labels(config: Config) -> tuple[str, ...]:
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


def _vit(classes: int, settings: Config) -> tuple[nn.Module, Layout]:
    module = ViT(
        classes=classes,
        patch=square_patch(settings["patch_size"]),
        width=settings["embed_dim"],
        depth=settings["depth"],
        heads=settings["num_heads"],
        hidden=int(settings["embed_dim"] * settings["mlp_ratio"]),
        qkv_bias=settings["qkv_bias"],
        norm_epsilon=1e-6,
        activation=_activations.named(settings["act_layer"]),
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


def _convnext(classes: int, settings: Config, layer_scale: bool) -> tuple[nn.Module, Layout]:
    module = ConvNeXt(
        classes=classes,
        patch=4,
        widths=tuple(settings["dims"]),
        depths=tuple(settings["depths"]),
        layer_scale=layer_scale,
        final_epsilon=1e-6,
        activation=_activations.named(settings["act_layer"]),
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


def _preprocessing(stored: Config, arguments: Config) -> Preprocessing:
    channels, height, width = stored["input_size"]
    if arguments.get("img_size") and stored.get("fixed_input_size") and not arguments.get("dynamic_img_size"):
        height, width = pair(arguments["img_size"])
    mode, share = stored.get("crop_mode") or "center", stored.get("crop_pct") or 0.875
    if mode != "squash" and (mode != "center" or height != width):
        raise ValueError(f"the crop mode '{mode}' with {height}x{width} inputs is not supported")
    resize = math.floor(height / share), math.floor(width / share)
    return Preprocessing(
        shape=(height, width),
        channels=arguments.get("in_chans") or channels,
        resize=resize if mode == "squash" else resize[0],
        resample=Image.Resampling[(stored.get("interpolation") or "bicubic").upper()],
        rescale=1 / 255,
        mean=stored["mean"],
        std=stored["std"],
        round_margins=True,
    )
